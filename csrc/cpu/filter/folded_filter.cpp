// The fused filter on folded planes (see folded_layout.h). A line's rows cross the width a few at a time, in the
// first-level cache.
#include "fft/fft.h"
#include "filter/filter_batch.h"
#include "filter/folded_height.h"

namespace freqdg::FREQDG_ISA {
namespace {

constexpr Index kGroupBytes = 8 << 10;

// array[i], fetching a page ahead: a large plane's mask comes from memory.
template <class C>
FREQDG_INLINE C& streamed(C* array, Index i) {
  const Floats* later = reinterpret_cast<const Floats*>(array + i) + 4096 / kVectorBytes;
  __builtin_prefetch(later);
  if constexpr (sizeof(C) > 64) __builtin_prefetch(later + 1);
  return array[i];
}

// The width's transform, for a group of rows whose folds fill whole blocks.
class WidthPass {
 public:
  WidthPass(const FoldedLayout& layout, Runtime& runtime)
      : group(round_up(ceil_div(kGroupBytes / sizeof(Complex), layout.folds), layout.folds % kBlock ? 2 : 1)),
        size(group * layout.folds),
        layout_(layout),
        twiddles_(allocate<Complex>(runtime, size)) {
    const float* roots = layout.args.width_plan->roots;
    for (Index f = 0; f < layout.folds; ++f) {
      Complex& twiddle = twiddles_[layout.fold_plan.position[f]];
      for (int lane = 0; lane < kLanes; ++lane) {
        twiddle.re[lane] = roots[2 * f * lane];
        twiddle.im[lane] = roots[2 * f * lane + 1];
      }
    }
    for (Index i = layout.folds; i < size; ++i) twiddles_[i] = twiddles_[i - layout.folds];
  }

  // Leaves twice the transform of a line's `some` rows across their folds. Zeros fill the last block.
  __attribute__((noinline)) void forward(const Complex* rows, Index line, Range some, Complex* folds,
                                         Complex* spare) const {
    Complex* to = folds;
    for (Index row = some.begin; row < some.end; ++row) {
      const Index k = layout_.frequency(line, row);
      const Complex *z = rows + offset(k), *mirrored = rows + offset(mirror(k, layout_.args.height));
      for (const Complex* end = z + layout_.pairs; z < end; to += 2) untangle(*z++, *mirrored++, to, true);
    }
    clear(to, round_up(to - folds, kBlock) - (to - folds));
    fft(layout_.fold_plan, folds, spare, some.size());
  }

  __attribute__((noinline)) void inverse(Complex* folds, Index line, Range some, Complex* rows, Complex* spare) const {
    inverse_fft(layout_.fold_plan, folds, spare, some.size());
    for (Index row = some.begin; row < some.end; ++row) {
      const Index k = layout_.frequency(line, row);
      Complex *z = rows + offset(k), *mirrored = rows + offset(mirror(k, layout_.args.height));
      for (const Complex* end = z + layout_.pairs; z < end; folds += 2) tangle(folds[0], folds[1], *z++, *mirrored++);
    }
  }

  // Finishes the transform of `count` folds, masks them, and starts on the way back.
  __attribute__((noinline)) void filter(Complex* folds, const Complex* mask, Index count) const {
    finish(folds, count, [=](Complex x, Index i) FREQDG_LAMBDA { return x * streamed(mask, i); });
    restart(folds, count);
  }

  // The same for the output's gradient, as in filter_line_backward. A null x_folds or mask skips its part.
  __attribute__((noinline)) void backward(Complex* folds, Complex* x_folds, const Complex* mask, Complex* mask_grad,
                                          float weight, Index count) const {
    if (x_folds) finish(x_folds, count, [=](Complex x, Index) FREQDG_LAMBDA { return x; });
    finish(folds, count, [=](Complex g, Index i) FREQDG_LAMBDA {
      if (x_folds) {
        const Complex product = times_conjugate(g, x_folds[i]);
        Complex& total = streamed(mask_grad, i);
        total.re += product.re * weight;
        total.im += product.im * weight;
      }
      return mask ? times_conjugate(g, streamed(mask, i)) : g;
    });
    if (mask) restart(folds, count);
  }

  const Index group, size;

 private:
  // Finishes the transform of `count` folds, and replaces each vector by use(vector, its index).
  template <class F>
  FREQDG_INLINE void finish(Complex* folds, Index count, F use) const {
    const Complex* twiddles = twiddles_;
    for (Index i = 0; i < count; i += kBlock) {
      Block x;
      unroll<kBlock>([&](auto v) FREQDG_LAMBDA { x[v] = folds[i + v] * twiddles[i + v]; });
      lane_dft(x);
      unroll<kBlock>([&](auto v) FREQDG_LAMBDA { x[v] = use(x[v], i + v); });
      scatter(x, folds + i, 1);
    }
  }

