// Bilinear pooling and classification, tile by tile.
//
// A worker packs a panel of b's tiles for a slab of samples, then walks down a's tiles. Each weight tile meets the
// whole slab at once, so that classes x samples is a matrix product as well.
// Nothing the size of the feature is ever stored by classification.
#include "bilinear/bilinear_classes.h"
#include "bilinear/bilinear_products.h"

namespace freqdg::FREQDG_ISA {
namespace {

struct Plan {
  explicit Plan(const BilinearArgs& args)
      : tiles_a(ceil_div(args.channels_a, kTile)),
        tiles_b(ceil_div(args.channels_b, kTile)),
        features(args.channels_a * args.channels_b),
        operand(TileProducts::operand_size(args)),
        by_batch(args.classes * features <= args.batch * (args.channels_a + args.channels_b) * args.positions),
        panel(min<Index>(tiles_b, by_batch ? 8 : 4)) {
    constexpr Index kSlabFloats = Index{2} << 20;
    const Index most = !args.weight ? 1 : args.classes > 16 ? 48 : 24;
    const Index fitting = min(max<Index>(kSlabFloats / (2 * (panel + 1) * operand), 1), most);
    slab = ceil_div(args.batch, ceil_div(args.batch, fitting));
  }

  const Index tiles_a, tiles_b, features, operand;
  const bool by_batch;  // reading the weights twice costs less than packing the samples twice
  const Index panel;
  Index slab;
};

class Worker {
 public:
  static Index scratch_size(const BilinearArgs& args, const Plan& plan) {
    const Index copies = args.grad ? 2 : 1;
    return copies * plan.slab * (plan.panel + 1) * plan.operand + (plan.slab + 1) * kTileStride +
           TileProducts::scratch_size(args) + ClassProducts::scratch_size(args, plan.slab);
  }

  Worker(const BilinearArgs& args, const Plan& plan, const Sample* samples, float* scratch)
      : args_(args),
        plan_(plan),
        samples_(samples),
        products_(args, scratch),
        classes_(args, products_.ahead, scratch + TileProducts::scratch_size(args)) {
    scratch += TileProducts::scratch_size(args) + ClassProducts::scratch_size(args, plan.slab);
    const auto take = [&](Index count) { return (scratch += count) - count; };
    y_ = take(plan.slab * kTileStride);
    m_ = take(kTileStride);
    a_ = take(plan.slab * plan.operand);
    b_ = take(plan.slab * plan.panel * plan.operand);
    if (!args.grad) return;
    a_grad_ = take(plan.slab * plan.operand);
    b_grad_ = take(plan.slab * plan.panel * plan.operand);
  }

  // Adds to the unnormalised logits [batch, classes] and to these samples' |y|^2; pooling stores y in `feature`
  // instead.
  void forward(Range batch, Range tiles_a, Range tiles_b, double* logits, double* squares, float* feature) {
    walk(batch, tiles_a, tiles_b, false, [&](const Window& window, const Window&, Range slab, const float* b, float*) {
      for (Index i = 0; i < slab.size(); ++i) {
        const Index at = i * plan_.operand;
        products_.ahead.reset();
        expect_operands(a_ + at + plan_.operand, b + at + plan_.operand);
        classes_.expect(args_.weight, window, slab.size(), i);
        products_.outer(window.extent, a_ + at, b + at, m_);
        if (args_.sign_root && samples_[slab.begin + i].cancels) products_.refine(window.extent, a_ + at, b + at, m_);
        // The classes' product takes whole tiles.
        if (!feature && window.rows * window.columns < kTileSize) clear(y_ + i * kTileStride, kTileSize);
        squares[slab.begin + i - batch.begin] +=
            signed_root(window.extent, m_, samples_[slab.begin + i], y_ + i * kTileStride);
      }
      if (!feature) return classes_.add_logits(window, slab.size(), y_, logits + slab.begin * args_.classes);
      for (Index i = 0; i < window.rows; ++i) window.put_row(y_ + i * kTile, i, false, feature);
    });
  }

