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

// Where row h, or -h, of a group's mask starts. In a volume, row -h is that of the mirrored plane.
Index row_offset(const FilterArgs& args, Index group, Index h, bool mirrored) {
  if (mirrored && args.depth > 1) group += mirror(group % args.depth, args.depth) - group % args.depth;
  return 2 * (group * args.height + (mirrored ? mirror(h, args.height) : h)) * (args.width / 2 + 1) * args.channels;
}

// The same for a grid's unit.
Index row_offset(const FilterLayout& layout, Index unit, Index h, bool mirrored) {
  return row_offset(layout.args, unit / layout.units_per_group, h, mirrored) + 2 * layout.first_channel(unit);
}

// Whether the line of height frequency h gives the gradient of row -h too. If that is row h, it has a line of its own.
bool gives_mirror(const FilterArgs& args, Index h) { return h != mirror(h, args.height); }

// For a line whose lanes are whole rows of masks: row(lane, mirrored).
template <class F>
void pack_rows(const FilterArgs& args, float scale, Complex* packed, F row) {
  const float* rows[2][kLanes];
  for (int i = 0; i < 2 * kLanes; ++i) rows[i / kLanes][i % kLanes] = row(i % kLanes, i / kLanes);
  for (Index w = 0; w <= args.width / 2; w += kLanes / 2) {
    const Index columns = min<Index>(args.width / 2 + 1 - w, kLanes / 2);
    Floats block[2][kLanes];
    for (int mirrored = 0; mirrored < 2; ++mirrored) {
      for (int lane = 0; lane < kLanes; ++lane) {
        block[mirrored][lane] = read(rows[mirrored][lane] + 2 * w, 2 * columns) * scale;
      }
      transpose(block[mirrored]);
    }
    for (Index j = 0; j < columns; ++j) {
      pack_column(args, w + j, {block[0][2 * j], block[0][2 * j + 1]}, {block[1][2 * j], block[1][2 * j + 1]}, packed);
    }
  }
}

// put(a vector for each lane, where in its row it goes, how much of the row is left)
template <class F>
void unpack_rows(const FilterArgs& args, bool mirrored, const Complex* packed, F put) {
  for (Index w = 0; w <= args.width / 2; w += kLanes / 2) {
    Floats block[kLanes];
    for (int j = 0; j < kLanes / 2; ++j) {
      const Complex value = unpack_column(args, min(w + j, args.width / 2), mirrored, packed);
      block[2 * j] = value.re;
      block[2 * j + 1] = value.im;
    }
    transpose(block);
    put(block, 2 * w, 2 * (args.width / 2 + 1 - w));
  }
}

}  // namespace

void pack_mask_line(const FilterLayout& layout, Index unit, Index line, float scale, Complex* packed) {
  const FilterArgs& args = layout.args;
  if (layout.grid) {
    const Index floats = 2 * (args.channels - layout.first_channel(unit));
    const float* direct = args.mask + row_offset(layout, unit, line, false);
    const float* mirrored = args.mask + row_offset(layout, unit, line, true);
    const auto entry = [&](const float* row, Index w) FREQDG_LAMBDA {
      const float* from = row + 2 * w * args.channels;
      Complex value{read(from, floats), read(from + kLanes, floats - kLanes)};
      deinterleave(value.re, value.im, kEachLane);
      return value * scale;
    };
    for (Index w = 0; w < layout.half_width; ++w) {
      pack_column(args, w, entry(direct, w), entry(mirrored, w), packed);
    }
    return;
  }
  pack_rows(args, scale, packed, [&](int lane, bool mirrored) {
    return args.mask + row_offset(args, unit, min(line * kLanes + lane, layout.half_height - 1), mirrored);
  });
}

void pack_mask_line(const MapLayout& layout, Index unit, Index line, float scale, Complex* packed) {
  pack_rows(layout.args, scale, packed, [&](int lane, bool mirrored) {
    const Index group = layout.across_samples ? unit : min(unit * kLanes + lane, layout.args.groups - 1);
    return layout.args.mask + row_offset(layout.args, group, line, mirrored);
  });
}

void unpack_mask_grad_line(const FilterLayout& layout, Index unit, Index line, const Complex* packed) {
  const FilterArgs& args = layout.args;
  for (int mirrored = 0; mirrored < 2; ++mirrored) {
    if (layout.grid) {
      if (mirrored && !gives_mirror(args, line)) break;
      const Index floats = 2 * (args.channels - layout.first_channel(unit));
      float* row = args.mask_grad + row_offset(layout, unit, line, mirrored);
      for (Index w = 0; w < layout.half_width; ++w) {
        Complex value = unpack_column(args, w, mirrored, packed);
        interleave(value.re, value.im, kEachLane);
        float* to = row + 2 * w * args.channels;
        write(to, value.re, floats);
        write(to + kLanes, value.im, floats - kLanes);
      }
      continue;
    }
    unpack_rows(args, mirrored, packed, [&](const Floats* block, Index at, Index count) {
      for (Index lane = 0, h = line * kLanes; lane < kLanes && h < layout.half_height; ++lane, ++h) {
        if (mirrored && !gives_mirror(args, h)) continue;
        write(args.mask_grad + row_offset(args, unit, h, mirrored) + at, block[lane], count);
      }
    });
  }
}

void unpack_mask_grad_line(const MapLayout& layout, Index unit, Index line, const Complex* packed) {
  const FilterArgs& args = layout.args;
  for (int mirrored = 0; mirrored < 1 + gives_mirror(args, line); ++mirrored) {
    unpack_rows(args, mirrored, packed, [&](const Floats* block, Index at, Index count) {
      if (layout.across_samples) {
        Floats total{};
        for (int lane = 0; lane < kLanes; ++lane) total += block[lane];
        return write(args.mask_grad + row_offset(args, unit, line, mirrored) + at, total, count);
      }
      for (Index lane = 0; lane < layout.lanes(0, unit); ++lane) {
        write(args.mask_grad + row_offset(args, unit * kLanes + lane, line, mirrored) + at, block[lane], count);
      }
    });
  }
}

}  // namespace freqdg::FREQDG_ISA
