// Every CUDA role once, on sizes that fill no tile and arrays of the exact size, for the sanitizers to watch.
#include <cstdio>
#include <deque>
#include <random>

#include "kernels.cu"

namespace {

using namespace freqdg;
using namespace freqdg::cuda;

template <class T = float>
T* array(Index count) {
  static std::mt19937 generator;
  static std::deque<std::vector<T>> arrays;
  std::vector<T>& values = arrays.emplace_back(count);
  for (T& value : values) value = static_cast<T>(std::normal_distribution<float>()(generator));
  return values.data();
}

template <class Args>
void run(void (*op)(const Args&, Call&), const Args& args) {
  Call plan{0, 0, 0, 0, {}};
  op(args, plan);
  const std::unique_ptr<double[]> workspace(new double[plan.used / sizeof(double) + 1]);
  Call call{0, 0, reinterpret_cast<std::uintptr_t>(workspace.get()), 0, {}};
  op(args, call);
  for (const Call::Launch& launch : call.launches) std::puts(launch.name);
}

void filter_and_augment(Index batch, Index groups, Index height, Index width) {
  const Index size = batch * groups * height * width, half = height * (width / 2 + 1);
  const float *x = array(size), *mask = array(2 * groups * half), *field = array(batch * half),
              *ends = array(2 * batch);
  constexpr Dtype kType = Dtype::kFloat32;
  run(spectral_filter, {kType, batch, groups, height, width, x, nullptr, mask, array(size), nullptr});
  run(spectral_filter, {kType, batch, groups, height, width, x, x, mask, array(size), array(2 * groups * half)});
  run(augment, {kType, batch, groups, height, width, 9, x, x, array<Index>(batch), array(batch), nullptr, nullptr, ends,
                array(size)});
  run(augment, {kType, batch, groups, height, width, 2, x, nullptr, nullptr, nullptr, field, field, ends, array(size)});
}

void whole_layer(Index batch, Index prefix, Index tokens, Index channels, Index width, Index parts) {
  const Index size = batch * (prefix + tokens) * channels, weights = (parts == 2 ? channels / 2 + 1 : channels) * width;
  const Index thin = batch * tokens * width * parts, mask = 2 * tokens * (channels / 2 + 1);
  LayerArgs args{Dtype::kBFloat16,
                 batch,
                 prefix,
                 tokens,
                 channels,
                 width,
                 parts,
                 2,
                 array<BFloat16>(size),
                 nullptr,
                 array(weights),
                 array(weights),
                 array(mask),
                 array<BFloat16>(size),
                 array(thin),
                 array(thin),
                 array<double>(batch * width * width * parts),
                 array<double>(batch * width),
                 nullptr,
                 nullptr,
                 nullptr,
                 1e-4,
                 1e-12};
  run(layer, args);
  args.grad = args.x, args.down_grad = array(weights), args.up_grad = array(weights), args.mask_grad = array(mask);
  run(layer, args);
}

}  // namespace

int main() {
  filter_and_augment(1, 2, 36, 75);
  filter_and_augment(3, 1, 13, 22);
  whole_layer(2, 1, 35, 66, 5, 2);
  whole_layer(1, 0, 9, 7, 4, 1);
}
