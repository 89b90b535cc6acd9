// The bilinear ops' operands, a and b, numbered 0 and 1: each sample's constants, and copies in the order in which
// warps take them. Samples are scaled as freqdg/ops/reference/bilinear.py describes, and padded with zeros.
#pragma once

#include "fragments.h"

namespace freqdg::cuda {

constexpr int kSide = 64, kMostClasses = 8;  // of a tile of the feature, and whose weights fit the registers

struct Feature {
  constexpr bool is_half() const { return precision == Precision::kBFloat16; }
  constexpr int tiles(int which) const { return (channels[which] + kSide - 1) / kSide; }
  constexpr Index size() const { return Index{channels[0]} * channels[1]; }
  // The positions as the depth of a product, in steps of 8 words, which come in slots. One slot holds 7 x 7.
  static constexpr int steps_in_a_slot(Precision precision) { return precision == Precision::kBFloat16 ? 4 : 7; }
  constexpr int slots() const { return is_half() ? (positions + 63) / 64 : (positions + 55) / 56; }
  constexpr int steps() const { return slots() * steps_in_a_slot(precision); }
  // And as its columns, in runs of up to 64.
  constexpr int runs() const { return (positions + 63) / 64; }

  Dtype dtype;
  Precision precision;
  int batch, channels[2], positions, classes;
  bool sign_root;
};

struct alignas(16) Sample {
  float eps, norm, along;  // the last is <grad, out> norm^2
  int is_signed;
  float scales[2], unused[2], grad[kMostClasses];  // the last is times the norm
};

// Every thread gets the result.
template <class T, class F>
FREQDG_INLINE T over_block(const Block& block, char* shared, T value, F combine) {
  T* values = reinterpret_cast<T*>(shared);
  for (int step = 16; step > 0; step /= 2) value = combine(value, block.swap(value, step));
  block.barrier();
  if (block.thread() % 32 == 0) values[block.thread() / 32] = value;
  block.barrier();
  value = values[0];
  for (int warp = 1; warp < kWarps; ++warp) value = combine(value, values[warp]);
  return value;
}

// use(get(i)) for this thread's share of one of the pieces of [0, size), with many loads at a time. Past the end it is
// zero.
template <class Get, class Use>
FREQDG_INLINE void in_batches(const Block& block, int piece, int pieces, int size, Get get, Use use) {
  constexpr int kInFlight = 16;
  FREQDG_UNROLL(1)
  for (int first = piece * kInFlight * kThreads + block.thread(); first < size;
       first += pieces * kInFlight * kThreads) {
    decltype(get(0)) values[kInFlight] = {};
    unroll<kInFlight>([&](auto n) FREQDG_LAMBDA {
      if (first + n * kThreads < size) values[n] = get(first + n * kThreads);
    });
    unroll<kInFlight>([&](auto n) FREQDG_LAMBDA { use(values[n]); });
  }
}

// One block finds, in one piece of one operand of one sample, the largest exponent and whether an entry is negative.
struct Survey {
  static constexpr Word kNegative = 1;
  Index blocks() const { return Index{2} * f.batch * pieces; }
  Index shared_bytes() const { return kWarps * sizeof(Word); }

  FREQDG_INLINE static Word merged(Word x, Word y) { return max(x, y) | ((x | y) & kNegative); }
  FREQDG_INLINE Word of(int sample, int which) const {
    Word all = 0;
    for (int piece = 0; piece < pieces; ++piece) all = merged(all, found[(Index{sample} * 2 + which) * pieces + piece]);
    return all;
  }
  FREQDG_INLINE static float scale(Word all) {
    return same_bits<float>((254 - min<Word>(max<Word>(all >> 23, 1), 253)) << 23);
  }

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    const int which = index / pieces % 2, size = f.channels[which] * f.positions;
    Word top = 0;
    bool is_negative = false;
    with_type(f.dtype, [&](auto type) FREQDG_LAMBDA {
      const auto* from = static_cast<const decltype(type)*>(operands[which]) + Index{index / pieces / 2} * size;
      in_batches(
          block, index % pieces, pieces, size, [&](int i) FREQDG_LAMBDA { return from[i]; },
          [&](auto entry) FREQDG_LAMBDA {
            const float x = static_cast<float>(entry);
            top = max(top, same_bits<Word>(x) & 0x7f800000), is_negative |= x < 0;
          });
    });
    top = over_block(block, shared, top | is_negative, [](Word x, Word y) FREQDG_LAMBDA { return merged(x, y); });
    if (block.thread() == 0) found[index] = top;
  }

