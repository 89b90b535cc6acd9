// The launches of the ops that transform or project.
#include "across.h"
#include "enhancement.h"
#include "launch.h"
#include "masks.h"
#include "projection.h"

namespace freqdg::cuda {
namespace {

Planes planes_of(const FilterArgs& a, Index stride) {
  require((a.length + 2) * a.middle * (a.width + 2) * a.channels < 1 << 30, "one plane has 2^30 elements or more");
  const Planes planes{a.dtype,
                      narrow(a.batch * a.groups),
                      narrow(a.groups),
                      narrow(a.length),
                      narrow(a.middle),
                      narrow(a.width),
                      narrow(a.channels),
                      stride};
  const Index across = (a.length / 2 + 1) * (a.middle > 1 ? max(a.middle, 2 * a.width) : 1);
  require(a.batch * a.groups * a.channels * across < INT32_MAX - kThreads, "there are 2^31 lines or more");
  return planes;
}

// The roles of a filter or an augmentation. With no planes, none of them has a block.
struct Filter {
  Filter() = default;

  // `spectra` has room for another signal's, if there is one. A sequence has none.
  Filter(const Planes& planes, const Lines& lines, const void* own, const void* other, void* out, Complex* spectra) {
    const float area = 1.0f * planes.length * planes.middle * planes.width;
    across = {planes, lines, own, other, out, !spectra, area, 1 / area, nullptr, nullptr, {}};
    if (!spectra) return;
    across.own = spectra, across.other = other ? spectra + planes.spectra() : nullptr,
    across.out = out ? spectra : nullptr;
    const Columns columns(planes.length, Pairs::count(planes), planes.dtype == Dtype::kFloat32 ? 4096 : 8192);
    const Pairs pairs(planes);
    down = {planes, pairs, columns, own, other, spectra};
    up = {planes, pairs, columns, spectra, out, false, nullptr};
    if (planes.middle == 1) return;
    const int inner = planes.width * planes.channels;
    const Index count = planes.spectra() / planes.middle;
    along = {{planes.middle, (other ? 2 : 1) * count}, spectra, inner, false};
    back = {{planes.middle, count}, out ? spectra : nullptr, inner, true};
  }

  static Filter of(const FilterArgs& args, Index stride, bool accumulate, Call& call) {
    const Planes planes = planes_of(args, stride);
    const bool sums = args.mask_grad;
    const Lines lines(planes, args.batch, sums ? 3 : 1);
    const Index period = Index{lines.period} * planes.width;
    const bool is_sequence = args.length * args.middle == 1 && !accumulate;
    require(is_sequence || Pairs::count(planes) < INT32_MAX - kThreads, "there are 2^31 columns or more");
    require(args.channels > 1 || args.width % 2 || stride % 2 == 0, "a prefix misaligns a grid of one channel");
    Complex* spectra = !is_sequence ? call.allocate<Complex>((1 + sums) * planes.spectra()) : nullptr;
    Filter filter(planes, lines, args.grad ? args.grad : args.x, sums ? args.x : nullptr, args.out, spectra);
    filter.up.accumulate = accumulate;
    if (args.out) {
      Complex* factors = call.allocate<Complex>(Index{lines.sample} * planes.width);
      filter.extend = {planes, reinterpret_cast<const Complex*>(args.mask), factors, args.grad != nullptr};
      filter.across.factors = factors;
    }
    if (sums) {
      const int pieces = lines.pieces * lines.copies;
      filter.across.sums = call.allocate<Complex>(lines.pieces * period);
      filter.mask_grad = {planes, filter.across.sums, reinterpret_cast<Complex*>(args.mask_grad), pieces,
                          tile_shift(8, pieces, 32)};
    }
    return filter;
  }

  // Every op that transforms goes through the same kernels. The outer ones wait for memory, so more blocks help.
  void begin(Call& call, const Fold& fold = {}) const { launch<4>(call, "down", fold | down | extend); }
  void finish(Call& call, const Unfold& unfold = {}) const {
    launch<4>(call, "along", along);
    launch<2>(call, "across", across);
    launch<4>(call, "along", back);
    launch<4>(call, "up", unfold | mask_grad | up);
  }

