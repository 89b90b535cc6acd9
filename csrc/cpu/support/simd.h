// Vectors of the widest size that the instruction set has, on the compiler's portable vector types.
#pragma once

#include "api.h"
#include "shared/unroll.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace freqdg::FREQDG_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int Bytes = kVectorBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T>
using Vector = typename VectorOf<T>::type;
template <class T>
constexpr Index kLanesOf = kVectorBytes / sizeof(T);

using Floats = Vector<float>;
using Doubles = Vector<double>;
using Bits = Vector<std::uint32_t>;
using Ints = Vector<std::int32_t>;
using Shorts = VectorOf<std::uint16_t, kVectorBytes / 2>::type;
constexpr int kLanes = kLanesOf<float>;

template <class T>
FREQDG_INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};
}
template <class T>
FREQDG_INLINE Vector<T> load(const T* from) {
  Vector<T> value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
FREQDG_INLINE void store(T* to, Vector<T> value) {
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(to) = value;
}
template <class T>
FREQDG_INLINE void clear(T* to, Index count) {
  __builtin_memset(static_cast<void*>(to), 0, count * sizeof(T));
}

FREQDG_INLINE Floats abs(Floats x) { return (Floats)((Bits)x & 0x7fffffffu); }

// Magnitudes ordered as integers, so that NaN counts as the largest.
FREQDG_INLINE Ints larger_magnitude(Ints so_far, Floats x) { return max(so_far, (Ints)abs(x)); }

// The biased exponent of the largest lane: 0 for zero and subnormals, 255 for infinity and NaN.
FREQDG_INLINE int top_exponent(Ints magnitudes) {
  std::int32_t top = 0;
  for (int lane = 0; lane < kLanes; ++lane) top = max(top, magnitudes[lane]);
  return top >> 23;
}

// The power of two that brings a float with this biased exponent to about 1.
FREQDG_INLINE float normaliser(int exponent) { return __builtin_ldexpf(1.0f, 127 - min(max(exponent, 1), 253)); }

template <class T, int Bytes>
FREQDG_INLINE T sum_lanes(typename VectorOf<T, Bytes>::type x) {
  if constexpr (Bytes == 2 * sizeof(T)) {
    return x[0] + x[1];
  } else {
    typename VectorOf<T, Bytes / 2>::type halves[2];
    __builtin_memcpy(halves, &x, Bytes);
    return sum_lanes<T, Bytes / 2>(halves[0] + halves[1]);
  }
}
FREQDG_INLINE float sum(Floats x) { return sum_lanes<float, kVectorBytes>(x); }
FREQDG_INLINE double sum(Doubles x) { return sum_lanes<double, kVectorBytes>(x); }

// One bit per lane where a < b.
FREQDG_INLINE unsigned lanes_below(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Floats)(a < b));
#else
  const Ints bits = (a < b) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// 1 / sqrt(x) for normal x, to about two units in the last place.
FREQDG_INLINE Floats rsqrt(Floats x) {
#if defined(__aarch64__)
  return 1.0f / (Floats)vsqrtq_f32((float32x4_t)x);
#elif defined(__SSE2__)
#if defined(__AVX512F__)
  const Floats r = _mm512_maskz_rsqrt14_ps(0xffff, x);
#elif defined(__AVX2__)
  const Floats r = _mm256_rsqrt_ps(x);
#else
  const Floats r = _mm_rsqrt_ps(x);
#endif
  return r + (0.5f * r) * (1.0f - (x * r) * r);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = 1.0f / __builtin_sqrtf(x[lane]);
  return x;
#endif
}

#if defined(__clang__)
#define FREQDG_SHUFFLE(a, b, indices) __builtin_shufflevector(a, b, indices...)
#else
#define FREQDG_SHUFFLE(a, b, indices) __builtin_shuffle(a, b, Ints{indices...})
#endif
constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>{};

// Each step is a pattern that x86 has one instruction for, with no vector of indices.
template <int... I>
FREQDG_INLINE void transpose_quads(Floats* rows, std::integer_sequence<int, I...>) {
  Floats pairs[4];
  unroll<4>([&](auto k) FREQDG_LAMBDA {
    pairs[k] = FREQDG_SHUFFLE(rows[k & 2], rows[k | 1], (I / 4 * 4 + k % 2 * 2 + I % 4 / 2 + I % 2 * kLanes));
  });
  unroll<4>([&](auto k) FREQDG_LAMBDA {
    rows[k] = FREQDG_SHUFFLE(pairs[k / 2], pairs[k / 2 + 2], (I / 4 * 4 + k % 2 * 2 + I % 2 + I % 4 / 2 * kLanes));
  });
}

// a takes the even groups of four lanes, from both, and b the odd ones.
template <int... I>
FREQDG_INLINE void deal_quads(Floats& a, Floats& b, std::integer_sequence<int, I...>) {
  const Floats even = FREQDG_SHUFFLE(a, b, (I / 4 * 8 + I % 4));
  b = FREQDG_SHUFFLE(a, b, (I / 4 * 8 + I % 4 + 4));
  a = even;
}

FREQDG_INLINE void transpose(Floats (&rows)[kLanes]) {
  unroll<kLanes / 4>([&](auto i) FREQDG_LAMBDA { transpose_quads(rows + 4 * i, kEachLane); });
  unroll<2 * kLanes>([&](auto n) FREQDG_LAMBDA {
    constexpr int i = n % kLanes, apart = 4 << n / kLanes;
    if constexpr (apart < kLanes && !(i & apart)) deal_quads(rows[i], rows[i + apart], kEachLane);
  });
}

// (x0 y0 x1 y1 ...) across a and b becomes a = (x0 x1 ...), b = (y0 y1 ...).
template <int... I>
FREQDG_INLINE void deinterleave(Floats& a, Floats& b, std::integer_sequence<int, I...>) {
  const Floats even = FREQDG_SHUFFLE(a, b, (2 * I));
  b = FREQDG_SHUFFLE(a, b, (2 * I + 1));
  a = even;
}
template <int... I>
FREQDG_INLINE void interleave(Floats& a, Floats& b, std::integer_sequence<int, I...>) {
  const Floats first = FREQDG_SHUFFLE(a, b, (I / 2 + I % 2 * kLanes));
  b = FREQDG_SHUFFLE(a, b, ((I + kLanes) / 2 + I % 2 * kLanes));
  a = first;
}

}  // namespace freqdg::FREQDG_ISA
