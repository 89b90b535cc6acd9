// Each op's launches. A role is what one block does; roles that do not depend on each other share a launch, since at
// the usual sizes a launch costs as much as its work.
#include "enhancement.h"
#include "filter.h"
#include "projection.h"

namespace freqdg::cuda {
namespace {

// About four blocks for each of an H100's multiprocessors. A constant, so that sums split alike on every GPU.
constexpr Index kEnoughBlocks = 528;

void require(bool condition, const char* reason) {
  if (!condition) throw std::invalid_argument(reason);
}

template <class First, class Second>
struct Both {
  Index blocks() const { return first.blocks() + second.blocks(); }
  Index shared_bytes() const {
    return max(first.blocks() ? first.shared_bytes() : 0, second.blocks() ? second.shared_bytes() : 0);
  }
  FREQDG_INLINE void operator()(const Block& block, int index, char* shared) const {
    index < split ? first(block, index, shared) : second(block, index - split, shared);
  }

  First first;
  Second second;
  int split;
};

// The blocks that take longest should come first.
template <class First, class Second>
Both<First, Second> operator|(const First& first, const Second& second) {
  return {first, second, static_cast<int>(first.blocks())};
}

template <int Resident = 2, class Role>
void launch(Call& call, const char* name, const Role& role) {
  const Index blocks = role.blocks(), bytes = role.shared_bytes();
  if (blocks == 0) return;
  require(blocks <= INT32_MAX, "it would take 2^31 blocks or more");
  call.launches.push_back({name, blocks, bytes});
  if (call.workspace) start<Resident>(call, static_cast<int>(blocks), static_cast<int>(bytes), role);
}

Planes planes_of(Dtype dtype, Index batch, Index groups, Index height, Index width, Index stride) {
  require((height + 2) * (width + 2) < 1 << 30 && batch * groups < 1 << 30,
          "a plane or the batch has 2^30 elements or more");
  return {dtype, batch, groups, height, width, stride};
}

// The filter's roles. With no planes, none of them has a block.
struct Filter {
  Filter() = default;
  Filter(const FilterArgs& args, Index stride, bool accumulate, Call& call) {
    const Planes planes = planes_of(args.dtype, args.batch, args.groups, args.height, args.width, stride);
    Complex* spectra = call.allocate<Complex>((args.mask_grad ? 2 : 1) * planes.spectra());
    const Complex* others = args.mask_grad ? spectra + planes.spectra() : nullptr;
    const Lines lines(planes, others);
    const int steps = ceil_div(args.batch, max<Index>(kEnoughBlocks / (args.groups * lines.tiles), 1));
    const int pieces = ceil_div(args.batch, steps), batch = args.batch;
    Complex* sums = others ? call.allocate<Complex>(pieces * args.groups * lines.count * args.width) : nullptr;
    down = {planes, args.grad ? args.grad : args.x, others ? args.x : nullptr, spectra};
    across = {lines,
              spectra,
              others,
              {args.out ? args.mask : nullptr, sums, args.grad != nullptr, batch, planes.groups, steps},
              {}};
    up = {planes, spectra, args.out, accumulate, nullptr};
    mask_grad = {sums, args.mask_grad, pieces, planes.groups, planes.height, planes.width};
  }

