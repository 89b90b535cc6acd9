// Sizes, storage types and plans, for the CPU and for CUDA.
#pragma once

#include <cstdint>

namespace freqdg {

using Index = std::int64_t;

enum class Dtype : int { kFloat32, kBFloat16, kFloat16 };

struct FftPlan;

// One decimation-in-frequency pass: butterflies of `radix` elements that lie `span` apart.
struct FftStage {
  Index radix, span;
  const float* twiddles;  // [span, radix - 1, 2]
  const float* roots;     // [radix, 2], for a prime radix that has no codelet
  // A large prime is a cyclic convolution instead (Rader's algorithm), of the inputs in the order of a generator's
  // powers. `convolution` is its plan, or null, and `kernel` the transform of the roots in that plan's order.
  const FftPlan* convolution;
  const float* kernel;
  const Index* powers;  // [radix]; the last is 1 again
};

// The last stage has span 1 and a codelet. Frequency k comes out at index position[k].
struct FftPlan {
  Index length, stage_count, spare;  // the last is the scratch that a transform needs, in elements
  const FftStage* stages;
  const Index* position;
  const float* roots;  // [length, 2]
};

// The radices that have a codelet.
#define FREQDG_RADICES(F) F(1) F(2) F(3) F(4) F(5) F(6) F(7) F(8) F(10) F(12) F(14)
constexpr Index kWidestCodelet = 14;

}  // namespace freqdg
