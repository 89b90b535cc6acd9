// Transforms of a tile in shared memory, [length, lanes], with neighbouring threads on neighbouring lanes.
//
// As on the CPU, the forward transform leaves its output in the plan's order and the inverse starts from it, and
// neither normalises. Each block makes its own tables, so nothing lives on the device between calls.
#pragma once

#include <algorithm>
#include <map>
#include <stdexcept>
#include <string>

#include "divisor.h"
#include "shared/codelets.h"
#include "shared/plan.h"

namespace freqdg::cuda {

// A prime above 7 has no codelet. Its pass is a direct sum, whose cost grows with it.
constexpr int kLargestPrime = 1024;
constexpr bool is_summed(Index radix) { return radix == 11 || radix == 13 || radix > kWidestCodelet; }

// A transform's passes. Pass i has butterflies of radix[i] rows that lie span[i] apart.
struct Stages {
  static constexpr int kMost = 10;  // of any length that is allowed

  static std::vector<Index> radices(Index length) {
    if (length > 0xffff) throw std::invalid_argument("the length " + std::to_string(length) + " is over 65,535");
    std::vector<Index> found = radices_of(length, kWidestCodelet);
    found.erase(std::remove(found.begin(), found.end(), 1), found.end());
    for (Index radix : found) {
      if (radix > kLargestPrime)
        throw std::invalid_argument("a length has the prime factor " + std::to_string(radix) + ", which is over 1,024");
    }
    return found;
  }

  static Stages from(const std::vector<Index>& radices) {
    Stages stages;
    for (Index radix : radices) stages.length *= radix, stages.has_sum |= is_summed(radix);
    for (Index radix : radices) {
      const int i = stages.count++;
      stages.radix[i] = radix, stages.span[i] = (i ? stages.span[i - 1].value : stages.length) / radix;
      stages.butterflies[i] = stages.length / radix;
      stages.blocks[i] = i ? stages.blocks[i - 1] * stages.radix[i - 1].value : 1;
    }
    return stages;
  }

  static const Stages& of(Index length) {
    thread_local std::map<Index, Stages> known;
    return known.count(length) ? known[length] : known.emplace(length, from(radices(length))).first->second;
  }

  int length = 1, count = 0;
  bool has_sum = false;
  Divisor radix[kMost], span[kMost], butterflies[kMost];
  int blocks[kMost] = {};
};

// log2 of the most lanes, up to `most`, that keep a tile within `elements`.
inline int tile_shift(Index length, Index elements, Index most) {
  int shift = 0;
  while ((length << (shift + 1)) <= elements && (Index{1} << shift) < most) ++shift;
  return shift;
}

// exp(-2 pi i k / n), for 0 <= k < n
FREQDG_INLINE Complex root_of_unity(int k, int n) {
  Complex root;
  sine_and_cosine(static_cast<float>(2 * k > n ? 2 * (n - k) : -2 * k) / n, &root.im, &root.re);
  return root;
}

class Tile {
 public:
  // Sixteen lanes cover the banks. Fewer get an odd pitch, which spreads the rows over them.
  static constexpr int pitch_for(int lanes) { return lanes < 16 ? lanes | 1 : lanes; }
  static constexpr Index bytes(const Stages& stages, Index pitch) {
    const Index each = (pitch * (1 + stages.has_sum) + 1) * sizeof(Complex) + sizeof(std::uint16_t);
    return round_up(stages.length * each, 16);
  }

  // The tables are ready after the next barrier.
  FREQDG_INLINE Tile(const Block& block, const Stages& stages, int pitch, char* shared)
      : block_(block),
        stages_(stages),
        pitch_(pitch),
        data_(reinterpret_cast<Complex*>(shared)),
        roots_(data_ + stages.length * pitch * (1 + stages.has_sum)),
        positions_(reinterpret_cast<std::uint16_t*>(roots_ + stages.length)) {
    FREQDG_UNROLL(1)
    for (int k = block.thread(); k < stages.length; k += kThreads) {
      roots_[k] = root_of_unity(k, stages.length);
      int position = 0;
      FREQDG_UNROLL(1)
      for (int i = 0, rest = k; i < stages.count; rest = stages.radix[i++].quotient(rest))
        position += stages.radix[i].rest(rest) * stages.span[i].value;
      positions_[k] = static_cast<std::uint16_t>(position);
    }
  }

  FREQDG_INLINE Complex& at(int row, int lane) const { return data_[row * pitch_ + lane]; }
  FREQDG_INLINE Complex& at_frequency(int k, int lane) const { return at(positions_[k], lane); }

  // body(row, lane) for `rows` rows of the first lanes.
  template <class F>
  FREQDG_INLINE void for_each(int rows, Divisor lanes, F body) const {
    FREQDG_UNROLL(1)
    for (int i = block_.thread(); i < rows * lanes.value; i += kThreads) body(lanes.quotient(i), lanes.rest(i));
  }

