// How the filter lays a half spectrum out across lanes, and the mask's way into and out of that layout.
//
// The kernel halves the height axis, where the user's mask halves the width axis: transforming down the
// columns first needs no transpose of the input. A spectrum is `lines` lines of `width` vectors, and
//   in a grid  (channels > 1), a line is one height frequency and lanes are channels;
//   in a plane (channels = 1), lanes are consecutive height frequencies.
// A unit is what one spectrum covers: a plane, or one vector of a grid's channels.
#pragma once

#include "shared/codelets.h"

namespace freqdg::FREQDG_ISA {

struct FilterLayout {
  explicit FilterLayout(const FilterArgs& args)
      : args(args),
        grid(args.channels > 1),
        takes_teams(!grid),
        batch(args.batch),
        half_height(args.height / 2 + 1),
        half_width(args.width / 2 + 1),
        lines(grid ? half_height : ceil_div(half_height, kLanes)),
        line_size(args.width),
        size(lines * line_size),
        units_per_group(ceil_div(args.channels, kLanes)),
        units(args.groups * units_per_group) {}

  Index first_channel(Index unit) const { return unit % units_per_group * kLanes; }

  // Where the unit starts, in elements, in an array whose groups hold `positions` x channels.
  Index offset(Index unit, Index positions) const {
    return unit / units_per_group * positions * args.channels + first_channel(unit);
  }

  const FilterArgs& args;
  static constexpr Index most_samples_by_units = 8;  // beyond that, whole rows are worth more than packing once
  const bool grid, takes_teams;
  const Index batch, half_height, half_width, lines, line_size, size, units_per_group, units;
};

// Data within this many powers of two of 1 cannot overflow or underflow in a transform, nor in a product of two
// spectra.
constexpr int kSafeExponent = 30;

// Whether a sum of `count` squares shows that safe_scale would return 1.
inline bool surely_safe(float squares, Index count) {
  constexpr float kLargest = 1ll << 2 * (kSafeExponent - 1);
  return squares > 4 / kLargest * count && squares < kLargest;
}

// Whether safe_scale would return 1 for each lane alone.
FREQDG_INLINE bool all_safe(Ints magnitudes) {
  const Ints exponents = magnitudes >> 23;
  return !top_exponent((magnitudes != 0) & ((exponents <= 127 - kSafeExponent) | (exponents >= 127 + kSafeExponent)) &
                       1 << 23);
}

// Tiny data is raised only to the edge of that range. The factor that undoes the scale also divides by the plane's
// size, and must stay a normal number.
inline float safe_scale(Ints magnitudes) {
  const int exponent = top_exponent(magnitudes);
  if (exponent == 255 || (exponent > 127 - kSafeExponent && exponent < 127 + kSafeExponent)) return 1;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (magnitudes[lane] != 0) return normaliser(exponent < 127 ? exponent + kSafeExponent - 1 : exponent);
  }
  return 1;
}

// transform(scale) returns the largest magnitudes that it read. Returns the scale of its last call.
template <class F>
float in_safe_range(F transform) {
  const float scale = safe_scale(transform(1.0f));
  if (scale != 1) transform(scale);
  return scale;
}

// Small planes, a vector of them at a time: transposed into a tile, they are one unit of a grid. The lanes are
// consecutive groups or, where that fills more of them, consecutive samples.
struct MapLayout {
  static bool suits(const FilterArgs& args);
  explicit MapLayout(const FilterArgs& args);

  Index lanes(Index sample, Index unit) const {
    return min<Index>(across_samples ? args.batch - sample * kLanes : args.groups - unit * kLanes, kLanes);
  }
  Index offset(Index sample, Index unit) const {
    return across_samples ? sample * kLanes * args.stride + unit * positions
                          : sample * args.stride + unit * kLanes * positions;
  }

  static constexpr Index most_samples_by_units = INT64_MAX;
  static constexpr bool takes_teams = false;
  const FilterArgs& args;
  const bool across_samples;
  const Index positions, lane_stride, batch, units, lines, line_size, size;
};

void filter_maps(const FilterArgs& args, Runtime& runtime);
void filter_volumes(const FilterArgs& args, Runtime& runtime);

// Packs one line of a unit's mask, times `scale`, with its DC and Nyquist columns made Hermitian.
void pack_mask_line(const FilterLayout& layout, Index unit, Index line, float scale, Complex* packed);
void pack_mask_line(const MapLayout& layout, Index unit, Index line, float scale, Complex* packed);

// Writes the entries of the mask's gradient that one line of summed spectrum products determines.
void unpack_mask_grad_line(const FilterLayout& layout, Index unit, Index line, const Complex* packed);
void unpack_mask_grad_line(const MapLayout& layout, Index unit, Index line, const Complex* packed);

}  // namespace freqdg::FREQDG_ISA
