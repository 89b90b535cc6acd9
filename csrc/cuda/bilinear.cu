// The bilinear ops' launches. The forward is one pass over the feature, or for pooling two. The backward is one for the
// weights' gradient, and one that writes m's a slab at a time, for two products to turn into the inputs'.
#include "bilinear_sums.h"
#include "launch.h"

namespace freqdg::cuda {
namespace {

// The samples in a piece, so that `tiles` tiles of each piece fill whole waves. A block's start costs about four.
int piece_of(Index batch, Index tiles) {
  const auto cost = [&](Index each) { return ceil_div(tiles * ceil_div(batch, each), kMultiprocessors) * (each + 4); };
  Index best = batch;
  for (Index waves = 1; waves <= 8; ++waves) {
    const Index each = ceil_div(batch, max<Index>(waves * kMultiprocessors / tiles, 1));
    if (cost(each) < cost(best)) best = each;
  }
  return narrow(best);
}

template <Pass Kind, Precision P>
void launch_tiles(Call& call, const char* name, const Tiling& tiling) {
  if (tiling.f.slots() > 1) return launch<1>(call, name, Tiles<Kind, P, true>{tiling});
  launch<1>(call, name, Tiles<Kind, P, false>{tiling});
}

template <Precision P>
void forward(const BilinearArgs& args, Tiling tiling, Sample* samples, Call& call) {
  const Feature& f = tiling.f;
  float* sums = call.allocate<float>(Index{f.batch} * f.tiles(0) * f.tiles(1) * kSums);
  tiling.out = sums;
  launch_tiles<Pass::kSums, P>(call, "sums", tiling);
  launch(call, "normalise", Normalise{f, sums, static_cast<float*>(args.out), args.inverse_norm, samples});
  tiling.out = f.classes ? nullptr : args.out;
  launch_tiles<Pass::kFeature, P>(call, "feature", tiling);
}

template <Precision P>
void backward(const BilinearArgs& args, Tiling tiling, void* const (&deep)[2], Call& call) {
  const Feature& f = tiling.f;
  if (args.weight_grad) {
    const int pieces = ceil_div(f.batch, tiling.each);
    float* sums = pieces > 1 ? call.allocate<float>(pieces * f.classes * f.size()) : args.weight_grad;
    tiling.out = sums;
    launch_tiles<Pass::kWeightGrad, P>(call, "weight grad", tiling);
    launch(call, "add", AddPieces{sums, args.weight_grad, f.classes * f.size(), pieces});
  }
  if (!args.a_grad && !args.b_grad) return;

  using T = Stored<P>;
  const Index band = Index{f.batch} * f.tiles(1) * kSide * kSide,
              slabs = ceil_div(f.tiles(0), max<Index>(args.slab / band, 1));
  const int bands = ceil_div(f.tiles(0), slabs);
  T* slab = call.allocate<T>(bands * band);
  float* carried = static_cast<float*>(args.b_grad);
  if (slabs > 1 && args.b_grad && f.dtype != Dtype::kFloat32)
    carried = call.allocate<float>(Index{f.batch} * f.channels[1] * f.positions);
  tiling.out = slab, tiling.grad = f.classes ? nullptr : args.grad;
  for (int top = 0; top < f.tiles(0); top += bands) {
    tiling.top = top, tiling.bands = min(bands, f.tiles(0) - top),
    tiling.each = piece_of(f.batch, tiling.bands * f.tiles(1));
    launch_tiles<Pass::kSlopes, P>(call, "slopes", tiling);
    const InputGrad<0, P> of_a{
        f, slab, static_cast<T*>(deep[1]), tiling.samples, args.a_grad, top, tiling.bands, nullptr, nullptr};
    const InputGrad<1, P> of_b{f,
                               slab,
                               static_cast<T*>(deep[0]),
                               tiling.samples,
                               args.b_grad,
                               top,
                               tiling.bands,
                               top ? carried : nullptr,
                               top + bands < f.tiles(0) ? carried : nullptr};
    launch(call, "input grads", of_a | of_b);
  }
}

}  // namespace

void bilinear(const BilinearArgs& args, Call& call) {
  const Index a = args.channels_a + kSide, b = args.channels_b + kSide;
  require(args.classes <= kMostClasses, "there are more than 8 classes");
  require(
      max(a * b, max(a, b) * (args.positions + 64)) < 1 << 30 && args.batch * (args.positions + 28) < Index{1} << 33,
      "one sample's input or feature has 2^30 elements, or the batch 2^33 positions, or more");
  const Feature f{args.dtype,
                  args.precision,
                  narrow(args.batch),
                  {narrow(args.channels_a), narrow(args.channels_b)},
                  narrow(args.positions),
                  narrow(args.classes),
                  args.sign_root};
  const auto pieces_of = [](Index size, Index most) { return narrow(min(ceil_div(size, 32 * kThreads), most)); };

  Survey survey{f, {args.a, args.b}, nullptr, pieces_of(max(a, b) * f.positions, 8)};
  survey.found = call.allocate<Word>(survey.blocks());
  const int outputs = f.classes ? f.classes : narrow(f.size());
  Overlap overlap{
      f.classes ? Dtype::kFloat32 : f.dtype, f.batch, outputs, pieces_of(outputs, 64), args.grad, args.out, nullptr};
  overlap.sums = call.allocate<float>(overlap.blocks());
  launch<4>(call, "survey", overlap | survey);

  Sample* samples = call.allocate<Sample>(f.batch);
  Arrange arrange{survey, {args.a_is_transposed, args.b_is_transposed}, {}, {}};
  for (int which : {0, 1}) {
    arrange.flat[which] = call.allocate<Words>(Arrange::flat_size(f, which));
    if (which ? args.a_grad : args.b_grad)
      arrange.deep[which] = call.allocate<char>(Arrange::deep_size(f, which) * (f.is_half() ? 2 : 4));
  }
  launch<4>(call, "arrange", Describe{survey, overlap, args.inverse_norm, samples, args.eps} | arrange);

  const Tiling tiling{f,          {arrange.flat[0], arrange.flat[1]},        samples, args.weight, nullptr, nullptr, 0,
                      f.tiles(0), piece_of(f.batch, f.tiles(0) * f.tiles(1))};
  with_precision(f.precision, [&](auto precision) {
    constexpr Precision kPrecision = decltype(precision)::value;
    args.grad ? backward<kPrecision>(args, tiling, arrange.deep, call)
              : forward<kPrecision>(args, tiling, samples, call);
  });
}

}  // namespace freqdg::cuda
