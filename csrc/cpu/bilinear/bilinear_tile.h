// One 64 x 64 tile of one sample's bilinear feature: packing its operands, the signed root, and its gradient.
//
// Each sample's a and b are scaled by powers of two so that their largest entries are about 1, and eps is scaled
// to match. That leaves z unchanged, and keeps a b^T in range for any finite input. The scaled y is what
// `inverse_norm` refers to; freqdg/ops/reference/bilinear.py states the same rule.
#pragma once

#include "support/convert.h"
#include "support/gemm.h"

namespace freqdg::FREQDG_ISA {

constexpr Index kTile = 64;
constexpr Index kTileSize = kTile * kTile;
constexpr Index kTileStride = kTileSize + kTile;  // between stacked tiles: off the cache's 4 KiB period

inline bool takes_pairs(const BilinearArgs& args) { return args.dtype == Dtype::kBFloat16 && has_paired_products(); }

// Leaves (rows + 1) / 2 rows of pairs. Rows are kTile long and lie `stride` apart, and `to` may be `from`.
inline void pair_rows(const float* from, Index rows, Index stride, float* to) {
  const Index half = (rows + 1) / 2;
  for (Index i = 0; i < half; ++i, from += stride, to += stride) {
    for (Index j = 0; j < kTile; j += kLanes) {
      store(to + j, paired(load(from + j), half + i < rows ? load(from + half * stride + j) : Floats{}));
    }
  }
}

// How much of a tile takes part: its channels, in whole vectors. Paired products take all of it.
inline Index extent_of(const BilinearArgs& args, Index channels, Index tile) {
  return takes_pairs(args) ? kTile : min(kTile, round_up(channels - tile * kTile, kLanes));
}
struct Extent {
  Index rows, columns;
};

// body(the offset of each vector in that part of a tile)
template <class F>
FREQDG_INLINE void for_each_vector(Extent extent, F body) {
  const Index run = extent.columns == kTile ? extent.rows * kTile : extent.columns;
  for (Index start = 0; start < extent.rows * kTile; start += max(run, kTile)) {
    for (Index i = start; i < start + run; i += kLanes) body(i);
  }
}

struct Sample {
  float scale_a, scale_b, eps;
  bool sign_root;
  bool cancels;  // some entry is negative, so a sum in a b^T may lose its leading digits
  float along;   // backward: <grad, out> / |y|^2, the part of the gradient that the normalisation removes
};

template <class T>
float scan(const T* data, Index count, bool& negative) {
  Ints top{};
  Floats lowest{};
  for (Index i = 0; i < count; i += kLanes) {
    const Floats x = read(data + i, count - i);
    top = larger_magnitude(top, x);
    lowest = min(lowest, x);
  }
  negative |= lanes_below(lowest, Floats{}) != 0;
  return normaliser(top_exponent(top));
}

inline Sample describe(const BilinearArgs& args, Index index) {
  Sample sample{};
  sample.sign_root = args.sign_root;
  with_type(args.dtype, [&](auto type) {
    using T = decltype(type);
    const Index size_a = args.channels_a * args.positions, size_b = args.channels_b * args.positions;
    sample.scale_a = scan(static_cast<const T*>(args.a) + index * size_a, size_a, sample.cancels);
    sample.scale_b = scan(static_cast<const T*>(args.b) + index * size_b, size_b, sample.cancels);
  });
  const double eps = args.eps * args.positions * sample.scale_a * sample.scale_b;
  sample.eps = static_cast<float>(min(max(eps, 0x1p-124), 0x1p46));
  return sample;
}

// The positions that go through square transposes. One or two left over, as of 7 x 7, are cheaper one by one.
inline Index transposed_positions(Index positions) {
  return positions % kLanes <= kLanes / 8 ? positions / kLanes * kLanes : positions;
}

// packed[positions, its extent] = scale * (one tile of channels)^T, padded with zeros.
inline void pack_channels(const BilinearArgs& args, const void* data, Index channels, Index sample, Index tile,
                          float scale, float* packed) {
  const Index positions = args.positions, blocked = transposed_positions(positions);
  const Index pitch = extent_of(args, channels, tile);
  with_type(args.dtype, [&](auto type) {
    if (args.transposed) {
      const auto* from = static_cast<const decltype(type)*>(data) + sample * positions * channels + tile * kTile;
      for (Index p = 0; p < positions; ++p, from += channels) {
        for (Index c = 0; c < pitch; c += kLanes) {
          store(packed + p * pitch + c, read(from + c, channels - tile * kTile - c) * scale);
        }
      }
      return;
    }
    for (Index c = 0; c < pitch; c += kLanes) {
      const Index first = tile * kTile + c, rows = channels - first;
      const auto* from = static_cast<const decltype(type)*>(data) + (sample * channels + first) * positions;
      const auto* later = from + (c < kTile / 2 ? kTile / 2 : channels - kTile / 2) * positions;
      for (Index p = 0; p < blocked; p += kLanes) {
        Floats block[kLanes];
        if (rows >= kLanes && positions - p >= kLanes) {
          unroll<kLanes>([&](auto i) FREQDG_LAMBDA {
            __builtin_prefetch(later + (p + i) * kLanes);
            block[i] = read(from + i * positions + p) * scale;
          });
        } else {
          for (int i = 0; i < kLanes; ++i)
            block[i] = read(from + i * positions + p, i < rows ? positions - p : 0) * scale;
        }
        transpose(block);
        unroll<kLanes>([&](auto i) FREQDG_LAMBDA {
          if (p + i < positions) store(packed + (p + i) * pitch + c, block[i]);
        });
      }
      for (Index p = blocked; p < positions; ++p) {
        for (int i = 0; i < kLanes; ++i)
          packed[p * pitch + c + i] = read(from + i * positions + p, i < rows)[0] * scale;
      }
    }
  });
}

// The reverse, into a float32 gradient.
inline void unpack_channels(const BilinearArgs& args, const float* packed, Index channels, Index sample, Index tile,
                            float scale, bool accumulate, float* gradient) {
  const Index positions = args.positions, blocked = transposed_positions(positions);
  const Index pitch = extent_of(args, channels, tile);
  for (Index c = 0; c < kTile && tile * kTile + c < channels; c += kLanes) {
    const Index first = tile * kTile + c, rows = min<Index>(channels - first, kLanes);
    float* to = gradient + (sample * channels + first) * positions;
    const float* later = to + (c < kTile / 2 ? kTile / 2 : channels - kTile / 2) * positions;
    for (Index p = 0; p < blocked; p += kLanes) {
      Floats block[kLanes];
      unroll<kLanes>([&](auto i) FREQDG_LAMBDA {
        __builtin_prefetch(later + (p + i) * kLanes);
        block[i] = load(packed + min(p + i, positions - 1) * pitch + c) * scale;
      });
      transpose(block);
      unroll<kLanes>([&](auto i) FREQDG_LAMBDA {
        float* row = to + i * positions + p;
        if (i < rows) write(row, accumulate ? read(row, positions - p) + block[i] : block[i], positions - p);
      });
    }
    for (Index p = blocked; p < positions; ++p) {
      for (Index i = 0; i < rows; ++i) {
        to[i * positions + p] = (accumulate ? to[i * positions + p] : 0) + packed[p * pitch + c + i] * scale;
      }
    }
  }
}

// body(a function that gives y, and its slope, from m and r = 1 / sqrt(|m| + eps))
template <class F>
FREQDG_INLINE void with_root(const Sample& sample, F body) {
  struct Root {
    Floats y, slope;
  };
  const float eps = sample.eps;
  if (!sample.sign_root) {
    return body([=](Floats m, Floats r) FREQDG_LAMBDA { return Root{m * r, r * (0.5f + (0.5f * eps) * (r * r))}; });
  }
  body([=](Floats m, Floats r) FREQDG_LAMBDA {
    const Floats live = m == 0 ? Floats{} : r;
    return Root{(m + (m < 0 ? splat(-eps) : splat(eps))) * live, 0.5f * live};
  });
}

// Returns the sum of y's squares.
inline float signed_root(Extent extent, const float* m, const Sample& sample, float* y) {
  Floats squares{}, earlier{};  // in turn, so that neither waits for its last sum
  with_root(sample, [&, eps = sample.eps](auto root_of) FREQDG_LAMBDA {
    for_each_vector(extent, [&](Index i) FREQDG_LAMBDA {
      const Floats x = load(m + i), root = root_of(x, rsqrt(abs(x) + eps)).y, total = earlier + root * root;
      earlier = squares, squares = total;
      store(y + i, root);
    });
  });
  return sum(squares + earlier);
}

// From y back to m, in place.
inline void undo_signed_root(Extent extent, float eps, float* m) {
  for_each_vector(extent, [&](Index i) FREQDG_LAMBDA {
    const Floats y = load(m + i), square = y * y + 4 * eps;
    store(m + i, (0.5f * y) * (abs(y) + square * rsqrt(square)));
  });
}

// The root's slope is steepest at zero, just where a cancelled float32 sum has no correct digits, and those few
// entries dominate the gradient. So entries far below |a_i| |b_j| are summed again in float64.
inline void refine_cancelled(Extent extent, Index positions, const float* a, const float* b, float* m) {
  constexpr float kCancelled = 0x1p-11f;
  float norms[2][kTile];
  const auto measure = [=](const float* operand, Index pitch, float* to) {
    for (Index c = 0; c < pitch; c += kLanes) {
      Floats squares{};
      for (Index p = 0; p < positions; ++p) squares += load(operand + p * pitch + c) * load(operand + p * pitch + c);
      store(to + c, squares * rsqrt(squares + 0x1p-124f));
    }
  };
  measure(a, extent.rows, norms[0]), measure(b, extent.columns, norms[1]);
  for (Index i = 0; i < extent.rows; ++i) {
    std::uint64_t suspects = 0;
    for (Index j = 0; j < extent.columns; j += kLanes) {
      const Floats least = load(norms[1] + j) * (norms[0][i] * kCancelled);
      suspects |= std::uint64_t{lanes_below(abs(load(m + i * kTile + j)), least)} << j;
    }
    for (; suspects != 0; suspects &= suspects - 1) {
      const int j = __builtin_ctzll(suspects);
      const auto term = [&](Index p) {
        return static_cast<double>(a[p * extent.rows + i]) * b[p * extent.columns + j];
      };
      double even = positions % 2 ? term(positions - 1) : 0, odd = 0;
      for (Index p = 0; p + 1 < positions; p += 2) even += term(p), odd += term(p + 1);
      m[i * kTile + j] = static_cast<float>(even + odd);
    }
  }
}

// Takes m and the gradient that reaches y directly; leaves m's gradient in `m`, and y in `dy`.
inline void signed_root_backward(Extent extent, const Sample& sample, float* m, float* dy) {
  const float eps = sample.eps, along = sample.along;
  with_root(sample, [&](auto root_of) FREQDG_LAMBDA {
    for_each_vector(extent, [&](Index i) FREQDG_LAMBDA {
      const Floats x = load(m + i);
      const auto root = root_of(x, rsqrt(abs(x) + eps));
      store(m + i, (load(dy + i) - root.y * along) * root.slope);
      store(dy + i, root.y);
    });
  });
}

}  // namespace freqdg::FREQDG_ISA
