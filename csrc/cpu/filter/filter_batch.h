// What the filter's layouts share: splitting the batch, packing the mask, and summing the mask's gradient.
//
// A layout has `batch` samples of `units` spectra, each of `lines` x `line_size` = `size` vectors, and its own
// overloads of pack_mask_line and unpack_mask_grad_line.
#pragma once

#include "fft/fft.h"
#include "filter/filter_layout.h"
#include "support/convert.h"
#include "support/parallel.h"

namespace freqdg::FREQDG_ISA {

template <class Layout>
struct FilterTask {
  // body(the line of the mask times mask_scale, the line of its gradient's sums), each null if it has no use.
  // A line is packed as its first sample needs it, and if no other task has a sum for it, unpacked after its last.
  template <class F>
  FREQDG_INLINE void with_line(Index member, Index sample, Index unit, Index line, F body) const {
    const bool lone = layout.batch == 1;  // then one line's memory serves them all
    const Index at = lone ? 0 : unit * layout.size + line * layout.line_size;
    Complex* mask = layout.args.out ? masks[lone ? member : part] + at : nullptr;
    Complex* sum = layout.args.mask_grad ? sums[lone ? member : part] + at : nullptr;
    if (mask && sample == samples.begin) pack_mask_line(layout, unit, line, static_cast<float>(mask_scale), mask);
    if (sum && sample == samples.begin) clear(sum, layout.line_size);
    body(mask, sum);
    if (sum && samples.size() == layout.batch && sample + 1 == samples.end) {
      unpack_mask_grad_line(layout, unit, line, sum);
    }
  }

  // For a layout whose lines are transformed whole. `x` is null unless the mask needs a gradient.
  void filter(Index member, Index sample, Index unit, Index line, Complex* values, Complex* x, Floats weight,
              Complex* spare) const {
    const FftPlan& plan = *layout.args.width_plan;
    with_line(member, sample, unit, line, [&](const Complex* mask, Complex* sum) {
      layout.args.grad ? filter_line_backward(plan, values, x, mask, sum, weight, spare)
                       : filter_line(plan, values, mask, spare);
    });
  }

  const Layout& layout;
  const PerTask<Complex>&masks, &sums;
  double mask_scale;
  Team team;
  Index part;  // of the batch
  Range samples, units;
};

// The largest magnitudes among `count` numbers.
template <class T>
Ints magnitudes(const Team& team, const PerTask<std::int32_t>& tops, const T* data, Index count) {
  return team_maximum(team, tops, [&](Index part, Index) {
    const Range vectors = share(ceil_div(count, kLanes), team.size, part);
    Ints top{};
    for (Index i = vectors.begin * kLanes; i < vectors.end * kLanes; i += kLanes) {
      top = larger_magnitude(top, read(data + i, count - i));
    }
    return top;
  });
}

inline float mask_scale(const FilterArgs& args, Runtime& runtime) {
  const Index count = args.groups * args.height * (args.width / 2 + 1) * args.channels * 2;
  const Team team{runtime, 0, useful_threads(runtime, 4.0 * count)};
  return safe_scale(magnitudes(team, PerTask<std::int32_t>(runtime, team.size, kLanes), args.mask, count));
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

// prepare(number of tasks, number of members in all) allocates their memory and returns what runs one FilterTask.
template <class Layout, class Prepare>
void filter_batch(const Layout& layout, Runtime& runtime, Prepare prepare) {
  const FilterArgs& args = layout.args;
  const double plane = 40.0 * args.depth * args.height * args.width;
  const Index threads = useful_threads(runtime, plane * args.batch * (args.groups / args.depth) * args.channels);
  // Each part of the batch has its own sum for the mask's gradient, and its own packed mask: packing costs less than
  // fetching the result from another core. Sharing out the units instead saves both.
  const bool by_units = layout.batch <= layout.most_samples_by_units && !leaves_idle(layout.units, threads);
  Index batch_parts = by_units ? 1 : min(layout.batch, threads), unit_parts = min(layout.units, threads / batch_parts);
  const Index busiest = ceil_div(layout.batch, batch_parts) * ceil_div(layout.units, unit_parts);
  Index team = 1;
  if (layout.takes_teams && 5 * layout.batch * layout.units < 4 * busiest * threads &&
      useful_threads(runtime, plane / 2) * busiest > layout.batch * layout.units) {
    team = useful_threads(runtime, plane / 2), batch_parts = unit_parts = 1;
  }
  const Index tasks = batch_parts * unit_parts, copies = layout.batch == 1 ? tasks * team : batch_parts;
  const Index size = layout.batch == 1 ? layout.line_size : layout.units * layout.size;
  const auto work = prepare(tasks, tasks * team);
  const PerTask<Complex> masks(runtime, copies, args.out ? size : 0), sums(runtime, copies, args.mask_grad ? size : 0);
  const float scale = args.out ? mask_scale(args, runtime) : 1;

  parallel(runtime, tasks, [&](Index task) {
    const Index part = task / unit_parts;
    work(FilterTask<Layout>{layout,
                            masks,
                            sums,
                            scale,
                            {runtime, task, team},
                            part,
                            share(layout.batch, batch_parts, part),
                            share(layout.units, unit_parts, task % unit_parts)});
  });
  if (args.mask_grad && batch_parts > 1) sum_mask_grad(layout, runtime, threads, sums, batch_parts);
}

}  // namespace freqdg::FREQDG_ISA
