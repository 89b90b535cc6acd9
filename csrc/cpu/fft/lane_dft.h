// Transforms across the lanes of each of four vectors, as kQuads x 4: across the groups of four lanes, then inside
// them. Each step first trades those lanes for the vectors' index, so everything stays in eight registers.
#pragma once

#include "shared/codelets.h"

namespace freqdg::FREQDG_ISA {

constexpr int kBlock = 4, kQuads = kLanes / 4;
using Block = Complex[kBlock];

// lane_dft leaves a vector's frequency j where its two trades alone would move this lane.
constexpr int lane_with(int j) { return j % kQuads * 4 + j / kQuads; }

template <class F>
FREQDG_INLINE void shuffle_parts(Block& x, F shuffle) {
  Floats re[kBlock], im[kBlock];
  unroll<kBlock>([&](auto v) FREQDG_LAMBDA { re[v] = x[v].re, im[v] = x[v].im; });
  shuffle(re), shuffle(im);
  unroll<kBlock>([&](auto v) FREQDG_LAMBDA { x[v] = {re[v], im[v]}; });
}

FREQDG_INLINE void trade_quads(Block& x) {
  shuffle_parts(x, [](Floats* rows) FREQDG_LAMBDA {
    if constexpr (kQuads >= 2) deal_quads(rows[0], rows[1], kEachLane), deal_quads(rows[2], rows[3], kEachLane);
    if constexpr (kQuads == 4) deal_quads(rows[0], rows[2], kEachLane), deal_quads(rows[1], rows[3], kEachLane);
  });
}

FREQDG_INLINE void trade_inside_quads(Block& x) {
  shuffle_parts(x, [](Floats* rows) FREQDG_LAMBDA { transpose_quads(rows, kEachLane); });
}

template <int J, int... I>
FREQDG_INLINE Complex quad_twiddle(std::integer_sequence<int, I...>) {
  constexpr Complex kTwiddle{Floats{cosine(I % 4 * J, kLanes)...}, Floats{-sine(I % 4 * J, kLanes)...}};
  return kTwiddle;
}

template <bool Inverse>
FREQDG_INLINE void quad_butterflies(Block& x) {
  unroll<kBlock / kQuads>([&](auto part) FREQDG_LAMBDA {
    Complex y[kQuads];
    unroll<kQuads>([&](auto j) FREQDG_LAMBDA {
      y[j] = x[part * kQuads + j];
      if constexpr (Inverse && j > 0) y[j] = times_conjugate(y[j], quad_twiddle<j>(kEachLane));
    });
    Inverse ? inverse_dft(y) : dft(y);
    unroll<kQuads>([&](auto j) FREQDG_LAMBDA {
      if constexpr (!Inverse && j > 0) y[j] = y[j] * quad_twiddle<j>(kEachLane);
      x[part * kQuads + j] = y[j];
    });
  });
}

FREQDG_INLINE void lane_dft(Block& x) {
  trade_quads(x);
  quad_butterflies<false>(x);
  trade_inside_quads(x);
  dft(x);
}

FREQDG_INLINE void inverse_lane_dft(Block& x) {
  inverse_dft(x);
  trade_inside_quads(x);
  quad_butterflies<true>(x);
  trade_quads(x);
}

}  // namespace freqdg::FREQDG_ISA
