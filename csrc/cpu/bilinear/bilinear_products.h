// The three products of one bilinear tile: m = a^T b, and the gradients of a and b.
//
// Operands and their gradients are packed, [positions, their extent]. For paired products (see gemm.h) an operand is
// instead its pairs of positions, for m, followed in the backward by its pairs of channels, for the gradients.
#pragma once

#include "bilinear/bilinear_tile.h"
#include "support/gemm.h"

namespace freqdg::FREQDG_ISA {

class TileProducts {
 public:
  static Index scratch_size(const BilinearArgs& args) {
    return 2 * kTileSize + (takes_pairs(args) ? 2 * args.positions * kTile : 0);
  }
  // Paired operands are then packed a second time, by columns, for the gradients' products and for `refine`.
  static bool packs_twice(const BilinearArgs& args) { return args.grad || args.sign_root; }
  // In the backward, a gradient fits too.
  static Index operand_size(const BilinearArgs& args) {
    const Index rows = takes_pairs(args) ? (packs_twice(args) ? 2 : 1) * ceil_div(args.positions, 2) : args.positions;
    return round_up(rows * extent_of(args, max(args.channels_a, args.channels_b), 0), kTile);
  }

  TileProducts(const BilinearArgs& args, float* scratch)
      : args_(args),
        positions_(args.positions),
        paired_(takes_pairs(args)),
        depth_(paired_ ? ceil_div(positions_, 2) : positions_),
        left_(scratch),
        right_(scratch + kTileSize),
        plain_(scratch + 2 * kTileSize) {}

  void pack(const void* data, Index channels, Index sample, Index tile, float scale, float* operand) const {
    pack_channels(args_, data, channels, sample, tile, scale, paired_ ? plain_ : operand);
    if (!paired_) return;
    pair_rows(plain_, positions_, kTile, operand);
    if (packs_twice(args_)) pair_columns(plain_, positions_, operand + depth_ * kTile);
  }

  void outer(Extent extent, const float* a, const float* b, float* m) {
    for (Index p = 0; p < depth_; p += kBlock) {
      gemm(paired_, extent.rows, extent.columns, min(kBlock, depth_ - p), {a + p * extent.rows, 1, extent.rows},
           b + p * extent.columns, extent.columns, m, kTile, p > 0, &ahead);
    }
  }

  void refine(Extent extent, const float* a, const float* b, float* m) const {
    if (paired_) a = unpaired(a, plain_), b = unpaired(b, plain_ + positions_ * kTile);
    refine_cancelled(extent, positions_, a, b, m);
  }

  // b_grad += a m_grad
  void add_b_grad(Extent extent, const float* a, const float* m_grad, float* b_grad) {
    if (paired_) pair_rows(m_grad, kTile, kTile, right_);
    add_product(extent, a, paired_ ? right_ : m_grad, b_grad);
  }

  // a_grad += b m_grad^T
  void add_a_grad(Extent extent, const float* b, const float* m_grad, float* a_grad) {
    if (paired_) pair_columns(m_grad, kTile, left_);
    transpose_into_right(paired_ ? left_ : m_grad, extent.rows, paired_ ? kHalf : extent.columns);
    add_product({extent.columns, extent.rows}, b, right_, a_grad);
  }

  Lookahead ahead;

 private:
  static constexpr Index kHalf = kTile / 2;
  static constexpr Index kBlock = 96;  // long sums go in blocks, for the cache and against rounding error

  static void pair_columns(const float* from, Index rows, float* to) {
    for (Index i = 0; i < rows; ++i, from += kTile, to += kHalf) {
      for (Index j = 0; j < kHalf; j += kLanes) store(to + j, paired(load(from + j), load(from + kHalf + j)));
    }
  }

  const float* unpaired(const float* operand, float* plain) const {
    const float* from = operand + depth_ * kTile;
    for (float* to = plain; to < plain + positions_ * kTile; from += kHalf, to += kTile) {
      for (Index j = 0; j < kHalf; j += kLanes) {
        const Bits pairs = (Bits)load(from + j);
        store(to + j, (Floats)(pairs << 16));
        store(to + kHalf + j, (Floats)(pairs & 0xffff0000u));
      }
    }
    return plain;
  }

  void transpose_into_right(const float* from, Index rows, Index columns) const {
    const Index pitch = paired_ ? kHalf : kTile;
    for (Index i = 0; i < rows; i += kLanes) {
      for (Index j = 0; j < columns; j += kLanes) {
        Floats block[kLanes];
        unroll<kLanes>([&](auto k) FREQDG_LAMBDA { block[k] = load(from + (i + k) * pitch + j); });
        transpose(block);
        float* to = right_ + j * kTile + i;
        unroll<kLanes>([&](auto k) FREQDG_LAMBDA { store(to + k * kTile, block[k]); });
      }
    }
  }

  void add_product(Extent extent, const float* operand, const float* tile, float* total) {
    const Index depth = paired_ ? kHalf : extent.rows, pitch = extent.columns;
    const float* channels = paired_ ? operand + depth_ * kTile : operand;
    const Index blocks = ceil_div(positions_, kBlock);
    for (Index block = 0; block < blocks; ++block) {
      const Range some = share(positions_, blocks, block);
      gemm(paired_, some.size(), pitch, depth, {channels + some.begin * depth, depth, 1}, tile, kTile,
           total + some.begin * pitch, pitch, true, &ahead);
    }
  }

  const BilinearArgs& args_;
  const Index positions_;
  const bool paired_;
  const Index depth_;
  float *const left_, *const right_, *const plain_;
};

}  // namespace freqdg::FREQDG_ISA
