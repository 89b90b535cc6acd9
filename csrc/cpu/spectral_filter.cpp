// The fused filter. One unit (see filter_layout.h) stays in cache from load to store:
//   1. strips of two real vector columns go down the height as one complex transform, and are untangled;
//   2. each line is transformed along the width, masked and transformed back;
//   3. step 1 runs in reverse.
// Columns are only ever paired within one sample and channel, so neither NaN nor rounding error crosses those.
#include "convert.h"
#include "fft.h"
#include "filter_layout.h"
#include "parallel.h"

namespace freqdg::FREQDG_ISA {
namespace {

// Steps 1 and 3 for storage type T.
template <class T>
class HeightPass {
 public:
  HeightPass(const FilterLayout& layout, Complex* strip, Complex* spare)
      : layout_(layout),
        plan_(*layout.args.height_plan),
        height_(layout.args.height),
        width_(layout.args.width),
        row_stride_(width_ * layout.args.channels),
        column_stride_(layout.grid ? layout.args.channels : kLanes),
        columns_(layout.grid ? width_ : ceil_div(width_, kLanes)),
        strip_(strip),
        spare_(spare) {}

  // Leaves twice the transform of (scale * data) in `spectrum`, and returns the scale.
  float forward(const T* data, Index unit, Complex* spectrum) const {
    const float scale = safe_scale(scaled_forward(data, unit, 1, spectrum));
    if (scale != 1) scaled_forward(data, unit, scale, spectrum);
    return scale;
  }

  void inverse(const Complex* spectrum, Index unit, float scale, T* data) const {
    for (Index column = 0; column < columns_; column += 2) {
      layout_.grid ? tangle_grid(spectrum, column) : tangle_plane(spectrum, column);
      inverse_fft(plan_, strip_, spare_);
      const Index first = lanes(unit, column), second = lanes(unit, column + 1);
      const Index height = height_, row_stride = row_stride_, column_stride = column_stride_;
      const Complex* strip = strip_;
      T* to = data + column * column_stride;
      const char* ahead = lookahead(data, unit, column);
      for (Index h = 0; h < height; ++h, to += row_stride, ahead += lookahead_step()) {
        prefetch_pair(ahead);
        write(to, strip[h].re * scale, first);
        write(to + column_stride, strip[h].im * scale, second);
      }
    }
  }

 private:
  Index lanes(Index unit, Index column) const {
    if (!layout_.grid) return width_ - column * kLanes;
    return column < columns_ ? layout_.args.channels - layout_.first_channel(unit) : 0;
  }

  // Strips cut across memory, which defeats the hardware prefetcher. So each strip fetches its share of the
  // next sample, front to back.
  const char* lookahead(const T* data, Index unit, Index column) const {
    const Index done = (unit % layout_.units_per_group * columns_ + column) * height_ * kLanes;
    return reinterpret_cast<const char*>(data - layout_.first_channel(unit) + height_ * row_stride_ + done);
  }
  static constexpr Index lookahead_step() { return 2 * kLanes * sizeof(T); }
  static void prefetch_pair(const char* address) {
    __builtin_prefetch(address, 0, 2);
    if constexpr (lookahead_step() > 64) __builtin_prefetch(address + 64, 0, 2);
  }

  Ints scaled_forward(const T* data, Index unit, float scale, Complex* spectrum) const {
    Ints top{};
    for (Index column = 0; column < columns_; column += 2) {
      const Index first = lanes(unit, column), second = lanes(unit, column + 1);
      const Index height = height_, row_stride = row_stride_, column_stride = column_stride_;
      Complex* strip = strip_;
      const T* from = data + column * column_stride;
      const char* ahead = lookahead(data, unit, column);
      for (Index h = 0; h < height; ++h, from += row_stride, ahead += lookahead_step()) {
        prefetch_pair(ahead);
        const Floats a = read(from, first), b = read(from + column_stride, second);
        top = max(top, larger_magnitude((Ints)abs(a), b));
        strip[h].re = a * scale;
        strip[h].im = b * scale;
      }
      fft(plan_, strip_, spare_);
      layout_.grid ? untangle_grid(column, spectrum) : untangle_plane(column, spectrum);
    }
    return top;
  }

