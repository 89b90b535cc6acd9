// Passes over the bilinear feature. One block keeps one 64 x 64 tile's weights, or their gradient, in registers while
// a piece of the batch goes by. A warp has 32 x 16 entries, and a thread four neighbours in each of four rows.
#pragma once

#include "bilinear_pack.h"

namespace freqdg::cuda {

enum class Pass {
  kSums,        // of y's squares and of the logits, unnormalised, into [batch, tiles, kSums]
  kFeature,     // z
  kSlopes,      // twice m's gradient, into a slab: [batch, rows / 16, columns / 16, 16, 16], both padded
  kWeightGrad,  // into [pieces, classes, features]
};
constexpr int kSums = kMostClasses + 1;

struct Tiling {
  Feature f;
  const Words* flat[2];
  const Sample* samples;
  const float* weight;
  const void* grad;  // the feature's, when there are no classes
  void* out;
  int top, bands, each;  // the first tile down a, and how many; the samples in a piece
};

// `IsLong`: a sample's positions take several slots of the pipeline. Otherwise a slot in bfloat16 holds two samples, so
// that one's products overlap the other's arithmetic: the registers allow only two warps to a scheduler.
template <Pass Kind, Precision P, bool IsLong>
struct Tiles : Tiling {
  static constexpr int kParts = stored_parts(P), kSlots = 4 - kParts, kSteps = Feature::steps_in_a_slot(P);
  static constexpr int kSamples = P == Precision::kBFloat16 && !IsLong ? 2 : 1;
  struct Operands {
    Words a[kSteps][kParts][4][32], b[kSteps][4][32];
  };
  struct alignas(128) Slot {
    Operands operands[kSamples];
    Sample samples[kSamples];
  };
  struct Shared {
    Slot slots[kSlots];
    float sums[2][kWarps][kSamples * kSums];
  };
  using Entries = float[4][4];  // rows 8 apart, by columns

  static constexpr int words(int which) { return kSteps * 128 * Arrange::flat_parts(P, which); }  // in a slot
  Index blocks() const { return out ? Index{bands} * f.tiles(1) * ceil_div(f.batch, each) : 0; }
  Index shared_bytes() const { return sizeof(Shared); }