  Feature f;
  const void* operands[2];
  Word* found;
  int pieces;
};

// One block sums grad * out over one piece of one sample.
struct Overlap {
  Index blocks() const { return grad ? Index{batch} * pieces : 0; }
  Index shared_bytes() const { return kWarps * sizeof(float); }

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    float total = 0;
    with_type(dtype, [&](auto type) FREQDG_LAMBDA {
      const auto* g = static_cast<const decltype(type)*>(grad) + Index{index / pieces} * size;
      const auto* z = static_cast<const decltype(type)*>(out) + Index{index / pieces} * size;
      in_batches(
          block, index % pieces, pieces, size,
          [&](int i) FREQDG_LAMBDA { return Pack<decltype(type), 2>{{g[i], z[i]}}; },
          [&](auto two) FREQDG_LAMBDA { total += static_cast<float>(two.at[0]) * static_cast<float>(two.at[1]); });
    });
    total = over_block(block, shared, total, [](float x, float y) FREQDG_LAMBDA { return x + y; });
    if (block.thread() == 0) sums[index] = total;
  }

  Dtype dtype;
  int batch, size, pieces;
  const void *grad, *out;
  float* sums;
};

// One thread writes one sample's constants.
struct Describe {
  Index blocks() const { return ceil_div(survey.f.batch, kThreads); }
  Index shared_bytes() const { return 0; }

  FREQDG_INLINE void operator()(const Block& block, int index, char*) const {
    const Feature& f = survey.f;
    const int sample = index * kThreads + block.thread();
    if (sample >= f.batch) return;
    const Word a = survey.of(sample, 0), b = survey.of(sample, 1);
    Sample own{0, 1, 0, static_cast<int>((a | b) & Survey::kNegative), {Survey::scale(a), Survey::scale(b)}, {}, {}};
    own.eps = static_cast<float>(fmin(fmax(eps * f.positions * own.scales[0] * own.scales[1], 0x1p-124), 0x1p46));
    if (overlap.grad) {
      for (int piece = 0; piece < overlap.pieces; ++piece)
        own.along += overlap.sums[Index{sample} * overlap.pieces + piece];
      own.norm = inverse_norm[sample], own.along = own.along * own.norm * own.norm;
      unroll<kMostClasses>([&](auto k) FREQDG_LAMBDA {
        if (k < f.classes)
          own.grad[k] = static_cast<const float*>(overlap.grad)[Index{sample} * f.classes + k] * own.norm;
      });
    }
    samples[sample] = own;
  }

  Survey survey;
  Overlap overlap;
  const float* inverse_norm;
  Sample* samples;
  double eps;
};

