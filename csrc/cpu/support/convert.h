// Reading and writing the users' three storage types as vectors of float32.
#pragma once

#include "support/simd.h"

namespace freqdg::FREQDG_ISA {

struct BFloat16 {
  std::uint16_t bits;
};
struct Float16 {
  std::uint16_t bits;
};

// body(T{}) for the storage type T of `dtype`.
template <class F>
FREQDG_INLINE void with_type(Dtype dtype, F&& body) {
  switch (dtype) {
    case Dtype::kFloat32: return body(float{});
    case Dtype::kBFloat16: return body(BFloat16{});
    case Dtype::kFloat16: return body(Float16{});
  }
}

FREQDG_INLINE Bits widen(Shorts x) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)x);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)x);
#else
  return __builtin_convertvector(x, Bits);
#endif
}

FREQDG_INLINE Floats decode(Shorts x, BFloat16) { return (Floats)(widen(x) << 16); }

FREQDG_INLINE Shorts encode(Floats x, BFloat16) {
  const Bits bits = (Bits)x;
  const Bits nearest_even = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
  return __builtin_convertvector(x == x ? nearest_even : splat(0x7fc0u), Shorts);
}

FREQDG_INLINE Floats decode(Shorts x, Float16) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)x);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)x);
#else
  const Bits bits = widen(x), magnitude = bits & 0x7fffu;
  const Bits normal = (magnitude << 13) + (magnitude >= 0x7c00u ? splat(224u << 23) : splat(112u << 23));
  const Floats subnormal = __builtin_convertvector((Ints)magnitude, Floats) * 0x1p-24f;
  return (Floats)((magnitude < 0x400u ? (Bits)subnormal : normal) | (bits & 0x8000u) << 16);
#endif
}

FREQDG_INLINE Shorts encode(Floats x, Float16) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
  const Floats size = abs(x);
  const Bits bits = (Bits)size;
  const Bits normal = (bits - (112u << 23) + 0xfffu + (bits >> 13 & 1u)) >> 13;
  const Bits subnormal = (Bits)(size + 0.5f) & 0xfffu;  // 0.5 has the spacing of float16's subnormals
  const Bits special = x == x ? splat(0x7c00u) : splat(0x7e00u);
  const Bits magnitude = size < 0x1p-14f ? subnormal : size < 65536.0f ? normal : special;
  return __builtin_convertvector(magnitude | ((Bits)x >> 16 & 0x8000u), Shorts);
#endif
}

FREQDG_INLINE Floats read(const float* from) { return load(from); }
FREQDG_INLINE void write(float* to, Floats x) { store(to, x); }

template <class T>
FREQDG_INLINE Floats read(const T* from) {
  Shorts raw;
  __builtin_memcpy(&raw, from, sizeof raw);
  return decode(raw, T{});
}
template <class T>
FREQDG_INLINE void write(T* to, Floats x) {
  const Shorts raw = encode(x, T{});
  __builtin_memcpy(to, &raw, sizeof raw);
}

// The first `count` lanes, the rest zero. Any count is allowed: none is touched below 1, all above kLanes.
template <class T>
FREQDG_INLINE Floats read(const T* from, Index count) {
  if (count >= kLanes) return read(from);
  if (count <= 0) return Floats{};
#if defined(__AVX512F__)
  const __mmask16 lanes = (1u << count) - 1;
  if constexpr (sizeof(T) == 4) {
    return _mm512_maskz_loadu_ps(lanes, from);
  } else {
    return decode((Shorts)_mm256_maskz_loadu_epi16(lanes, from), T{});
  }
#else
#if defined(__AVX2__)
  if constexpr (sizeof(T) == 4) {
    return _mm256_maskload_ps(from, (__m256i)(Ints{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int>(count)));
  }
#endif
  T padded[kLanes] = {};
  for (int lane = 0; lane < kLanes - 1; ++lane) {
    if (lane < count) padded[lane] = from[lane];
  }
  return read(padded);
#endif
}

template <class T>
FREQDG_INLINE void write(T* to, Floats x, Index count) {
  if (count >= kLanes) return write(to, x);
  if (count <= 0) return;
#if defined(__AVX512F__)
  const __mmask16 lanes = (1u << count) - 1;
  if constexpr (sizeof(T) == 4) {
    _mm512_mask_storeu_ps(to, lanes, x);
  } else {
    _mm256_mask_storeu_epi16(to, lanes, (__m256i)encode(x, T{}));
  }
#else
  T padded[kLanes];
  write(padded, x);
  unroll<kLanes / 4 + 1>([&](auto bit) FREQDG_LAMBDA {  // a masked store is slower on AMD
    constexpr Index kPiece = 1 << bit;
    const Index at = count & -2 * kPiece;
    if (count & kPiece) __builtin_memcpy(to + at, padded + at, kPiece * sizeof(T));
  });
#endif
}

}  // namespace freqdg::FREQDG_ISA
