// The low-rank enhancement's products between a wide array, [rows, channels], and a thin one, [rows, width, parts].
//
// In the spectral form the weights are transformed along the channels, so their real parts are even and their
// imaginary parts odd. A row is therefore split into its even and odd halves, and each meets one part: half the work.
// Slot s of a half stands for the channels s + 1 and channels - 1 - s. The even half's last slot is channel 0.
#include "fft/fft.h"
#include "support/convert.h"
#include "support/gemm.h"

namespace freqdg::FREQDG_ISA {
namespace {

constexpr Index kRows = 8 * kGemmRows;  // at a time

template <int... I>
FREQDG_INLINE Floats reversed(Floats x, std::integer_sequence<int, I...>) {
  return FREQDG_SHUFFLE(x, x, (kLanes - 1 - I));
}

struct Sizes {
  explicit Sizes(const ThinArgs& args)
      : parts(args.plan ? 2 : 1),
        pairs(args.channels / 2),
        slots(args.plan ? pairs + 1 : args.channels),
        pitch(ceil_div(slots, 16) * 16 | 16),
        columns(round_up(args.width, kLanes)) {}

  Index slots_of(Index part) const { return part ? pairs : slots; }
  Index matrix() const { return pitch * columns; }

  const Index parts, pairs, slots, pitch, columns;  // an odd number of cache lines to a row spreads it over the sets
};

// One matrix for each part, with any strides.
struct Halves {
  float& operator()(Index part, Index slot, Index column) const {
    return data[part * size + slot * slot_stride + column * column_stride];
  }
  float* data;
  Index size, slot_stride, column_stride;
};

// Between the user's weights and the halves' ones.
class Folding {
 public:
  Folding(const ThinArgs& args, const Sizes& sizes, Runtime& runtime)
      : args_(args),
        s_(sizes),
        line_(allocate<Complex>(runtime, args.channels)),
        spare_(allocate<Complex>(runtime, args.plan ? args.plan->spare : 0)) {}

  void fold(const Halves& to) const {
    for (Index first = 0; first < args_.width; first += kLanes) {
      const Index count = min<Index>(args_.width - first, kLanes);
      clear(line_, args_.channels);
      for (Index f = 0; f < s_.slots; ++f) {
        for (Index j = 0; j < count; ++j) line_[f].re[j] = args_.weight[at(f, first + j)];
        line_[f].re *= gain(f);
      }
      if (args_.plan) fft(*args_.plan, line_, spare_);
      for (Index slot = 0; slot < s_.slots; ++slot) {
        const Complex& value = entry(slot);
        for (Index j = 0; j < count; ++j) to(0, slot, first + j) = value.re[j];
        for (Index j = 0; args_.plan && j < count; ++j) to(1, slot, first + j) = is_paired(slot) ? value.im[j] : 0;
      }
    }
  }

  void unfold(const Halves& from) const {
    for (Index first = 0; first < args_.width; first += kLanes) {
      const Index count = min<Index>(args_.width - first, kLanes);
      clear(line_, args_.channels);
      for (Index slot = 0; slot < s_.slots; ++slot) {
        Complex& value = entry(slot);
        for (Index j = 0; j < count; ++j) value.re[j] = from(0, slot, first + j);
        for (Index j = 0; is_paired(slot) && j < count; ++j) value.im[j] = from(1, slot, first + j);
      }
      if (args_.plan) inverse_fft(*args_.plan, line_, spare_);
      for (Index f = 0; f < s_.slots; ++f) {
        line_[f].re *= gain(f);
        for (Index j = 0; j < count; ++j) args_.weight_grad[at(f, first + j)] = line_[f].re[j];
      }
    }
  }

 private:
  Index at(Index f, Index j) const { return args_.is_up ? j * s_.slots + f : f * args_.width + j; }
  bool is_paired(Index slot) const { return args_.plan && 2 * (slot + 1) < args_.channels; }
  Complex& entry(Index slot) const {
    return line_[!args_.plan ? slot : args_.plan->position[slot < s_.pairs ? slot + 1 : 0]];
  }
  // On the way up, a frequency stands for its mirror image too.
  float gain(Index f) const {
    if (!args_.plan) return 1;
    return (args_.is_up && f != mirror(f, args_.channels) ? 2 : 1) / __builtin_sqrtf(args_.channels);
  }

