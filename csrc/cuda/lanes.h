// What the code in csrc/shared computes on: here a lane is a thread, so a vector is one float.
#pragma once

#include <cmath>

#ifdef __CUDACC__
#include "block.h"
#else
#include "host_block.h"
#endif

#define FREQDG_ISA cuda
#include "shared/unroll.h"

namespace freqdg::cuda {

using Floats = float;
using Ints = bool;

FREQDG_INLINE float splat(float x) { return x; }
FREQDG_INLINE float abs(float x) { return fabsf(x); }
FREQDG_INLINE float rsqrt(float x) {
  const float r = rough_rsqrt(x);
  return r + (0.5f * r) * (1.0f - (x * r) * r);
}

// body(T{}) for the storage type T of `dtype`.
template <class F>
FREQDG_INLINE void with_type(Dtype dtype, F&& body) {
  switch (dtype) {
    case Dtype::kFloat32: return body(float{});
    case Dtype::kBFloat16: return body(BFloat16{});
    case Dtype::kFloat16: return body(Float16{});
  }
}

}  // namespace freqdg::cuda
