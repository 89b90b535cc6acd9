// The low-rank enhancement's weights, and its products between wide arrays, [rows, channels], and thin ones,
// [rows, width * parts]. Rows are numbered across the batch, past each sample's prefix.
#pragma once

#include "product.h"
#include "tile.h"

namespace freqdg::cuda {

// `down` and `up`, numbered 0 and 1, and how their transforms along the channels are cut: 2^shift columns to a block.
// Folded, each is [channels, width, parts]. In the real form the transform has no stages.
struct Weights {
  Weights() = default;
  Weights(Index channels, Index width, Index parts)
      : stages(parts == 2 ? Stages::of(channels) : Stages{}),
        channels(channels),
        features(parts == 2 ? channels / 2 + 1 : channels),
        width(width),
        parts(parts),
        shift(tile_shift(channels, 1024, min<Index>(width, 32))),
        tiles(ceil_div(width, 1 << shift)),
        lanes(1 << shift) {
    stages.length = channels;
  }

  constexpr int pitch() const { return Tile::pitch_for(lanes.value); }
  constexpr Index size() const { return Index{channels} * width * parts; }
  FREQDG_INLINE int at(int which, int f, int j) const { return which ? j * features + f : f * width + j; }
  FREQDG_INLINE Complex& entry(const Tile& tile, int c, int line) const {
    return parts == 2 ? tile.at_frequency(c, line) : tile.at(c, line);
  }
  // On the way up, a frequency stands for its mirror image too.
  FREQDG_INLINE float gain(int which, int f) const {
    return parts == 1 ? 1 : (which && f != mirror(f, channels) ? 2 : 1) * rsqrt(static_cast<float>(channels));
  }

  Stages stages;
  int channels, features, width, parts, shift, tiles;
  Divisor lanes;
};

struct Fold {
  Index blocks() const { return 2 * w.tiles; }
  Index shared_bytes() const { return Tile::bytes(w.stages, w.pitch()); }

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    const Tile tile(block, w.stages, w.pitch(), shared);
    const int which = index / w.tiles, start = index % w.tiles << w.shift;
    tile.for_each(w.channels, w.lanes, [&](int f, int line) FREQDG_LAMBDA {
      const bool exists = f < w.features && start + line < w.width;
      tile.at(f, line) = {exists ? (which ? up : down)[w.at(which, f, start + line)] * w.gain(which, f) : 0, 0};
    });
    tile.transform<false>(w.lanes);
    tile.for_each(w.channels, w.lanes, [&](int c, int line) FREQDG_LAMBDA {
      if (start + line >= w.width) return;
      float* to = folded + which * w.size() + (c * w.width + start + line) * w.parts;
      const Complex value = w.entry(tile, c, line);
      to[w.parts - 1] = value.im, to[0] = value.re;
    });
  }

  Weights w;
  const float *down, *up;
  float* folded;
};

// Adds up the pieces of the folded weights' gradients, [2, pieces, channels, width, parts], and undoes `Fold`.
struct Unfold {
  Index blocks() const { return 2 * w.tiles; }
  Index shared_bytes() const { return Tile::bytes(w.stages, w.pitch()); }

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    const int which = index / w.tiles, start = index % w.tiles << w.shift;
    float* out = which ? up_grad : down_grad;
    if (!out) return;
    const Tile tile(block, w.stages, w.pitch(), shared);
    block.barrier();
    tile.for_each(w.channels, w.lanes, [&](int c, int line) FREQDG_LAMBDA {
      const float* from = sums + which * pieces * w.size() + (c * w.width + min(start + line, w.width - 1)) * w.parts;
      Complex total{};
      FREQDG_UNROLL(8)
      for (int piece = 0; piece < pieces; ++piece)
        total = total + Complex{from[piece * w.size()], from[piece * w.size() + w.parts - 1]};
      w.entry(tile, c, line) = total;
    });
    tile.transform<true>(w.lanes);
    tile.for_each(w.features, w.lanes, [&](int f, int line) FREQDG_LAMBDA {
      if (start + line < w.width) out[w.at(which, f, start + line)] = tile.at(f, line).re * w.gain(which, f);
    });
  }

  Weights w;
  const float* sums;
  float *down_grad, *up_grad;
  int pieces;
};

