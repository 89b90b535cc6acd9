// Matrix products on operands that functions give entry by entry. They are thin, so tiles are small and steps deep:
// what counts is how many multiprocessors take part, and how seldom each waits for memory.
#pragma once

#include "lanes.h"

namespace freqdg::cuda {

// One block computes a tile of 16 Rows x 64, in which each thread has Rows x 4 sums.
template <class T, int Rows, int Depth>
struct Product {
  static constexpr int kHeight = 16 * Rows, kWidth = 64;

  template <int N>
  struct alignas(min<int>(N * sizeof(T), 16)) Run {
    T entry[N];
  };
  struct Panels {
    Run<Rows> left[Depth][17];
    Run<4> right[Depth][17];
  };

  static constexpr Index tiles(Index rows, Index columns) {
    return ceil_div(rows, kHeight) * ceil_div(columns, kWidth);
  }

  // One step's share of an operand, for one thread. It stays in its own type, since converting would wait for it.
  template <int N, bool Along, class F>
  struct Share {
    static constexpr int kCount = 16 * N * Depth / kThreads;
    FREQDG_INLINE int outer(int n) const { return Along ? thread / 16 + 16 * (n % N) : thread % (16 * N); }
    FREQDG_INLINE int inner(int n) const {
      return Along ? thread % 16 + 16 * (n / N) : (thread + n * kThreads) / (16 * N);
    }

    FREQDG_INLINE void load(int start, int depth) {
      unroll<kCount>([&](auto n) FREQDG_LAMBDA {
        entries[n] = get(min(first + outer(n), end - 1), min(start + inner(n), depth - 1));
      });
    }
    FREQDG_INLINE void store(Run<N> (&panel)[Depth][17], int start, int depth) const {
      unroll<kCount>([&](auto n) FREQDG_LAMBDA {
        panel[inner(n)][outer(n) % 16].entry[outer(n) / 16] =
            start + inner(n) < depth ? static_cast<T>(entries[n]) : T{};
      });
    }

    const F& get;
    int thread, first, end;
    std::decay_t<decltype(get(0, 0))> entries[kCount];
  };

  // put(i, j, the sum over k of a(i, k) b(j, k)) for one tile. `AlongA` and `AlongB` say that an operand's memory runs
  // along k. None of the three is called outside its sizes. The next entries load while the last are multiplied.
  template <bool AlongA, bool AlongB, class A, class B, class Put>
  FREQDG_INLINE static void run(const Block& block, char* shared, int tile, int rows, int columns, int depth, A a, B b,
                                Put put) {
    Panels& panels = *reinterpret_cast<Panels*>(shared);
    const int across = ceil_div(columns, kWidth), thread = block.thread(), y = thread / 16, x = thread % 16;
    Share<Rows, AlongA, A> left{a, thread, tile / across * kHeight, rows, {}};
    Share<4, AlongB, B> right{b, thread, tile % across * kWidth, columns, {}};
    T total[Rows][4] = {};
    FREQDG_UNROLL(1)
    for (int start = 0;; start += Depth) {
      if (start < depth) left.load(start, depth), right.load(start, depth);
      if (start > 0) {
        FREQDG_UNROLL(8)
        for (int k = 0; k < Depth; ++k) {
          const Run<Rows> u = panels.left[k][y];
          const Run<4> v = panels.right[k][x];
          unroll<4 * Rows>([&](auto n) FREQDG_LAMBDA { total[n / 4][n % 4] += u.entry[n / 4] * v.entry[n % 4]; });
        }
      }
      if (start >= depth) break;
      block.barrier();
      left.store(panels.left, start, depth), right.store(panels.right, start, depth);
      block.barrier();
    }
    unroll<4 * Rows>([&](auto n) FREQDG_LAMBDA {
      const int i = left.first + y + 16 * (n / 4), j = right.first + x + 16 * (n % 4);
      if (i < rows && j < columns) put(i, j, total[n / 4][n % 4]);
    });
  }
};

using Deep = Product<float, 2, 64>;   // for few tiles
using Broad = Product<float, 4, 32>;  // for many

}  // namespace freqdg::cuda
