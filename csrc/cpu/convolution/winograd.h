// The transforms that turn a 3 x 3 convolution on an M x M tile into (M + 2)^2 products (Lavin and Gray, CVPR 2016).
//
// Along one axis the taps and the tile are polynomials, and their *spectra* are their values at M + 2 points: zero,
// pairs of opposite numbers and, if one is left, infinity. The *patch*, which is the tile with its border, takes the
// transpose of interpolation. Lanes are channels.
#pragma once

#include "support/simd.h"

namespace freqdg::FREQDG_ISA {

template <int M>
class Winograd {
 public:
  static constexpr int kSide = M + 2, kPoints = kSide * kSide;

  // From Size x Size values, read(row, column), to write(point, value). Size is 3, M, or kSide for a patch.
  template <int Size, class Read, class Write>
  FREQDG_INLINE static void to_points(Read read, Write write) {
    both_axes<Size, kSide>(read, [&](int i, int j, Floats x) FREQDG_LAMBDA { write(i * kSide + j, x); });
  }

  // The transpose, from read(point) to write(row, column, value).
  template <int Size, class Read, class Write>
  FREQDG_INLINE static void from_points(Read read, Write write) {
    both_axes<kSide, Size>([&](int i, int j) FREQDG_LAMBDA { return read(i * kSide + j); }, write);
  }

 private:
  static constexpr int kPairs = (kSide - 1) / 2, kFinite = 2 * kPairs + 1;

  // These minimise the rounding error on white noise.
  static constexpr double point(int index) {
    static_assert(M == 4 || M == 7);
    constexpr double of_4[] = {0, 0.6515, 1.535, 0, 0}, of_7[] = {0, 0.4589, 0.8883, 1.4787, 4.3033};
    return (index % 2 ? 1 : -1) * (M == 4 ? of_4 : of_7)[(index + 1) / 2];
  }

  // The weight of value j of `size` at a point. For a patch it is a coefficient of the point's Lagrange polynomial.
  static constexpr float weight(int size, int index, int j) {
    double terms[kSide] = {1};
    if (size < kSide) {
      for (int k = 0; k < j; ++k) terms[0] *= point(index % kFinite);
      return index == kFinite ? j == size - 1 : terms[0];
    }
    for (int other = 0; other < kFinite; ++other) {
      const double gap = index == kFinite ? 1 : point(index) - point(other);
      for (int k = kSide - 1; k >= 0 && other != index; --k) {
        terms[k] = ((k ? terms[k - 1] : 0) - point(other) * terms[k]) / gap;
      }
    }
    return terms[j] * terms[j] < 1e-20 ? 0 : terms[j];
  }

  // Opposite points differ only in the sign of their odd terms, so a pair is worked as a sum and a difference.
  template <int From, int To>
  FREQDG_INLINE static void line(Floats (&in)[From], Floats (&out)[To]) {
    constexpr bool kForward = To == kSide;
    const auto butterflies = [](Floats* x) FREQDG_LAMBDA {
      unroll<kPairs>([&](auto p) FREQDG_LAMBDA {
        const Floats first = x[2 * p + 1], second = x[2 * p + 2];
        x[2 * p + 1] = first + second, x[2 * p + 2] = first - second;
      });
    };
    if constexpr (!kForward) butterflies(in);
    unroll<To>([&](auto to) FREQDG_LAMBDA {
      out[to] = splat(-0.0f);  // which adding leaves exact, so the compiler drops it
      unroll<From>([&](auto from) FREQDG_LAMBDA {
        constexpr int kTo = decltype(to)::value, kFrom = decltype(from)::value;
        constexpr int index = kForward ? kTo : kFrom, j = kForward ? kFrom : kTo;
        constexpr bool paired = index > 0 && index < kFinite;
        constexpr float factor = weight(kForward ? From : To, paired ? (index - 1) | 1 : index, j);
        if constexpr (factor != 0 && (!paired || index % 2 != j % 2)) out[to] += factor * in[from];
      });
    });
    if constexpr (kForward) butterflies(out);
  }

  template <int From, int To, class Read, class Write>
  FREQDG_INLINE static void both_axes(Read read, Write write) {
    Floats halfway[To][From], in[From], out[To];
#pragma GCC unroll 1
    for (int i = 0; i < From; ++i) {
      unroll<From>([&](auto j) FREQDG_LAMBDA { in[j] = read(i, j); });
      line(in, out);
      unroll<To>([&](auto j) FREQDG_LAMBDA { halfway[j][i] = out[j]; });
    }
#pragma GCC unroll 1
    for (int j = 0; j < To; ++j) {
      unroll<From>([&](auto i) FREQDG_LAMBDA { in[i] = halfway[j][i]; });
      line(in, out);
      unroll<To>([&](auto i) FREQDG_LAMBDA { write(i, j, out[i]); });
    }
  }
};

}  // namespace freqdg::FREQDG_ISA
