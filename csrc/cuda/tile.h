// Transforms of a tile in shared memory: a few lines side by side, with neighbouring threads on neighbouring lines.
//
// As on the CPU, the forward transform leaves its output in the plan's order and the inverse starts from it, and
// neither normalises. Each block makes its own tables, so nothing lives on the device between calls.
#pragma once

#include <stdexcept>
#include <string>

#include "shared/codelets.h"
#include "shared/plan.h"

namespace freqdg::cuda {

// A plan's radices, four bits each from the first stage up, so that it is two kernel arguments.
struct Radices {
  static Radices of(Index length) {
    Index rest = length;
    for (Index prime : {2, 3, 5, 7, 11, 13}) {
      while (rest % prime == 0) rest /= prime;
    }
    if (rest > 1 || length > 0xffff) {
      throw std::invalid_argument("the length " + std::to_string(length) +
                                  " has a prime factor above 13, or is too long");
    }
    Radices radices{static_cast<int>(length), 0};
    const auto plan = fft_plan(length, kWidestCodelet);
    for (Index i = 0; i < plan->stage_count; ++i) {
      if (plan->stages[i].radix > 1) radices.packed |= std::uint64_t(plan->stages[i].radix) << 4 * radices.count++;
    }
    return radices;
  }
  FREQDG_INLINE int operator[](int stage) const { return packed >> 4 * stage & 15; }

  int length, count;
  std::uint64_t packed = 0;
};

// log2 of the most lines, up to `most`, that keep a tile within `elements`.
inline int tile_shift(Index length, Index elements, Index most) {
  int shift = 0;
  while ((length << (shift + 1)) <= elements && (Index{1} << shift) < most) ++shift;
  return shift;
}

// For a dividend below 2^20, without an integer division.
FREQDG_INLINE int quotient(int dividend, float reciprocal) { return static_cast<int>((dividend + 0.5f) * reciprocal); }

class Tile {
 public:
  // Of 2^shift lines. A gap after every eighth element spreads the last stage's butterflies over the banks.
  static constexpr Index elements(Index length, int shift) { return (length + length / 8) << shift; }
  static constexpr Index bytes(Index length, int shift) {
    return round_up((elements(length, shift) + length) * sizeof(Complex) + length * sizeof(std::uint16_t), 16);
  }

  // The tables are ready after the next barrier.
  FREQDG_INLINE Tile(const Block& block, const Radices& radices, int shift, char* shared)
      : block_(block),
        radices_(radices),
        shift_(shift),
        data_(reinterpret_cast<Complex*>(shared)),
        roots_(data_ + elements(radices.length, shift)),
        positions_(reinterpret_cast<std::uint16_t*>(roots_ + radices.length)) {
    const int length = radices.length;
    for (int k = block.thread(); k < length; k += kThreads) {
      sine_and_cosine(static_cast<float>(2 * k > length ? 2 * (length - k) : -2 * k) / length, &roots_[k].im,
                      &roots_[k].re);
      int position = 0;
      for (int stage = 0, rest = k; stage < radices.count; ++stage) {
        const int radix = radices[stage], next = quotient(rest, rough_reciprocal(radix));
        position = position * radix + rest - next * radix, rest = next;
      }
      positions_[k] = static_cast<std::uint16_t>(position);
    }
  }

  FREQDG_INLINE Complex& at(int index, int line) const { return data_[((index + (index >> 3)) << shift_) + line]; }
  FREQDG_INLINE Complex& at_frequency(int k, int line) const { return at(positions_[k], line); }

  // body(index, line) for `count` indices of the first 2^shift lines.
  template <class F>
  FREQDG_INLINE void for_each(int count, int shift, F body) const {
    FREQDG_UNROLL(4)
    for (int i = block_.thread(); i < count << shift; i += kThreads) body(i >> shift, i & ((1 << shift) - 1));
  }

  // Of the first 2^shift lines, with a barrier before and after.
  template <bool Inverse>
  FREQDG_INLINE void transform(int shift) const {
    block_.barrier();
    int span = Inverse ? 1 : radices_.length, blocks = Inverse ? radices_.length : 1;
    FREQDG_UNROLL(1)
    for (int i = 0; i < radices_.count; ++i) {
      const int radix = radices_[Inverse ? radices_.count - 1 - i : i];
      const float share = rough_reciprocal(radix);
      Inverse ? blocks = quotient(blocks, share) : span = quotient(span, share);
      const auto run = [&](auto constant)
                           FREQDG_LAMBDA { pass<decltype(constant)::value, Inverse>(blocks, span, shift); };
      if (!with_codelet(radix, run)) radix == 11 ? run(Constant<11>{}) : run(Constant<13>{});
      Inverse ? span *= radix : blocks *= radix;
      block_.barrier();
    }
  }

 private:
  template <int R, bool Inverse>
  FREQDG_INLINE void pass(int blocks, int span, int shift) const {
    const float per_span = rough_reciprocal(span);
    FREQDG_UNROLL(1)
    for (int i = block_.thread(); i < (blocks * span) << shift; i += kThreads) {
      const int line = i & ((1 << shift) - 1), block = quotient(i >> shift, per_span), j = (i >> shift) - block * span;
      const int first = block * span * R + j, step = j * blocks;
      Complex x[R];
      unroll<R>([&](auto k) FREQDG_LAMBDA { x[k] = at(first + k * span, line); });
      if (!Inverse) dft(x);
      if (span > 1) {
        unroll<R - 1>([&](auto k) FREQDG_LAMBDA {
          const Complex root = roots_[(k + 1) * step];
          x[k + 1] = Inverse ? times_conjugate(x[k + 1], root) : x[k + 1] * root;
        });
      }
      if (Inverse) inverse_dft(x);
      unroll<R>([&](auto k) FREQDG_LAMBDA { at(first + k * span, line) = x[k]; });
    }
  }

  const Block& block_;
  const Radices radices_;
  const int shift_;
  Complex *const data_, *const roots_;
  std::uint16_t* const positions_;
};

}  // namespace freqdg::cuda
