// The three products between one tile of the classifier's weights and that tile of a slab of samples' features.
//
// Classes lie a whole feature apart, usually a power of two, so a cache holds only a few hundred of a tile's rows.
// Weights are therefore fetched just ahead of their use, and copied a first-level cache's worth at a time.
#pragma once

#include "bilinear/bilinear_tile.h"
#include "support/gemm.h"

namespace freqdg::FREQDG_ISA {

// The part of a [channels_a, channels_b] matrix that one tile covers.
struct Window {
  Window(const BilinearArgs& args, Index tile_a, Index tile_b)
      : offset(tile_a * kTile * args.channels_b + tile_b * kTile),
        stride(args.channels_b),
        rows(min(kTile, args.channels_a - tile_a * kTile)),
        columns(min(kTile, args.channels_b - tile_b * kTile)),
        extent{extent_of(args, args.channels_a, tile_a), extent_of(args, args.channels_b, tile_b)} {}

  // Row i of the tile, padded with zeros.
  template <class T>
  FREQDG_INLINE void get_row(const T* matrix, Index i, float scale, float* row) const {
    const T* from = matrix + offset + i * stride;
    const Index count = i < rows ? columns : 0;
    if (count == kTile) {
      unroll<kTile / kLanes>([&](auto j) FREQDG_LAMBDA { store(row + j * kLanes, read(from + j * kLanes) * scale); });
    } else {
      for (Index j = 0; j < kTile; j += kLanes) store(row + j, read(from + j, count - j) * scale);
    }
  }

  void put_row(const float* row, Index i, bool accumulate, float* matrix) const {
    for (Index j = 0; j < columns; j += kLanes) {
      float* to = matrix + offset + i * stride + j;
      write(to, accumulate ? load(row + j) + read(to, columns - j) : load(row + j), columns - j);
    }
  }

  const Index offset, stride, rows, columns;
  const Extent extent;
};

// Features are [samples, kTileStride], and logits and their gradients [samples, classes].
class ClassProducts {
 public:
  static Index scratch_size(const BilinearArgs& args, Index slab) {
    return copy_size(args) + round_up(slab * args.classes, kTile);
  }

  ClassProducts(const BilinearArgs& args, Lookahead& ahead, float* scratch)
      : classes_(args.classes),
        features_(args.channels_a * args.channels_b),
        lead_(min(kTile, ceil_div(kLeadingRows, max<Index>(classes_, 1)))),
        paired_(takes_pairs(args) && classes_ >= kPairedClasses),
        weight_(args.weight),
        ahead_(ahead),
        copy_(scratch),
        grad_pairs_(scratch + copy_size(args)) {}

  // Adds one of `parts` shares of the rows that a product with `matrix` starts on to the lookahead.
  void expect(const float* matrix, const Window& window, Index parts, Index part) const {
    const Range rows = share(matrix ? lead_ : 0, parts, part);
    for (Index i = rows.begin; i < rows.end; ++i) expect_row(matrix, window, i);
  }

  // logits += y weight^T. It may overwrite y.
  void add_logits(const Window& window, Index samples, float* y, double* logits) const {
    for (Index i = 0; paired_ && i < samples; ++i) {
      for (Index row = 0; row < window.rows; row += kBlockRows) pair_block(y + i * kTileStride + row * kTile);
    }
    const Index groups = ceil_div(classes_, kGemmRows), sample_tiles = ceil_div(samples, kGemmVectors);
    for (Index step = 0; step < groups * ceil_div(window.rows, kBlockRows); ++step) {
      const Index first = step / groups * kBlockRows, next_first = (step + 1) / groups * kBlockRows;
      const Range group = share(classes_, groups, step % groups), next = share(classes_, groups, (step + 1) % groups);
      for (Index k = 0; k < group.size(); ++k) {
        for (Index i = 0; i < kBlockRows; ++i) {
          window.get_row(weight_ + (group.begin + k) * features_, first + i, 1, copy_ + k * kBlockStride + i * kTile);
        }
        if (paired_) pair_block(copy_ + k * kBlockStride);
      }
      ahead_.reset();
      for (Index k = next.begin; next_first < window.rows && k < next.end; ++k) {
        ahead_.add(weight_ + k * features_ + window.offset + next_first * window.stride, kBlockRows, window.stride);
      }
      for (Index tile = 0; tile < sample_tiles; ++tile) {
        const Range some = share(samples, sample_tiles, tile);
        with_constant<kGemmRows>(group.size(), [&](auto classes) FREQDG_LAMBDA {
          with_constant<kGemmVectors>(some.size(), [&](auto count) FREQDG_LAMBDA {
            const auto add = paired_ ? &ClassProducts::add_sums<classes, count, true>
                                     : &ClassProducts::add_sums<classes, count, false>;
            (this->*add)(y + some.begin * kTileStride + first * kTile, logits + some.begin * classes_ + group.begin);
          });
        });
      }
    }
  }