struct Rows {
  FREQDG_INLINE Index offset(int row) const { return (row + Index{tokens.quotient(row) + 1} * prefix) * channels; }

  Dtype dtype;
  int count;
  Divisor tokens;
  int prefix, channels, thin;  // the last is a thin row's length
};

// thin = wide folded
struct Narrow {
  Index blocks() const { return thin ? Deep::tiles(rows.count, rows.thin) : 0; }
  Index shared_bytes() const { return sizeof(Deep::Panels); }

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    with_type(rows.dtype, [&](auto type) FREQDG_LAMBDA {
      const auto* from = static_cast<const decltype(type)*>(wide);
      Deep::run<true, false>(
          block, shared, index, rows.count, rows.thin, rows.channels,
          [&](int row, int c) FREQDG_LAMBDA { return from[rows.offset(row) + c]; },
          [&](int j, int c) FREQDG_LAMBDA { return folded[c * rows.thin + j]; },
          [&](int row, int j, float sum) FREQDG_LAMBDA { thin[Index{row} * rows.thin + j] = sum; });
    });
  }

  Rows rows;
  const void* wide;
  const float* folded;
  float* thin;
};

// wide = thin folded^T
struct Widen {
  Index blocks() const { return wide ? Broad::tiles(rows.count, rows.channels) : 0; }
  Index shared_bytes() const { return sizeof(Broad::Panels); }

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    Broad::run<true, true>(
        block, shared, index, rows.count, rows.channels, rows.thin,
        [&](int row, int j) FREQDG_LAMBDA { return thin[Index{row} * rows.thin + j]; },
        [&](int c, int j) FREQDG_LAMBDA { return folded[c * rows.thin + j]; },
        [&](int row, int c, float sum) FREQDG_LAMBDA {
          const Index at = rows.offset(row) + c;
          with_type(rows.dtype, [&](auto type) FREQDG_LAMBDA {
            static_cast<decltype(type)*>(wide)[at] = static_cast<decltype(type)>(sum);
          });
        });
  }

  Rows rows;
  const float *thin, *folded;
  void* wide;
};

// sums[piece] = wide^T thin, over one piece of the rows
struct WeightGrad {
  Index blocks() const { return sums ? pieces * Broad::tiles(rows.channels, rows.thin) : 0; }
  Index shared_bytes() const { return sizeof(Broad::Panels); }

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    const int tiles = Broad::tiles(rows.channels, rows.thin), piece = index / tiles;
    const int first = Index{rows.count} * piece / pieces, end = Index{rows.count} * (piece + 1) / pieces;
    float* to = sums + Index{piece} * rows.channels * rows.thin;
    with_type(rows.dtype, [&](auto type) FREQDG_LAMBDA {
      const auto* from = static_cast<const decltype(type)*>(wide);
      Broad::run<false, false>(
          block, shared, index % tiles, rows.channels, rows.thin, end - first,
          [&](int c, int row) FREQDG_LAMBDA { return from[rows.offset(first + row) + c]; },
          [&](int j, int row) FREQDG_LAMBDA { return thin[Index{first + row} * rows.thin + j]; },
          [&](int c, int j, float sum) FREQDG_LAMBDA { to[c * rows.thin + j] = sum; });
    });
  }

  Rows rows;
  const void* wide;
  const float* thin;
  float* sums;
  int pieces;
};

// One block copies one row of a prefix, or without a source clears it.
struct Prefix {
  Index blocks() const { return out ? Index{rows.count / rows.tokens.value} * rows.prefix : 0; }
  Index shared_bytes() const { return 0; }

  FREQDG_INLINE void operator()(const Block& block, int index, char*) const {
    const Index offset = (index + Index{index / rows.prefix} * rows.tokens.value) * rows.channels;
    with_type(rows.dtype, [&](auto type) FREQDG_LAMBDA {
      using T = decltype(type);
      for (int c = block.thread(); c < rows.channels; c += kThreads) {
        static_cast<T*>(out)[offset + c] = source ? static_cast<const T*>(source)[offset + c] : static_cast<T>(0.0f);
      }
    });
  }

  Rows rows;
  const void* source;
  void* out;
};

}  // namespace freqdg::cuda
