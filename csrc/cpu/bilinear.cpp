// Bilinear pooling and classification, tile by tile.
//
// A worker packs a panel of b's tiles for a slab of samples, then walks down a's tiles. Each weight tile is copied
// once per slab and meets the samples a chunk at a time, so that classes x samples is a matrix product as well.
// Nothing the size of the feature is ever stored by classification.
#include "bilinear_products.h"

namespace freqdg::FREQDG_ISA {
namespace {

struct Plan {
  explicit Plan(const BilinearArgs& args)
      : tiles_a(ceil_div(args.channels_a, kTile)),
        tiles_b(ceil_div(args.channels_b, kTile)),
        features(args.channels_a * args.channels_b),
        operand(args.positions * kTile),
        by_batch(args.classes * features <= args.batch * (args.channels_a + args.channels_b) * args.positions),
        panel(min<Index>(tiles_b, by_batch ? 8 : 4)) {
    constexpr Index kSlabFloats = Index{2} << 20;
    const Index fitting = args.weight ? max<Index>(kSlabFloats / (2 * (panel + 1) * operand), 1) : 1;
    slab = ceil_div(args.batch, ceil_div(args.batch, fitting));
    chunk = min<Index>(slab, args.classes > 16 ? 24 : 12);
  }

  const Index tiles_a, tiles_b, features, operand;
  const bool by_batch;  // reading the weights twice costs less than packing the samples twice
  const Index panel;
  Index slab, chunk;
};

// The part of a [channels_a, channels_b] matrix that one tile covers.
struct Window {
  Window(const BilinearArgs& args, Index tile_a, Index tile_b)
      : offset(tile_a * kTile * args.channels_b + tile_b * kTile),
        stride(args.channels_b),
        rows(min(kTile, args.channels_a - tile_a * kTile)),
        columns(min(kTile, args.channels_b - tile_b * kTile)) {}

  template <class T>
  void get(const T* matrix, float scale, float* tile) const {
    for (Index i = 0; i < kTile; ++i) {
      const T* from = matrix + offset + i * stride;
      unroll<kTile / kLanes>([&](auto j) FREQDG_LAMBDA {
        store(tile + i * kTile + j * kLanes, read(from + j * kLanes, i < rows ? columns - j * kLanes : 0) * scale);
      });
    }
  }

  void put(const float* tile, bool accumulate, float* matrix) const {
    for (Index i = 0; i < rows; ++i) {
      for (Index j = 0; j < columns; j += kLanes) {
        float* to = matrix + offset + i * stride + j;
        const Floats value = load(tile + i * kTile + j);
        write(to, accumulate ? value + read(to, columns - j) : value, columns - j);
      }
    }
  }

  const Index offset, stride, rows, columns;
};

class Worker {
 public:
  static Index scratch_size(const BilinearArgs& args, const Plan& plan) {
    const Index copies = args.grad ? 2 : 1;
    return copies * (plan.slab * (plan.panel + 1) * plan.operand + args.classes * kTileStride) +
           (plan.chunk + 1) * kTileStride + TileProducts::kScratch;
  }

  Worker(const BilinearArgs& args, const Plan& plan, const Sample* samples, float* scratch)
      : args_(args), plan_(plan), samples_(samples), products_(args, scratch) {
    scratch += TileProducts::kScratch;
    const auto take = [&](Index count) { return (scratch += count) - count; };
    y_ = take(plan.chunk * kTileStride);
    m_ = take(kTileStride);
    weight_ = take(args.classes * kTileStride);
    a_ = take(plan.slab * plan.operand);
    b_ = take(plan.slab * plan.panel * plan.operand);
    if (!args.grad) return;
    weight_grad_ = take(args.classes * kTileStride);
    a_grad_ = take(plan.slab * plan.operand);
    b_grad_ = take(plan.slab * plan.panel * plan.operand);
  }

