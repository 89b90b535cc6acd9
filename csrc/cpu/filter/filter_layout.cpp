#include "filter/filter_layout.h"

#include "support/convert.h"

namespace freqdg::FREQDG_ISA {
namespace {

// Frequency (h, w) with w past the half is the conjugate of (-h, -w). So one line needs the mask's rows h,
// `direct`, and -h, `mirrored`; column w of those two yields frequencies w and -w.
FREQDG_INLINE void pack_column(const FilterArgs& args, Index w, Complex direct, Complex mirrored, Complex* packed) {
  const Index* position = args.width_plan->position;
  if (w == mirror(w, args.width)) {
    packed[position[w]] = direct * 0.5f + conjugate(mirrored) * 0.5f;
  } else {
    packed[position[w]] = direct;
    packed[position[args.width - w]] = conjugate(mirrored);
  }
}

// The gradient in column w of the rows h or -h. A column that stands for two frequencies counts twice.
FREQDG_INLINE Complex unpack_column(const FilterArgs& args, Index w, bool mirrored, const Complex* packed) {
  const Index other = mirror(w, args.width);
  const Complex value = packed[args.width_plan->position[mirrored ? other : w]] * (w == other ? 1.0f : 2.0f);
  return mirrored ? conjugate(value) : value;
}

}  // namespace

void pack_mask_line(const FilterLayout& layout, Index unit, Index line, float scale, Complex* packed) {
  const FilterArgs& args = layout.args;
  const float* mask = args.mask + 2 * layout.offset(unit, args.height * layout.half_width);
  if (layout.grid) {
    const Index floats = 2 * (args.channels - layout.first_channel(unit));
    const auto entry = [&](Index h, Index w) FREQDG_LAMBDA {
      const float* from = mask + 2 * (h * layout.half_width + w) * args.channels;
      Complex value{read(from, floats), read(from + kLanes, floats - kLanes)};
      deinterleave(value.re, value.im, kEachLane);
      return value * scale;
    };
    for (Index w = 0; w < layout.half_width; ++w) {
      pack_column(args, w, entry(line, w), entry(mirror(line, args.height), w), packed);
    }
    return;
  }
  for (Index w = 0; w < layout.half_width; w += kLanes / 2) {
    const Index columns = min<Index>(layout.half_width - w, kLanes / 2);
    Floats block[2][kLanes];
    for (int mirrored = 0; mirrored < 2; ++mirrored) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const Index h = min(line * kLanes + lane, layout.half_height - 1);
        const Index row = mirrored ? mirror(h, args.height) : h;
        block[mirrored][lane] = read(mask + 2 * (row * layout.half_width + w), 2 * columns) * scale;
      }
      transpose(block[mirrored]);
    }
    for (Index j = 0; j < columns; ++j) {
      pack_column(args, w + j, {block[0][2 * j], block[0][2 * j + 1]}, {block[1][2 * j], block[1][2 * j + 1]}, packed);
    }
  }
}

void unpack_mask_grad_line(const FilterLayout& layout, Index unit, Index line, const Complex* packed) {
  const FilterArgs& args = layout.args;
  float* gradient = args.mask_grad + 2 * layout.offset(unit, args.height * layout.half_width);
  for (int mirrored = 0; mirrored < 2; ++mirrored) {
    if (layout.grid) {
      const Index floats = 2 * (args.channels - layout.first_channel(unit));
      const Index row = mirrored ? mirror(line, args.height) : line;
      for (Index w = 0; w < layout.half_width; ++w) {
        Complex value = unpack_column(args, w, mirrored, packed);
        interleave(value.re, value.im, kEachLane);
        float* to = gradient + 2 * (row * layout.half_width + w) * args.channels;
        write(to, value.re, floats);
        write(to + kLanes, value.im, floats - kLanes);
      }
      continue;
    }
    for (Index w = 0; w < layout.half_width; w += kLanes / 2) {
      Floats block[kLanes];
      for (int j = 0; j < kLanes / 2; ++j) {
        const Complex value = unpack_column(args, min(w + j, layout.half_width - 1), mirrored, packed);
        block[2 * j] = value.re;
        block[2 * j + 1] = value.im;
      }
      transpose(block);
      for (Index lane = 0, h = line * kLanes; lane < kLanes && h < layout.half_height; ++lane, ++h) {
        const Index row = mirrored ? mirror(h, args.height) : h;
        write(gradient + 2 * (row * layout.half_width + w), block[lane], 2 * (layout.half_width - w));
      }
    }
  }
}

}  // namespace freqdg::FREQDG_ISA