  const ThinArgs& args_;
  const Sizes& s_;
  Complex *const line_, *const spare_;
};

template <class T>
void split_row(const Sizes& s, Index channels, const T* row, float* even, float* odd) {
  if (s.parts == 1) {
    for (Index i = 0; i < channels; i += kLanes) store(even + i, read(row + i, channels - i));
    return;
  }
  Index i = 0;
  for (; i + kLanes <= s.pairs; i += kLanes) {
    const Floats a = read(row + 1 + i), b = reversed(read(row + channels - kLanes - i), kEachLane);
    store(even + i, a + b), store(odd + i, a - b);
  }
  for (; i < s.pairs; ++i) {
    const float a = read(row + 1 + i, 1)[0], b = read(row + channels - 1 - i, 1)[0];
    even[i] = a + b, odd[i] = a - b;
  }
  if (channels % 2 == 0) even[s.pairs - 1] = read(row + s.pairs, 1)[0];
  even[s.pairs] = read(row, 1)[0];
}

// The middle channel is written twice, alike: its odd weight is zero.
template <class T>
void join_row(const Sizes& s, Index channels, const float* even, const float* odd, bool accumulate, T* row) {
  const auto old = [=](Index at, Index count) FREQDG_LAMBDA { return accumulate ? read(row + at, count) : Floats{}; };
  if (s.parts == 1) {
    for (Index i = 0; i < channels; i += kLanes) write(row + i, old(i, channels - i) + load(even + i), channels - i);
    return;
  }
  Index i = 0;
  for (; i + kLanes <= s.pairs; i += kLanes) {
    const Index opposite = channels - kLanes - i;
    const Floats a = old(1 + i, kLanes) + (load(even + i) + load(odd + i));
    write(row + opposite, old(opposite, kLanes) + reversed(load(even + i) - load(odd + i), kEachLane));
    write(row + 1 + i, a);
  }
  for (; i < s.pairs; ++i) {
    const Floats a = old(1 + i, 1) + (even[i] + odd[i]);
    write(row + channels - 1 - i, old(channels - 1 - i, 1) + (even[i] - odd[i]), 1);
    write(row + 1 + i, a, 1);
  }
  write(row, old(0, 1) + even[s.pairs], 1);
}

// One task's rows, numbered across the batch.
template <class T>
class Rows {
 public:
  static Index scratch_size(const Sizes& s) { return s.parts * kRows * (s.pitch + s.columns); }

  Rows(const ThinArgs& args, const Sizes& sizes, const float* folded, float* scratch)
      : args_(args), s_(sizes), folded_(folded), halves_(scratch), thin_(scratch + s_.parts * kRows * s_.pitch) {}

  void run(Range all, float* sums) {
    const Index blocks = ceil_div(all.size(), kRows);
    for (Index block = 0; block < blocks; ++block) {
      const Range some = share(all.size(), blocks, block), rows{all.begin + some.begin, all.begin + some.end};
      ahead_.reset();
      if (args_.accumulate) expect(args_.wide_out, rows);
      expect(args_.wide, {rows.end, min(rows.end + rows.size(), all.end)});
      for (Index i = 0; args_.wide && i < rows.size(); ++i) {
        split_row(s_, args_.channels, static_cast<const T*>(args_.wide) + offset(rows.begin + i), half(0, i),
                  half(1, i));
      }
      if (args_.thin_out) narrow(rows);
      for (Index part = 0; sums && part < s_.parts; ++part) {
        gemm<float>(args_.width, s_.slots_of(part), rows.size(), {thin(rows, part), s_.parts, thin_row()},
                    half(part, 0), s_.pitch, sums + part * s_.matrix(), s_.pitch, block > 0, &ahead_);
      }
      if (args_.wide_out) widen(rows);
    }
  }

