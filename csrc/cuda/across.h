// The filter's pass along the width: a few lines are transformed, edited and transformed back, in place.
//
// A line is one channel of one row of a spectrum, and lines are numbered across the batch. The first butterflies read
// from memory, and each of their outputs becomes a lane of the tile. The last ones stay in registers for the mask and
// their own inverse. So a width of three factors goes through shared memory four times.
#pragma once

#include "edit.h"
#include "launch.h"

namespace freqdg::cuda {

constexpr Index kWidestLast = 8;  // the backward holds two of those butterflies, and their factors

// The first radix, and the tile's passes.
struct Split {
  static const Split& of(Index width) {
    thread_local std::map<Index, Split> known;
    if (known.count(width)) return known[width];
    std::vector<Index> radices = Stages::radices(width);
    Index last = 1;
    for (Index radix = 2; radix <= kWidestLast; ++radix) {
      if (width % radix) continue;
      const std::vector<Index> rest = Stages::radices(width / radix);
      if (last == 1 || rest.size() <= radices.size()) radices = rest, last = radix;
    }
    Index first = 1;
    for (Index radix : radices) first = is_summed(radix) ? first : max(first, radix);
    if (first > 1) radices.erase(std::find(radices.begin(), radices.end(), first));
    radices.push_back(last);
    return known[width] = {static_cast<int>(first), Stages::from(radices)};
  }

  int first;
  Stages stages;
};

// How the lines are cut. One block takes `each` lines. Its tile has `parts` sets of lanes: its own, another spectrum's,
// and the sums of their products. Those sums run over the batch, so for them lines are cut within a period, of `copies`
// samples, and a block goes through every `pieces`-th period. Otherwise the whole batch is one period.
struct Lines {
  Lines() = default;
  Lines(const Planes& planes, Index samples, int parts)
      : split(Split::of(planes.width)), parts(parts), count(planes.spectra() / planes.width), sample(count / samples) {
    const Index elements = planes.width * (1 + split.stages.has_sum);
    Index most = std::clamp<Index>((parts == 1 ? 6144 : 3072) / elements, 1, kThreads);
    if (parts < 3) most = min(most, max(ceil_div(count, 2 * kMultiprocessors), Index{4}));
    if (planes.channels > 1) most = Index{1} << tile_shift(1, most, most);  // whole sectors of channels
    copies = parts < 3 ? samples : std::clamp<Index>(most / sample, 1, samples), period = copies * sample;
    each = min<Index>(most, period), tiles = ceil_div(period, each.value);
    pieces = std::clamp<Index>(2 * kMultiprocessors / tiles, 1, ceil_div(count, period));
    first = split.first, rows = split.stages.length;
    lanes = each.value * split.first, read_lanes = min(parts, 2) * lanes.value, read = min(parts, 2) * each.value;
  }
  constexpr int pitch() const { return (parts * lanes.value) | 1; }  // odd, since the first butterflies walk down rows

  Split split;
  int parts, count, sample, copies, period, tiles, pieces;
  Divisor each, read, first, rows, lanes, read_lanes;
};

struct Across {
  Index blocks() const { return own ? Index{lines.tiles} * lines.pieces : 0; }
  Index shared_bytes() const {
    return tile_bytes() + planes.width * sizeof(Complex) + (lines.read.value + lines.each.value) * sizeof(Index);
  }
  constexpr Index tile_bytes() const { return Tile::bytes(lines.split.stages, lines.pitch()); }

  // What a block keeps from step to step.
  struct Work {
    const Block& block;
    const Tile& tile;
    const Complex* twiddles;  // [first - 1, rows]
    const Index* starts;      // of each line in a period, then of the other spectrum's, and then of their factors
    int line, present;        // the first line, and how many exist in this period
    Index offset, ahead;      // of this period, and from the next one to it
  };

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    const Tile tile(block, lines.split.stages, lines.pitch(), shared);
    Complex* twiddles = reinterpret_cast<Complex*>(shared + tile_bytes());
    Index* starts = reinterpret_cast<Index*>(twiddles + planes.width);
    // Backwards, since L2 holds the end of what the last pass wrote, and the next pass starts at the beginning.
    const int line = (lines.tiles - 1 - index % lines.tiles) * lines.each.value, piece = index / lines.tiles;
    FREQDG_UNROLL(1)
    for (int i = block.thread(); i < planes.width - lines.rows.value; i += kThreads)
      twiddles[i] = root_of_unity((lines.rows.quotient(i) + 1) * lines.rows.rest(i), planes.width);
    FREQDG_UNROLL(1)
    for (int i = block.thread(); i < lines.read.value + lines.each.value; i += kThreads) {
      int at = min(line + lines.each.rest(i), lines.period - 1);
      if (i >= lines.read.value)
        at %= lines.sample;
      else if (edit.partners && i >= lines.each.value)
        at += edit.to_partner(planes, at / image_lines()) * image_lines();
      starts[i] = Index{at / planes.channels} * planes.width * planes.channels + at % planes.channels;
    }