  Extend extend{};
  Down down{};
  Along along{}, back{};
  Across across{};
  Up up{};
  MaskGrad mask_grad{};
};

void project_forward(Call& call, const Matrices& m, const float* x, float* out) {
  require(m.n <= kMostColumns, "min(m, n) is over 128");
  double* gram = call.allocate<double>(Index{m.batch} * m.width() * m.width());
  float* narrowed = call.allocate<float>(m.batch * m.size());
  launch(call, "gram", Cross<double>{m, x, x, gram});
  with_variant(m.n, m.parts, [&](auto variant) {
    launch(call, "solve", Solve<decltype(variant)::kParts, decltype(variant)::kSlots>{m, gram});
  });
  launch(call, "rotate", Rotate<false>{m, x, narrowed, m.kept(), false} | Rotate<false>{});
  launch(call, "rotate back", Rotate<true>{m, narrowed, out, m.kept(), false});
}

// `out` may be `grad`.
void project_backward(Call& call, const Matrices& m, const float* x, const float* grad, float* out, double tie,
                      double noise) {
  const Index squares = Index{m.batch} * m.width() * m.width();
  float *xv = call.allocate<float>(m.batch * m.size()), *gv = call.allocate<float>(m.batch * m.size());
  float *cross = call.allocate<float>(squares), *s = call.allocate<float>(squares);
  launch(call, "rotate", Rotate<false>{m, x, xv, m.width(), true} | Rotate<false>{m, grad, gv, m.width(), false});
  launch(call, "cross", Cross<float>{m, xv, gv, cross});
  launch(call, "gaps", Gaps{m, cross, s, tie, noise});
  launch(call, "turn", Turn{m, xv, s, gv});
  launch(call, "rotate back", Rotate<true>{m, gv, out, m.width(), false});
}

}  // namespace

int shared_limit(int device) { return shared_limit_of(device); }

void spectral_filter(const FilterArgs& args, Call& call) {
  const Filter filter =
      Filter::of(args, args.groups * args.length * args.middle * args.width * args.channels, false, call);
  filter.begin(call);
  filter.finish(call);
}

void augment(const AugmentArgs& args, Call& call) {
  const FilterArgs sizes{args.dtype, args.batch, args.channels, args.height, 1, args.width, 1, {}, {}, {}, {}, {}};
  const Planes planes = planes_of(sizes, args.channels * args.height * args.width);
  require(Pairs::count(planes) < INT32_MAX - kThreads, "there are 2^31 columns or more");
  const int parts = args.others ? 2 : 1;
  Filter filter(planes, {planes, 1, parts}, args.images, args.others, args.out,
                call.allocate<Complex>(parts * planes.spectra()));
  filter.across.edit = {args.partners, args.weight, args.factor, args.shift, narrow(args.radius)};
  filter.up.ends = args.ends;
  filter.begin(call);
  filter.finish(call);
}

void layer(const LayerArgs& args, Call& call) {
  const Index thin_row = args.width * args.parts, stride = (args.prefix + args.tokens) * args.channels;
  require(0 < args.rank && args.rank < min(args.tokens, args.width), "the rank keeps everything or nothing");
  require(args.batch * (args.prefix + args.tokens) < 1 << 30 && max(args.tokens, args.channels) * thin_row < 1 << 28,
          "the batch has 2^30 tokens or more, or a thin matrix 2^28 elements");
  const Rows rows{args.dtype,
                  narrow(args.batch * args.tokens),
                  narrow(args.tokens),
                  narrow(args.prefix),
                  narrow(args.channels),
                  narrow(thin_row)};
  const Matrices matrices{narrow(args.batch), rows.tokens.value, narrow(args.width), narrow(args.parts),
                          narrow(args.rank),  args.vectors,      args.values};
  const Weights weights(args.channels, args.width, args.parts);
  float *down = call.allocate<float>(2 * weights.size()), *up = down + weights.size();

  const auto past_prefix = [&](const void* wide) {
    const Index bytes = args.prefix * args.channels * (args.dtype == Dtype::kFloat32 ? 4 : 2);
    return reinterpret_cast<void*>(wide ? reinterpret_cast<std::uintptr_t>(wide) + bytes : 0);
  };
  const FilterArgs planes{args.dtype,
                          args.batch,
                          1,
                          args.height ? args.height : args.tokens,
                          1,
                          args.height ? args.tokens / args.height : args.channels,
                          args.height ? args.channels : 1,
                          past_prefix(args.x),
                          past_prefix(args.grad),
                          args.mask,
                          past_prefix(args.out),
                          args.mask_grad};
  const Filter filter = args.mask && (args.out || args.mask_grad) ? Filter::of(planes, stride, true, call) : Filter();
  const Prefix prefix{rows, !args.mask ? nullptr : args.grad ? args.grad : args.x, args.out};
  filter.begin(call, {weights, args.down, args.up, down});

  if (!args.grad) {
    launch(call, "narrow", Narrow{rows, args.x, down, args.thin} | WeightGrad{});
    project_forward(call, matrices, args.thin, args.projected);
    launch(call, "widen", WeightGrad{} | Widen{rows, args.projected, up, args.out} | prefix);
    return filter.finish(call);
  }
  const int pieces = min<Index>(ceil_div(rows.count, 256), 32);
  float* thin_grad = args.out || args.down_grad ? call.allocate<float>(rows.count * thin_row) : nullptr;
  float *sums = call.allocate<float>(2 * pieces * weights.size()), *up_sums = sums + pieces * weights.size();
  launch(call, "narrow",
         Narrow{rows, args.grad, up, thin_grad} |
             WeightGrad{rows, args.grad, args.projected, args.up_grad ? up_sums : nullptr, pieces});
  if (thin_grad) project_backward(call, matrices, args.thin, thin_grad, thin_grad, args.tie, args.noise);
  launch(call, "widen",
         WeightGrad{rows, args.x, thin_grad, args.down_grad ? sums : nullptr, pieces} |
             Widen{rows, thin_grad, down, args.out} | prefix);
  filter.finish(call, {weights, sums, args.down_grad, args.up_grad, pieces});
}

void project(const ProjectArgs& args, Call& call) {
  require(args.batch <= INT32_MAX && args.rows * args.n < 1 << 28,
          "there are 2^31 matrices, or one has 2^28 elements, or more");
  const Matrices matrices{narrow(args.batch), narrow(args.rows), narrow(args.n), narrow(args.parts),
                          narrow(args.rank),  args.vectors,      args.values};
  if (!args.grad) return project_forward(call, matrices, args.x, args.out);
  project_backward(call, matrices, args.x, args.grad, args.out, args.tie, args.noise);
}

}  // namespace freqdg::cuda
