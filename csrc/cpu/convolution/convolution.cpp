// A 3 x 3 convolution as one matrix product for each point of Winograd's transform.
//
// A task takes a block of tiles and transforms all of its source's patches. For each panel of result channels and chunk
// of source channels it then transforms those weights, which are never stored whole: they would be nine times the size.
// The backward is the same convolution of the gradient, with the taps reversed. Its patches, times the tiles of x, are
// also the weights' gradient.
#include "convolution/winograd.h"
#include "support/gemm.h"

namespace freqdg::FREQDG_ISA {
namespace {

constexpr Index kBlock = 48, kChunk = 64, kPanel = max<Index>(32, kGemmVectors* kLanes);
constexpr Index kLine = 16;  // floats in a cache line. One between two points' arrays keeps them in different sets

template <int M>
class Convolution {
  using Transform = Winograd<M>;
  static constexpr int kSide = Transform::kSide, kPoints = Transform::kPoints;
  static constexpr Index kPatchPitch = kBlock * kChunk + kLine, kTilePitch = kBlock * kPanel + kLine;
  static constexpr Index kWeightPitch = kChunk * kPanel + kLine;

 public:
  Convolution(const ConvolutionArgs& args, Runtime& runtime)
      : args_(args),
        runtime_(runtime),
        sources_(args.grad ? args.filters : args.channels),
        results_(args.grad ? args.channels : args.filters),
        down_(ceil_div(args.height, M)),
        across_(ceil_div(args.width, M)),
        tiles_(args.batch * down_ * across_),
        threads_(useful_threads(runtime, 2.0 * tiles_ * kPoints * sources_ * results_)),
        tasks_(shares_panels() ? 1 : min(threads_, tiles_)),
        weights_(9 * sources_ * results_),
        patches_(runtime, tasks_, ceil_div(sources_, kChunk) * kPoints * kPatchPitch),
        partial_(runtime, tasks_ - 1, args.weight_grad ? weights_ : 0),
        spectra_(runtime, threads_, kPoints * (kWeightPitch + 2 * kTilePitch)),
        zeros_(allocate<float>(runtime, max(sources_, results_))) {
    clear(zeros_, max(sources_, results_));
  }

  void run() const {
    parallel(runtime_, tasks_, [&](Index task) {
      const Team team{runtime_, task, tasks_ == 1 ? threads_ : 1};
      const Range mine = share(tiles_, tasks_, task);
      const Index blocks = ceil_div(mine.size(), kBlock);
      float* weight_grad = task == 0 || !args_.weight_grad ? args_.weight_grad : partial_[task - 1];
      for (Index block = 0; block < blocks; ++block) {
        const Range some = share(mine.size(), blocks, block);
        run_block(team, {mine.begin + some.begin, mine.begin + some.end}, patches_[task], weight_grad, block > 0);
      }
    });
    if (!args_.weight_grad) return;
    parallel(runtime_, tasks_, [&](Index part) {
      const Range some = share(weights_, tasks_, part);
      for (Index task = 1; task < tasks_; ++task) {
        for (Index i = some.begin; i < some.end; ++i) args_.weight_grad[i] += partial_[task - 1][i];
      }
    });
  }

 private:
  // Tasks each transform all the weights and sum their own gradient of them. A team does both once, but needs panels.
  bool shares_panels() const { return results_ >= threads_ * kPanel * (tiles_ < threads_ * kBlock ? 1 : 4); }

  // Where the pixels of a tile or of its patch start. Those beyond the image are `outside`.
  template <int Size, class T>
  struct Pixels {
    Pixels(const Convolution& owner, Index tile, T* images, Index channels, T* outside) {
      const ConvolutionArgs& args = owner.args_;
      const Index sample = tile / owner.across_ / owner.down_, border = (Size - M) / 2;
      const Index top = tile / owner.across_ % owner.down_ * M - border, left = tile % owner.across_ * M - border;
      for (Index y = top; y < top + Size; ++y) {
        for (Index x = left; x < left + Size; ++x) {
          const bool inside = sample < args.batch && y >= 0 && y < args.height && x >= 0 && x < args.width;
          at[y - top][x - left] = inside ? images + ((sample * args.height + y) * args.width + x) * channels : outside;
        }
      }
    }
    T* at[Size][Size];
  };

  // to[point][channel], for some of one tile's channels. The next tile's are fetched meanwhile.
  template <int Size>
  void transform(const float* images, Index channels, Index tile, Range some, float* to, Index pitch) const {
    const Pixels<Size, const float> pixels(*this, tile, images, channels, zeros_);
    const Pixels<Size, const float> next(*this, tile + 1, images, channels, zeros_);
    for (Index c = some.begin; c < some.end; c += kLanes, to += kLanes) {
      Transform::template to_points<Size>(
          [&](int i, int j) FREQDG_LAMBDA {
            __builtin_prefetch(next.at[i][j] + c, 0, 2);
            return load(pixels.at[i][j] + c);
          },
          [&](int point, Floats x) FREQDG_LAMBDA { store(to + point * pitch, x); });
    }
  }

  void write_tile(Index tile, Range panel, const float* from) const {
    const Pixels<M, float> pixels(*this, tile, args_.out, results_, nullptr);
    for (Index c = panel.begin; c < panel.end; c += kLanes, from += kLanes) {
      Transform::template from_points<M>([&](int point) FREQDG_LAMBDA { return load(from + point * kTilePitch); },
                                         [&](int i, int j, Floats x) FREQDG_LAMBDA {
                                           if (pixels.at[i][j]) store(pixels.at[i][j] + c, x);
                                         });
    }
  }