  // `scaled_grad` is the logits' gradient over |y|. `weight_grad` receives this range of samples' part. The inputs'
  // gradients are overwritten, unless `accumulate`.
  void backward(Range batch, Range tiles_a, Range tiles_b, bool accumulate, const float* scaled_grad,
                float* weight_grad) {
    walk(batch, tiles_a, tiles_b, accumulate,
         [&](const Window& window, const Window& next, Range slab, const float* b, float* b_grad) {
           const float* g = scaled_grad + slab.begin * args_.classes;
           if (!args_.weight) {
             read_pooled(window, slab.begin);
           } else if (input_grads()) {
             classes_.feature_grad(window, slab.size(), g, y_);
           }
           for (Index i = 0; i < slab.size(); ++i) {
             const Index at = i * plan_.operand;
             products_.ahead.reset();
             if (args_.weight) products_.ahead.add(y_ + i * kTileStride, kTile, kTile);
             if (input_grads()) expect_operands(b_grad + at, a_grad_ + at);
             expect_operands(a_ + at + plan_.operand, b + at + plan_.operand);
             classes_.expect(input_grads() ? args_.weight : nullptr, next, slab.size(), i);
             classes_.expect(weight_grad, window, slab.size(), i);
             if (!args_.weight) expect_pooled(next, slab.begin);
             sample_backward(window.extent, samples_[slab.begin + i], a_ + at, b + at, y_ + i * kTileStride,
                             a_grad_ + at, b_grad + at);
           }
           if (weight_grad) classes_.weight_grad(window, slab.size(), g, y_, slab.begin > batch.begin, weight_grad);
         });
  }

 private:
  bool input_grads() const { return args_.a_grad || args_.b_grad; }

  void expect_operands(const float* first, const float* second) {
    products_.ahead.add(first, min<Index>(plan_.operand / kTile, 128), kTile);
    products_.ahead.add(second, min<Index>(plan_.operand / kTile, 128), kTile);
  }

  // Where the output has float32's digits, m comes back from it for less than its product costs.
  bool recovers() const {
    return !args_.weight && !args_.sign_root && args_.dtype == Dtype::kFloat32 && args_.positions >= 32;
  }

  void read_pooled(const Window& window, Index sample) const {
    const float inverse = args_.inverse_norm[sample];
    with_type(args_.dtype, [&](auto type) {
      const auto* grad = static_cast<const decltype(type)*>(args_.grad) + sample * plan_.features;
      for (Index i = 0; i < window.extent.rows; ++i) window.get_row(grad, i, inverse, y_ + i * kTile);
    });
    if (!recovers()) return;
    const float* out = static_cast<const float*>(args_.out) + sample * plan_.features;
    for (Index i = 0; i < window.extent.rows; ++i)
      window.get_row(out, i, inverse == 0 ? 0 : 1 / inverse, m_ + i * kTile);
    undo_signed_root(window.extent, samples_[sample].eps, m_);
  }

  void expect_pooled(const Window& window, Index sample) {
    if (!recovers() || window.rows <= 0) return;
    const Index offset = sample * plan_.features + window.offset;
    products_.ahead.add(static_cast<const float*>(args_.grad) + offset, window.rows, window.stride);
    products_.ahead.add(static_cast<const float*>(args_.out) + offset, window.rows, window.stride);
  }

  void sample_backward(Extent extent, const Sample& sample, const float* a, const float* b, float* y, float* a_grad,
                       float* b_grad) {
    if (!recovers()) products_.outer(extent, a, b, m_);
    if (sample.cancels && (input_grads() || sample.sign_root)) products_.refine(extent, a, b, m_);
    if (!input_grads()) {
      signed_root(extent, m_, sample, y);
      return;
    }
    signed_root_backward(extent, sample, m_, y);
    if (args_.b_grad) products_.add_b_grad(extent, a, m_, b_grad);
    if (args_.a_grad) products_.add_a_grad(extent, b, m_, a_grad);
  }

  void pack(const void* data, Index channels, float Sample::* scale, Range slab, Index tile, float* packed,
            float* gradient) const {
    for (Index i = slab.begin; i < slab.end; ++i) {
      products_.pack(data, channels, i, tile, samples_[i].*scale, packed + (i - slab.begin) * plan_.operand);
    }
    if (gradient) clear(gradient, slab.size() * plan_.operand);
  }

  void flush(const float* packed, Index channels, float Sample::* scale, Range slab, Index tile, bool accumulate,
             float* gradient) const {
    for (Index i = slab.begin; gradient && i < slab.end; ++i) {
      unpack_channels(args_, packed + (i - slab.begin) * plan_.operand, channels, i, tile, samples_[i].*scale,
                      accumulate, gradient);
    }
  }