  // With Z the transform of a + ib: 2A[k] = Z[k] + conj Z[-k], and 2B[k] = -i (Z[k] - conj Z[-k]).
  Complex& at(Index k) const { return strip_[plan_.position[k]]; }
  Complex& at_mirror(Index k) const { return at(k == 0 ? 0 : height_ - k); }

  void untangle_grid(Index column, Complex* spectrum) const {
    for (Index k = 0; k < layout_.half_height; ++k) {
      const Complex z = at(k), mirrored = conjugate(at_mirror(k));
      Complex* to = spectrum + k * width_ + column;
      to[0] = z + mirrored;
      if (column + 1 < width_) to[1] = times_minus_i(z - mirrored);
    }
  }

  void tangle_grid(const Complex* spectrum, Index column) const {
    for (Index k = 0; k < layout_.half_height; ++k) {
      const Complex* from = spectrum + k * width_ + column;
      const Complex a = from[0], b = column + 1 < width_ ? times_minus_i(from[1]) : Complex{};
      at_mirror(k) = conjugate(a + b);
      at(k) = a - b;
    }
  }

  // A plane's lanes turn from columns to frequencies here, one square block at a time.
  void untangle_plane(Index column, Complex* spectrum) const {
    for (Index line = 0; line < layout_.lines; ++line) {
      Floats parts[4][kLanes];  // A.re, A.im, B.re, B.im
      for (int lane = 0; lane < kLanes; ++lane) {
        const Index k = min(line * kLanes + lane, layout_.half_height - 1);
        const Complex z = at(k), mirrored = at_mirror(k);
        parts[0][lane] = z.re + mirrored.re;
        parts[1][lane] = z.im - mirrored.im;
        parts[2][lane] = z.im + mirrored.im;
        parts[3][lane] = mirrored.re - z.re;
      }
      for (int part = 0; part < 4; ++part) {
        const Index w = (column + part / 2) * kLanes, count = width_ - w;
        if (count <= 0) break;
        Floats block[kLanes];
        unroll<kLanes>([&](auto i) FREQDG_LAMBDA { block[i] = parts[part][i]; });
        transpose(block);
        Floats* to = reinterpret_cast<Floats*>(spectrum + line * width_ + w) + part % 2;
        unroll<kLanes>([&](auto i) FREQDG_LAMBDA {
          if (i < count) to[2 * i] = block[i];
        });
      }
    }
  }

  void tangle_plane(const Complex* spectrum, Index column) const {
    for (Index line = 0; line < layout_.lines; ++line) {
      Floats parts[4][kLanes];
      for (int part = 0; part < 4; ++part) {
        const Index w = (column + part / 2) * kLanes, count = width_ - w;
        const Floats* from = reinterpret_cast<const Floats*>(spectrum + line * width_ + w) + part % 2;
        Floats block[kLanes];
        unroll<kLanes>([&](auto i) FREQDG_LAMBDA { block[i] = i < count ? from[2 * i] : Floats{}; });
        transpose(block);
        unroll<kLanes>([&](auto i) FREQDG_LAMBDA { parts[part][i] = block[i]; });
      }
      for (Index lane = 0, k = line * kLanes; lane < kLanes && k < layout_.half_height; ++lane, ++k) {
        at_mirror(k) = {parts[0][lane] + parts[3][lane], parts[2][lane] - parts[1][lane]};
        at(k) = {parts[0][lane] - parts[3][lane], parts[2][lane] + parts[1][lane]};
      }
    }
  }