    const int top = ceil_div(lines.count, lines.period) - 1 - piece;
    FREQDG_UNROLL(1)
    for (int step = top; step >= 0; step -= lines.pieces) {
      const int present = min(min(lines.period, lines.count - step * lines.period) - line, lines.each.value);
      const Work work{block,
                      tile,
                      twiddles,
                      starts,
                      line,
                      present,
                      Index{step} * lines.period * planes.width,
                      step >= lines.pieces ? Index{lines.pieces} * lines.period * planes.width : 0};
      block.barrier();
      with_codelet(lines.first.value, [&](auto radix) FREQDG_LAMBDA { enter<decltype(radix)::value>(work); });
      const bool is_edit = edit.weight || edit.factor;
      tile.transform<false>(lines.read_lanes, !is_edit);
      if (is_edit) {
        augment(work);
      } else {
        Complex* to = step < lines.pieces ? sums + Index{piece} * lines.period * planes.width : nullptr;
        with_codelet<kWidestLast>(lines.split.stages.radix[lines.split.stages.count - 1].value,
                                  [&](auto radix)
                                      FREQDG_LAMBDA { turn<decltype(radix)::value>(work, step < top, to); });
      }
      if (!out) continue;
      tile.transform<true>(lines.lanes, !is_edit);
      with_codelet(lines.first.value, [&](auto radix) FREQDG_LAMBDA { leave<decltype(radix)::value>(work); });
    }
  }

  constexpr int image_lines() const { return planes.groups * planes.rows(); }

  // body(line, row, lane, the step to its other lanes) for each first butterfly, in the order of memory. Lanes are in
  // that order too: a line's frequencies are neighbours, or with several channels the lines are.
  template <class F>
  FREQDG_INLINE void for_each_first(const Work& work, Divisor count, F body) const {
    const bool is_flat = planes.channels == 1;
    const int each = lines.each.value;
    work.tile.for_each(
        is_flat ? count.value : lines.rows.value, is_flat ? lines.rows : count, [&](int slow, int fast) FREQDG_LAMBDA {
          const int line = is_flat ? slow : fast, beside = line < each ? line : line - each + lines.lanes.value;
          body(line, is_flat ? fast : slow, is_flat ? line * lines.first.value : beside, is_flat ? 1 : each);
        });
  }

  template <int R>
  FREQDG_INLINE void enter(const Work& work) const {
    const int rows = lines.rows.value, step = rows * planes.channels;
    for_each_first(work, lines.read, [&](int line, int row, int lane, int lane_step) FREQDG_LAMBDA {
      const bool is_own = line < lines.each.value;
      const Index at = work.offset + work.starts[line] + row * planes.channels;
      Complex x[R] = {};
      if ((is_own ? line : line - lines.each.value) >= work.present) {
      } else if (is_signal) {
        with_type(planes.dtype, [&](auto type) FREQDG_LAMBDA {
          const auto* from = static_cast<const decltype(type)*>(is_own ? own : other) + at;
          unroll<R>([&](auto k) FREQDG_LAMBDA { x[k].re = static_cast<float>(from[k * step]) * inverse_area; });
        });
      } else {
        const Complex* from = static_cast<const Complex*>(is_own ? own : other) + at;
        unroll<R>([&](auto k) FREQDG_LAMBDA { x[k] = from[k * step]; });
        if (work.ahead) unroll<R>([&](auto k) FREQDG_LAMBDA { fetch_into_l2(from - work.ahead + k * step); });
      }
      Tile::twiddled_dft<false>(x, true, work.twiddles + row, rows);
      unroll<R>([&](auto k) FREQDG_LAMBDA { work.tile.at(row, lane + k * lane_step) = x[k]; });
    });
  }

