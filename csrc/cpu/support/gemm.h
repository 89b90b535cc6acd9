// Register-tiled real matrix products for operands that are already in cache.
#pragma once

#include "support/parallel.h"

namespace freqdg::FREQDG_ISA {

// The accumulators, one row of b and one broadcast fill the register file.
constexpr int kGemmRows = 6;
constexpr int kGemmVectors = kVectorBytes == 64 ? 4 : 2;

// The left operand is only ever broadcast, so any strides do.
template <class T>
struct Strided {
  const T* data;
  Index row_stride, column_stride;
};

// Memory that will be needed soon, in pieces of four cache lines. A product fetches one line at each step, so the wait
// hides behind its arithmetic; fetched in bursts, they would stall it.
class Lookahead {
 public:
  void reset() { next_ = end_ = 0; }
  void add(const float* first, Index count, Index stride) {
    count = min(count, kCapacity - end_);
    for (Index i = 0; i < count; ++i) pieces_[end_ + i] = first + i * stride;
    end_ += count;
  }
  // Calls step() `steps` times, fetching as it goes. `ahead` may be null.
  template <class F>
  FREQDG_INLINE static void interleave(Lookahead* ahead, Index steps, F step) {
    if (ahead) {
      const Index first = ahead->next_, end = ahead->next_ = min(first + steps / 4, ahead->end_);
      for (Index piece = first; piece < end; ++piece) {
        const float* line = ahead->pieces_[piece];
#pragma GCC unroll 1
        for (const float* last = line + 64; line != last; line += 16) {
          __builtin_prefetch(line, 0, 2);
          step();
        }
      }
      steps -= 4 * (end - first);
    }
    for (; steps > 0; --steps) step();
  }

 private:
  static constexpr Index kCapacity = 768;
  const float* pieces_[kCapacity];
  Index next_ = 0, end_ = 0;
};

// In a paired product each 32-bit element of a and b holds two bfloat16, and one instruction multiplies both. That
// doubles the rate on Zen 5. It has not been measured on Intel's cores, so they keep float32 products.
#if defined(__AVX512F__)
inline bool has_paired_products() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }
#else
constexpr bool has_paired_products() { return false; }
#endif

// Any pairing does if both operands share it. Each index goes with the one half the length further on, which needs no
// shuffle. Rounding up must not carry a finite number to infinity, nor a NaN out of its payload.
FREQDG_INLINE Floats paired(Floats first, Floats second) {
  const auto rounded = [](Floats x) FREQDG_LAMBDA { return abs(x) < 0x1.fep127f ? (Bits)x + 0x8000u : (Bits)x; };
  return (Floats)(rounded(first) >> 16 | (rounded(second) & 0xffff0000u));
}

template <bool Paired, class V>
FREQDG_INLINE void multiply_add(V& total, V a, V b) {
#if defined(__AVX512F__)
  if constexpr (Paired) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
    return;
  }
#endif
  total += a * b;
}

// `count` tiles, one below the other.
template <int Rows, int Vectors, bool Paired, class T>
__attribute__((noinline)) void gemm_tiles(Index count, Index depth, Strided<T> a, const T* b, Index ldb, T* c,
                                          Index ldc, bool accumulate, Lookahead* ahead) {
  for (; count > 0; --count, a.data += Rows * a.row_stride) {
    Vector<T> total[Rows][Vectors] = {};
    const T *left = a.data, *right = b;
    Lookahead::interleave(ahead, depth, [&]() FREQDG_LAMBDA {
      Vector<T> row[Vectors];
      unroll<Vectors>([&](auto v) FREQDG_LAMBDA { row[v] = load(right + v * kLanesOf<T>); });
      unroll<Rows>([&](auto r) FREQDG_LAMBDA {
        const Vector<T> factor = splat(left[r * a.row_stride]);
        unroll<Vectors>([&](auto v) FREQDG_LAMBDA { multiply_add<Paired>(total[r][v], factor, row[v]); });
      });
      left += a.column_stride, right += ldb;
    });
    unroll<Rows>([&](auto r) FREQDG_LAMBDA {
      unroll<Vectors>([&](auto v) FREQDG_LAMBDA {
        store(c + v * kLanesOf<T>, accumulate ? total[r][v] + load(c + v * kLanesOf<T>) : total[r][v]);
      });
      c += ldc;
    });
  }
}