 private:
  Index offset(Index row) const { return row / args_.rows * args_.stride + row % args_.rows * args_.channels; }
  Index thin_row() const { return args_.width * s_.parts; }
  const float* thin(Range rows, Index part) const { return args_.thin + rows.begin * thin_row() + part; }
  float* half(Index part, Index row) const { return halves_ + (part % s_.parts * kRows + row) * s_.pitch; }

  void expect(const void* wide, Range rows) {
    if (!wide || rows.size() <= 0) return;
    const T* first = static_cast<const T*>(wide) + offset(rows.begin);
    ahead_.add(reinterpret_cast<const float*>(first), rows.size() * args_.channels * sizeof(T) / 256, 64);
  }

  void narrow(Range rows) {
    float *re = thin_, *im = thin_ + (s_.parts - 1) * kRows * s_.columns;
    for (Index part = 0; part < s_.parts; ++part) {
      gemm<float>(rows.size(), args_.width, s_.slots_of(part), {half(part, 0), s_.pitch, 1},
                  folded_ + part * s_.matrix(), s_.columns, part ? im : re, s_.columns, false, &ahead_);
    }
    for (Index row = rows.begin; row < rows.end; ++row, re += s_.columns, im += s_.columns) {
      for (Index j = 0; j < args_.width; j += kLanes) {
        float* to = args_.thin_out + row * thin_row() + j * s_.parts;
        const Index count = (args_.width - j) * s_.parts;
        Floats a = load(re + j), b = load(im + j);
        if (s_.parts == 2) interleave(a, b, kEachLane), write(to + kLanes, b, count - kLanes);
        write(to, a, count);
      }
    }
  }

  void widen(Range rows) {
    for (Index part = 0; part < s_.parts; ++part) {
      gemm<float>(rows.size(), s_.slots_of(part), args_.width, {thin(rows, part), thin_row(), s_.parts},
                  folded_ + part * s_.matrix(), s_.pitch, half(part, 0), s_.pitch, false, &ahead_);
    }
    for (Index i = 0; i < rows.size(); ++i) {
      join_row(s_, args_.channels, half(0, i), half(1, i), args_.accumulate,
               static_cast<T*>(args_.wide_out) + offset(rows.begin + i));
    }
  }

  const ThinArgs& args_;
  const Sizes& s_;
  const float* const folded_;
  float *const halves_, *const thin_;
  Lookahead ahead_;
};

}  // namespace

void thin_products(const ThinArgs& args, Runtime& runtime) {
  const Sizes s(args);
  const Folding folding(args, s, runtime);
  const Index rows = args.batch * args.rows, matrices = s.parts * s.matrix();
  float* folded = allocate<float>(runtime, matrices);
  clear(folded, matrices);
  if (args.thin_out) folding.fold({folded, s.matrix(), s.columns, 1});
  if (args.wide_out) folding.fold({folded, s.matrix(), 1, s.pitch});

  const Index tasks = min(rows, useful_threads(runtime, 2.0 * rows * args.channels * args.width));
  const PerTask<float> scratch(runtime, tasks, Rows<float>::scratch_size(s));
  const PerTask<float> sums(runtime, tasks, args.weight_grad ? matrices : 0);
  parallel(runtime, tasks, [&](Index task) {
    clear(scratch[task], Rows<float>::scratch_size(s));  // padding takes part in the products
    if (args.weight_grad) clear(sums[task], matrices);
    with_type(args.dtype, [&](auto type) {
      Rows<decltype(type)>(args, s, folded, scratch[task])
          .run(share(rows, tasks, task), args.weight_grad ? sums[task] : nullptr);
    });
  });
  if (!args.weight_grad) return;
  for (Index task = 1; task < tasks; ++task) {
    for (Index i = 0; i < matrices; i += kLanes) store(sums[0] + i, load(sums[0] + i) + load(sums[task] + i));
  }
  folding.unfold({sums[0], s.matrix(), 1, s.pitch});
}

}  // namespace freqdg::FREQDG_ISA
