#include "folded_layout.h"

namespace freqdg::FREQDG_ISA {
namespace {

// Frequency (h, w) with w past the half is the conjugate of the mask's (-h, -w). Columns 0 and width / 2 have both.
enum class Side { kDirect, kMirrored, kBoth };

// body(h, w, its side, float offset of its real part in the packed line). The imaginary part is kLanes further on.
template <class F>
FREQDG_INLINE void for_each_entry(const FoldedLayout& layout, Index line, F body) {
  const Index folds = layout.folds, *position = layout.fold_plan.position;
  for (Index row = 0, rows = layout.rows(line); row < rows; ++row) {
    const Index h = layout.frequency(line, row);
    for (Index fold = 0; fold < folds; ++fold) {
      const Index at = row * folds + position[fold], v = at % kBlock, first = 2 * kLanes * (at - v) + lane_of(v, 0);
      unroll<kLanes>([&](auto j) FREQDG_LAMBDA {
        const Side side = fold == 0 && j % (kLanes / 2) == 0 ? Side::kBoth
                          : j < kLanes / 2                   ? Side::kDirect
                                                             : Side::kMirrored;
        body(h, fold + folds * j, side, first + 2 * kLanes * (j / kQuads) + lane_of(0, j));
      });
    }
  }
}

}  // namespace

// Narrow planes are faster through square transposes.
bool FoldedLayout::suits(const FilterArgs& args) {
  const bool codelets_only = with_codelet(args.height_plan->stages[0].radix, [](auto) {});  // large primes come first
  return args.channels == 1 && args.width % (2 * kLanes) == 0 && codelets_only && args.width >= 192;
}

void pack_mask_line(const FoldedLayout& layout, Index unit, Index line, float scale, Complex* packed) {
  const Index height = layout.args.height, width = layout.args.width, row_size = width + 2;
  const float* mask = layout.args.mask + unit * height * row_size;
  float* to = reinterpret_cast<float*>(packed);
  clear(packed + round_up(layout.rows(line) * layout.folds, kBlock) - kBlock, kBlock);
  for_each_entry(layout, line, [=](Index h, Index w, Side side, Index at) FREQDG_LAMBDA {
    const float *direct = mask + h * row_size, *mirrored = mask + mirror(h, height) * row_size;
    if (side == Side::kDirect) {
      to[at] = direct[2 * w] * scale, to[at + kLanes] = direct[2 * w + 1] * scale;
    } else if (side == Side::kMirrored) {
      to[at] = mirrored[2 * (width - w)] * scale, to[at + kLanes] = mirrored[2 * (width - w) + 1] * -scale;
    } else {
      to[at] = direct[2 * w] * scale * 0.5f + mirrored[2 * w] * scale * 0.5f;
      to[at + kLanes] = direct[2 * w + 1] * scale * 0.5f - mirrored[2 * w + 1] * scale * 0.5f;
    }
  });
}

// An entry of the mask that stands for two frequencies counts twice.
void unpack_mask_grad_line(const FoldedLayout& layout, Index unit, Index line, const Complex* packed) {
  const Index height = layout.args.height, width = layout.args.width, row_size = width + 2;
  float* gradient = layout.args.mask_grad + unit * height * row_size;
  const float* from = reinterpret_cast<const float*>(packed);
  for_each_entry(layout, line, [=](Index h, Index w, Side side, Index at) FREQDG_LAMBDA {
    float *direct = gradient + h * row_size, *mirrored = gradient + mirror(h, height) * row_size;
    const float re = from[at], im = from[at + kLanes];
    if (side == Side::kDirect) {
      direct[2 * w] = 2 * re, direct[2 * w + 1] = 2 * im;
    } else if (side == Side::kMirrored) {
      mirrored[2 * (width - w)] = 2 * re, mirrored[2 * (width - w) + 1] = -2 * im;
    } else {
      direct[2 * w] = mirrored[2 * w] = re;
      direct[2 * w + 1] = im, mirrored[2 * w + 1] = -im;
    }
  });
}

}  // namespace freqdg::FREQDG_ISA
