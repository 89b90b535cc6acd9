// The filter's passes along every axis but the width. They wait for memory, so each reads and writes whole rows of a
// tile, once.
//
// A signal is [planes, length, middle, width, channels]; only a volume has a middle above 1. `Down` transforms the
// length into a spectrum, [planes, length / 2 + 1, middle, width, channels], with neighbours along the width as the two
// parts of one complex column. `Up` undoes it. `Along` transforms a spectrum's middle in place. A spectrum is divided
// by the plane's size on its way in, so it never exceeds its signal.
#pragma once

#include "tile.h"

namespace freqdg::cuda {

struct Planes {
  constexpr int rows() const { return length / 2 + 1; }
  constexpr int row() const { return middle * width * channels; }
  constexpr Index spectra() const { return Index{count} * rows() * row(); }

  Dtype dtype;
  int count, groups, length, middle, width, channels;
  Index stride;  // between samples
};

// How a pass cuts its columns: 2^shift to a block, so that each thread keeps to one.
struct Columns {
  Columns() = default;
  Columns(Index length, Index count, Index elements = 4096) : stages(Stages::of(length)), count(count) {
    const Index rows = length * (1 + stages.has_sum);
    shift = max(tile_shift(rows, elements, kThreads), tile_shift(rows, 8192, 16));
    lanes = 1 << shift, tiles = ceil_div(count, 1 << shift);
  }
  constexpr int pitch() const { return Tile::pitch_for(lanes.value); }
  Index bytes() const { return Tile::bytes(stages, pitch()); }

  FREQDG_INLINE int lane(const Block& block) const { return block.thread() & (lanes.value - 1); }
  FREQDG_INLINE int column(const Block& block, int tile) const { return (tile << shift) + lane(block); }
  // put(row, get(row)) for this thread's share of the rows, with `InFlight` loads at a time.
  template <int InFlight, class Get, class Put>
  FREQDG_INLINE void move(const Block& block, int rows, Get get, Put put) const {
    const int step = kThreads >> shift;
    FREQDG_UNROLL(1)
    for (int first = block.thread() >> shift; first < rows; first += InFlight * step) {
      decltype(get(0)) values[InFlight] = {};
      unroll<InFlight>([&](auto n) FREQDG_LAMBDA {
        if (first + n * step < rows) values[n] = get(first + n * step);
      });
      unroll<InFlight>([&](auto n) FREQDG_LAMBDA {
        if (first + n * step < rows) put(first + n * step, values[n]);
      });
    }
  }

  Stages stages;
  Divisor lanes;
  int shift, count, tiles;
};

template <class T>
struct alignas(2 * sizeof(T)) Two {
  T first, second;
};

// The axes of a signal's complex columns, [samples, groups, middle, pairs, channels].
struct Pairs {
  static Index count(const Planes& p) { return Index{p.count} * p.middle * ceil_div(p.width, 2) * p.channels; }
  Pairs() = default;
  explicit Pairs(const Planes& p)
      : groups(p.groups), middle(p.middle), pairs(ceil_div(p.width, 2)), channels(p.channels) {}

  Divisor groups, middle, pairs, channels;
};

// One thread's two real columns. A thread past the last column repeats it, and stores nothing.
struct Neighbours {
  FREQDG_INLINE Neighbours(const Planes& p, const Pairs& axes, const Columns& columns, int column)
      : exists(column < columns.count) {
    column = min(column, columns.count - 1);
    const int pair = axes.channels.quotient(column), line = axes.pairs.quotient(pair), w = 2 * axes.pairs.rest(pair);
    const int within = (axes.middle.rest(line) * p.width + w) * p.channels + axes.channels.rest(column);
    const int plane = axes.middle.quotient(line);
    sample = axes.groups.quotient(plane), gap = w + 1 < p.width ? p.channels : 0;
    signal = sample * p.stride + Index{axes.groups.rest(plane)} * (p.length * p.row()) + within;
    spectrum = Index{plane} * (p.rows() * p.row()) + within;
  }

  template <bool Adjacent, class T>
  FREQDG_INLINE Two<T> load(const T* from) const {
    if constexpr (Adjacent) return *reinterpret_cast<const Two<T>*>(from);
    return {from[0], gap ? from[gap] : T{}};
  }
  template <bool Adjacent, class T>
  FREQDG_INLINE void store(T* to, const Two<T>& two) const {
    if constexpr (Adjacent) {
      *reinterpret_cast<Two<T>*>(to) = two;
    } else {
      to[gap] = two.second, to[0] = two.first;
    }
  }

