// A matrix product by one block, on operands that functions give entry by entry.
#pragma once

#include "lanes.h"

namespace freqdg::cuda {

constexpr int kSide = 64, kDepth = 16;  // of a tile, in which each thread has 4 x 4 sums

template <class T>
struct Panels {
  struct alignas(16) Quad {
    T entry[4];
  };
  Quad left[kDepth][kSide / 4 + 1], right[kDepth][kSide / 4 + 1];
};

constexpr Index tiles_of(Index rows, Index columns) { return ceil_div(rows, kSide) * ceil_div(columns, kSide); }

// put(i, j, the sum over k of a(i, k) b(j, k)) for one tile. `AlongA` and `AlongB` say that an operand's memory runs
// along k. None of the three is called outside its sizes. The next entries load while the last are multiplied.
template <class T, bool AlongA, bool AlongB, class A, class B, class Put>
FREQDG_INLINE void product(const Block& block, char* shared, int tile, int rows, int columns, int depth, A a, B b,
                           Put put) {
  Panels<T>& panels = *reinterpret_cast<Panels<T>*>(shared);
  const int across = ceil_div(columns, kSide), top = tile / across * kSide, left = tile % across * kSide;
  const int thread = block.thread(), y = thread / 16, x = thread % 16;
  const auto outer = [=](bool along, int n) FREQDG_LAMBDA { return along ? y + 16 * n : thread % kSide; };
  const auto inner = [=](bool along, int n) FREQDG_LAMBDA { return along ? x : thread / kSide + 4 * n; };
  T next_a[4], next_b[4], total[4][4] = {};
  FREQDG_UNROLL(1)
  for (int start = 0; start < depth + kDepth; start += kDepth) {
    unroll<4>([&](auto n) FREQDG_LAMBDA {
      const int i = top + outer(AlongA, n), j = left + outer(AlongB, n);
      next_a[n] = i < rows && start + inner(AlongA, n) < depth ? static_cast<T>(a(i, start + inner(AlongA, n))) : T{};
      next_b[n] =
          j < columns && start + inner(AlongB, n) < depth ? static_cast<T>(b(j, start + inner(AlongB, n))) : T{};
    });
    if (start > 0) {
      FREQDG_UNROLL(4)
      for (int k = 0; k < kDepth; ++k) {
        const auto u = panels.left[k][y], v = panels.right[k][x];
        unroll<16>([&](auto n) FREQDG_LAMBDA { total[n / 4][n % 4] += u.entry[n / 4] * v.entry[n % 4]; });
      }
    }
    block.barrier();
    if (start >= depth) break;
    unroll<4>([&](auto n) FREQDG_LAMBDA {
      panels.left[inner(AlongA, n)][outer(AlongA, n) / 4].entry[outer(AlongA, n) % 4] = next_a[n];
      panels.right[inner(AlongB, n)][outer(AlongB, n) / 4].entry[outer(AlongB, n) % 4] = next_b[n];
    });
    block.barrier();
  }
  unroll<16>([&](auto n) FREQDG_LAMBDA {
    const int i = top + 4 * y + n / 4, j = left + 4 * x + n % 4;
    if (i < rows && j < columns) put(i, j, total[n / 4][n % 4]);
  });
}

// Every tile, and then a barrier, so that the block may read what it put.
template <class T, bool AlongA, bool AlongB, class A, class B, class Put>
FREQDG_INLINE void whole_product(const Block& block, char* shared, int rows, int columns, int depth, A a, B b,
                                 Put put) {
  FREQDG_UNROLL(1)
  for (int tile = 0; tile < tiles_of(rows, columns); ++tile) {
    product<T, AlongA, AlongB>(block, shared, tile, rows, columns, depth, a, b, put);
  }
  block.barrier();
}

}  // namespace freqdg::cuda
