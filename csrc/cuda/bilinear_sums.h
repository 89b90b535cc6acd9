// What follows a pass over the bilinear feature: its sums over tiles, over samples, and over channels.
#pragma once

#include "bilinear_tiles.h"

namespace freqdg::cuda {

// One block finishes one sample.
struct Normalise {
  Index blocks() const { return f.batch; }
  Index shared_bytes() const { return kThreads * sizeof(float); }

  FREQDG_INLINE void operator()(const Block& block, int sample, char* shared) const {
    constexpr int kReaders = kThreads / kSums * kSums;  // so that each keeps to one sum
    const int count = f.tiles(0) * f.tiles(1) * kSums, thread = block.thread();
    float *totals = reinterpret_cast<float*>(shared), total = 0, squares = 0;
    FREQDG_UNROLL(8)
    for (int i = thread; i < count && thread < kReaders; i += kReaders) total += sums[Index{sample} * count + i];
    totals[thread] = total;
    block.barrier();
    if (thread > f.classes) return;
    total = 0;
    for (int i = 0; i < kReaders; i += kSums) total += totals[i + thread], squares += totals[i + kMostClasses];
    const float norm = squares == 0 ? 0 : 1 / sqrtf(squares);
    if (thread < f.classes) logits[Index{sample} * f.classes + thread] = total * norm;
    if (thread == 0) inverse_norm[sample] = samples[sample].norm = norm;
  }

  Feature f;
  const float* sums;
  float *logits, *inverse_norm;
  Sample* samples;
};

// out = the sum of [pieces, size]
struct AddPieces {
  Index blocks() const { return pieces > 1 ? ceil_div(size, kThreads) : 0; }
  Index shared_bytes() const { return 0; }

  FREQDG_INLINE void operator()(const Block& block, int index, char*) const {
    const Index at = Index{index} * kThreads + block.thread();
    if (at >= size) return;
    float total = 0;
    FREQDG_UNROLL(8)
    for (int piece = 0; piece < pieces; ++piece) total += sums[piece * size + at];
    out[at] = total;
  }

  const float* sums;
  float* out;
  Index size;
  int pieces;
};

// A slab times the other operand. One block has 128 channels of one sample, 16 to a warp, at one run of positions.
// b's gradient goes on from slab to slab in float32, through `before` and `after`.
template <int Which, Precision P>
struct InputGrad {
  using T = Stored<P>;
  static constexpr int kSlots = 3, kParts = stored_parts(P), kDepth = 8 / sizeof(T);  // in blocks of 16 channels
  struct Slot {
    T own[kWarps][kDepth][256];
    Pack<T, 4> other[kDepth][8][kParts][32];
  };

  constexpr int own_blocks() const { return 4 * (Which ? f.tiles(1) : bands); }
  constexpr int parts() const { return (own_blocks() + kWarps - 1) / kWarps; }
  Index blocks() const { return out ? Index{f.batch} * f.runs() * parts() : 0; }
  Index shared_bytes() const { return kSlots * sizeof(Slot); }

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    Slot* slots = reinterpret_cast<Slot*>(shared);
    const int warp = block.thread() / 32, lane = block.thread() % 32, across = 4 * f.tiles(1);
    const int own = index % parts() * kWarps + warp, run = index / parts() % f.runs(),
              sample = index / parts() / f.runs();
    const int columns = min((f.positions - run * 64 + 7) / 8, 8), step = (Which ? across : 1) * 256;
    const bool exists = own < own_blocks();
    const T* from = slab + (Index{sample} * bands * 4 * across + own * (Which ? 1 : across)) * 256;
    const T* other = deep + ((Index{sample} * f.runs() + run) * f.tiles(!Which) + Which * top) * 4096 * kParts;

