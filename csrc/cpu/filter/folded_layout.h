// The filter's layout for planes whose width is a whole, even number of vectors: the `folds`.
//
// Lanes stay consecutive columns through the height's transform and the transform across the folds, so memory is
// read and written front to back and no lane is idle. What remains of the width's transform runs across the lanes:
// it is finished in registers, a block of four vectors at a time. Width frequency f + folds * j comes from the
// folds' frequency f and the lanes' frequency j.
//
// The height's first pass, of radix R, sorts its frequencies into classes modulo R. A line is class r together
// with its mirror, R - r. It is finished on its own, while it is in cache, and only class r is kept: its rows'
// folds, end to end, are cut into blocks.
#pragma once

#include "fft/lane_dft.h"

namespace freqdg::FREQDG_ISA {

struct FoldedLayout {
  static bool suits(const FilterArgs& args);

  // With 16 registers, wider butterflies down the height spill more than another pass costs.
  static constexpr Index kWidest = kLanes == 16 ? kWidestCodelet : 8;

  FoldedLayout(const FilterArgs& args, Runtime& runtime)
      : args(args),
        height_plan(runtime.plan(args.height, kWidest)),
        fold_plan(runtime.plan(args.width / kLanes)),
        first(height_plan.stages[0]),
        folds(args.width / kLanes),
        pairs(folds / 2),
        pitch(pairs | 1),
        batch(args.batch),
        units(args.groups),
        lines(first.radix / 2 + 1),
        line_size(round_up(first.span * folds, kBlock)),
        size(lines * line_size) {}

  // A class that is its own mirror keeps half of its rows.
  Index rows(Index line) const {
    return line == mirror(line, first.radix) ? (args.height / 2 - line) / first.radix + 1 : first.span;
  }
  Index frequency(Index line, Index row) const { return line + row * first.radix; }

  const FilterArgs& args;
  const FftPlan &height_plan, &fold_plan;
  const FftStage& first;
  // Down the height, two folds are one complex vector. An odd pitch spreads a butterfly's rows over the cache's sets.
  const Index folds, pairs, pitch;
  static constexpr Index most_samples_by_units = INT64_MAX;
  static constexpr bool takes_teams = true;
  const Index batch, units, lines, line_size, size;
};

void pack_mask_line(const FoldedLayout& layout, Index unit, Index line, float scale, Complex* packed);
void unpack_mask_grad_line(const FoldedLayout& layout, Index unit, Index line, Complex* packed);  // clobbers it

void folded_filter(const FilterArgs& args, Runtime& runtime);

}  // namespace freqdg::FREQDG_ISA
