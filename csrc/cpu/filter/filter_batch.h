// What the filter's two layouts share: packing the mask, splitting the batch, and summing the mask's gradient.
//
// A layout has `units` spectra to a sample, each of `lines` x `line_size` = `size` vectors, and its own overloads of
// pack_mask_line and unpack_mask_grad_line.
#pragma once

#include "filter/filter_layout.h"
#include "support/convert.h"
#include "support/parallel.h"

namespace freqdg::FREQDG_ISA {

struct FilterTask {
  Index index;
  Range samples, units;
  const Complex* mask;  // packed, times mask_scale
  double mask_scale;
  Complex* sum;  // for the mask's gradient, packed likewise
};

inline float mask_scale(const FilterArgs& args) {
  const Index count = args.groups * args.height * (args.width / 2 + 1) * args.channels * 2;
  Ints top{};
  for (Index i = 0; i < count; i += kLanes) top = larger_magnitude(top, read(args.mask + i, count - i));
  return safe_scale(top);
}

template <class Layout>
void sum_mask_grad(const Layout& layout, const Runtime& runtime, Index threads, const PerTask<Complex>& sums,
                   Index parts) {
  const Index length = layout.line_size;
  parallel(runtime, threads, [&](Index task) {
    const Range lines = share(layout.units * layout.lines, threads, task);
    for (Index i = lines.begin; i < lines.end; ++i) {
      Complex* total = sums[0] + i * length;
      for (Index part = 1; part < parts; ++part) {
        for (Index w = 0; w < length; ++w) total[w] = total[w] + sums[part][i * length + w];
      }
      unpack_mask_grad_line(layout, i / layout.lines, i % layout.lines, total);
    }
  });
}

// prepare(number of tasks) allocates their memory and returns what runs one FilterTask.
template <class Layout, class Prepare>
void filter_batch(const Layout& layout, Runtime& runtime, Prepare prepare) {
  const FilterArgs& args = layout.args;
  const Index threads =
      useful_threads(runtime, 40.0 * args.batch * args.groups * args.height * args.width * args.channels);
  // Tasks take whole samples where they can. Each batch part has its own sum for the mask's gradient, and its own
  // packed mask: packing costs less than fetching the result from another core.
  const Index batch_parts = min(args.batch, threads), unit_parts = min(layout.units, threads / batch_parts);
  const auto work = prepare(batch_parts * unit_parts);
  const PerTask<Complex> masks(runtime, batch_parts, args.out ? layout.units * layout.size : 0);
  const PerTask<Complex> sums(runtime, batch_parts, args.mask_grad ? layout.units * layout.size : 0);
  const float scale = args.out ? mask_scale(args) : 1;

  parallel(runtime, batch_parts * unit_parts, [&](Index task) {
    const Range units = share(layout.units, unit_parts, task % unit_parts);
    Complex *mask = masks[task / unit_parts], *sum = sums[task / unit_parts];
    for (Index i = units.begin * layout.lines; args.out && i < units.end * layout.lines; ++i) {
      pack_mask_line(layout, i / layout.lines, i % layout.lines, scale, mask + i * layout.line_size);
    }
    if (args.mask_grad) clear(sum + units.begin * layout.size, units.size() * layout.size);
    work(FilterTask{task, share(args.batch, batch_parts, task / unit_parts), units, mask, scale, sum});
  });
  if (args.mask_grad) sum_mask_grad(layout, runtime, threads, sums, batch_parts);
}

}  // namespace freqdg::FREQDG_ISA