  // Calls visit(window, the next one, slab, packed b, b's packed gradient) for each tile, with a packed too.
  template <class Visit>
  void walk(Range batch, Range tiles_a, Range tiles_b, bool accumulate, Visit visit) {
    for (Index first = batch.begin; first < batch.end; first += plan_.slab) {
      const Range slab{first, min(first + plan_.slab, batch.end)};
      for (Index start = tiles_b.begin; start < tiles_b.end; start += plan_.panel) {
        const Index end = min(start + plan_.panel, tiles_b.end);
        const auto slot = [&](float* base, Index j) {
          return base ? base + (j - start) * plan_.slab * plan_.operand : nullptr;
        };
        for (Index j = start; j < end; ++j) {
          pack(args_.b, args_.channels_b, &Sample::scale_b, slab, j, slot(b_, j), slot(b_grad_, j));
        }
        for (Index i = tiles_a.begin; i < tiles_a.end; ++i) {
          pack(args_.a, args_.channels_a, &Sample::scale_a, slab, i, a_, a_grad_);
          for (Index j = start; j < end; ++j) {
            const Window window(args_, i, j);
            visit(window, j + 1 < end ? Window(args_, i, j + 1) : Window(args_, i + 1, start), slab, slot(b_, j),
                  slot(b_grad_, j));
          }
          flush(a_grad_, args_.channels_a, &Sample::scale_a, slab, i, accumulate || start > tiles_b.begin,
                args_.a_grad);
        }
        for (Index j = start; j < end; ++j) {
          flush(slot(b_grad_, j), args_.channels_b, &Sample::scale_b, slab, j, accumulate, args_.b_grad);
        }
      }
    }
  }

  const BilinearArgs& args_;
  const Plan& plan_;
  const Sample* samples_;
  TileProducts products_;
  ClassProducts classes_;
  float *y_, *m_, *a_, *b_;
  float *a_grad_ = nullptr, *b_grad_ = nullptr;
};

// A zero feature stays zero and passes no gradient.
float inverse_norm(double squares) { return squares == 0 ? 0 : static_cast<float>(1 / __builtin_sqrt(squares)); }

template <class T>
double inner_product(const T* x, const T* y, Index count) {
  double total = 0;
  for (Index start = 0; start < count; start += kTileSize) {
    Floats partial{};
    for (Index i = start; i < min(start + kTileSize, count); i += kLanes) {
      partial += read(x + i, count - i) * read(y + i, count - i);
    }
    total += sum(partial);
  }
  return total;
}

class Call {
 public:
  Call(const BilinearArgs& args, Runtime& runtime)
      : args_(args),
        runtime_(runtime),
        plan_(args),
        threads_(useful_threads(runtime, 2.0 * args.batch * plan_.features * (args.positions + args.classes))),
        samples_(allocate<Sample>(runtime, args.batch)),
        scratch_(runtime, threads_, Worker::scratch_size(args, plan_)) {}

  // Whole samples per task, so that y waits in cache for its norm. With too few, the threads share each one.
  void pool() {
    const bool by_rows = plan_.tiles_a >= plan_.tiles_b;
    const Index tiles = max(plan_.tiles_a, plan_.tiles_b);
    const bool shares = leaves_idle(args_.batch, threads_) && min(tiles, threads_) >= min(args_.batch, threads_);
    const Index members = shares ? min(tiles, threads_) : 1, tasks = members > 1 ? 1 : min(threads_, args_.batch);
    const PerTask<float> features(runtime_, tasks, plan_.features);
    const PerTask<double> squares(runtime_, tasks * members, 1);
    parallel(runtime_, tasks, [&](Index task) {
      const Team team{runtime_, task, members};
      const Range samples = share(args_.batch, tasks, task);
      for (Index i = samples.begin; i < samples.end; ++i) {
        samples_[i] = describe(args_, i);
        team.run([&](Index part, Index member) {
          const Range mine = share(tiles, members, part);
          *squares[member] = 0;
          worker(member).forward({i, i + 1}, by_rows ? mine : Range{0, plan_.tiles_a},
                                 by_rows ? Range{0, plan_.tiles_b} : mine, nullptr, squares[member], features[task]);
        });
        for (Index part = 1; part < members; ++part) *squares[task] += *squares[task + part];
        args_.inverse_norm[i] = inverse_norm(*squares[task]);
        team.run([&](Index part, Index) { normalise(i, features[task], share(plan_.features, members, part)); });
      }
    });
  }

