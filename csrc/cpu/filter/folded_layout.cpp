#include "filter/folded_layout.h"

namespace freqdg::FREQDG_ISA {
namespace {

constexpr int kHalf = kLanes / 2;  // the complex numbers in one vector of the user's mask
constexpr int kNyquistLane = lane_with(kHalf);
constexpr Index kNarrowest = 128;
static_assert(kNarrowest / kLanes >= kHalf, "for_each_square needs at least kHalf folds");

template <int... I>
FREQDG_INLINE Floats reversed_conjugates(Floats x, std::integer_sequence<int, I...>) {
  return FREQDG_SHUFFLE(x, x, (kLanes - 2 - I / 2 * 2 + I % 2)) * Floats{(I % 2 ? -1.0f : 1.0f)...};
}

// The mask's rows h and -h. Frequency (h, w) with w past the half is the conjugate of (-h, -w), and columns 0 and
// width / 2 are in both rows.
template <class Float>
struct MaskRows {
  MaskRows(const FoldedLayout& layout, Float* mask, Index unit, Index h)
      : width(layout.args.width),
        direct(mask + (unit * layout.args.height + h) * (width + 2)),
        mirrored(direct + (mirror(h, layout.args.height) - h) * (width + 2)) {}

  // The kHalf frequencies from w on, which must all lie on one side of the half.
  template <bool Past>
  FREQDG_INLINE Floats get(Index w) const {
    return Past ? reversed_conjugates(load(mirrored + 2 * (width - w - kHalf + 1)), kEachLane) : load(direct + 2 * w);
  }
  template <bool Past>
  FREQDG_INLINE void put(Index w, Floats x) const {
    Past ? store(mirrored + 2 * (width - w - kHalf + 1), reversed_conjugates(x, kEachLane)) : store(direct + 2 * w, x);
  }

  const Index width;
  Float *const direct, *const mirrored;
};

// body(the first of kHalf folds). The last call may repeat some.
template <class F>
FREQDG_INLINE void for_each_square(Index folds, F body) {
  for (Index fold = 0; fold < folds; fold += kHalf) body(min(fold, folds - kHalf));
}

template <class F>
FREQDG_INLINE void for_each_block(Complex* packed, Index count, F change) {
  for (Index i = 0; i < count; i += kBlock) {
    Block x;
    gather(x, packed + i, 1);
    change(x);
    scatter(x, packed + i, 1);
  }
}

}  // namespace

bool FoldedLayout::suits(const FilterArgs& args) {
  const bool codelets_only = with_codelet(args.height_plan->stages[0].radix, [](auto) {});  // large primes come first
  return args.channels == 1 && args.width % (2 * kLanes) == 0 && codelets_only && args.width >= kNarrowest;
}

void pack_mask_line(const FoldedLayout& layout, Index unit, Index line, float scale, Complex* packed) {
  const Index folds = layout.folds, rows = layout.rows(line), *position = layout.fold_plan.position;
  clear(packed + round_up(rows * folds, kBlock) - kBlock, kBlock);
  for (Index row = 0; row < rows; ++row) {
    const MaskRows mask(layout, layout.args.mask, unit, layout.frequency(line, row));
    Complex* to = packed + row * folds;
    for_each_square(folds, [&](Index fold) FREQDG_LAMBDA {
      Floats square[kLanes];
      unroll<kLanes>([&](auto j) FREQDG_LAMBDA { square[lane_with(j)] = mask.get<(j >= kHalf)>(fold + folds * j); });
      transpose(square);
      unroll<kHalf>([&](auto i) FREQDG_LAMBDA {
        to[position[fold + i]].re = square[2 * i] * scale;
        to[position[fold + i]].im = square[2 * i + 1] * scale;
      });
    });
    const auto average = [&](Index at, int lane) {
      to->re[lane] = mask.direct[at] * scale * 0.5f + mask.mirrored[at] * scale * 0.5f;
      to->im[lane] = mask.direct[at + 1] * scale * 0.5f - mask.mirrored[at + 1] * scale * 0.5f;
    };
    average(0, 0), average(mask.width, kNyquistLane);
  }
  for_each_block(packed, rows * folds, [](Block& x) FREQDG_LAMBDA { trade_quads(x), trade_inside_quads(x); });
}

// An entry of the mask that stands for two frequencies counts twice.
void unpack_mask_grad_line(const FoldedLayout& layout, Index unit, Index line, Complex* packed) {
  const Index folds = layout.folds, rows = layout.rows(line), *position = layout.fold_plan.position;
  for_each_block(packed, rows * folds, [](Block& x) FREQDG_LAMBDA { trade_inside_quads(x), trade_quads(x); });
  for (Index row = 0; row < rows; ++row) {
    const MaskRows gradient(layout, layout.args.mask_grad, unit, layout.frequency(line, row));
    const Complex* from = packed + row * folds;
    for_each_square(folds, [&](Index fold) FREQDG_LAMBDA {
      Floats square[kLanes];
      unroll<kHalf>([&](auto i) FREQDG_LAMBDA {
        square[2 * i] = from[position[fold + i]].re * 2;
        square[2 * i + 1] = from[position[fold + i]].im * 2;
      });
      transpose(square);
      unroll<kLanes>([&](auto j) FREQDG_LAMBDA { gradient.put<(j >= kHalf)>(fold + folds * j, square[lane_with(j)]); });
    });
    const auto count_once = [&](Index at, int lane) {
      gradient.direct[at] = gradient.mirrored[at] = from->re[lane];
      gradient.direct[at + 1] = from->im[lane], gradient.mirrored[at + 1] = -from->im[lane];
    };
    count_once(0, 0), count_once(gradient.width, kNyquistLane);
  }
}

}  // namespace freqdg::FREQDG_ISA