  // y_grad = grad weight
  void feature_grad(const Window& window, Index samples, const float* grad, float* y_grad) const {
    const Strided<float> left = operand({grad, classes_, 1}, samples, classes_);
    for (Index i = 0; i < window.extent.rows; ++i) {
      for (Index k = 0; k < classes_; ++k) window.get_row(weight_ + k * features_, i, 1, copy_ + k * kTile);
      if (paired_) pair_rows(copy_, classes_, kTile, copy_);
      expect_next(weight_, window, i, samples, y_grad);
      gemm(paired_, samples, window.extent.columns, depth(classes_), left, copy_, kTile, y_grad + i * kTile,
           kTileStride, false, &ahead_);
    }
  }

  // total = (or +=) grad^T y. It may overwrite y.
  void weight_grad(const Window& window, Index samples, const float* grad, float* y, bool accumulate,
                   float* total) const {
    const bool direct = window.columns % kLanes == 0;
    const Strided<float> left = operand({grad, 1, classes_}, classes_, samples);
    for (Index i = 0; i < window.rows; ++i) {
      expect_next(total, window, i, samples, y);
      if (paired_) pair_rows(y + i * kTile, samples, kTileStride, y + i * kTile);
      gemm(paired_, classes_, window.columns, depth(samples), left, y + i * kTile, kTileStride,
           direct ? total + window.offset + i * window.stride : copy_, direct ? features_ : kTile, direct && accumulate,
           &ahead_);
      for (Index k = 0; !direct && k < classes_; ++k) {
        window.put_row(copy_ + k * kTile, i, accumulate, total + k * features_);
      }
    }
  }

 private:
  static constexpr Index kLeadingRows = 128;
  static constexpr Index kBlockRows = 16, kBlockStride = kBlockRows * kTile + kTile;
  static constexpr Index kPairedClasses = 24;  // with fewer, pairing the operands costs as much as it saves

  static Index copy_size(const BilinearArgs& args) { return max(args.classes * kTile, kGemmRows * kBlockStride); }
  static void pair_block(float* block) { pair_rows(block, kBlockRows, kTile, block); }
  Index depth(Index length) const { return paired_ ? ceil_div(length, 2) : length; }

  // The logits' gradient, as the left operand of a product.
  Strided<float> operand(Strided<float> grad, Index rows, Index length) const {
    if (!paired_) return grad;
    const Index half = depth(length);
    for (Index i = 0; i < rows; ++i) {
      const auto entry = [&](Index j) {
        return splat(j < length ? grad.data[i * grad.row_stride + j * grad.column_stride] : 0);
      };
      for (Index j = 0; j < half; ++j) grad_pairs_[i * half + j] = paired(entry(j), entry(half + j))[0];
    }
    return {grad_pairs_, half, 1};
  }

  void expect_row(const float* matrix, const Window& window, Index i) const {
    if (i < window.rows) ahead_.add(matrix + window.offset + i * window.stride, classes_, features_);
  }

  void expect_next(const float* matrix, const Window& window, Index i, Index samples, const float* y) const {
    ahead_.reset();
    expect_row(matrix, window, i + lead_);
    if (i + 1 < kTile) ahead_.add(y + (i + 1) * kTile, samples, kTileStride);
  }

  // Inner products of the copied block's classes with some samples' rows.
  template <int Classes, int Samples, bool Paired>
  __attribute__((noinline)) void add_sums(const float* y, double* logits) const {
    Floats total[Classes][Samples] = {};
    const float* weight = copy_;
    Lookahead::interleave(&ahead_, kBlockRows * kTile / kLanes / (Paired ? 2 : 1), [&]() FREQDG_LAMBDA {
      Floats values[Samples];
      unroll<Samples>([&](auto j) FREQDG_LAMBDA { values[j] = load(y + j * kTileStride); });
      unroll<Classes>([&](auto k) FREQDG_LAMBDA {
        const Floats row = load(weight + k * kBlockStride);
        unroll<Samples>([&](auto j) FREQDG_LAMBDA { multiply_add<Paired>(total[k][j], row, values[j]); });
      });
      y += kLanes, weight += kLanes;
    });
    unroll<Samples>([&](auto j) FREQDG_LAMBDA {
      unroll<Classes>([&](auto k) FREQDG_LAMBDA { logits[j * classes_ + k] += sum(total[k][j]); });
    });
  }

  const Index classes_, features_, lead_;
  const bool paired_;
  const float* const weight_;
  Lookahead& ahead_;
  float *const copy_, *const grad_pairs_;
};

}  // namespace freqdg::FREQDG_ISA
