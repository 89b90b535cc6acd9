// What the bindings hand to the kernels. Python has checked every size; arrays are contiguous unless they say so.
//
// The kernel sources are compiled once per instruction set. They must not instantiate standard-library
// code: the linker keeps one copy of an inline function, and it might be the AVX-512 one.
#pragma once

#include <cstddef>

#include "shared/types.h"

namespace freqdg {

// out = filter(x, mask) when grad is null. Otherwise out is the gradient of x, and it or mask_grad may be null.
// The kernel returns the name of the layout that it took.
struct FilterArgs {
  Dtype dtype;
  Index batch, groups, height, width, channels;
  Index stride;          // between samples, in x, grad and out
  const void *x, *grad;  // [batch, groups, height, width, channels]
  const float* mask;     // [groups, height, width / 2 + 1, channels, 2]
  void* out;
  float* mask_grad;
  const FftPlan *height_plan, *width_plan;
  Index depth = 1;  // so many consecutive groups make a volume, which is transformed across them too
  const FftPlan* depth_plan = nullptr;
};

// Amplitude mixing when others is not null, else frequency noise. freqdg/ops/augment.py defines both.
struct AugmentArgs {
  Dtype dtype;
  Index batch, channels, height, width, radius;
  const void *images, *others;  // [batch, channels, height, width]
  const Index* partners;        // [batch], into others, modulo the batch
  const float* weight;          // [batch]
  const float *factor, *shift;  // [batch, height, width / 2 + 1]
  void* out;
  const FftPlan *height_plan, *width_plan;
};

// Forward (grad is null) writes out, vectors and values. Backward reads the last two and writes out.
struct ProjectArgs {
  Dtype dtype;
  Index batch, rows, columns, parts, rank;  // rank < min(rows, columns); parts is 2 for complex, 1 for real
  const void *x, *grad;                     // [batch, rows, columns, parts]
  void* out;
  double* vectors;  // [batch, columns, columns, parts], right singular vectors as columns
  double* values;   // [batch, columns], singular values, descending
  double tie, noise;
};

// With W the weight, folded if there is a plan: thin_out = wide W, wide_out = (or +=) thin W^T, and weight_grad is
// from wide^T thin. Any result may be null, and one of the first two must be.
struct ThinArgs {
  Dtype dtype;
  Index batch, rows, channels, stride, width;  // the stride is between the wide arrays' samples
  const FftPlan* plan;                         // of the channels; null in the real form, where there is one part
  bool is_up, accumulate;
  const float* weight;  // [features, width], or the transpose if is_up
  const void* wide;     // [batch, rows, channels]
  const float* thin;    // [batch, rows, width, parts]
  void* wide_out;
  float *thin_out, *weight_grad;
};

// Pooling when weight is null, else classification. Forward (grad is null) writes out and inverse_norm.
// Backward reads them and fills the gradients that are not null.
struct BilinearArgs {
  Dtype dtype;
  Index batch, channels_a, channels_b, positions, classes;
  double eps;
  bool sign_root;       // y = sign(m) sqrt(|m| + eps), not m / sqrt(|m| + eps)
  bool transposed;      // a and b, but not their gradients, are [batch, positions, channels]
  const void *a, *b;    // [batch, channels, positions]
  const float* weight;  // [classes, channels_a, channels_b]
  const void* grad;     // like out
  void* out;            // [batch, channels_a, channels_b] in dtype, or [batch, classes] in float32
  float* inverse_norm;  // [batch]
  float *a_grad, *b_grad, *weight_grad;
};

// 3 x 3, with a border of zeros. The forward (grad is null) writes out. In the backward out is the gradient of x, and
// it or weight_grad may be null. Both counts of channels are multiples of 16.
struct ConvolutionArgs {
  Index batch, height, width, channels, filters;
  Index tile;             // 4 or 7
  const float *x, *grad;  // [batch, height, width, channels], [batch, height, width, filters]
  const float* weight;    // [filters, 3, 3, channels]
  float *out, *weight_grad;
};

// So that the sanitizer sees every overrun, it gets scratch of the exact size: none is kept and none is padded.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kExactScratch = true;
#else
constexpr bool kExactScratch = false;
#endif

// Threads and memory for one call.
class Runtime {
 public:
  using Body = void (*)(Index begin, Index end, void* context);
  using ParallelFor = std::int32_t (*)(Index begin, Index end, Index grain, Body body, void* context);

  Runtime(ParallelFor parallel_for, Index threads);
  ~Runtime();
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;

  // Uninitialised, aligned to 64 bytes, valid until the call ends. Not for use inside a task.
  void* allocate(Index bytes);
  const FftPlan& plan(Index length, Index widest = kWidestCodelet);  // likewise
  void run(Index tasks, Body body, void* context) const;

  const Index threads;

 private:
  const ParallelFor parallel_for_;
  std::size_t used_ = 0;
};

#define FREQDG_DECLARE_KERNELS(isa)                         \
  namespace isa {                                           \
  const char* spectral_filter(const FilterArgs&, Runtime&); \
  void augment(const AugmentArgs&, Runtime&);               \
  void low_rank_project(const ProjectArgs&, Runtime&);      \
  void thin_products(const ThinArgs&, Runtime&);            \
  void bilinear(const BilinearArgs&, Runtime&);             \
  void convolution(const ConvolutionArgs&, Runtime&);       \
  }
FREQDG_DECLARE_KERNELS(baseline)
FREQDG_DECLARE_KERNELS(avx2)
FREQDG_DECLARE_KERNELS(avx512)

}  // namespace freqdg