  FREQDG_INLINE void operator()(const Block& block, int index, char* memory) const {
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int tiles = bands * f.tiles(1), tile = index % tiles, piece = index / tiles, slots = IsLong ? f.slots() : 1;
    const int own[2] = {top + tile / f.tiles(1), tile % f.tiles(1)}, thread = block.thread(), warp = thread / 32;
    const int row = own[0] * kSide + warp / 4 * 32 + thread % 32 / 4,
              column = own[1] * kSide + warp % 4 * 16 + thread % 4 * 4;
    const int first = piece * each, end = min(first + each, f.batch);

    const Words* from[2];
    unroll<2>([&](auto which) FREQDG_LAMBDA {
      from[which] = flat[which] + (Index{first} * f.tiles(which) + own[which]) * slots * words(which);
    });
    int fetched = first, fetched_slots = 0;
    const auto fetch = [&](int at) FREQDG_LAMBDA {
      unroll<kSamples>([&](auto n) FREQDG_LAMBDA {
        if (n > 0 && fetched == end) return;
        const bool is_last = !IsLong || ++fetched_slots == slots;
        unroll<2>([&](auto which) FREQDG_LAMBDA {
          constexpr int kWords = words(decltype(which)::value);
          Operands& to = shared.slots[at].operands[n];
          start_copy<kWords * sizeof(Words)>(block, which ? to.b[0] : to.a[0][0], from[which]);
          from[which] += is_last ? ((f.tiles(which) - 1) * slots + 1) * kWords : kWords;
        });
        start_copy<sizeof(Sample)>(block, shared.slots[at].samples + n, samples + fetched);
        if (is_last) ++fetched, fetched_slots = 0;
      });
    };

    Entries held[kMostClasses] = {}, m = {}, rest = {};
    if (Kind == Pass::kSums || Kind == Pass::kSlopes) {
      unroll<kMostClasses>([&](auto k) FREQDG_LAMBDA {
        if (k < f.classes) load(held[k], weight + k * f.size(), row, column);
      });
    }
    int sample = first, slots_done = 0, parity = 0;
    const auto report = [&]() FREQDG_LAMBDA {  // the last slot's samples, after a barrier
      const int whose = sample - kSamples + thread / kSums;
      if (Kind != Pass::kSums || thread >= kSamples * kSums || whose < first || whose >= end) return;
      float total = 0;
      unroll<kWarps>([&](auto w) FREQDG_LAMBDA { total += shared.sums[parity ^ 1][w][thread]; });
      static_cast<float*>(out)[(Index{whose} * tiles + tile) * kSums + thread % kSums] = total;
    };
    // `is_usual`: it classifies, with the default root.
    const auto finish = [&](const Sample& s, int n, auto is_usual) FREQDG_LAMBDA {
      Entries y, slope;
      !is_usual&& f.sign_root ? roots<true>(m, s.eps, y, slope) : roots<false>(m, s.eps, y, slope);
      if constexpr (Kind == Pass::kSums) {
        sum(block, y, held, shared.sums[parity][warp] + n * kSums);
      } else if constexpr (Kind == Pass::kFeature) {
        each_entry([&](auto i, auto j) FREQDG_LAMBDA { y[i][j] *= s.norm; });
        with_type(f.dtype, [&](auto type) FREQDG_LAMBDA {
          store(y, static_cast<decltype(type)*>(out) + (sample + n) * f.size(), row, column);
        });
      } else if constexpr (Kind == Pass::kWeightGrad) {
        each_class([&](auto k) FREQDG_LAMBDA {
          const float factor = s.grad[k];
          each_entry([&](auto i, auto j) FREQDG_LAMBDA { held[k][i][j] += factor * y[i][j]; });
        });
      } else {
        write_slopes(s, sample + n, row, column, y, slope, held, !is_usual && grad);
      }
    };

    pipeline<kSlots>(block, ceil_div(end - first, kSamples) * slots, fetch, [&](int at) FREQDG_LAMBDA {
      const Slot& slot = shared.slots[at];
      if (slots_done == 0) report();
      const int count = min(end - sample, kSamples);
      if (!IsLong && count == kSamples &&
          !(f.sign_root | !!grad | is_exact(slot.samples[0]) | is_exact(slot.samples[kSamples - 1]))) {
        unroll<kSamples>([&](auto n) FREQDG_LAMBDA {
          add_products(block, m, slot.operands[n], true);
          finish(slot.samples[n], n, std::true_type{});
        });
      } else {
        FREQDG_UNROLL(1)
        for (int n = 0; n < count; ++n) {
          const bool is_first = !IsLong || slots_done == 0;
          is_exact(slot.samples[n]) ? add_exactly(block, m, rest, slot.operands[n], is_first)
                                    : add_products(block, m, slot.operands[n], is_first);
          if (IsLong && ++slots_done < slots) return;
          finish(slot.samples[n], n, std::false_type{});
        }
      }
      sample += kSamples, slots_done = 0, parity ^= 1;
    });
    block.barrier();
    report();
    if (Kind != Pass::kWeightGrad) return;
    unroll<kMostClasses>([&](auto k) FREQDG_LAMBDA {
      if (k < f.classes) store(held[k], static_cast<float*>(out) + (piece * f.classes + k) * f.size(), row, column);
    });
  }

  template <class F>
  FREQDG_INLINE static void each_entry(F body) {
    unroll<4>([&](auto i) FREQDG_LAMBDA { unroll<4>([&](auto j) FREQDG_LAMBDA { body(i, j); }); });
  }

  // Classes that do not exist are zeros. A branch for each would keep their sums from overlapping.
  template <class F>
  FREQDG_INLINE void each_class(F body) const {
    unroll<kMostClasses - 1>(body);
    if (kSamples > 1 || f.classes == kMostClasses) body(Constant<kMostClasses - 1>{});
  }

