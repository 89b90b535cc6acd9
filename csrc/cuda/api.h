// What the bindings hand to the CUDA kernels. Python has checked every size; arrays are contiguous unless they say so.
#pragma once

#include <string>
#include <vector>

#include "shared/types.h"

namespace freqdg::cuda {

constexpr int kThreads = 256, kTeam = 16, kTeams = kThreads / kTeam;  // in every block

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
  Index batch, groups, height, width;
  const void *x, *grad;  // [batch, groups, height, width]
  const float* mask;     // [groups, height, width / 2 + 1, 2]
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
  const void *x, *grad;                                       // [batch, prefix + tokens, channels]
  const float *down, *up, *mask;                              // the mask is the tokens', or null
  void* out;
  float *thin, *projected;  // [batch, tokens, width, parts]
  double *vectors, *values;
  float *down_grad, *up_grad, *mask_grad;
  double tie, noise;
};

// From X^T X for X read as a real matrix, [batch, n * parts, n * parts], to its right singular vectors, as the columns
// of [batch, n, n, parts], and its singular values, descending.
struct SolveArgs {
  Index batch, n, parts;
  const double* gram;
  double *vectors, *values;
};

void spectral_filter(const FilterArgs&, Call&);
void augment(const AugmentArgs&, Call&);
void layer(const LayerArgs&, Call&);
void solve(const SolveArgs&, Call&);

// The shared memory that a block may have; 0 if the module has no code for the device, or the driver cannot load it.
int shared_limit(int device);

}  // namespace freqdg::cuda
