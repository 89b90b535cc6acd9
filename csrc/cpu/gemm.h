// Register-tiled real matrix products for operands that are already in cache.
#pragma once

#include "parallel.h"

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

// Memory that will be needed soon, in pieces of 256 bytes. A product fetches one at every other step, so the wait
// hides behind its arithmetic; fetched all at once, they would stall it.
class Lookahead {
 public:
  void reset() { next_ = end_ = 0; }
  void add(const float* first, Index count, Index stride) {
    count = min(count, kCapacity - end_);
    for (Index i = 0; i < count; ++i) pieces_[end_ + i] = first + i * stride;
    end_ += count;
  }
  // The pieces for a product of this depth.
  Range take(Index depth) {
    const Index first = next_;
    return {first, next_ = min(first + depth / 2, end_)};
  }
  FREQDG_INLINE void fetch(Index piece) const {
    unroll<4>([&](auto line) FREQDG_LAMBDA { __builtin_prefetch(pieces_[piece] + 16 * line, 0, 2); });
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

FREQDG_INLINE Floats paired(Floats first, Floats second) {
  return (Floats)(((Bits)first + 0x8000u) >> 16 | (((Bits)second + 0x8000u) & 0xffff0000u));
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

template <int Rows, int Vectors, bool Paired, class T>
void gemm_tile(Index depth, Strided<T> a, const T* b, Index ldb, T* c, Index ldc, bool accumulate, Lookahead* ahead) {
  Vector<T> total[Rows][Vectors] = {};
  Range pieces = ahead ? ahead->take(depth) : Range{};
  for (Index k = 0; k < depth; ++k, a.data += a.column_stride, b += ldb) {
    if (pieces.begin < pieces.end && k % 2 == 0) ahead->fetch(pieces.begin++);
    Vector<T> row[Vectors];
    unroll<Vectors>([&](auto v) FREQDG_LAMBDA { row[v] = load(b + v * kLanesOf<T>); });
    unroll<Rows>([&](auto r) FREQDG_LAMBDA {
      const Vector<T> factor = splat(a.data[r * a.row_stride]);
      unroll<Vectors>([&](auto v) FREQDG_LAMBDA { multiply_add<Paired>(total[r][v], factor, row[v]); });
    });
  }
  unroll<Rows>([&](auto r) FREQDG_LAMBDA {
    unroll<Vectors>([&](auto v) FREQDG_LAMBDA {
      T* to = c + r * ldc + v * kLanesOf<T>;
      store(to, accumulate ? total[r][v] + load(to) : total[r][v]);
    });
  });
}

// c[rows, columns] = (or +=) a[rows, depth] b[depth, columns]. Rows of b and c are padded to whole vectors.
template <class T, bool Paired = false>
void gemm(Index rows, Index columns, Index depth, Strided<T> a, const T* b, Index ldb, T* c, Index ldc,
          bool accumulate = false, Lookahead* ahead = nullptr) {
  const Index vectors = ceil_div(columns, kLanesOf<T>), tiles = ceil_div(rows, kGemmRows);
  const Index height = rows / tiles, taller = rows % tiles;  // even heights: a one-row remainder would crawl
  for (Index v = 0; v < vectors; v += kGemmVectors) {
    with_constant<kGemmVectors>(min<Index>(vectors - v, kGemmVectors), [&](auto width) FREQDG_LAMBDA {
      for (Index tile = 0, row = 0; tile < tiles; ++tile) {
        with_constant<kGemmRows>(height + (tile < taller), [&](auto count) FREQDG_LAMBDA {
          const Strided<T> block{a.data + row * a.row_stride, a.row_stride, a.column_stride};
          const Index column = v * kLanesOf<T>;
          gemm_tile<count, width, Paired>(depth, block, b + column, ldb, c + row * ldc + column, ldc, accumulate,
                                          ahead);
        });
        row += height + (tile < taller);
      }
    });
  }
}

template <int Rows, int Columns>
void row_products_tile(Index depth, const float* a, const float* b, Index stride, double* c, Index ldc) {
  Floats total[Rows][Columns] = {};
  for (Index k = 0; k < depth; k += kLanes) {
    Floats other[Columns];
    unroll<Columns>([&](auto j) FREQDG_LAMBDA { other[j] = load(b + j * stride + k); });
    unroll<Rows>([&](auto i) FREQDG_LAMBDA {
      const Floats row = load(a + i * stride + k);
      unroll<Columns>([&](auto j) FREQDG_LAMBDA { total[i][j] += row * other[j]; });
    });
  }
  unroll<Rows>([&](auto i) FREQDG_LAMBDA {
    unroll<Columns>([&](auto j) FREQDG_LAMBDA { c[i * ldc + j] += sum(total[i][j]); });
  });
}

// c[rows, columns] += a[rows, depth] b[columns, depth]^T, for a long depth in whole vectors.
inline void add_row_products(Index rows, Index columns, Index depth, const float* a, const float* b, Index stride,
                             double* c) {
  const Index row_tiles = ceil_div(rows, kGemmRows), column_tiles = ceil_div(columns, kGemmVectors);
  for (Index column_tile = 0; column_tile < column_tiles; ++column_tile) {
    const Range j = share(columns, column_tiles, column_tile);
    for (Index row_tile = 0; row_tile < row_tiles; ++row_tile) {
      const Range i = share(rows, row_tiles, row_tile);
      with_constant<kGemmVectors>(j.size(), [&](auto width) FREQDG_LAMBDA {
        with_constant<kGemmRows>(i.size(), [&](auto height) FREQDG_LAMBDA {
          row_products_tile<height, width>(depth, a + i.begin * stride, b + j.begin * stride, stride,
                                           c + i.begin * columns + j.begin, columns);
        });
      });
    }
  }
}

}  // namespace freqdg::FREQDG_ISA