// c[rows, columns] = (or +=) a[rows, depth] b[depth, columns]. Rows of b and c are padded to whole vectors.
template <class T, bool Paired = false>
void gemm(Index rows, Index columns, Index depth, Strided<T> a, const T* b, Index ldb, T* c, Index ldc,
          bool accumulate = false, Lookahead* ahead = nullptr) {
  const Index vectors = ceil_div(columns, kLanesOf<T>), tiles = ceil_div(rows, kGemmRows);
  const Index height = rows / tiles, taller = rows % tiles;  // even heights: a one-row remainder would crawl
  for (Index v = 0; v < vectors; v += kGemmVectors) {
    with_constant<kGemmVectors>(min<Index>(vectors - v, kGemmVectors), [&](auto width) FREQDG_LAMBDA {
      const auto run = [&](Index row, Index count, Index size) FREQDG_LAMBDA {
        with_constant<kGemmRows>(count > 0 ? size : 0, [&](auto constant) FREQDG_LAMBDA {
          const Strided<T> block{a.data + row * a.row_stride, a.row_stride, a.column_stride};
          const Index column = v * kLanesOf<T>;
          gemm_tiles<constant, width, Paired>(count, depth, block, b + column, ldb, c + row * ldc + column, ldc,
                                              accumulate, ahead);
        });
      };
      run(0, taller, height + 1);
      run(taller * (height + 1), tiles - taller, height);
    });
  }
}

// gemm for operands beyond the cache: pieces of both are copied close together first. `spare` holds kGemmSpare bytes.
constexpr Index kGemmDepthBytes = 1024, kGemmBlockRows = 20 * kGemmRows;
constexpr Index kGemmSpare = kGemmDepthBytes * (kGemmBlockRows + 16 + kGemmVectors * kLanes);

template <class T>
void blocked_gemm(Index rows, Index columns, Index depth, Strided<T> a, const T* b, Index ldb, T* c, Index ldc,
                  bool accumulate, T* spare) {
  constexpr Index kPanel = kGemmVectors * kLanesOf<T>, kDepth = kGemmDepthBytes / sizeof(T);
  if (max(rows, columns) * depth * sizeof(T) <= 256 << 10)
    return gemm(rows, columns, depth, a, b, ldb, c, ldc, accumulate);
  const Index blocks = ceil_div(rows, kGemmBlockRows);
  T *panel = spare, *copy = spare + kDepth * kPanel;
  for (Index first = 0; first < depth; first += kDepth) {
    const Index steps = min(kDepth, depth - first);
    for (Index block = 0; block < blocks; ++block) {
      const Range some = share(rows, blocks, block);
      Strided<T> left{a.data + some.begin * a.row_stride + first * a.column_stride, a.row_stride, a.column_stride};
      if (a.row_stride == 1) {
        constexpr Index kPitch = kGemmBlockRows + 16;
        for (Index k = 0; k < steps; ++k) {
          __builtin_memcpy(copy + k * kPitch, left.data + k * a.column_stride, some.size() * sizeof(T));
        }
        left = {copy, 1, kPitch};
      }
      for (Index j = 0; j < columns; j += kPanel) {
        const Index width = min(kPanel, columns - j);
        for (Index k = 0; k < steps; ++k) {
          const T* from = b + (first + k) * ldb + j;
          __builtin_prefetch(from + kPanel, 0, 2);
          for (Index v = 0; v < width; v += kLanesOf<T>) store(panel + k * kPanel + v, load(from + v));
        }
        gemm(some.size(), width, steps, left, panel, kPanel, c + some.begin * ldc + j, ldc, accumulate || first > 0);
      }
    }
  }
}

inline void gemm(bool paired, Index rows, Index columns, Index depth, Strided<float> a, const float* b, Index ldb,
                 float* c, Index ldc, bool accumulate, Lookahead* ahead) {
  paired ? gemm<float, true>(rows, columns, depth, a, b, ldb, c, ldc, accumulate, ahead)
         : gemm<float>(rows, columns, depth, a, b, ldb, c, ldc, accumulate, ahead);
}

}  // namespace freqdg::FREQDG_ISA