  // This thread's entries of an array that is shaped as the feature.
  template <class T>
  FREQDG_INLINE void load(Entries& to, const T* from, int row, int column) const {
    unroll<4>([&](auto i) FREQDG_LAMBDA {
      const T* own = from + (row + 8 * i) * f.channels[1] + column;
      const int count = row + 8 * i < f.channels[0] ? f.channels[1] - column : 0;
      Pack<T, 4> four{};
      if (f.channels[1] % 4) {
        unroll<4>([&](auto j) FREQDG_LAMBDA { four.at[j] = j < count ? own[j] : T{}; });
      } else if (count > 0) {
        four = *reinterpret_cast<const Pack<T, 4>*>(own);
      }
      unroll<4>([&](auto j) FREQDG_LAMBDA { to[i][j] = static_cast<float>(four.at[j]); });
    });
  }
  template <class T>
  FREQDG_INLINE void store(const Entries& from, T* to, int row, int column) const {
    unroll<4>([&](auto i) FREQDG_LAMBDA {
      T* own = to + (row + 8 * i) * f.channels[1] + column;
      const int count = row + 8 * i < f.channels[0] ? f.channels[1] - column : 0;
      Pack<T, 4> four;
      unroll<4>([&](auto j) FREQDG_LAMBDA { four.at[j] = static_cast<T>(from[i][j]); });
      if (f.channels[1] % 4) {
        unroll<4>([&](auto j) FREQDG_LAMBDA {
          if (j < count) own[j] = four.at[j];
        });
      } else if (count > 0) {
        *reinterpret_cast<Pack<T, 4>*>(own) = four;
      }
    });
  }

  // The root is steepest at zero, just where a sum of signed terms has few correct digits. That shows in float32's
  // results, in the sign root, which jumps there, and in any gradient, which those few entries dominate.
  FREQDG_INLINE bool is_exact(const Sample& s) const {
    return s.is_signed && (Kind == Pass::kSlopes || P == Precision::kFloat32 || f.sign_root);
  }

  template <class T>
  FREQDG_INLINE static void add_step(const Block& block, T (&totals)[2][2][4], const Operands& operands, int step) {
    const int warp = block.thread() / 32, lane = block.thread() % 32;
    const Words b = operands.b[step][warp % 4][lane], right[2] = {b, corrections<false>(b)};
    unroll<2>([&](auto down) FREQDG_LAMBDA {
      const int rows = warp / 4 * 2 + down;
      const Words left[2] = {operands.a[step][0][rows][lane], operands.a[step][kParts - 1][rows][lane]};
      unroll<2>([&](auto across) FREQDG_LAMBDA { multiply<P>(block, totals[down][across], left, right, across); });
    });
  }
  template <class T>
  FREQDG_INLINE static T entry(const T (&totals)[2][2][4], int i, int j) {
    return totals[i / 2][j / 2][i % 2 * 2 + j % 2];
  }

  // Tensor cores truncate their sums, so each slot's start from zero.
  FREQDG_INLINE static void add_products(const Block& block, Entries& m, const Operands& operands, bool is_first) {
    float totals[2][2][4] = {};
    unroll<kSteps>([&](auto step) FREQDG_LAMBDA { add_step(block, totals, operands, step); });
    each_entry([&](auto i, auto j)
                   FREQDG_LAMBDA { m[i][j] = is_first ? entry(totals, i, j) : m[i][j] + entry(totals, i, j); });
  }

  // `rest` holds what a float32 cannot.
  FREQDG_INLINE static void add_exactly(const Block& block, Entries& m, Entries& rest, const Operands& operands,
                                        bool is_first) {
    double totals[2][2][4] = {};
    FREQDG_UNROLL(1)
    for (int step = 0; step < kSteps; ++step) add_step(block, totals, operands, step);
    each_entry([&](auto i, auto j) FREQDG_LAMBDA {
      const double total = is_first ? entry(totals, i, j) : entry(totals, i, j) + m[i][j] + rest[i][j];
      m[i][j] = static_cast<float>(total), rest[i][j] = static_cast<float>(total - m[i][j]);
    });
  }

