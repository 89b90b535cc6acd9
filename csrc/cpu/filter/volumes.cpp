// The fused filter on three axes. A volume is `depth` consecutive groups, and each of its planes has the spectrum that
// filter_layout.h describes. Between the height pass and the lines, one more transform runs across the planes.
#include "filter/filter_batch.h"
#include "filter/height_pass.h"

namespace freqdg::FREQDG_ISA {
namespace {

// A unit is a volume, or one vector of its channels. Its lines are those of its planes, one plane after another.
struct VolumeLayout {
  explicit VolumeLayout(const FilterArgs& args)
      : args(args),
        plane(args),
        batch(args.batch),
        units(plane.units / args.depth),
        lines(args.depth * plane.lines),
        line_size(args.width),
        size(lines * line_size) {}

  Index plane_unit(Index unit, Index d) const {
    return (unit / plane.units_per_group * args.depth + d) * plane.units_per_group + unit % plane.units_per_group;
  }

  static constexpr Index most_samples_by_units = INT64_MAX;
  static constexpr bool takes_teams = true;
  const FilterArgs& args;
  const FilterLayout plane;
  const Index batch, units, lines, line_size, size;
};

void pack_mask_line(const VolumeLayout& layout, Index unit, Index line, float scale, Complex* packed) {
  const Index lines = layout.plane.lines;
  pack_mask_line(layout.plane, layout.plane_unit(unit, line / lines), line % lines, scale, packed);
}

void unpack_mask_grad_line(const VolumeLayout& layout, Index unit, Index line, const Complex* packed) {
  const Index lines = layout.plane.lines;
  unpack_mask_grad_line(layout.plane, layout.plane_unit(unit, line / lines), line % lines, packed);
}

constexpr Index kColumns = 8;  // that are transformed across the planes at once

// Of the same line in every plane, in place and in the frequencies' own order.
template <bool Inverse>
void across_planes(const VolumeLayout& layout, Complex* line, Complex* columns, Complex* spare) {
  const FftPlan& plan = *layout.args.depth_plan;
  const Index depth = layout.args.depth, width = layout.args.width;
  for (Index first = 0; first < width; first += kColumns) {
    const Index count = min(kColumns, width - first);
    for (Index d = 0; d < depth; ++d) {
      const Complex* from = line + d * layout.plane.size + first;
      Complex* to = columns + (Inverse ? plan.position[d] : d);
      for (Index w = 0; w < count; ++w) to[w * depth].re = from[w].re, to[w * depth].im = from[w].im;
    }
    Inverse ? inverse_fft(plan, columns, spare, count) : fft(plan, columns, spare, count);
    for (Index d = 0; d < depth; ++d) {
      const Complex* from = columns + (Inverse ? d : plan.position[d]);
      Complex* to = line + d * layout.plane.size + first;
      for (Index w = 0; w < count; ++w) to[w].re = from[w * depth].re, to[w].im = from[w * depth].im;
    }
  }
}

template <class T>
void run(const FilterArgs& args, Runtime& runtime) {
  const VolumeLayout layout(args);
  const FilterLayout& plane = layout.plane;
  const Index depth = args.depth, positions = args.height * args.width;

  filter_batch(layout, runtime, [&](Index tasks, Index members) {
    const Index spare = max(max(args.height_plan->spare, args.width_plan->spare), args.depth_plan->spare);
    const PerTask<Complex> strips(runtime, members, max(args.height, kColumns * depth));
    const PerTask<Complex> spares(runtime, members, spare);
    const PerTask<Complex> volumes(runtime, tasks, (args.mask_grad ? 2 : 1) * layout.size);
    const PerTask<std::int32_t> tops(runtime, members, kLanes);
    return [&, strips, spares, volumes, tops](const FilterTask<VolumeLayout>& task) {
      const Team& team = task.team;
      Complex *spectrum = volumes[team.first], *x_spectrum = spectrum + layout.size;
      const auto filter = [&](Index sample, Index unit) {
        // body(the pass, a plane's unit, its offset in the data, its offset in a spectrum)
        const auto for_each_plane = [&](Index part, Index member, auto body) {
          const HeightPass<T> pass(plane, 1, strips[member], spares[member]);
          const Range planes = share(depth, team.size, part);
          for (Index d = planes.begin; d < planes.end; ++d) {
            const Index own = layout.plane_unit(unit, d);
            body(pass, Range{own, own + 1}, sample * args.stride + plane.offset(own, positions), d * plane.size);
          }
        };
        const auto forward = [&](const void* data, Complex* to) -> double {
          return in_safe_range([&](float scale) {
            return team_maximum(team, tops, [&](Index part, Index member) {
              Ints top{};
              for_each_plane(part, member, [&](const HeightPass<T>& pass, Range own, Index offset, Index at) {
                top = max(top, pass.forward(static_cast<const T*>(data) + offset, own, scale, to + at));
              });
              return top;
            });
          });
        };
        const double x_scale = args.mask_grad ? forward(args.x, x_spectrum) : 1;
        const double scale = 2.0 * depth * positions * forward(args.grad ? args.grad : args.x, spectrum);
        team.run([&](Index part, Index member) {
          const Range lines = share(plane.lines, team.size, part);
          for (Index line = lines.begin; line < lines.end; ++line) {
            Complex *own = spectrum + line * args.width, *x = x_spectrum + line * args.width;
            across_planes<false>(layout, own, strips[member], spares[member]);
            if (args.mask_grad) across_planes<false>(layout, x, strips[member], spares[member]);
            for (Index d = 0; d < depth; ++d) {
              task.filter(member, sample, unit, d * plane.lines + line, own + d * plane.size,
                          args.mask_grad ? x + d * plane.size : nullptr, splat<float>(0.5 / (scale * x_scale)),
                          spares[member]);
            }
            if (args.out) across_planes<true>(layout, own, strips[member], spares[member]);
          }
        });
        if (!args.out) return;
        team.run([&](Index part, Index member) {
          for_each_plane(part, member, [&](const HeightPass<T>& pass, Range own, Index offset, Index at) {
            pass.inverse(spectrum + at, own, 1 / (scale * task.mask_scale), static_cast<T*>(args.out) + offset);
          });
        });
      };
      for (Index unit = task.units.begin; unit < task.units.end; ++unit) {
        for (Index sample = task.samples.begin; sample < task.samples.end; ++sample) filter(sample, unit);
      }
    };
  });
}

}  // namespace

void filter_volumes(const FilterArgs& args, Runtime& runtime) {
  with_type(args.dtype, [&](auto type) { run<decltype(type)>(args, runtime); });
}

}  // namespace freqdg::FREQDG_ISA
