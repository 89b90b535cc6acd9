// The filter's real transform down the height, between the user's array and a spectrum (see filter_layout.h).
//
// A strip is two real columns of vectors, transformed as one complex column and then untangled. Both belong to one
// sample and channel, so neither NaN nor rounding error crosses those.
#pragma once

#include "fft/fft.h"
#include "filter/filter_layout.h"
#include "filter/short_grid.h"
#include "support/convert.h"
#include "support/parallel.h"

namespace freqdg::FREQDG_ISA {

// Works on a bundle: consecutive units of one group, whose spectra lie one after another. A grid's strips are
// taken across the bundle's channels first, so that every row is read and written front to back. A team gives each
// member one of `parts` shares of the strips.
template <class T>
class HeightPass {
 public:
  HeightPass(const FilterLayout& layout, Index bundle_size, Complex* strip, Complex* spare, Index part = 0,
             Index parts = 1)
      : layout_(layout),
        plan_(*layout.args.height_plan),
        height_(layout.args.height),
        width_(layout.args.width),
        columns_(layout.grid ? width_ : ceil_div(width_, kLanes)),
        strips_(share(ceil_div(columns_, 2), parts, part)),
        strides_{width_ * layout.args.channels, layout.grid ? layout.args.channels : kLanes,
                 2 * (layout.grid && bundle_size < 4 ? layout.args.channels : kLanes)},
        short_(layout.grid ? height_ : 0),
        strip_(strip),
        spare_(spare) {}

  // Leaves twice the transform of (scale * data) in `spectra`, and returns the largest magnitudes that it read.
  __attribute__((noinline)) Ints forward(const T* data, Range bundle, float scale, Complex* spectra) const {
    if (layout_.grid && height_ == 1) return load_sequences(data, bundle, 2 * scale, spectra);
    Ints top{};
    for_each_strip(bundle, [&](Index column, Index offset, Index spectrum, Index first, Index second) FREQDG_LAMBDA {
      const bool whole = second >= kLanes;
      if (whole && short_.forward) {
        top = max(top, short_.forward(data + offset, strides_, scale, spectra + spectrum + column, width_));
        return;
      }
      top = max(top, whole ? load_strip<true>(data + offset, scale, first, second)
                           : load_strip<false>(data + offset, scale, first, second));
      fft(plan_, strip_, spare_);
      layout_.grid ? untangle_grid(column, spectra + spectrum)
                   : untangle_plane(column, spectra + spectrum, data + offset + strides_.ahead);
    });
    return top;
  }

  void inverse(const Complex* spectra, Range bundle, float scale, T* data) const {
    if (layout_.grid && height_ == 1) return store_sequences(spectra, bundle, scale, data);
    for_each_strip(bundle, [&](Index column, Index offset, Index spectrum, Index first, Index second) FREQDG_LAMBDA {
      const bool whole = second >= kLanes;
      if (whole && short_.inverse) {
        return short_.inverse(spectra + spectrum + column, width_, scale, data + offset, strides_);
      }
      layout_.grid ? tangle_grid(spectra + spectrum, column) : tangle_plane(spectra + spectrum, column, data + offset);
      inverse_fft(plan_, strip_, spare_);
      whole ? store_strip<true>(data + offset, scale, first, second)
            : store_strip<false>(data + offset, scale, first, second);
    });
  }

 private:
  // body(column, offset in the data, offset of the unit's spectrum, lanes in use in each of the two columns)
  template <class F>
  FREQDG_INLINE void for_each_strip(Range bundle, F body) const {
    const Index channels = layout_.args.channels - layout_.first_channel(bundle.begin);
    for (Index column = 2 * strips_.begin; column < 2 * strips_.end; column += 2) {
      for (Index unit = 0; unit < bundle.size(); ++unit) {
        const Index first = layout_.grid ? channels - unit * kLanes : width_ - column * kLanes;
        const Index second = !layout_.grid ? first - kLanes : column + 1 < columns_ ? first : 0;
        body(column, column * strides_.column + unit * kLanes, unit * layout_.size, first, second);
      }
    }
  }

  // A grid of one row is its own transform. Its team has one member.
  __attribute__((noinline)) Ints load_sequences(const T* from, Range bundle, float scale, Complex* spectra) const {
    const Index channels = layout_.args.channels - layout_.first_channel(bundle.begin);
    Ints top{};
    for (Index w = 0; w < width_; ++w, from += strides_.column) {
      for (Index unit = 0; unit < bundle.size(); ++unit) {
        const Floats x = read(from + unit * kLanes, channels - unit * kLanes);
        top = larger_magnitude(top, x);
        spectra[unit * width_ + w].re = x * scale, spectra[unit * width_ + w].im = Floats{};
      }
    }
    return top;
  }

  __attribute__((noinline)) void store_sequences(const Complex* spectra, Range bundle, float scale, T* to) const {
    const Index channels = layout_.args.channels - layout_.first_channel(bundle.begin);
    for (Index w = 0; w < width_; ++w, to += strides_.column) {
      for (Index unit = 0; unit < bundle.size(); ++unit) {
        write(to + unit * kLanes, spectra[unit * width_ + w].re * scale, channels - unit * kLanes);
      }
    }
  }