  // y is sign(m) sqrt(|m| + eps) with `Sign`, and otherwise m / sqrt(|m| + eps). The slope is doubled.
  template <bool Sign>
  FREQDG_INLINE static void roots(const Entries& m, float eps, Entries& y, Entries& slope) {
    each_entry([&](auto i, auto j) FREQDG_LAMBDA {
      const float shifted = abs(m[i][j]) + eps, root = Sign && m[i][j] == 0 ? 0 : rough_rsqrt(shifted);
      y[i][j] = (Sign ? copysignf(shifted, m[i][j]) : m[i][j]) * root;
      slope[i][j] = Sign ? root : root + root * (eps * root * root);
    });
  }

  // Over the warp. At each of the first three exchanges a lane hands over half of its classes.
  FREQDG_INLINE void sum(const Block& block, const Entries& y, const Entries (&weights)[kMostClasses],
                         float* to) const {
    const int lane = block.thread() % 32;
    float squares = 0, logits[kMostClasses] = {};
    each_entry([&](auto i, auto j) FREQDG_LAMBDA { squares += y[i][j] * y[i][j]; });
    each_class([&](auto k) FREQDG_LAMBDA {
      each_entry([&](auto i, auto j) FREQDG_LAMBDA { logits[k] += y[i][j] * weights[k][i][j]; });
    });
    unroll<5>([&](auto level) FREQDG_LAMBDA {
      constexpr int kDistance = 16 >> level, kHalf = kMostClasses / 2 >> level;
      const bool is_upper = lane & kDistance;
      unroll<kHalf>([&](auto k) FREQDG_LAMBDA {
        const float low = logits[k], high = logits[k + kHalf];
        logits[k] = (is_upper ? high : low) + block.swap(is_upper ? low : high, kDistance);
      });
      if (kHalf == 0) logits[0] += block.swap(logits[0], kDistance);
      squares += block.swap(squares, kDistance);
    });
    if (lane % 4 == 0) to[lane / 4] = logits[0];
    if (lane == 0) to[kMostClasses] = squares;
  }

  FREQDG_INLINE void write_slopes(const Sample& s, int sample, int row, int column, const Entries& y,
                                  const Entries& slope, const Entries (&weights)[kMostClasses], bool pools) const {
    Entries z_grad;  // times the norm
    if (pools) {
      with_type(f.dtype, [&](auto type) FREQDG_LAMBDA {
        load(z_grad, static_cast<const decltype(type)*>(grad) + sample * f.size(), row, column);
      });
      each_entry([&](auto i, auto j) FREQDG_LAMBDA { z_grad[i][j] = z_grad[i][j] * s.norm - y[i][j] * s.along; });
    } else {
      each_entry([&](auto i, auto j) FREQDG_LAMBDA { z_grad[i][j] = -y[i][j] * s.along; });
      each_class([&](auto k) FREQDG_LAMBDA {
        each_entry([&](auto i, auto j) FREQDG_LAMBDA { z_grad[i][j] += s.grad[k] * weights[k][i][j]; });
      });
    }
    const Index blocks = 4 * f.tiles(1), first = (Index{sample} * bands - top) * 4 + row / 16;
    Stored<P>* to = static_cast<Stored<P>*>(out) + (first * blocks + column / 16) * 256 + row % 16 * 16 + column % 16;
    unroll<4>([&](auto i) FREQDG_LAMBDA {
      Pack<Stored<P>, 4> four;
      unroll<4>([&](auto j) FREQDG_LAMBDA {
        const float value = z_grad[i][j] * slope[i][j];
        four.at[j] = static_cast<Stored<P>>(P == Precision::kTf32 ? nearest_tf32(value) : value);
      });
      *reinterpret_cast<Pack<Stored<P>, 4>*>(to + i / 2 * blocks * 256 + i % 2 * 128) = four;
    });
  }
};

}  // namespace freqdg::cuda