  // Adds to the unnormalised logits [batch, classes] and to |y|^2 [batch]; pooling stores y in `feature` instead.
  void forward(Range batch, Range tiles_a, Range tiles_b, double* logits, double* squares, float* feature) {
    walk(batch, tiles_a, tiles_b, [&](const Window& window, const Window& next, Range slab, const float* b, float*) {
      for (Index first = slab.begin; first < slab.end; first += plan_.chunk) {
        const Index count = min(plan_.chunk, slab.end - first);
        for (Index i = 0; i < count; ++i) {
          const Index at = (first + i - slab.begin) * plan_.operand;
          products_.ahead.reset();
          expect_operands(a_ + at + plan_.operand, b + at + plan_.operand);
          expect_weights(args_.weight, next, slab, first + i);
          products_.outer(a_ + at, b + at, m_);
          squares[first + i] += signed_root(m_, samples_[first + i].eps, y_ + i * kTileStride);
        }
        if (feature) {
          window.put(y_, false, feature);
        } else {
          add_row_products(count, args_.classes, kTileSize, y_, weight_, kTileStride, logits + first * args_.classes);
        }
      }
    });
  }

  // `scaled_grad` is the logits' gradient over |y|. `weight_grad` receives this range of samples' part.
  void backward(Range batch, Range tiles_a, Range tiles_b, const float* scaled_grad, float* weight_grad) {
    const Index classes = args_.classes;
    walk(batch, tiles_a, tiles_b,
         [&](const Window& window, const Window& next, Range slab, const float* b, float* b_grad) {
           for (Index first = slab.begin; first < slab.end; first += plan_.chunk) {
             const Index count = min(plan_.chunk, slab.end - first);
             const float* g = scaled_grad + first * classes;
             if (!args_.weight) {
               with_type(args_.dtype, [&](auto type) {
                 const auto* grad = static_cast<const decltype(type)*>(args_.grad) + first * plan_.features;
                 window.get(grad, args_.inverse_norm[first], y_);
               });
             } else if (input_grads()) {
               gemm<float>(count, kTileSize, classes, {g, classes, 1}, weight_, kTileStride, y_, kTileStride);
             }
             for (Index i = 0; i < count; ++i) {
               const Index at = (first + i - slab.begin) * plan_.operand;
               products_.ahead.reset();
               if (input_grads()) expect_operands(b_grad + at, a_grad_ + at);
               expect_operands(a_ + at + plan_.operand, b + at + plan_.operand);
               expect_weights(input_grads() ? args_.weight : nullptr, next, slab, first + i);
               expect_weights(weight_grad, window, slab, first + i);
               sample_backward(samples_[first + i], a_ + at, b + at, y_ + i * kTileStride, a_grad_ + at, b_grad + at);
             }
             if (weight_grad) {
               gemm<float>(classes, kTileSize, count, {g, 1, classes}, y_, kTileStride, weight_grad_, kTileStride,
                           first > slab.begin);
             }
           }
           for (Index k = 0; weight_grad && k < classes; ++k) {
             window.put(weight_grad_ + k * kTileStride, slab.begin > batch.begin, weight_grad + k * plan_.features);
           }
         });
  }

 private:
  bool input_grads() const { return args_.a_grad || args_.b_grad; }

  void expect_operands(const float* first, const float* second) {
    products_.ahead.add(first, min<Index>(args_.positions, 128), kTile);
    products_.ahead.add(second, min<Index>(args_.positions, 128), kTile);
  }

  // Each sample of the slab fetches its share of the window, in every class.
  void expect_weights(const float* weights, const Window& window, Range slab, Index sample) {
    const Range rows = share(args_.classes * kTile, slab.size(), sample - slab.begin);
    for (Index row = rows.begin; weights && row < rows.end; row = round_up(row + 1, kTile)) {
      const float* first = weights + row / kTile * plan_.features + window.offset + row % kTile * window.stride;
      products_.ahead.add(first, min(rows.end, round_up(row + 1, kTile)) - row, window.stride);
    }
  }

