// The transform down a folded plane's height (see folded_layout.h), a whole row at a time. `rows` holds
// height x pitch vectors, and frequency k comes out in row position[k] of the height's plan.
#pragma once

#include "filter/filter_batch.h"
#include "filter/folded_layout.h"
#include "support/convert.h"

namespace freqdg::FREQDG_ISA {

// The first pass follows more streams than the hardware prefetcher does.
template <class T>
FREQDG_INLINE void prefetch_pair(const T* pair) {
  constexpr Index kAhead = 512 / sizeof(T);
  __builtin_prefetch(pair + kAhead);
  if constexpr (2 * kLanes * sizeof(T) > 64) __builtin_prefetch(pair + kAhead + kLanes);
}

// For some of the first pass's butterflies, each a row wide. Returns the sum of squares of what it read.
template <int R, class T>
__attribute__((noinline)) float load_pass(const FoldedLayout& layout, Range some, const T* from, Complex* rows) {
  const Index span = layout.first.span, apart = span * layout.args.width, pitch = layout.pitch;
  Floats squares{};
  from += some.begin * layout.args.width;
  for (Index j = some.begin; j < some.end; ++j) {
    const float* twiddles = layout.first.twiddles + 2 * (R - 1) * j;
    for (Complex *to = rows + j * pitch, *end = to + layout.pairs; to < end; ++to, from += 2 * kLanes) {
      Complex y[R], own{};
      unroll<R>([&](auto k) FREQDG_LAMBDA {
        prefetch_pair(from + k * apart);
        y[k] = {read(from + k * apart), read(from + k * apart + kLanes)};
        own = {own.re + y[k].re * y[k].re, own.im + y[k].im * y[k].im};
      });
      squares += own.re + own.im;
      butterfly<false>(y, twiddles);
      scatter(y, to, span * pitch);
    }
  }
  return sum(squares);
}

template <int R, class T>
__attribute__((noinline)) void store_pass(const FoldedLayout& layout, Range some, const Complex* rows, float scale,
                                          T* to) {
  const Index span = layout.first.span, apart = span * layout.args.width, pitch = layout.pitch;
  to += some.begin * layout.args.width;
  for (Index j = some.begin; j < some.end; ++j) {
    const float* twiddles = layout.first.twiddles + 2 * (R - 1) * j;
    for (const Complex *from = rows + j * pitch, *end = from + layout.pairs; from < end; ++from, to += 2 * kLanes) {
      Complex y[R];
      gather(y, from, span * pitch);
      butterfly<true>(y, twiddles);
      unroll<R>([&](auto k) FREQDG_LAMBDA {
        prefetch_pair(to + k * apart);
        write(to + k * apart, y[k].re * scale);
        write(to + k * apart + kLanes, y[k].im * scale);
      });
    }
  }
}

// A pass over `count` rows, in place. The last, whose span is 1, has no twiddles.
template <int R, bool Inverse, bool Last>
__attribute__((noinline)) void row_pass(const FoldedLayout& layout, const FftStage& stage, Complex* rows, Index count) {
  const Index apart = stage.span * layout.pitch;
  for (Index block = 0; block < count; block += R * stage.span) {
    for (Index j = 0; j < stage.span; ++j) {
      const float* twiddles = stage.twiddles + 2 * (R - 1) * j;
      for (Complex *at = rows + (block + j) * layout.pitch, *end = at + layout.pairs; at < end; ++at) {
        Complex y[R];
        gather(y, at, apart);
        !Last ? butterfly<Inverse>(y, twiddles) : Inverse ? inverse_dft(y) : dft(y);
        scatter(y, at, apart);
      }
    }
  }
}

template <bool Inverse>
void run_stage(const FoldedLayout& layout, const FftStage& stage, Complex* rows, Index count) {
  with_codelet<FoldedLayout::kWidest>(stage.radix, [&](auto radix) {
    stage.span == 1 ? row_pass<radix, Inverse, true>(layout, stage, rows, count)
                    : row_pass<radix, Inverse, false>(layout, stage, rows, count);
  });
}

// The first pass, of (scale * plane). Returns the scale.
template <class T>
float load_plane(const FoldedLayout& layout, const Team& team, const PerTask<std::int32_t>& tops, const T* plane,
                 Complex* rows) {
  const Index height = layout.args.height, count = height * layout.args.width;
  const Ints doubts = team_maximum(team, tops, [&](Index part, Index) {
    const Range some = share(layout.first.span, team.size, part);
    float squares = 0;
    with_codelet<FoldedLayout::kWidest>(layout.first.radix,
                                        [&](auto radix) { squares = load_pass<radix>(layout, some, plane, rows); });
    return splat<std::int32_t>(some.size() > 0 && !surely_safe(squares, count));
  });
  const float scale = doubts[0] ? safe_scale(magnitudes(team, tops, plane, count)) : 1;
  if (scale == 1) return 1;
  for (Index h = 0; h < height; ++h) {
    for (Index pair = 0; pair < layout.pairs; ++pair, plane += 2 * kLanes) {
      rows[h * layout.pitch + pair] = Complex{read(plane), read(plane + kLanes)} * scale;
    }
  }
  run_stage<false>(layout, layout.first, rows, height);
  return scale;
}

template <class T>
void store_plane(const FoldedLayout& layout, const Team& team, const Complex* rows, float scale, T* plane) {
  team.run([&](Index part, Index) {
    const Range some = share(layout.first.span, team.size, part);
    with_codelet<FoldedLayout::kWidest>(layout.first.radix,
                                        [&](auto radix) { store_pass<radix>(layout, some, rows, scale, plane); });
  });
}

// Every pass but the first, over one line's classes.
template <bool Inverse>
void transform_classes(const FoldedLayout& layout, Index line, Complex* rows) {
  const FftPlan& plan = layout.height_plan;
  const auto transform = [&](Index residue) {
    Complex* own = rows + residue * layout.first.span * layout.pitch;
    for (Index i = 1; i < plan.stage_count; ++i) {
      run_stage<Inverse>(layout, plan.stages[Inverse ? plan.stage_count - i : i], own, layout.first.span);
    }
  };
  transform(line);
  if (const Index other = mirror(line, layout.first.radix); other != line) transform(other);
}

}  // namespace freqdg::FREQDG_ISA