    const auto fetch = [&](int at) FREQDG_LAMBDA {
      unroll<4>([&](auto n) FREQDG_LAMBDA {
        const int i = (lane + 32 * n) * (16 / sizeof(T));
        if (exists) block.start_copy(slots[at].own[warp][0] + i, from + i / 256 * step + i % 256);
      });
      start_copy<sizeof slots->other>(block, slots[at].other, other);
      from += kDepth * step, other += kDepth * 1024 * kParts;
    };
    float totals[8][4] = {};
    pipeline<kSlots>(block, (Which ? 4 * bands : across) / kDepth, fetch, [&](int at) FREQDG_LAMBDA {
      if (!exists) return;
      const auto add = [&](auto count) FREQDG_LAMBDA {
        constexpr int kCount = decltype(count)::value;
        float sums[kCount][4] = {};  // tensor cores truncate their sums, so each slot's start from zero
        FREQDG_UNROLL(1)
        for (int d = 0; d < kDepth; ++d) {
          Words operands[4 / kDepth], left[4 / kDepth][2];
          operands_of(slots[at].own[warp][d], lane, operands);
          unroll<4 / kDepth>(
              [&](auto k) FREQDG_LAMBDA { left[k][0] = operands[k], left[k][1] = corrections<true>(operands[k]); });
          unroll<kCount>([&](auto n) FREQDG_LAMBDA {
            const Words right[2] = {words_of(slots[at].other[d][n][0][lane]),
                                    words_of(slots[at].other[d][n][kParts - 1][lane])};
            unroll<4 / kDepth>([&](auto k) FREQDG_LAMBDA { multiply<P>(block, sums[n], left[k], right, k); });
          });
        }
        unroll<4 * kCount>([&](auto i) FREQDG_LAMBDA { totals[i / 4][i % 4] += sums[i / 4][i % 4]; });
      };
      columns == 8 ? add(Constant<8>{}) : columns > 2 ? add(Constant<7>{}) : add(Constant<2>{});
    });

    const float scale = samples[sample].scales[Which];
    const Index first = Index{sample} * f.channels[Which] * f.positions;
    const auto each_total = [&](auto body) FREQDG_LAMBDA {
      unroll<32>([&](auto i) FREQDG_LAMBDA {
        const int half = i % 4 / 2, p = run * 64 + i / 4 * 8 + lane % 4 * 2 + i % 2;
        const int c = own * 16 + (Which ? lane / 4 * 2 + half : top * kSide + lane / 4 + 8 * half);
        if (exists && c < f.channels[Which] && p < f.positions) body(totals[i / 4][i % 4], first + c * f.positions + p);
      });
    };
    if (Which && before) each_total([&](float& total, Index at) FREQDG_LAMBDA { total += before[at]; });
    if (Which && after) return each_total([&](float total, Index at) FREQDG_LAMBDA { after[at] = total; });
    with_type(f.dtype, [&](auto type) FREQDG_LAMBDA {
      using Out = decltype(type);
      each_total([&](float total, Index at)
                     FREQDG_LAMBDA { static_cast<Out*>(out)[at] = static_cast<Out>(0.5f * total * scale); });
    });
  }

  FREQDG_INLINE static Words words_of(const Pack<T, 4> four) {
    const auto words = same_bits<Pack<Word, sizeof(T)>>(four);
    return {{words.at[0], words.at[1], words.at[sizeof(T) - 2], words.at[sizeof(T) - 1]}};
  }

  // A block of 16 x 16 as one left operand in bfloat16, or two in TF32. For b it is transposed.
  FREQDG_INLINE static void operands_of(const T* entries, int lane, Words* to) {
    Pack<T, 4> rows[2];
    if constexpr (Which) {
      unroll<4>([&](auto q) FREQDG_LAMBDA {
        const Pack<T, 2> two = reinterpret_cast<const Pack<T, 2>*>(entries)[(lane % 4 + 4 * q) * 8 + lane / 4];
        rows[0].at[q] = two.at[0], rows[1].at[q] = two.at[1];
      });
    } else {
      unroll<2>([&](auto half)
                    FREQDG_LAMBDA { rows[half] = reinterpret_cast<const Pack<T, 4>*>(entries)[32 * half + lane]; });
    }
    const Words upper = words_of(rows[0]), lower = words_of(rows[1]);
    unroll<4 / kDepth>([&](auto k) FREQDG_LAMBDA {
      to[k] = {{upper.at[2 * k], lower.at[2 * k], upper.at[2 * k + 1], lower.at[2 * k + 1]}};
    });
  }

  Feature f;
  const T *slab, *deep;
  const Sample* samples;
  void* out;
  int top, bands;
  const float* before;
  float* after;
};

}  // namespace freqdg::cuda