// One block copies 64 channels of one operand of one sample, in two orders. In each, a lane's words lie together.
//
//   flat, [batch, tiles, steps, parts, 4, 32 lanes], has the positions as its depth. b's channels are so ordered that a
//   lane's results are four neighbours. deep, [batch, runs, 4 * tiles, 8, parts, 32 lanes, 4], has the channels as its
//   depth, 16 at a time; or it is null.
struct Arrange {
  static constexpr Index flat_size(const Feature& f, int which) {
    return Index{f.batch} * f.tiles(which) * f.steps() * 128 * flat_parts(f.precision, which);
  }
  static constexpr int flat_parts(Precision precision, int which) { return which ? 1 : stored_parts(precision); }
  static constexpr Index deep_size(const Feature& f, int which) {
    return Index{f.batch} * f.runs() * f.tiles(which) * 4096 * stored_parts(f.precision);
  }
  Index blocks() const { return Index{survey.f.batch} * (survey.f.tiles(0) + survey.f.tiles(1)) * runs(); }
  constexpr int runs() const {
    return survey.f.is_half() ? survey.f.runs() : (survey.f.steps() + 7) / 8;
  }  // with the padding
  Index shared_bytes() const { return sizeof(float) * kSide * kPitch; }
  static constexpr int kPitch = 68;

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    const Feature& f = survey.f;
    const int run = index % runs(), both = f.tiles(0) + f.tiles(1), sample = index / runs() / both;
    const int which = index / runs() % both >= f.tiles(0), tile = index / runs() % both - which * f.tiles(0);
    const int channels = f.channels[which], thread = block.thread();
    auto& x = *reinterpret_cast<float (*)[kSide][kPitch]>(shared);
    with_type(f.dtype, [&](auto type) FREQDG_LAMBDA {
      using T = decltype(type);
      const T* from = static_cast<const T*>(survey.operands[which]) + Index{sample} * channels * f.positions;
      // Neighbouring threads follow the memory, and each takes every fourth entry of the other axis.
      const bool is_last = channels_last[which];
      const int fast = thread % 64, slow = thread / 64, c = is_last ? fast : slow, p = is_last ? slow : fast;
      const int rows = channels - tile * kSide, columns = f.positions - run * 64;
      const int count = fast < (is_last ? rows : columns) ? (is_last ? columns : rows) - slow : 0;
      const int step = is_last ? channels : f.positions, to_next = is_last ? 1 : kPitch;
      from += is_last ? (run * 64 + p) * channels + tile * kSide + c : (tile * kSide + c) * f.positions + run * 64 + p;
      T values[16];
      unroll<16>([&](auto n) FREQDG_LAMBDA { values[n] = 4 * n < count ? from[4 * n * step] : T{}; });
      const float scale = Survey::scale(survey.of(sample, which));
      unroll<16>([&](auto n) FREQDG_LAMBDA {
        const float value = static_cast<float>(values[n]) * scale;
        (x[0] + c * kPitch + p)[4 * n * to_next] = f.precision == Precision::kTf32 ? nearest_tf32(value) : value;
      });
    });
    block.barrier();

    const int g = thread % 32 / 4, t = thread % 4, each = f.is_half() ? 4 : 8;
    const int parts = flat_parts(f.precision, which);
    Words* to = flat[which] + ((Index{sample} * f.tiles(which) + tile) * f.steps() + run * each) * 128 * parts;
    for (int i = thread; i < min(f.steps() - run * each, each) * 128; i += kThreads) {
      Words words;
      unroll<4>([&](auto n) FREQDG_LAMBDA {
        const float* row = x[i / 32 % 4 * 16 + (which ? g / 2 * 4 + n / 2 * 2 + g % 2 : g + n % 2 * 8)];
        const int word = i / 128 * 8 + t + 4 * (which ? n % 2 : n / 2);
        words.at[n] = f.is_half() ? two_bfloat16(row[2 * word], row[2 * word + 1]) : same_bits<Word>(row[word]);
      });
      to[i / 128 * 128 * parts + i % 128] = words;
      if (parts == 2) to[i / 128 * 256 + 128 + i % 128] = corrections<true>(words);
    }
    if (!deep[which] || run >= f.runs()) return;
    const Index first = ((Index{sample} * f.runs() + run) * f.tiles(which) + tile) * 1024;
    for (int i = thread; i < 1024; i += kThreads) {
      Pack<float, 4> own;
      unroll<4>([&](auto q) FREQDG_LAMBDA {
        own.at[q] = x[i / 256 * 16 + (which ? 4 * t + q : t + 4 * q)][i / 32 % 8 * 8 + g];
      });
      if (f.is_half()) {
        static_cast<Pack<Word, 2>*>(deep[which])[first + i] = {
            {two_bfloat16(own.at[0], own.at[1]), two_bfloat16(own.at[2], own.at[3])}};
      } else {
        Words* at = static_cast<Words*>(deep[which]) + (first + i - i % 32) * stored_parts(f.precision) + i % 32;
        at[0] = same_bits<Words>(own);
        if (f.precision == Precision::kFloat32) at[32] = corrections<false>(same_bits<Words>(own));
      }
    }
  }

  Survey survey;
  bool channels_last[2];
  Words* flat[2];
  void* deep[2];
};

}  // namespace freqdg::cuda