  // In the backward, of the weight from source s to result r.
  Index reversed(Index s, int tap, Index r) const { return (s * 9 + 8 - tap) * results_ + r; }

  // to[point][source][result]
  void transform_weights(Range chunk, Range panel, float* to) const {
    Floats taps[kPanel / kLanes][9][kLanes];
    for (Index first = chunk.begin; first < chunk.end; first += kLanes) {
      for (Index r = panel.begin; r < panel.end; r += kLanes) {
        for (int tap = 0; tap < 9; ++tap) {
          Floats(&rows)[kLanes] = taps[(r - panel.begin) / kLanes][tap];
          const float* from = args_.weight + (args_.grad ? reversed(first, tap, r) : (r * 9 + tap) * sources_ + first);
          for (int lane = 0; lane < kLanes; ++lane) rows[lane] = load(from + lane * 9 * args_.channels);
          if (!args_.grad) transpose(rows);
        }
      }
      for (int s = 0; s < kLanes; ++s, to += kPanel) {
        for (Index v = 0; v < panel.size() / kLanes; ++v) {
          Transform::template to_points<3>([&](int i, int j) FREQDG_LAMBDA { return taps[v][i * 3 + j][s]; },
                                           [&](int point, Floats x)
                                               FREQDG_LAMBDA { store(to + point * kWeightPitch + v * kLanes, x); });
        }
      }
    }
  }

  void write_weight_grad(Range chunk, Range panel, const float* from, float* grad, bool accumulate) const {
    for (Index s = chunk.begin; s < chunk.end; ++s, from += kPanel) {
      for (Index r = 0; r < panel.size(); r += kLanes) {
        Transform::template from_points<3>([&](int point)
                                               FREQDG_LAMBDA { return load(from + point * kWeightPitch + r); },
                                           [&](int i, int j, Floats x) FREQDG_LAMBDA {
                                             float* to = grad + reversed(s, i * 3 + j, panel.begin + r);
                                             store(to, accumulate ? x + load(to) : x);
                                           });
      }
    }
  }

  void run_block(const Team& team, Range tiles, float* patches, float* weight_grad, bool accumulate) const {
    team.run([&](Index part, Index) {
      const Range some = share(tiles.size(), team.size, part);
      for (Index s = 0; s < sources_; s += kChunk) {
        for (Index t = some.begin; t < some.end; ++t) {
          transform<kSide>(args_.grad ? args_.grad : args_.x, sources_, tiles.begin + t, {s, min(s + kChunk, sources_)},
                           patches + s / kChunk * kPoints * kPatchPitch + t * kChunk, kPatchPitch);
        }
      }
    });
    team.run([&](Index part, Index member) {
      const Range some = share(ceil_div(results_, kPanel), team.size, part);
      for (Index r = some.begin * kPanel; r < some.end * kPanel; r += kPanel) {
        run_panel(tiles, {r, min(r + kPanel, results_)}, patches, spectra_[member], weight_grad, accumulate);
      }
    });
  }

  void run_panel(Range tiles, Range panel, const float* patch, float* weights, float* weight_grad,
                 bool accumulate) const {
    float *sums = weights + kPoints * kWeightPitch, *inputs = sums + kPoints * kTilePitch;
    const Index count = tiles.size();
    for (Index t = 0; t < count && weight_grad; ++t) {
      transform<M>(args_.x, results_, tiles.begin + t, panel, inputs + t * kPanel, kTilePitch);
    }
    Lookahead ahead;
    const auto fetch = [&](const float* from, Index floats) { ahead.add(from, ceil_div(floats, 64), 64); };
    for (Index s = 0; s < sources_; s += kChunk) {
      const Range chunk{s, min(s + kChunk, sources_)};
      if (args_.out) transform_weights(chunk, panel, weights);
      for (Index point = 0; point < kPoints; ++point, patch += kPatchPitch) {
        float *weight = weights + point * kWeightPitch, *sum = sums + point * kTilePitch;
        const float* input = inputs + point * kTilePitch;
        ahead.reset();
        if (point + 1 < kPoints) {
          fetch(weight + kWeightPitch, kChunk * kPanel);
          fetch(patch + kPatchPitch, count * kChunk);
          if (args_.out) fetch(sum + kTilePitch, count * kPanel);
          if (weight_grad) fetch(input + kTilePitch, count * kPanel);
        }
        if (args_.out) {
          gemm<float>(count, panel.size(), chunk.size(), {patch, kChunk, 1}, weight, kPanel, sum, kPanel, s > 0,
                      &ahead);
        }
        if (weight_grad) {  // over the weights, which are done with
          gemm<float>(chunk.size(), panel.size(), count, {patch, 1, kChunk}, input, kPanel, weight, kPanel, false,
                      &ahead);
        }
      }
      if (weight_grad) write_weight_grad(chunk, panel, weights, weight_grad, accumulate);
    }
    for (Index t = 0; t < count && args_.out; ++t) write_tile(tiles.begin + t, panel, sums + t * kPanel);
  }

  const ConvolutionArgs& args_;
  Runtime& runtime_;
  const Index sources_, results_, down_, across_, tiles_, threads_, tasks_, weights_;
  const PerTask<float> patches_, partial_, spectra_;
  float* const zeros_;
};

}  // namespace

void convolution(const ConvolutionArgs& args, Runtime& runtime) {
  args.tile == 4 ? Convolution<4>(args, runtime).run() : Convolution<7>(args, runtime).run();
}

}  // namespace freqdg::FREQDG_ISA
