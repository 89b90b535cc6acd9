// Every CUDA role once, on sizes that fill no tile and arrays of the exact size, for the sanitizers to watch.
#include <cstdio>
#include <deque>
#include <random>

#include "bilinear.cu"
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
  for (const Call::Launch& launch : plan.launches) std::puts(launch.name);
}

void filter_and_augment(Index batch, Index groups, Index height, Index width, Index middle = 1, Index channels = 1) {
  const Index size = batch * groups * height * middle * width * channels,
              half = height * middle * (width / 2 + 1) * channels;
  const float *x = array(size), *mask = array(2 * groups * half), *field = array(batch * half),
              *ends = array(2 * batch);
  constexpr Dtype kType = Dtype::kFloat32;
  run(spectral_filter, {kType, batch, groups, height, middle, width, channels, x, nullptr, mask, array(size), nullptr});
  run(spectral_filter,
      {kType, batch, groups, height, middle, width, channels, x, x, mask, array(size), array(2 * groups * half)});
  if (middle * channels > 1) return;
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
                 0,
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

template <class T>
void classify_and_pool(Dtype dtype, Precision precision, Index batch, Index rows, Index columns, Index positions) {
  for (Index classes : {3, 0}) {
    const Index outputs = batch * (classes ? classes : rows * columns), weights = classes * rows * columns;
    const auto output = [&]() -> void* { return classes ? static_cast<void*>(array(outputs)) : array<T>(outputs); };
    BilinearArgs args{dtype,
                      precision,
                      batch,
                      rows,
                      columns,
                      positions,
                      classes,
                      false,
                      false,
                      true,
                      array<T>(batch * rows * positions),
                      array<T>(batch * columns * positions),
                      nullptr,
                      array(weights),
                      output(),
                      array(batch),
                      nullptr,
                      nullptr,
                      nullptr,
                      1e-6,
                      1};
    run(bilinear, args);
    args.grad = output(), args.a_grad = array<T>(batch * rows * positions),
    args.b_grad = array<T>(batch * columns * positions);
    args.weight_grad = classes ? array(weights) : nullptr;
    run(bilinear, args);
  }
}

}  // namespace

int main() {
  filter_and_augment(1, 2, 36, 75);
  filter_and_augment(3, 1, 13, 22);
  filter_and_augment(3, 1, 3, 38, 4, 5);
  filter_and_augment(301, 1, 1, 30);
  filter_and_augment(300, 1, 1, 20, 1, 70);
  classify_and_pool<float>(Dtype::kFloat32, Precision::kFloat32, 1, 3, 5, 60);
  classify_and_pool<BFloat16>(Dtype::kBFloat16, Precision::kBFloat16, 2, 66, 4, 3);
  whole_layer(2, 1, 35, 66, 5, 2);
  whole_layer(1, 0, 9, 7, 4, 1);
}
