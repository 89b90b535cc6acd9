// The fused filter. A bundle of units (see filter_layout.h) stays in cache from load to store: it is transformed
// down the height, each line is transformed along the width, masked and transformed back, and the height follows.
// The planes that folded_filter.cpp or small_maps.cpp takes go there, and volumes go to volumes.cpp.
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

  filter_batch(layout, runtime, [&](Index tasks, Index members) {
    const PerTask<Complex> strips(runtime, members, args.height);
    const PerTask<Complex> spares(runtime, members, max(args.height_plan->spare, args.width_plan->spare));
    const PerTask<Complex> bundles(runtime, tasks, (args.mask_grad ? 2 : 1) * most_units * layout.size);
    const PerTask<std::int32_t> tops(runtime, members, kLanes);
    return [&, strips, spares, bundles, tops](const FilterTask<FilterLayout>& task) {
      const Team& team = task.team;
      Complex *spectra = bundles[team.first], *x_spectra = spectra + most_units * layout.size;
      const auto pass = [&](Index part, Index member) {
        return HeightPass<T>(layout, most_units, strips[member], spares[member], part, team.size);
      };
      const auto forward = [&](const T* data, Range bundle, Complex* to) -> double {
        return in_safe_range([&](float scale) {
          return team_maximum(team, tops, [&](Index part, Index member) {
            return pass(part, member).forward(data, bundle, scale, to);
          });
        });
      };
      const auto filter = [&](Index sample, Range bundle) {
        const Index offset = sample * args.stride + layout.offset(bundle.begin, positions);
        const double x_scale = args.mask_grad ? forward(static_cast<const T*>(args.x) + offset, bundle, x_spectra) : 1;
        const double scale = 2.0 * positions * forward(source + offset, bundle, spectra);
        team.run([&](Index part, Index member) {
          const Range lines = share(bundle.size() * layout.lines, team.size, part);
          for (Index i = lines.begin, at = i * args.width; i < lines.end; ++i, at += args.width) {
            task.filter(member, sample, bundle.begin + i / layout.lines, i % layout.lines, spectra + at,
                        args.mask_grad ? x_spectra + at : nullptr, splat<float>(0.5 / (scale * x_scale)),
                        spares[member]);
          }
        });
        if (!args.out) return;
        team.run([&](Index part, Index member) {
          pass(part, member)
              .inverse(spectra, bundle, 1 / (scale * task.mask_scale), static_cast<T*>(args.out) + offset);
        });
      };
      for (Index sample = task.samples.begin; sample < task.samples.end; ++sample) {
        for (Range bundle{task.units.begin, 0}; bundle.begin < task.units.end; bundle.begin = bundle.end) {
          const Index group_end = round_up(bundle.begin + 1, layout.units_per_group);
          bundle.end = min(min(bundle.begin + most_units, task.units.end), group_end);
          filter(sample, bundle);
        }
      }
    };
  });
}

}  // namespace

const char* spectral_filter(const FilterArgs& args, Runtime& runtime) {
  if (args.depth > 1) return filter_volumes(args, runtime), "volumes";
  if (args.height > 1 && FoldedLayout::suits(args)) return folded_filter(args, runtime), "folded";
  if (MapLayout::suits(args)) return filter_maps(args, runtime), "maps";
  with_type(args.dtype, [&](auto type) { run<decltype(type)>(args, runtime); });
  return args.channels > 1 ? "grid" : "plane";
}

}  // namespace freqdg::FREQDG_ISA
