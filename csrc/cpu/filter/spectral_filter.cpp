// The fused filter. A bundle of units (see filter_layout.h) stays in cache from load to store: it is transformed
// down the height, each line is transformed along the width, masked and transformed back, and the height follows.
// The planes that folded_filter.cpp takes go there.
#include "filter/filter_batch.h"
#include "filter/folded_layout.h"
#include "filter/height_pass.h"

namespace freqdg::FREQDG_ISA {
namespace {

// Small spectra gain more from reading long runs of channels than from staying in the second-level cache.
Index bundle_size(const FilterLayout& layout) {
  const Index unit_bytes = layout.size * sizeof(Complex), most_bytes = unit_bytes <= 64 << 10 ? 1 << 20 : 384 << 10;
  return min(layout.units_per_group, max<Index>(most_bytes / unit_bytes, 1));
}

template <class T>
void run(const FilterArgs& args, Runtime& runtime) {
  const FilterLayout layout(args);
  const Index positions = args.height * args.width;
  const Index most_units = bundle_size(layout);
  const T* source = static_cast<const T*>(args.grad ? args.grad : args.x);

  filter_batch(layout, runtime, [&](Index tasks) {
    const PerTask<Complex> strips(runtime, tasks, args.height);
    const PerTask<Complex> spares(runtime, tasks, max(args.height_plan->spare, args.width_plan->spare));
    const PerTask<Complex> bundles(runtime, tasks, (args.mask_grad ? 2 : 1) * most_units * layout.size);
    return [&, strips, spares, bundles](const FilterTask& task) {
      Complex *spare = spares[task.index], *spectra = bundles[task.index];
      Complex* x_spectra = args.mask_grad ? spectra + most_units * layout.size : nullptr;
      const HeightPass<T> pass(layout, most_units, strips[task.index], spare);
      const Range units = task.units;
      for (Index sample = task.samples.begin; sample < task.samples.end; ++sample) {
        for (Range bundle{units.begin, 0}; bundle.begin < units.end; bundle.begin = bundle.end) {
          bundle.end =
              min(min(bundle.begin + most_units, units.end), round_up(bundle.begin + 1, layout.units_per_group));
          const Index offset = sample * args.stride + layout.offset(bundle.begin, positions);
          const double x_scale =
              x_spectra ? pass.forward(static_cast<const T*>(args.x) + offset, bundle, x_spectra) : 1;
          const double scale = 2.0 * positions * pass.forward(source + offset, bundle, spectra);
          const float weight = static_cast<float>(0.5 / (scale * x_scale));
          for (Index at = 0; at < bundle.size() * layout.size; at += args.width) {
            const Index packed = bundle.begin * layout.size + at;
            if (args.grad) {
              filter_line_backward(*args.width_plan, spectra + at, x_spectra ? x_spectra + at : nullptr,
                                   args.out ? task.mask + packed : nullptr, x_spectra ? task.sum + packed : nullptr,
                                   weight, spare);
            } else {
              filter_line(*args.width_plan, spectra + at, task.mask + packed, spare);
            }
          }
          if (args.out) {
            pass.inverse(spectra, bundle, static_cast<float>(1 / (scale * task.mask_scale)),
                         static_cast<T*>(args.out) + offset);
          }
        }
      }
    };
  });
}

}  // namespace

void spectral_filter(const FilterArgs& args, Runtime& runtime) {
  if (FoldedLayout::suits(args)) return folded_filter(args, runtime);
  with_type(args.dtype, [&](auto type) { run<decltype(type)>(args, runtime); });
}

}  // namespace freqdg::FREQDG_ISA