  Down down{};
  Across across{};
  Up up{};
  MaskGrad mask_grad{};
};

// Every op that transforms goes through the same three kernels. The outer two wait for memory, so more blocks help.
void launch_down(Call& call, const Down& down, const Fold& fold = {}) { launch<3>(call, "down", fold | down); }
void launch_up(Call& call, const Filter& filter, const Unfold& unfold = {}) {
  launch<3>(call, "up", unfold | filter.up | filter.mask_grad);
}

void launch_project(Call& call, const Matrices& m, double* gram, const float* x, float* narrowed, float* out) {
  require(m.n <= kMostColumns, "min(m, n) is over 128");
  with_variant(m.n, m.parts, [&](auto variant) {
    using V = decltype(variant);
    launch(call, "project", Project<V::kParts, V::kSlots>{m, gram, x, narrowed, out});
  });
}

}  // namespace

void spectral_filter(const FilterArgs& args, Call& call) {
  const Filter filter(args, args.groups * args.height * args.width, false, call);
  launch_down(call, filter.down);
  launch(call, "across", filter.across);
  launch_up(call, filter);
}

void augment(const AugmentArgs& args, Call& call) {
  const Planes planes = planes_of(args.dtype, args.batch, args.channels, args.height, args.width,
                                  args.channels * args.height * args.width);
  Complex* spectra = call.allocate<Complex>((args.others ? 2 : 1) * planes.spectra());
  const Complex* others = args.others ? spectra + planes.spectra() : nullptr;
  const Edit edit{args.partners,
                  args.weight,
                  args.factor,
                  args.shift,
                  static_cast<int>(args.batch),
                  planes.groups,
                  static_cast<int>(args.radius)};
  Filter filter;
  filter.up = {planes, spectra, args.out, false, args.ends};
  launch_down(call, {planes, args.images, args.others, spectra});
  launch(call, "across", Across{{planes, others}, spectra, others, {}, edit});
  launch_up(call, filter);
}

void layer(const LayerArgs& args, Call& call) {
  const Index thin_row = args.width * args.parts, stride = (args.prefix + args.tokens) * args.channels;
  require(0 < args.rank && args.rank < min(args.tokens, args.width), "the rank keeps everything or nothing");
  require(args.batch * (args.prefix + args.tokens) < 1 << 30 && max(args.tokens, args.channels) * thin_row < 1 << 28,
          "the batch has 2^30 tokens or more, or a thin matrix 2^28 elements");
  const auto narrow = [](Index size) { return static_cast<int>(size); };
  const Rows rows{args.dtype,
                  narrow(args.batch * args.tokens),
                  narrow(args.tokens),
                  narrow(args.prefix),
                  narrow(args.channels),
                  narrow(thin_row)};
  const Matrices matrices{narrow(args.batch), rows.tokens,  narrow(args.width), narrow(args.parts),
                          narrow(args.rank),  args.vectors, args.values};
  const Weights weights(args.channels, args.width, args.parts);
  float *down = call.allocate<float>(2 * weights.size()), *up = down + weights.size();

  const auto past_prefix = [&](const void* wide) {
    const Index bytes = args.prefix * args.channels * (args.dtype == Dtype::kFloat32 ? 4 : 2);
    return reinterpret_cast<void*>(wide ? reinterpret_cast<std::uintptr_t>(wide) + bytes : 0);
  };
  const FilterArgs planes{args.dtype,
                          args.batch,
                          1,
                          args.tokens,
                          args.channels,
                          past_prefix(args.x),
                          past_prefix(args.grad),
                          args.mask,
                          past_prefix(args.out),
                          args.mask_grad};
  const Filter filter = args.mask && (args.out || args.mask_grad) ? Filter(planes, stride, true, call) : Filter();
  const Prefix prefix{rows, !args.mask ? nullptr : args.grad ? args.grad : args.x, args.out};
  launch_down(call, filter.down, {weights, args.down, args.up, down});

  if (!args.grad) {
    launch(call, "narrow", Narrow{rows, args.x, down, args.thin} | WeightGrad{});
    launch_project(call, matrices, call.allocate<double>(args.batch * thin_row * thin_row), args.thin,
                   call.allocate<float>(rows.count * args.rank * args.parts), args.projected);
    launch(call, "widen", WeightGrad{} | Widen{rows, args.projected, up, args.out} | prefix);
    launch(call, "across", filter.across);
    return launch_up(call, filter);
  }
  const int pieces = min<Index>(ceil_div(rows.count, 256), 32);
  float* thin_grad = args.out || args.down_grad ? call.allocate<float>(rows.count * thin_row) : nullptr;
  float *sums = call.allocate<float>(2 * pieces * weights.size()), *up_sums = sums + pieces * weights.size();
  float* scratch = call.allocate<float>(thin_grad ? args.batch * ProjectBackward::scratch_size(matrices) : 0);
  launch(call, "narrow",
         Narrow{rows, args.grad, up, thin_grad} |
             WeightGrad{rows, args.grad, args.projected, args.up_grad ? up_sums : nullptr, pieces});
  launch(call, "project backward", ProjectBackward{matrices, args.thin, thin_grad, scratch, args.tie, args.noise});
  launch(call, "widen",
         WeightGrad{rows, args.x, thin_grad, args.down_grad ? sums : nullptr, pieces} |
             Widen{rows, thin_grad, down, args.out} | prefix);
  launch(call, "across", filter.across);
  launch_up(call, filter, {weights, sums, args.down_grad, args.up_grad, pieces});
}

void solve(const SolveArgs& args, Call& call) {
  require(args.batch <= INT32_MAX, "there are 2^31 matrices or more");
  const Matrices matrices{static_cast<int>(args.batch),
                          0,
                          static_cast<int>(args.n),
                          static_cast<int>(args.parts),
                          0,
                          args.vectors,
                          args.values};
  launch_project(call, matrices, const_cast<double*>(args.gram), nullptr, nullptr, nullptr);
}

}  // namespace freqdg::cuda