  // A plane's rows are fetched a few at a time between transposes, which hide the wait.
  FREQDG_INLINE void prefetch_rows(const T* strip, Index batch) const {
    const Index first = batch * kLanes / 2, end = min(first + kLanes / 2, height_);
    for (Index h = first; h < end; ++h) prefetch_columns(strip + h * strides_.row, kLanes);
  }

  template <bool Whole>
  __attribute__((noinline)) Ints load_strip(const T* from, float scale, Index first, Index second) const {
    const auto [row_stride, column_stride, ahead] = strides_;
    const bool grid = layout_.grid;
    Ints top{};
    for (Complex *z = strip_, *end = z + height_; z < end; ++z, from += row_stride) {
      if (grid) prefetch_columns(from + ahead, column_stride);
      const Floats a = read(from, Whole ? kLanes : first), b = read(from + column_stride, Whole ? kLanes : second);
      top = max(top, larger_magnitude((Ints)abs(a), b));
      z->re = a * scale;
      z->im = b * scale;
    }
    return top;
  }

  template <bool Whole>
  __attribute__((noinline)) void store_strip(T* to, float scale, Index first, Index second) const {
    const auto [row_stride, column_stride, ahead] = strides_;
    const bool grid = layout_.grid;
    for (const Complex *z = strip_, *end = z + height_; z < end; ++z, to += row_stride) {
      if (grid) prefetch_columns(to + ahead, column_stride);
      write(to, z->re * scale, Whole ? kLanes : first);
      write(to + column_stride, z->im * scale, Whole ? kLanes : second);
    }
  }

  Complex& at(Index k) const { return strip_[plan_.position[k]]; }
  Complex& at_mirror(Index k) const { return at(mirror(k, height_)); }

  void untangle_grid(Index column, Complex* spectrum) const {
    for (Index k = 0; k < layout_.half_height; ++k) {
      untangle(at(k), at_mirror(k), spectrum + k * width_ + column, column + 1 < width_);
    }
  }

  void tangle_grid(const Complex* spectrum, Index column) const {
    for (Index k = 0; k < layout_.half_height; ++k) {
      const Complex* from = spectrum + k * width_ + column;
      tangle(from[0], column + 1 < width_ ? from[1] : Complex{}, at(k), at_mirror(k));
    }
  }

  // A plane's lanes turn from columns to frequencies here, one square block at a time. The four parts of a
  // strip's spectrum are A.re, A.im, B.re and B.im.
  __attribute__((noinline)) void untangle_plane(Index column, Complex* spectrum, const T* next_strip) const {
    for (Index line = 0; line < layout_.lines; ++line) {
      Complex parts[kLanes][2];
      for (int lane = 0; lane < kLanes; ++lane) {
        const Index k = min(line * kLanes + lane, layout_.half_height - 1);
        untangle(at(k), at_mirror(k), parts[lane], true);
      }
      for (int part = 0; part < 4; ++part) {
        const Index w = (column + part / 2) * kLanes, count = width_ - w;
        prefetch_rows(next_strip, 4 * line + part);
        if (count <= 0) break;
        Floats block[kLanes];
        unroll<kLanes>([&](auto i) FREQDG_LAMBDA { block[i] = reinterpret_cast<const Floats*>(parts[i])[part]; });
        transpose(block);
        Floats* to = reinterpret_cast<Floats*>(spectrum + line * width_ + w) + part % 2;
        unroll<kLanes>([&](auto i) FREQDG_LAMBDA {
          if (i < count) to[2 * i] = block[i];
        });
      }
    }
  }

  __attribute__((noinline)) void tangle_plane(const Complex* spectrum, Index column, const T* strip) const {
    for (Index line = 0; line < layout_.lines; ++line) {
      Complex parts[kLanes][2];
      for (int part = 0; part < 4; ++part) {
        const Index w = (column + part / 2) * kLanes, count = width_ - w;
        prefetch_rows(strip, 4 * line + part);
        const Floats* from = reinterpret_cast<const Floats*>(spectrum + line * width_ + w) + part % 2;
        Floats block[kLanes];
        unroll<kLanes>([&](auto i) FREQDG_LAMBDA { block[i] = i < count ? from[2 * i] : Floats{}; });
        transpose(block);
        unroll<kLanes>([&](auto i) FREQDG_LAMBDA { reinterpret_cast<Floats*>(parts[i])[part] = block[i]; });
      }
      for (Index lane = 0, k = line * kLanes; lane < kLanes && k < layout_.half_height; ++lane, ++k) {
        tangle(parts[lane][0], parts[lane][1], at(k), at_mirror(k));
      }
    }
  }

  const FilterLayout& layout_;
  const FftPlan& plan_;
  const Index height_, width_, columns_;
  const Range strips_;
  const StripStrides strides_;
  const ShortGrid<T> short_;
  Complex *const strip_, *const spare_;
};

}  // namespace freqdg::FREQDG_ISA