  // A transform and then its twiddles, which lie `step` apart, or the inverse of the two.
  template <bool Inverse, int R>
  FREQDG_INLINE static void twiddled_dft(Complex (&x)[R], bool has_twiddles, const Complex* twiddles, int step) {
    if (!Inverse) dft(x);
    if (has_twiddles) {
      unroll<R - 1>([&](auto k) FREQDG_LAMBDA {
        x[k + 1] = Inverse ? times_conjugate(x[k + 1], twiddles[k * step]) : x[k + 1] * twiddles[k * step];
      });
    }
    if (Inverse) inverse_dft(x);
  }

  // Of the first lanes, with a barrier before and after. The last `left_out` passes are the caller's.
  template <bool Inverse>
  FREQDG_INLINE void transform(Divisor lanes, int left_out = 0) const {
    block_.barrier();
    const int count = stages_.count - left_out;
    FREQDG_UNROLL(1)
    for (int i = 0; i < count; ++i) {
      const int stage = Inverse ? count - 1 - i : i;
      const auto run = [&](auto radix) FREQDG_LAMBDA { pass<decltype(radix)::value, Inverse>(stage, lanes); };
      if (!with_codelet(stages_.radix[stage].value, run)) summed_pass<Inverse>(stage, lanes);
      block_.barrier();
    }
  }

 private:
  // A butterfly's first element, and the step through the roots that gives its twiddles.
  struct Butterfly {
    Complex* first;
    int turn;
  };
  FREQDG_INLINE Butterfly butterfly_at(int stage, int radix, int index, int lane) const {
    const Divisor span = stages_.span[stage];
    const int block = span.quotient(index), j = index - block * span.value;
    return {&at(block * span.value * radix + j, lane), j * stages_.blocks[stage]};
  }

  template <int R, bool Inverse>
  FREQDG_INLINE void pass(int stage, Divisor lanes) const {
    const int step = stages_.span[stage].value * pitch_;
    for_each(stages_.length / R, lanes, [&](int index, int lane) FREQDG_LAMBDA {
      const Butterfly own = butterfly_at(stage, R, index, lane);
      Complex x[R];
      unroll<R>([&](auto k) FREQDG_LAMBDA { x[k] = own.first[k * step]; });
      twiddled_dft<Inverse>(x, step > pitch_, roots_ + own.turn, own.turn);
      unroll<R>([&](auto k) FREQDG_LAMBDA { own.first[k * step] = x[k]; });
    });
  }

  // Sums and differences of mirrored inputs go to a second tile. Each thread then makes kPairs mirrored outputs.
  template <bool Inverse>
  FREQDG_INLINE void summed_pass(int stage, Divisor lanes) const {
    constexpr int kPairs = 4;
    const int length = stages_.length, prime = stages_.radix[stage].value, half = prime / 2;
    const int step = stages_.span[stage].value * pitch_, spare = length * pitch_;
    const Divisor count = stages_.butterflies[stage];
    for_each(count.value * (half + 1), lanes, [&](int index, int lane) FREQDG_LAMBDA {
      const int j = count.quotient(index), other = j ? prime - j : 0;
      const auto [first, turn] = butterfly_at(stage, prime, count.rest(index), lane);
      Complex a = first[j * step], b = first[other * step];
      if (Inverse) a = times_conjugate(a, roots_[j * turn]), b = times_conjugate(b, roots_[other * turn]);
      first[spare + other * step] = a - b;
      first[spare + j * step] = j ? a + b : a;
    });
    block_.barrier();
    for_each(count.value * (half / kPairs + 1), lanes, [&](int index, int lane) FREQDG_LAMBDA {
      const int lowest = count.quotient(index) * kPairs;
      const Butterfly own = butterfly_at(stage, prime, count.rest(index), lane);
      Complex even[kPairs], odd[kPairs] = {};
      unsigned turns[kPairs] = {};
      unroll<kPairs>([&](auto n) FREQDG_LAMBDA { even[n] = own.first[spare]; });
      FREQDG_UNROLL(2)
      for (int j = 1; j <= half; ++j) {
        const Complex sum = own.first[spare + j * step], difference = own.first[spare + (prime - j) * step];
        unroll<kPairs>([&](auto n) FREQDG_LAMBDA {
          turns[n] += (lowest + n) * count.value;
          turns[n] = min(turns[n], turns[n] - length);
          const Complex root = roots_[turns[n]];
          even[n] = even[n] + sum * root.re, odd[n] = odd[n] + difference * root.im;
        });
      }
      unroll<kPairs>([&](auto n) FREQDG_LAMBDA {
        const int k = lowest + n, other = k ? prime - k : 0;
        if (k > half) return;
        const Complex plus = even[n] + times_minus_i(odd[n]), minus = even[n] - times_minus_i(odd[n]);
        own.first[k * step] = Inverse ? plus : minus * roots_[k * own.turn];
        own.first[other * step] = Inverse ? minus : plus * roots_[other * own.turn];
      });
    });
  }

  const Block& block_;
  const Stages& stages_;
  const int pitch_;
  Complex *const data_, *const roots_;
  std::uint16_t* const positions_;
};

}  // namespace freqdg::cuda
