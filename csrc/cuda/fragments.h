// Operands of tensor-core products, and the pipeline that brings them into shared memory.
//
// In a warp, lane 4 g + t holds rows g and g + 8 of a 16 x 8 product, at columns 2 t and 2 t + 1. It gives those rows
// of the left operand and column g of the right one, two words deep. A word is one TF32 number or two in bfloat16.
// Which depths a lane holds does not matter, as long as both operands agree.
#pragma once

#include <cstring>

#include "lanes.h"

namespace freqdg::cuda {

template <class T, int N>
struct alignas(min<int>(N * sizeof(T), 16)) Pack {
  T at[N];
};
using Words = Pack<Word, 4>;  // a left operand, or two right ones

template <class To, class From>
FREQDG_INLINE To same_bits(const From& from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Tensor cores drop the last 13 bits of a float32. Alone, that bias would add up, so it is rounded first.
constexpr Word kTf32Bits = 0xffffe000;
FREQDG_INLINE float nearest_tf32(float x) {
  return x == x ? same_bits<float>((same_bits<Word>(x) + 0x1000) & kTf32Bits) : x;
}

// For float32's accuracy, a second product adds what the first dropped. It is so small that bfloat16 will do: each word
// holds (x's dropped bits, x's kept bits) on the left, and (x, x's dropped bits) on the right.
template <bool IsLeft>
FREQDG_INLINE Words corrections(const Words& words) {
  Words pairs;
  unroll<4>([&](auto i) FREQDG_LAMBDA {
    const float x = same_bits<float>(words.at[i]), kept = same_bits<float>(words.at[i] & kTf32Bits);
    pairs.at[i] = IsLeft ? two_bfloat16(x - kept, kept) : two_bfloat16(x, x - kept);
  });
  return pairs;
}
// An operand that is used often is stored with its corrections.
constexpr int stored_parts(Precision precision) { return precision == Precision::kFloat32 ? 2 : 1; }

template <Precision P>
using Stored = std::conditional_t<P == Precision::kBFloat16, BFloat16, float>;

// body(precision as a constant)
template <class F>
void with_precision(Precision precision, F body) {
  switch (precision) {
    case Precision::kFloat32: return body(std::integral_constant<Precision, Precision::kFloat32>{});
    case Precision::kBFloat16: return body(std::integral_constant<Precision, Precision::kBFloat16>{});
    case Precision::kTf32: return body(std::integral_constant<Precision, Precision::kTf32>{});
  }
}

// total += left times the first or the second half of `right`, and then the same of their corrections
template <Precision P>
FREQDG_INLINE void multiply(const Block& block, float (&total)[4], const Words (&left)[2], const Words (&right)[2],
                            int half) {
  if constexpr (P == Precision::kFloat32)
    block.multiply<true>(total, left[1].at, right[1].at[2 * half], right[1].at[2 * half + 1]);
  block.multiply<P == Precision::kBFloat16>(total, left[0].at, right[0].at[2 * half], right[0].at[2 * half + 1]);
}

// The same in float64, where each product is exact.
template <Precision P>
FREQDG_INLINE void multiply(const Block& block, double (&total)[4], const Words (&left)[2], const Words (&right)[2],
                            int half) {
  constexpr int kEach = P == Precision::kBFloat16 ? 2 : 1;
  unroll<2 * kEach>([&](auto k) FREQDG_LAMBDA {
    constexpr int kWord = k / kEach, kPart = k % kEach;
    const auto number = [&](Word word) FREQDG_LAMBDA -> double {
      return same_bits<float>(kEach == 1 ? word : kPart ? word & 0xffff0000 : word << 16);
    };
    const double b = number(right[0].at[2 * half + kWord]);
    block.multiply(total[0], total[1], number(left[0].at[2 * kWord]), b);
    block.multiply(total[2], total[3], number(left[0].at[2 * kWord + 1]), b);
  });
}

template <int Bytes>
FREQDG_INLINE void start_copy(const Block& block, void* to, const void* from) {
  unroll<ceil_div(Bytes, 16 * kThreads)>([&](auto n) FREQDG_LAMBDA {
    const int at = 16 * (block.thread() + n * kThreads);
    if (16 * (n + 1) * kThreads <= Bytes || at < Bytes)
      block.start_copy(static_cast<char*>(to) + at, static_cast<const char*>(from) + at);
  });
}

// use(slot) `count` times, each after its fetch(slot) has arrived and a barrier. Later fetches are under way meanwhile.
template <int Slots, class Fetch, class Use>
FREQDG_INLINE void pipeline(const Block& block, int count, Fetch fetch, Use use) {
  FREQDG_UNROLL(1)
  for (int i = 1 - Slots, slot = 1; i < count; ++i, slot = slot + 1 < Slots ? slot + 1 : 0) {
    if (i >= 0) block.wait_for_copies<Slots - 2>(), block.barrier();
    if (i + Slots - 1 < count) fetch(slot ? slot - 1 : Slots - 1);
    block.end_copies();
    if (i >= 0) use(slot);
  }
}

}  // namespace freqdg::cuda
