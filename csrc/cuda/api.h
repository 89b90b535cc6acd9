// What the bindings hand to the CUDA kernels. Python has checked every size; arrays are contiguous unless they say so.
#pragma once

#include <string>
#include <vector>

#include "shared/types.h"

namespace freqdg::cuda {

constexpr int kThreads = 256, kTeam = 16, kTeams = kThreads / kTeam, kWarps = kThreads / 32;  // in every block
using Word = std::uint32_t;

// Of products on tensor cores.
enum class Precision : int { kFloat32, kBFloat16, kTf32 };

// One op's launches. A call is made twice. The first time it has no workspace, and launches nothing: that finds how
// much memory it needs, and throws std::invalid_argument if the kernels cannot take its sizes.
struct Call {
  struct Launch {
    const char* name;
    Index blocks, shared_bytes;
  };

  template <class T>
  T* allocate(Index count) {
    const std::uintptr_t address = (workspace ? workspace : 256) + used;
    used += (count * sizeof(T) + 255) / 256 * 256;
    return reinterpret_cast<T*>(address);
  }

  int device;
  std::uintptr_t stream, workspace;
  Index used = 0;
  std::vector<Launch> launches;
};

// out = filter(x, mask) when grad is null. Otherwise out is the gradient of x, and it or mask_grad may be null.
struct FilterArgs {
  Dtype dtype;
  Index batch, groups, length, middle, width, channels;  // only a volume has a middle above 1
  const void *x, *grad;                                  // of those sizes
  const float* mask;                                     // [groups, length, middle, width / 2 + 1, channels, 2]
  void* out;
  float* mask_grad;
};

// Amplitude mixing when others is not null, else frequency noise. freqdg/ops/augment.py defines both.
struct AugmentArgs {
  Dtype dtype;
  Index batch, channels, height, width, radius;
  const void *images, *others;  // [batch, channels, height, width]
  const Index* partners;        // [batch], into others, modulo the batch
  const float* weight;          // [batch]
  const float *factor, *shift;  // [batch, height, width / 2 + 1]
  const float* ends;            // [batch, 2], what each result is clipped to
  void* out;
};

// freqdg/ops/adaptive_filter.py defines it. The forward (grad is null) writes out and the four arrays after it. The
// backward reads those four, and fills the gradients that are not null; out is then that of x.
struct LayerArgs {
  Dtype dtype;
  Index batch, prefix, tokens, channels, width, parts, rank;  // 0 < rank < min(tokens, width); parts is 2 if spectral
  Index height;                                               // of the grid that the mask filters the tokens as, or 0
  const void *x, *grad;                                       // [batch, prefix + tokens, channels]
  const float *down, *up, *mask;                              // the mask is the tokens', or null
  void* out;
  float *thin, *projected;  // [batch, tokens, width, parts]
  double *vectors, *values;
  float *down_grad, *up_grad, *mask_grad;
  double tie, noise;
};

// The truncated SVD when grad is null, which also writes the right singular vectors, as columns, and the singular
// values, descending. Otherwise it reads those, and out is the gradient of x.
struct ProjectArgs {
  Index batch, rows, n, parts, rank;
  const float *x, *grad;  // [batch, rows, n, parts]
  float* out;
  double *vectors, *values;  // [batch, n, n, parts] and [batch, n]
  double tie, noise;
};

// freqdg/ops/bilinear.py defines it; without classes it pools. The forward (grad is null) writes out and inverse_norm.
// The backward reads them, and fills the gradients that are not null.
struct BilinearArgs {
  Dtype dtype;
  Precision precision;
  Index batch, channels_a, channels_b, positions, classes;
  bool sign_root, a_is_transposed, b_is_transposed;
  const void *a, *b, *grad;  // a and b are [batch, channels, positions], or those last two transposed
  const float* weight;
  void* out;
  float* inverse_norm;
  void *a_grad, *b_grad;
  float* weight_grad;
  double eps;
  Index slab;  // about how many entries of the feature may exist at once
};

void bilinear(const BilinearArgs&, Call&);
void spectral_filter(const FilterArgs&, Call&);
void augment(const AugmentArgs&, Call&);
void layer(const LayerArgs&, Call&);
void project(const ProjectArgs&, Call&);

// The shared memory that a block may have; 0 if the module has no code for the device, or the driver cannot load it.
int shared_limit(int device);

}  // namespace freqdg::cuda