  bool exists;
  int sample, gap;  // the second lies `gap` after the first, or is missing
  Index signal, spectrum;
};

// body(whether neighbours are adjacent and aligned, as a constant)
template <class F>
FREQDG_INLINE void with_adjacency(const Planes& planes, F body) {
  planes.channels == 1 && planes.width % 2 == 0 ? body(Constant<1>{}) : body(Constant<0>{});
}

// One block transforms one tile of `first`, or of `second`, whose spectra follow the first's.
struct Down {
  Index blocks() const { return first ? (second ? 2 : 1) * Index{columns.tiles} : 0; }
  Index shared_bytes() const { return columns.bytes(); }

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    const Tile tile(block, columns.stages, columns.pitch(), shared);
    const bool is_first = !second || index % 2 == 0;
    const Neighbours own(planes, pairs, columns, columns.column(block, second ? index / 2 : index));
    const int lane = columns.lane(block), row = planes.row(), length = planes.length;
    const float scale = 0.5f / (1.0f * length * planes.middle * planes.width);  // untangling doubles
    with_adjacency(planes, [&](auto adjacent) FREQDG_LAMBDA {
      with_type(planes.dtype, [&](auto type) FREQDG_LAMBDA {
        using T = decltype(type);
        const T* from = static_cast<const T*>(is_first ? first : second) + own.signal;
        columns.move<13>(
            block, length, [&](int h) FREQDG_LAMBDA { return own.load<decltype(adjacent)::value>(from + h * row); },
            [&](int h, Two<T> two) FREQDG_LAMBDA {
              tile.at(h, lane) = Complex{static_cast<float>(two.first), static_cast<float>(two.second)} * scale;
            });
      });
    });
    tile.transform<false>(columns.lanes);
    if (!own.exists) return;
    Complex* to = spectra + (is_first ? 0 : planes.spectra()) + own.spectrum;
    with_adjacency(planes, [&](auto adjacent) FREQDG_LAMBDA {
      columns.move<2>(
          block, planes.rows(),
          [&](int k) FREQDG_LAMBDA {
            Complex parts[2];
            untangle(tile.at_frequency(k, lane), tile.at_frequency(k ? length - k : 0, lane), parts, true);
            return Two<Complex>{parts[0], parts[1]};
          },
          [&](int k, Two<Complex> two) FREQDG_LAMBDA { own.store<decltype(adjacent)::value>(to + k * row, two); });
    });
  }

  Planes planes;
  Pairs pairs;
  Columns columns;
  const void *first, *second;
  Complex* spectra;
};

struct Up {
  Index blocks() const { return out ? columns.tiles : 0; }
  Index shared_bytes() const { return columns.bytes(); }

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    const Tile tile(block, columns.stages, columns.pitch(), shared);
    const Neighbours own(planes, pairs, columns, columns.column(block, index));
    const int lane = columns.lane(block), row = planes.row(), length = planes.length;
    const Complex* from = spectra + own.spectrum;
    block.barrier();
    with_adjacency(planes, [&](auto adjacent) FREQDG_LAMBDA {
      columns.move<7>(
          block, planes.rows(),
          [&](int k) FREQDG_LAMBDA { return own.load<decltype(adjacent)::value>(from + k * row); },
          [&](int k, Two<Complex> two) FREQDG_LAMBDA {
            const int opposite = k ? length - k : 0;
            if (k == opposite) two.first.im = two.second.im = 0;  // or it would leak into the other column
            Complex z, mirrored;
            tangle(two.first, two.second, z, mirrored);
            tile.at_frequency(k, lane) = z, tile.at_frequency(opposite, lane) = mirrored;
          });
    });
    tile.transform<true>(columns.lanes);
    if (!own.exists) return;
    if (ends) {
      const float low = ends[2 * Index{own.sample}], high = ends[2 * Index{own.sample} + 1];
      const auto clipped = [&](float x) FREQDG_LAMBDA { return x < low ? low : x > high ? high : x; };  // NaN stays
      for (int h = block.thread() >> columns.shift; h < length; h += kThreads >> columns.shift)
        tile.at(h, lane) = {clipped(tile.at(h, lane).re), clipped(tile.at(h, lane).im)};
    }
    with_adjacency(planes, [&](auto adjacent) FREQDG_LAMBDA {
      with_type(planes.dtype, [&](auto type) FREQDG_LAMBDA {
        using T = decltype(type);
        constexpr bool kAdjacent = decltype(adjacent)::value;
        T* to = static_cast<T*>(out) + own.signal;
        const auto put = [&](int h, Complex z) FREQDG_LAMBDA {
          own.store<kAdjacent>(to + h * row, Two<T>{static_cast<T>(z.re), static_cast<T>(z.im)});
        };
        if (!accumulate) {
          FREQDG_UNROLL(4)
          for (int h = block.thread() >> columns.shift; h < length; h += kThreads >> columns.shift)
            put(h, tile.at(h, lane));
          return;
        }
        FREQDG_UNROLL(4)
        for (int h = block.thread() >> columns.shift; h < length; h += kThreads >> columns.shift) {
          const Two<T> old = own.load<kAdjacent, T>(to + h * row);
          put(h, tile.at(h, lane) + Complex{static_cast<float>(old.first), static_cast<float>(old.second)});
        }
      });
    });
  }

  Planes planes;
  Pairs pairs;
  Columns columns;
  const Complex* spectra;
  void* out;
  bool accumulate;
  const float* ends;  // [batch, 2], to clip to, or null
};

// On [any, length, inner]. Swapping the parts makes the forward transform the inverse.
struct Along {
  Index blocks() const { return spectra ? columns.tiles : 0; }
  Index shared_bytes() const { return columns.bytes(); }

  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    const Tile tile(block, columns.stages, columns.pitch(), shared);
    const int column = columns.column(block, index), lane = columns.lane(block), length = columns.stages.length;
    const bool exists = column < columns.count;
    Complex* own = spectra + (exists ? Index{column / inner} * length * inner + column % inner : 0);
    columns.move<8>(
        block, length, [&](int h) FREQDG_LAMBDA { return exists ? own[h * inner] : Complex{}; },
        [&](int h, Complex z) FREQDG_LAMBDA { tile.at(h, lane) = inverse ? swapped(z) : z; });
    tile.transform<false>(columns.lanes);
    if (!exists) return;
    columns.move<4>(
        block, length, [&](int k) FREQDG_LAMBDA { return tile.at_frequency(k, lane); },
        [&](int k, Complex z) FREQDG_LAMBDA { own[k * inner] = inverse ? swapped(z) : z; });
  }

  Columns columns;
  Complex* spectra;
  int inner;
  bool inverse;
};

}  // namespace freqdg::cuda