  // Tasks split b's tiles into stripes, and the batch into parts.
  void classify() {
    for_each_sample([&](Index i, Index) { samples_[i] = describe(args_, i); });
    const Index stripes = min(most_stripes(), plan_.tiles_b), parts = min(threads_ / stripes, args_.batch);
    const Index count = args_.batch * args_.classes;
    const PerTask<double> sums(runtime_, stripes, count + args_.batch);
    for (Index stripe = 0; stripe < stripes; ++stripe) clear(sums[stripe], count + args_.batch);
    parallel(runtime_, stripes * parts, [&](Index task) {
      const Index stripe = task % stripes;
      const Range samples = share(args_.batch, parts, task / stripes);
      worker(task).forward(samples, {0, plan_.tiles_a}, share(plan_.tiles_b, stripes, stripe), sums[stripe],
                           sums[stripe] + count + samples.begin, nullptr);
    });
    double* total = sums[0];
    for (Index stripe = 1; stripe < stripes; ++stripe) {
      for (Index i = 0; i < count + args_.batch; ++i) total[i] += sums[stripe][i];
    }
    for (Index i = 0; i < args_.batch; ++i) {
      args_.inverse_norm[i] = inverse_norm(total[count + i]);
      for (Index k = i * args_.classes; k < (i + 1) * args_.classes; ++k) {
        static_cast<float*>(args_.out)[k] = static_cast<float>(total[k] * args_.inverse_norm[i]);
      }
    }
  }

  // In phase p, stripe s of a meets stripe s + p of b. No two tasks then share a row of either gradient, so there
  // are no atomics. Only parts of the batch need their own copy of the weights' gradient.
  void backward() {
    float* scaled_grad = allocate<float>(runtime_, args_.batch * args_.classes);
    for_each_sample([&](Index i, Index) { prepare_backward(i, scaled_grad); });
    const Index stripes = min(most_stripes(), min(plan_.tiles_a, plan_.tiles_b));
    const Index parts = min(threads_ / stripes, args_.batch);
    const Index weights = args_.weight_grad ? args_.classes * plan_.features : 0;
    const PerTask<float> copies(runtime_, parts - 1, weights);
    for (Index phase = 0; phase < stripes; ++phase) {
      parallel(runtime_, stripes * parts, [&](Index task) {
        const Index stripe = task % stripes, part = task / stripes;
        worker(task).backward(share(args_.batch, parts, part), share(plan_.tiles_a, stripes, stripe),
                              share(plan_.tiles_b, stripes, (stripe + phase) % stripes), phase > 0, scaled_grad,
                              part > 0 && weights > 0 ? copies[part - 1] : args_.weight_grad);
      });
    }
    if (parts == 1 || weights == 0) return;
    parallel(runtime_, threads_, [&](Index task) {
      const Range range = share(weights, threads_, task);
      for (Index part = 1; part < parts; ++part) {
        for (Index i = range.begin; i < range.end; ++i) args_.weight_grad[i] += copies[part - 1][i];
      }
    });
  }

 private:
  Index most_stripes() const {
    const Index parts = !args_.weight ? args_.batch : plan_.by_batch ? min<Index>(args_.batch, 2) : 1;
    return max<Index>(threads_ / parts, 1);
  }
  Worker worker(Index task) const { return Worker(args_, plan_, samples_, scratch_[task]); }

  template <class F>
  void for_each_sample(F body) const {
    const Index tasks = min(threads_, args_.batch);
    parallel(runtime_, tasks, [&](Index task) {
      const Range range = share(args_.batch, tasks, task);
      for (Index i = range.begin; i < range.end; ++i) body(i, task);
    });
  }

  void normalise(Index sample, const float* y, Range range) const {
    const float scale = args_.inverse_norm[sample];
    with_type(args_.dtype, [&](auto type) {
      auto* to = static_cast<decltype(type)*>(args_.out) + sample * plan_.features;
      for (Index j = range.begin; j < range.end; j += kLanes) {
        write(to + j, read(y + j, range.end - j) * scale, range.end - j);
      }
    });
  }

  void prepare_backward(Index i, float* scaled_grad) const {
    const double scale = args_.inverse_norm[i];
    const Index count = args_.weight ? args_.classes : plan_.features;
    samples_[i] = describe(args_, i);
    with_type(args_.weight ? Dtype::kFloat32 : args_.dtype, [&](auto type) {
      using T = decltype(type);
      const T *grad = static_cast<const T*>(args_.grad) + i * count,
              *out = static_cast<const T*>(args_.out) + i * count;
      samples_[i].along = static_cast<float>(inner_product(grad, out, count) * scale * scale);
    });
    for (Index k = i * args_.classes; k < (i + 1) * args_.classes; ++k) {
      scaled_grad[k] = static_cast<const float*>(args_.grad)[k] * args_.inverse_norm[i];
    }
  }

  const BilinearArgs& args_;
  Runtime& runtime_;
  const Plan plan_;
  const Index threads_;
  Sample* const samples_;
  const PerTask<float> scratch_;
};

}  // namespace

void bilinear(const BilinearArgs& args, Runtime& runtime) {
  Call call(args, runtime);
  args.grad ? call.backward() : args.weight ? call.classify() : call.pool();
}

}  // namespace freqdg::FREQDG_ISA