  // A loop of its own: one chain there and back is too long for the processor to overlap with the next.
  __attribute__((noinline)) void restart(Complex* folds, Index count) const {
    const Complex* twiddles = twiddles_;
    for (Index i = 0; i < count; i += kBlock) {
      Block x;
      gather(x, folds + i, 1);
      inverse_lane_dft(x);
      unroll<kBlock>([&](auto v) FREQDG_LAMBDA { x[v] = times_conjugate(x[v], twiddles[i + v]); });
      scatter(x, folds + i, 1);
    }
  }

  Index offset(Index k) const { return layout_.height_plan.position[k] * layout_.pitch; }

  const FoldedLayout& layout_;
  Complex* const twiddles_;
};

// The x parts serve the mask's gradient; the others hold x, or the gradient of the output.
struct Scratch {
  Scratch(const FoldedLayout& layout, const WidthPass& width, Runtime& runtime, Index tasks, Index members)
      : rows(runtime, tasks, layout.args.height * layout.pitch),
        x_rows(runtime, tasks, layout.args.mask_grad ? layout.args.height * layout.pitch : 0),
        folds(runtime, members, 2 * width.size),
        spares(runtime, members, layout.fold_plan.spare),
        tops(runtime, members, kLanes) {}

  PerTask<Complex> rows, x_rows, folds, spares;
  PerTask<std::int32_t> tops;
};

// Everything between the height's first pass and its last, for one line. `mask` or `sum` may be null.
void filter_classes(const FoldedLayout& layout, const WidthPass& width, const Scratch& scratch, Index task,
                    Index member, Index line, const Complex* mask, Complex* sum, float weight) {
  Complex *own = scratch.rows[task], *x_rows = scratch.x_rows[task], *spare = scratch.spares[member];
  Complex *folds = scratch.folds[member], *x_folds = sum ? folds + width.size : nullptr;
  if (sum) transform_classes<false>(layout, line, x_rows);
  transform_classes<false>(layout, line, own);
  const Index rows = layout.rows(line);
  for (Index row = 0, at = 0; row < rows; row += width.group, at += width.size) {
    const Range some{row, min(row + width.group, rows)};
    if (sum) width.forward(x_rows, line, some, x_folds, spare);
    width.forward(own, line, some, folds, spare);
    const Index count = some.size() * layout.folds;
    if (layout.args.grad) {
      width.backward(folds, x_folds, mask ? mask + at : nullptr, sum ? sum + at : nullptr, weight, count);
    } else {
      width.filter(folds, mask + at, count);
    }
    if (mask) width.inverse(folds, line, some, own, spare);
  }
  if (mask) transform_classes<true>(layout, line, own);
}

template <class T>
void filter_planes(const FilterTask<FoldedLayout>& task, const WidthPass& width, const Scratch& scratch) {
  const FoldedLayout& layout = task.layout;
  const FilterArgs& args = layout.args;
  const Team& team = task.team;
  const Index positions = args.height * args.width;
  const T *x = static_cast<const T*>(args.x), *source = args.grad ? static_cast<const T*>(args.grad) : x;
  Complex *rows = scratch.rows[team.first], *x_rows = scratch.x_rows[team.first];
  for (Index unit = task.units.begin; unit < task.units.end; ++unit) {
    for (Index sample = task.samples.begin; sample < task.samples.end; ++sample) {
      const Index offset = sample * args.stride + unit * positions;
      const double x_scale = args.mask_grad ? load_plane(layout, team, scratch.tops, x + offset, x_rows) : 1;
      const double scale = 2.0 * positions * load_plane(layout, team, scratch.tops, source + offset, rows);
      team.run([&](Index part, Index member) {
        for (Index line = part; line < layout.lines; line += team.size) {  // the first and the last may be half lines
          task.with_line(member, sample, unit, line, [&](const Complex* mask, Complex* sum) {
            filter_classes(layout, width, scratch, team.first, member, line, mask, sum, 0.5 / (scale * x_scale));
          });
        }
      });
      if (args.out) store_plane(layout, team, rows, 1 / (scale * task.mask_scale), static_cast<T*>(args.out) + offset);
    }
  }
}

}  // namespace

void folded_filter(const FilterArgs& args, Runtime& runtime) {
  const FoldedLayout layout(args, runtime);
  const WidthPass width(layout, runtime);
  filter_batch(layout, runtime, [&](Index tasks, Index members) {
    return [&, scratch = Scratch(layout, width, runtime, tasks, members)](const FilterTask<FoldedLayout>& task) {
      with_type(args.dtype, [&](auto type) { filter_planes<decltype(type)>(task, width, scratch); });
    };
  });
}

}  // namespace freqdg::FREQDG_ISA