  const FilterLayout& layout_;
  const FftPlan& plan_;
  const Index height_, width_, row_stride_, column_stride_, columns_;
  Complex *const strip_, *const spare_;
};

// Fills `packed` for every unit and returns the scale that it carries.
float pack_mask(const FilterLayout& layout, const Runtime& runtime, Index threads, Complex* packed) {
  const FilterArgs& args = layout.args;
  const auto pack = [&](float scale) {
    parallel(runtime, threads, [&](Index task) {
      const Range lines = share(layout.units * layout.lines, threads, task);
      for (Index i = lines.begin; i < lines.end; ++i) {
        pack_mask_line(layout, i / layout.lines, i % layout.lines, scale, packed + i * args.width);
      }
    });
  };
  const Index count = args.groups * args.height * layout.half_width * args.channels * 2;
  Ints top{};
  for (Index i = 0; i < count; i += kLanes) top = larger_magnitude(top, read(args.mask + i, count - i));
  const float scale = safe_scale(top);
  pack(scale);
  return scale;
}

void sum_mask_grad(const FilterLayout& layout, const Runtime& runtime, Index threads, const PerTask<Complex>& sums,
                   Index parts) {
  const Index width = layout.args.width;
  parallel(runtime, threads, [&](Index task) {
    const Range lines = share(layout.units * layout.lines, threads, task);
    for (Index i = lines.begin; i < lines.end; ++i) {
      Complex* total = sums[0] + i * width;
      for (Index part = 1; part < parts; ++part) {
        for (Index w = 0; w < width; ++w) total[w] = total[w] + sums[part][i * width + w];
      }
      unpack_mask_grad_line(layout, i / layout.lines, i % layout.lines, total);
    }
  });
}

template <class T>
void run(const FilterArgs& args, Runtime& runtime) {
  const FilterLayout layout(args);
  const Index positions = args.height * args.width, sample_size = args.groups * positions * args.channels;
  const Index threads = useful_threads(runtime, 40.0 * args.batch * sample_size);
  // Tasks take whole samples where they can, and each batch part has its own sum for the mask's gradient.
  const Index batch_parts = min(args.batch, threads), unit_parts = min(layout.units, threads / batch_parts);
  const Index tasks = batch_parts * unit_parts;

  const PerTask<Complex> strips(runtime, tasks, args.height);
  const PerTask<Complex> spares(runtime, tasks, max(args.height_plan->largest_radix, args.width_plan->largest_radix));
  const PerTask<Complex> spectra(runtime, tasks, (args.mask_grad ? 2 : 1) * layout.size);
  const PerTask<Complex> sums(runtime, batch_parts, args.mask_grad ? layout.units * layout.size : 0);
  Complex* mask = allocate<Complex>(runtime, args.out ? layout.units * layout.size : 0);
  const double mask_scale = args.out ? pack_mask(layout, runtime, threads, mask) : 1;

  parallel(runtime, tasks, [&](Index task) {
    const Range samples = share(args.batch, batch_parts, task / unit_parts);
    const Range units = share(layout.units, unit_parts, task % unit_parts);
    const HeightPass<T> pass(layout, strips[task], spares[task]);
    const T* source = static_cast<const T*>(args.grad ? args.grad : args.x);
    Complex* spectrum = spectra[task];
    Complex* x_spectrum = args.mask_grad ? spectrum + layout.size : nullptr;
    Complex* sum = sums[task / unit_parts];
    if (args.mask_grad) clear(sum + units.begin * layout.size, units.size() * layout.size);

    for (Index sample = samples.begin; sample < samples.end; ++sample) {
      for (Index unit = units.begin; unit < units.end; ++unit) {
        const Index offset = sample * sample_size + layout.offset(unit, positions);
        const double x_scale = x_spectrum ? pass.forward(static_cast<const T*>(args.x) + offset, unit, x_spectrum) : 1;
        const double scale = 2.0 * positions * pass.forward(source + offset, unit, spectrum);
        const float weight = static_cast<float>(0.5 / (scale * x_scale));
        for (Index at = 0, packed = unit * layout.size; at < layout.size; at += args.width, packed += args.width) {
          if (args.grad) {
            filter_line_backward(*args.width_plan, spectrum + at, x_spectrum ? x_spectrum + at : nullptr,
                                 args.out ? mask + packed : nullptr, x_spectrum ? sum + packed : nullptr, weight,
                                 spares[task]);
          } else {
            filter_line(*args.width_plan, spectrum + at, mask + packed, spares[task]);
          }
        }
        if (args.out) {
          pass.inverse(spectrum, unit, static_cast<float>(1 / (scale * mask_scale)), static_cast<T*>(args.out) + offset);
        }
      }
    }
  });
  if (args.mask_grad) sum_mask_grad(layout, runtime, threads, sums, batch_parts);
}

}  // namespace

void spectral_filter(const FilterArgs& args, Runtime& runtime) {
  with_type(args.dtype, [&](auto type) { run<decltype(type)>(args, runtime); });
}

}  // namespace freqdg::FREQDG_ISA
