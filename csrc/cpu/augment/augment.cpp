// Amplitude mixing and frequency noise. As in the filter, a plane stays in cache from load to store, and its spectrum
// is laid out as filter_layout.h says. Only the step between the two width transforms differs.
#include "filter/height_pass.h"
#include "shared/polar.h"

namespace freqdg::FREQDG_ISA {
namespace {

FREQDG_INLINE Ints height_frequencies(Index line) {
  Ints h;
  for (int lane = 0; lane < kLanes; ++lane) h[lane] = static_cast<int>(line * kLanes + lane);
  return h;
}

// Rows 0 and height / 2 are their own mirror images.
FREQDG_INLINE Ints real_rows(Ints h, Index height) { return (h == 0) | (2 * h == static_cast<int>(height)); }

// One line of an image's noise, in the plan's order: factors as real parts and shifts as imaginary ones. A frequency
// past the half takes its mirror image's, and negates a shift of phase.
void pack_noise_line(const AugmentArgs& args, const FilterLayout& layout, Index image, Index line, Complex* packed) {
  const Ints h = height_frequencies(line), low = h <= static_cast<int>(args.radius), real = real_rows(h, args.height);
  const Index* position = args.width_plan->position;
  for (Index first = 0; first < layout.half_width; first += kLanes) {
    Floats blocks[2][2][kLanes];  // [mirrored][factor or shift]
    for (int block = 0; block < 4; ++block) {
      const float* field = (block % 2 ? args.shift : args.factor) + image * args.height * layout.half_width;
      for (int lane = 0; lane < kLanes; ++lane) {
        const Index row = min<Index>(h[lane], layout.half_height - 1);
        const Index offset = (block / 2 && row ? args.height - row : row) * layout.half_width + first;
        blocks[block / 2][block % 2][lane] = read(field + offset, layout.half_width - first);
      }
      transpose(blocks[block / 2][block % 2]);
    }
    for (Index j = 0, w = first; j < kLanes && w < layout.half_width; ++j, ++w) {
      const Ints inside = w <= args.radius ? low : Ints{};
      const Floats factor = blocks[0][0][j], shift = blocks[0][1][j];
      if (w == 0 || 2 * w == args.width) {  // a real value has no phase to move
        packed[position[w]] = {real & ~inside ? splat(1.0f) : factor, real & ~inside ? Floats{} : shift};
      } else {
        packed[position[w]] = {factor, shift};
        packed[position[args.width - w]] = {blocks[1][0][j], inside ? blocks[1][1][j] : -blocks[1][1][j]};
      }
    }
  }
}

// `gain` turns the line's amplitudes into those of the result, and `unit` does the same for the image's own.
void add_noise(const AugmentArgs& args, Index line, const Complex* noise, float gain, float unit, Complex* values) {
  const Ints h = height_frequencies(line), low = h <= static_cast<int>(args.radius), real = real_rows(h, args.height);
  for (Index w = 0; w < args.width; ++w) {
    const Index at = args.width_plan->position[w];
    const Complex z = values[at];
    Complex result = z * rotation((noise[at].re - 1) * phase(z) + noise[at].im) * gain;
    if (low[0] && min(w, args.width - w) <= args.radius) {
      const Polar own = polar(z);
      const Floats amplitude = own.amplitude * gain * noise[at].re + noise[at].im * unit;
      result = {low ? own.direction.re * amplitude : result.re, low ? own.direction.im * amplitude : result.im};
    }
    // A real row takes its first half twice: at a phase of pi, the two halves could turn apart.
    const Floats weight = real ? splat(2 * w > args.width           ? 0.0f
                                       : w == mirror(w, args.width) ? 1.0f
                                                                    : 2.0f)
                               : splat(1.0f);
    values[at] = {result.re * weight, result.im * weight};
  }
}

// `gain` and `other_gain` turn each line's amplitudes into those of its image.
void mix(const AugmentArgs& args, Index line, const Complex* others, float gain, float other_gain, float weight,
         Complex* values) {
  const Floats inside = height_frequencies(line) <= static_cast<int>(args.radius) ? splat(weight) : Floats{};
  const Floats own_share = (1 - inside) * gain, other_share = inside * other_gain;
  for (Index w = 0; w < args.width; ++w) {
    Complex& z = values[args.width_plan->position[w]];
    if (line * kLanes > args.radius || min(w, args.width - w) > args.radius) {
      z = z * gain;
      continue;
    }
    const Polar own = polar(z);
    const Floats theirs = polar(others[args.width_plan->position[w]]).amplitude;
    const Floats amplitude = own.amplitude * own_share + theirs * other_share;
    z = {own.direction.re * amplitude, own.direction.im * amplitude};
  }
}

// Where amplitudes are mere rounding error, the phases of a real row need not be symmetric. The height pass would
// leak what that leaves into other columns.
void drop_imaginary_parts(const AugmentArgs& args, Index line, Complex* values) {
  if (line != 0 && line != args.height / 2 / kLanes) return;
  const Ints real = real_rows(height_frequencies(line), args.height);
  for (Index w = 0; w < args.width; ++w) values[w].im = real ? Floats{} : values[w].im;
}

struct ClipRange {
  float low = 0, high = 1;
};

// [0, 1], widened to hold the image. NaN plays no part.
template <class T>
ClipRange clip_range(const T* image, Index count) {
  Floats low[2] = {}, high[2] = {};  // two chains, so that neither waits for its last result
  for (Index i = 0; i < count; i += 2 * kLanes) {
    for (Index chain = 0, at = i; chain < 2 && at < count; ++chain, at += kLanes) {
      const Floats x = read(image + at, count - at);
      low[chain] = x < low[chain] ? x : low[chain];
      high[chain] = x > high[chain] ? x : high[chain];
    }
  }
  ClipRange range;
  for (int lane = 0; lane < kLanes; ++lane) {
    range.low = min(range.low, min(low[0][lane], low[1][lane]));
    range.high = max(range.high, max(high[0][lane], high[1][lane]));
  }
  return range;
}

template <class T>
void clip(T* plane, Index count, ClipRange range) {
  const Floats low = splat(range.low), high = splat(range.high);
  for (Index i = 0; i < count; i += kLanes) {
    write(plane + i, min(max(read(plane + i, count - i), low), high), count - i);  // NaN stays
  }
}

template <class T>
void run(const AugmentArgs& args, Runtime& runtime) {
  FilterArgs shape{};
  shape.groups = shape.channels = 1;
  shape.height = args.height, shape.width = args.width, shape.height_plan = args.height_plan;
  const FilterLayout layout(shape);
  const Index planes = args.batch * args.channels, size = args.height * args.width;
  const Index tasks = min(planes, useful_threads(runtime, 60.0 * planes * size));
  const PerTask<Complex> strips(runtime, tasks, args.height), spectra(runtime, tasks, 2 * layout.size);
  const PerTask<Complex> spares(runtime, tasks, max(args.height_plan->spare, args.width_plan->spare));

  parallel(runtime, tasks, [&](Index task) {
    const HeightPass<T> pass(layout, 1, strips[task], spares[task]);
    Complex *own = spectra[task], *second = own + layout.size;  // the partner's spectrum, or the noise
    const Range mine = share(planes, tasks, task);
    const float unit = 1.0f / size;
    ClipRange range;
    for (Index plane = mine.begin; plane < mine.end; ++plane) {
      const auto transform = [&](const void* images, Index index, Complex* to) {
        const T* from = static_cast<const T*>(images) + index * size;
        return 0.5f * unit / in_safe_range([&](float scale) { return pass.forward(from, {0, 1}, scale, to); });
      };
      const Index image = plane / args.channels;
      const bool new_image = plane == mine.begin || plane % args.channels == 0;
      if (new_image) {
        range = clip_range(static_cast<const T*>(args.images) + image * args.channels * size, args.channels * size);
      }
      float other_gain = 0;
      if (args.others) {
        const Index partner = (args.partners[image] % args.batch + args.batch) % args.batch;
        other_gain = transform(args.others, plane + (partner - image) * args.channels, second);
      }
      const float gain = transform(args.images, plane, own);
      for (Index line = 0; line < layout.lines; ++line) {
        Complex *values = own + line * args.width, *extra = second + line * args.width;
        fft(*args.width_plan, values, spares[task]);
        if (args.others) {
          if (line * kLanes <= args.radius) fft(*args.width_plan, extra, spares[task]);
          mix(args, line, extra, gain, other_gain, args.weight[image], values);
        } else {
          if (new_image) pack_noise_line(args, layout, image, line, extra);
          add_noise(args, line, extra, gain, unit, values);
        }
        inverse_fft(*args.width_plan, values, spares[task]);
        drop_imaginary_parts(args, line, values);
      }
      T* out = static_cast<T*>(args.out) + plane * size;
      pass.inverse(own, {0, 1}, 1, out);
      clip(out, size, range);
    }
  });
}

}  // namespace

void augment(const AugmentArgs& args, Runtime& runtime) {
  with_type(args.dtype, [&](auto type) { run<decltype(type)>(args, runtime); });
}

}  // namespace freqdg::FREQDG_ISA
