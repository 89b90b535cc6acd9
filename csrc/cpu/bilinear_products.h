// The three products of one bilinear tile: m = a^T b, and the gradients of a and b. Operands are packed,
// [positions, kTile]. bfloat16 inputs take paired products where those are faster (see gemm.h).
#pragma once

#include "bilinear_tile.h"
#include "gemm.h"

namespace freqdg::FREQDG_ISA {

class TileProducts {
 public:
  static constexpr Index kScratch = 2 * kTileSize;

  TileProducts(const BilinearArgs& args, float* scratch)
      : positions_(args.positions),
        paired_(args.dtype == Dtype::kBFloat16 && has_paired_products()),
        left_(scratch),
        right_(scratch + kTileSize) {}

  void outer(const float* a, const float* b, float* m) {
    for (Index p = 0; p < positions_; p += kBlock) {
      const Index count = min(kBlock, positions_ - p);
      if (paired_) {
        pair_rows(a + p * kTile, count, left_);
        pair_rows(b + p * kTile, count, right_);
        gemm<float, true>(kTile, kTile, (count + 1) / 2, {left_, 1, kTile}, right_, kTile, m, kTile, p > 0, &ahead);
      } else {
        gemm<float>(kTile, kTile, count, {a + p * kTile, 1, kTile}, b + p * kTile, kTile, m, kTile, p > 0, &ahead);
      }
    }
  }

  // b_grad += a m_grad
  void add_b_grad(const float* a, const float* m_grad, float* b_grad) {
    if (paired_) pair_rows(m_grad, kTile, right_);
    add_product(a, paired_ ? right_ : m_grad, b_grad);
  }

  // a_grad += b m_grad^T
  void add_a_grad(const float* b, const float* m_grad, float* a_grad) {
    if (paired_) pair_columns(m_grad, kTile, left_);
    transpose_into_right(paired_ ? left_ : m_grad, paired_ ? kHalf : kTile);
    add_product(b, right_, a_grad);
  }

  Lookahead ahead;

 private:
  static constexpr Index kHalf = kTile / 2;
  static constexpr Index kBlock = 96;  // long sums go in blocks, for the cache and against rounding error

  // Any pairing does if both operands share it. Each index goes with the one half the length further on, which
  // needs no shuffle.
  static void pair_rows(const float* from, Index rows, float* to) {
    const Index half = (rows + 1) / 2 * kTile;
    for (Index i = 0; i < half; i += kLanes) {
      store(to + i, paired(load(from + i), half + i < rows * kTile ? load(from + half + i) : Floats{}));
    }
  }
  static void pair_columns(const float* from, Index rows, float* to) {
    for (Index i = 0; i < rows; ++i, from += kTile, to += kHalf) {
      for (Index j = 0; j < kHalf; j += kLanes) store(to + j, paired(load(from + j), load(from + kHalf + j)));
    }
  }

  void transpose_into_right(const float* from, Index columns) const {
    for (Index i = 0; i < kTile; i += kLanes) {
      for (Index j = 0; j < columns; j += kLanes) {
        Floats block[kLanes];
        unroll<kLanes>([&](auto k) FREQDG_LAMBDA { block[k] = load(from + (i + k) * columns + j); });
        transpose(block);
        float* to = right_ + j * kTile + i;
        unroll<kLanes>([&](auto k) FREQDG_LAMBDA { store(to + k * kTile, block[k]); });
      }
    }
  }

  void add_product(const float* operand, const float* tile, float* total) {
    if (!paired_)
      return gemm<float>(positions_, kTile, kTile, {operand, kTile, 1}, tile, kTile, total, kTile, true, &ahead);
    for (Index p = 0; p < positions_; p += kBlock) {
      const Index count = min(kBlock, positions_ - p);
      pair_columns(operand + p * kTile, count, left_);
      gemm<float, true>(count, kTile, kHalf, {left_, kHalf, 1}, tile, kTile, total + p * kTile, kTile, true, &ahead);
    }
  }

  const Index positions_;
  const bool paired_;
  float *const left_, *const right_;
};

}  // namespace freqdg::FREQDG_ISA