  template <int R>
  FREQDG_INLINE void leave(const Work& work) const {
    const int rows = lines.rows.value, step = rows * planes.channels;
    for_each_first(work, lines.each, [&](int line, int row, int lane, int lane_step) FREQDG_LAMBDA {
      if (line >= work.present) return;
      const Index at = work.offset + work.starts[line] + row * planes.channels;
      Complex x[R];
      unroll<R>([&](auto k) FREQDG_LAMBDA { x[k] = work.tile.at(row, lane + k * lane_step); });
      Tile::twiddled_dft<true>(x, true, work.twiddles + row, rows);
      if (!is_signal)
        return unroll<R>([&](auto k) FREQDG_LAMBDA { (static_cast<Complex*>(out) + at)[k * step] = x[k]; });
      with_type(planes.dtype, [&](auto type) FREQDG_LAMBDA {
        using T = decltype(type);
        unroll<R>([&](auto k) FREQDG_LAMBDA { (static_cast<T*>(out) + at)[k * step] = static_cast<T>(x[k].re); });
      });
    });
  }

  // body(line, its frequency w, the tile's frequency f, lane) for the tile's first `count` frequencies.
  template <class F>
  FREQDG_INLINE void for_each_frequency(const Work& work, int count, F body) const {
    const bool is_flat = planes.channels == 1;
    const Divisor inner = is_flat ? lines.first : lines.each;
    work.tile.for_each(count, lines.lanes, [&](int f, int lane) FREQDG_LAMBDA {
      const int slow = inner.quotient(lane), fast = lane - slow * inner.value;
      body(is_flat ? slow : fast, (is_flat ? fast : slow) + f * lines.first.value, f, lane);
    });
  }

  // The last butterflies and the mask. Each sum stays with one thread, and after the last step goes `to` memory.
  template <int R>
  FREQDG_INLINE void turn(const Work& work, bool has_sums, Complex* to) const {
    const int pitch = lines.pitch(), lanes = lines.lanes.value, step = planes.width / R * planes.channels;
    for_each_frequency(work, lines.rows.value / R, [&](int line, int w, int f, int lane) FREQDG_LAMBDA {
      if (work.line + line >= lines.period) return;
      const Index at = work.starts[line] + w * planes.channels;
      Complex *first = &work.tile.at_frequency(f, lane), z[R], factor[R];
      const Complex* from = factors + work.starts[lines.read.value + line] + w * planes.channels;
      if (out) unroll<R>([&](auto k) FREQDG_LAMBDA { factor[k] = from[k * step]; });
      unroll<R>([&](auto k) FREQDG_LAMBDA { z[k] = first[k * pitch]; });
      dft(z);
      if (sums) {
        Complex x[R];
        unroll<R>([&](auto k) FREQDG_LAMBDA { x[k] = first[k * pitch + lanes]; });
        dft(x);
        unroll<R>([&](auto k) FREQDG_LAMBDA {
          // Both were divided by the area, and the smaller has room to be multiplied by it again.
          const bool smaller = abs(z[k].re) + abs(z[k].im) < abs(x[k].re) + abs(x[k].im);
          x[k] = times_conjugate(z[k] * (smaller ? area : 1), x[k] * (smaller ? 1 : area));
        });
        Complex* kept = first + 2 * lanes;
        if (has_sums) unroll<R>([&](auto k) FREQDG_LAMBDA { x[k] = x[k] + kept[k * pitch]; });
        if (to) {
          unroll<R>([&](auto k) FREQDG_LAMBDA { (to + at)[k * step] = x[k]; });
        } else {
          unroll<R>([&](auto k) FREQDG_LAMBDA { kept[k * pitch] = x[k]; });
        }
      }
      if (!out) return;
      unroll<R>([&](auto k) FREQDG_LAMBDA { z[k] = z[k] * factor[k]; });
      inverse_dft(z);
      unroll<R>([&](auto k) FREQDG_LAMBDA { first[k * pitch] = z[k]; });
    });
  }

  FREQDG_INLINE void augment(const Work& work) const {
    for_each_frequency(work, lines.rows.value, [&](int line, int w, int f, int lane) FREQDG_LAMBDA {
      if (line >= work.present) return;
      const unsigned at = work.line + line, image = at / image_lines(), k = at % planes.rows();
      Complex* z = &work.tile.at_frequency(f, lane);
      *z = other ? edit.mixed(planes, image, k, w, *z, z[lines.lanes.value]) : edit.noisy(planes, image, k, w, *z);
    });
  }

  Planes planes;
  Lines lines;
  // Spectra, or with `is_signal` sequences in their own type, which need no other pass. The last two may be null.
  const void *own, *other;
  void* out;
  bool is_signal;
  float area, inverse_area;
  const Complex* factors;  // one sample's
  Complex* sums;           // [pieces, a period], of own times the other's conjugate; or null
  Edit edit;
};

}  // namespace freqdg::cuda
