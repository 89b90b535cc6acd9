// The fused filter. A bundle of units (see filter_layout.h) stays in cache from load to store: it is transformed
// down the height, each line is transformed along the width, masked and transformed back, and the height follows.
#include "height_pass.h"

namespace freqdg::FREQDG_ISA {
namespace {

constexpr Index kBundleBytes = 384 << 10;

// Fills `packed` for every unit and returns the scale that it carries.
float pack_mask(const FilterLayout& layout, const Runtime& runtime, Index threads, Complex* packed) {
  const FilterArgs& args = layout.args;
  const Index count = args.groups * args.height * layout.half_width * args.channels * 2;
  Ints top{};
  for (Index i = 0; i < count; i += kLanes) top = larger_magnitude(top, read(args.mask + i, count - i));
  const float scale = safe_scale(top);
  parallel(runtime, threads, [&](Index task) {
    const Range lines = share(layout.units * layout.lines, threads, task);
    for (Index i = lines.begin; i < lines.end; ++i) {
      pack_mask_line(layout, i / layout.lines, i % layout.lines, scale, packed + i * args.width);
    }
  });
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
  const Index most_units = min(layout.units_per_group, max<Index>(kBundleBytes / (layout.size * sizeof(Complex)), 1));
  const PerTask<Complex> bundles(runtime, tasks, (args.mask_grad ? 2 : 1) * most_units * layout.size);
  const PerTask<Complex> sums(runtime, batch_parts, args.mask_grad ? layout.units * layout.size : 0);
  Complex* mask = allocate<Complex>(runtime, args.out ? layout.units * layout.size : 0);
  const double mask_scale = args.out ? pack_mask(layout, runtime, threads, mask) : 1;

  parallel(runtime, tasks, [&](Index task) {
    const Range samples = share(args.batch, batch_parts, task / unit_parts);
    const Range units = share(layout.units, unit_parts, task % unit_parts);
    const HeightPass<T> pass(layout, most_units, strips[task], spares[task]);
    const T* source = static_cast<const T*>(args.grad ? args.grad : args.x);
    Complex* spectra = bundles[task];
    Complex* x_spectra = args.mask_grad ? spectra + most_units * layout.size : nullptr;
    Complex* sum = sums[task / unit_parts];
    if (args.mask_grad) clear(sum + units.begin * layout.size, units.size() * layout.size);

    for (Index sample = samples.begin; sample < samples.end; ++sample) {
      for (Range bundle{units.begin, 0}; bundle.begin < units.end; bundle.begin = bundle.end) {
        bundle.end = min(min(bundle.begin + most_units, units.end), round_up(bundle.begin + 1, layout.units_per_group));
        const Index offset = sample * sample_size + layout.offset(bundle.begin, positions);
        const double x_scale = x_spectra ? pass.forward(static_cast<const T*>(args.x) + offset, bundle, x_spectra) : 1;
        const double scale = 2.0 * positions * pass.forward(source + offset, bundle, spectra);
        const float weight = static_cast<float>(0.5 / (scale * x_scale));
        for (Index at = 0; at < bundle.size() * layout.size; at += args.width) {
          const Index packed = bundle.begin * layout.size + at;
          if (args.grad) {
            filter_line_backward(*args.width_plan, spectra + at, x_spectra ? x_spectra + at : nullptr,
                                 args.out ? mask + packed : nullptr, x_spectra ? sum + packed : nullptr, weight,
                                 spares[task]);
          } else {
            filter_line(*args.width_plan, spectra + at, mask + packed, spares[task]);
          }
        }
        if (args.out) {
          pass.inverse(spectra, bundle, static_cast<float>(1 / (scale * mask_scale)),
                       static_cast<T*>(args.out) + offset);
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