  void sample_backward(const Sample& sample, const float* a, const float* b, float* y, float* a_grad, float* b_grad) {
    products_.outer(a, b, m_);
    if (!input_grads()) {
      signed_root(m_, sample.eps, y);
      return;
    }
    if (sample.cancels) refine_cancelled(args_.positions, a, b, m_);
    signed_root_backward(sample, m_, y);
    if (args_.b_grad) products_.add_b_grad(a, m_, b_grad);
    if (args_.a_grad) products_.add_a_grad(b, m_, a_grad);
  }

  void pack(const void* data, Index channels, float Sample::* scale, Range slab, Index tile, float* packed,
            float* gradient) const {
    for (Index i = slab.begin; i < slab.end; ++i) {
      pack_channels(args_, data, channels, i, tile, samples_[i].*scale, packed + (i - slab.begin) * plan_.operand);
    }
    if (gradient) clear(gradient, slab.size() * plan_.operand);
  }

  void flush(const float* packed, Index channels, float Sample::* scale, Range slab, Index tile,
             float* gradient) const {
    for (Index i = slab.begin; gradient && i < slab.end; ++i) {
      add_channels(packed + (i - slab.begin) * plan_.operand, args_.positions, channels, i, tile, samples_[i].*scale,
                   gradient);
    }
  }

  // Calls visit(window, the next one, slab, packed b, b's packed gradient) for each tile, with a and the weights packed
  // too.
  template <class Visit>
  void walk(Range batch, Range tiles_a, Range tiles_b, Visit visit) {
    const bool needs_weight = !args_.grad || input_grads();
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
            for (Index k = 0; needs_weight && k < args_.classes; ++k) {
              window.get(args_.weight + k * plan_.features, 1, weight_ + k * kTileStride);
            }
            visit(window, j + 1 < end ? Window(args_, i, j + 1) : Window(args_, i + 1, start), slab, slot(b_, j),
                  slot(b_grad_, j));
          }
          flush(a_grad_, args_.channels_a, &Sample::scale_a, slab, i, args_.a_grad);
        }
        for (Index j = start; j < end; ++j) {
          flush(slot(b_grad_, j), args_.channels_b, &Sample::scale_b, slab, j, args_.b_grad);
        }
      }
    }
  }

  const BilinearArgs& args_;
  const Plan& plan_;
  const Sample* samples_;
  TileProducts products_;
  float *y_, *m_, *weight_, *a_, *b_;
  float *weight_grad_ = nullptr, *a_grad_ = nullptr, *b_grad_ = nullptr;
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

  // Whole samples per task: y waits in cache for its norm.
  void pool() {
    const Index tasks = min(threads_, args_.batch);
    const PerTask<float> features(runtime_, tasks, plan_.features);
    double* squares = allocate<double>(runtime_, args_.batch);
    for_each_sample([&](Index i, Index task) {
      samples_[i] = describe(args_, i);
      squares[i] = 0;
      worker(task).forward({i, i + 1}, {0, plan_.tiles_a}, {0, plan_.tiles_b}, nullptr, squares, features[task]);
      const float scale = args_.inverse_norm[i] = inverse_norm(squares[i]);
      with_type(args_.dtype, [&](auto type) {
        const Index count = plan_.features;
        const float* from = features[task];
        auto* to = static_cast<decltype(type)*>(args_.out) + i * count;
        for (Index j = 0; j < count; j += kLanes) write(to + j, read(from + j, count - j) * scale, count - j);
      });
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
      worker(task).forward(share(args_.batch, parts, task / stripes), {0, plan_.tiles_a},
                           share(plan_.tiles_b, stripes, stripe), sums[stripe], sums[stripe] + count, nullptr);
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
                              share(plan_.tiles_b, stripes, (stripe + phase) % stripes), scaled_grad,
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
