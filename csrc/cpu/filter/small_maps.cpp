// The fused filter on small planes (see MapLayout in filter_layout.h). The user's memory is read and written front
// to back, no lane is idle, and each lane has a scale of its own.
#include "filter/filter_batch.h"
#include "filter/halved_line.h"
#include "filter/height_pass.h"

namespace freqdg::FREQDG_ISA {
namespace {

constexpr Index kMostPositions = (32 << 12) / kVectorBytes;  // the tile and two spectra fit the second-level cache

double filled(Index count) { return static_cast<double>(count) / round_up(count, kLanes); }

// body(the first of kLanes positions). The last call may repeat some.
template <class F>
FREQDG_INLINE void for_each_square(Index positions, F body) {
  for (Index at = 0; at < positions; at += kLanes) body(min(at, positions - kLanes));
}

// Returns each lane's scale. The planes at `next` are fetched meanwhile.
template <class T>
Floats load_tile(const MapLayout& layout, const T* from, const T* next, Index lanes, float* tile) {
  const Index stride = layout.lane_stride;
  Ints top{};
  for_each_square(layout.positions, [&](Index at) FREQDG_LAMBDA {
    Floats square[kLanes];
    unroll<kLanes>([&](auto i) FREQDG_LAMBDA {
      __builtin_prefetch(next + i * stride + at, 0, 2);
      square[i] = i < lanes ? read(from + i * stride + at) : Floats{};
    });
    transpose(square);
    unroll<kLanes>([&](auto i) FREQDG_LAMBDA {
      top = larger_magnitude(top, square[i]);
      store(tile + (at + i) * kLanes, square[i]);
    });
  });
  Floats scales = splat(1.0f);
  if (all_safe(top)) return scales;
  for (int lane = 0; lane < kLanes; ++lane) scales[lane] = safe_scale(splat(top[lane]));
  for (Index i = 0; i < layout.positions * kLanes; i += kLanes) store(tile + i, load(tile + i) * scales);
  return scales;
}

template <class T>
void store_tile(const MapLayout& layout, const float* tile, Floats scales, Index lanes, T* to, const T* next) {
  const Index stride = layout.lane_stride;
  for_each_square(layout.positions, [&](Index at) FREQDG_LAMBDA {
    Floats square[kLanes];
    unroll<kLanes>([&](auto i) FREQDG_LAMBDA { square[i] = load(tile + (at + i) * kLanes) * scales; });
    transpose(square);
    unroll<kLanes>([&](auto i) FREQDG_LAMBDA {
      __builtin_prefetch(next + i * stride + at, 0, 2);
      if (i < lanes) write(to + i * stride + at, square[i]);
    });
  });
}

// 1 / (a b c), which may be in range when a product of two is not.
Floats reciprocal(Floats a, Floats b, double c) {
  using Wide = VectorOf<double, 2 * kVectorBytes>::type;
  return __builtin_convertvector(1 / (__builtin_convertvector(a, Wide) * __builtin_convertvector(b, Wide) * c), Floats);
}

// With the plan of `half` its length, a sequence is filtered in its tile.
void filter_tiles(const FilterTask<MapLayout>& task, const HeightPass<float>& pass, const FftPlan* half, float* tile,
                  Complex* spectrum, Complex* spare) {
  const MapLayout& layout = task.layout;
  const FilterArgs& args = layout.args;
  Complex* x_spectrum = args.mask_grad ? spectrum + layout.size : nullptr;
  const auto tile_of = [&](Complex* own) { return half ? reinterpret_cast<float*>(own) : tile; };
  for (Index unit = task.units.begin; unit < task.units.end; ++unit) {
    for (Index sample = task.samples.begin; sample < task.samples.end; ++sample) {
      const Index offset = layout.offset(sample, unit), lanes = layout.lanes(sample, unit);
      const Index next =
          sample + 1 < task.samples.end ? layout.offset(sample + 1, unit) : layout.offset(task.samples.begin, unit + 1);
      const auto forward = [&](const void* data, Complex* to) {
        Floats scales{};
        with_type(args.dtype, [&](auto type) {
          const auto* from = static_cast<const decltype(type)*>(data);
          scales = load_tile(layout, from + offset, from + next, lanes, tile_of(to));
        });
        if (!half) pass.forward(tile, {0, 1}, 1, to);
        return scales;
      };
      const Floats x_scales = args.mask_grad ? forward(args.x, x_spectrum) : splat(1.0f);
      const Floats scales = forward(args.grad ? args.grad : args.x, spectrum);
      const Floats weight = reciprocal(scales, x_scales, 4.0 * layout.positions);
      if (half) {
        task.with_line(task.team.first, sample, unit, 0, [&](const Complex* mask, Complex* sums) {
          (args.grad ? filter_halved_line<true> : filter_halved_line<false>)(*args.width_plan, *half, spectrum,
                                                                             x_spectrum, mask, sums, weight, spare);
        });
      }
      for (Index line = 0, at = 0; !half && line < layout.lines; ++line, at += args.width) {
        task.filter(task.team.first, sample, unit, line, spectrum + at, x_spectrum ? x_spectrum + at : nullptr, weight,
                    spare);
      }
      if (!args.out) continue;
      if (!half) pass.inverse(spectrum, {0, 1}, 1, tile);
      with_type(args.dtype, [&](auto type) {
        auto* to = static_cast<decltype(type)*>(args.out);
        store_tile(layout, tile_of(spectrum), reciprocal(scales, splat<float>(task.mask_scale), 2.0 * layout.positions),
                   lanes, to + offset, to + next);
      });
    }
  }
}

}  // namespace

bool MapLayout::suits(const FilterArgs& args) {
  const Index positions = args.height * args.width, lines = args.height / 2 + 1;
  const double as_planes = (filled(lines) + filled(ceil_div(args.width, 2))) / 2;
  if (args.channels > 1 || positions < kLanes) return false;
  // As a plane, a sequence would fill one lane.
  return args.height == 1 ||
         (positions <= kMostPositions && max(filled(args.batch), filled(args.groups)) > 0.7 * as_planes);
}

MapLayout::MapLayout(const FilterArgs& args)
    : args(args),
      across_samples(filled(args.batch) > 1.1 * filled(args.groups)),
      positions(args.height * args.width),
      lane_stride(across_samples ? args.stride : positions),
      batch(across_samples ? ceil_div(args.batch, kLanes) : args.batch),
      units(across_samples ? args.groups : ceil_div(args.groups, kLanes)),
      lines(args.height / 2 + 1),
      line_size(args.width),
      size(lines * line_size) {}

void filter_maps(const FilterArgs& args, Runtime& runtime) {
  const MapLayout layout(args);
  FilterArgs tile = args;
  tile.channels = kLanes;
  const FilterLayout grid(tile);
  const FftPlan* half = args.height == 1 && args.width % 2 == 0 ? &runtime.plan(args.width / 2) : nullptr;
  filter_batch(layout, runtime, [&](Index tasks, Index) {
    const PerTask<float> tiles(runtime, tasks, half ? 0 : layout.positions * kLanes);
    const PerTask<Complex> spectra(runtime, tasks, 2 * layout.size), strips(runtime, tasks, args.height);
    const PerTask<Complex> spares(runtime, tasks,
                                  half ? half->spare : max(args.height_plan->spare, args.width_plan->spare));
    return [&, tiles, spectra, strips, spares](const FilterTask<MapLayout>& task) {
      const Index i = task.team.first;
      filter_tiles(task, HeightPass<float>(grid, 1, strips[i], spares[i]), half, tiles[i], spectra[i], spares[i]);
    };
  });
}

}  // namespace freqdg::FREQDG_ISA
