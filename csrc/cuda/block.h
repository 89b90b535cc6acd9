// One block of threads, and a launch. Every kernel is written over these, and the tests replace this file with one that
// runs the same code on the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "api.h"

#define FREQDG_PRAGMA(text) _Pragma(#text)
#define FREQDG_UNROLL(count) FREQDG_PRAGMA(unroll count)

namespace freqdg::cuda {

using BFloat16 = __nv_bfloat16;
using Float16 = __half;

struct Block {
  __device__ int thread() const { return threadIdx.x; }
  __device__ void barrier() const { __syncthreads(); }
  __device__ bool any(bool value) const { return __syncthreads_or(value); }

  // The two teams of a warp may diverge, so each names only its own lanes. Every lane gets the same bits.
  __device__ unsigned team_mask() const { return 0xffffu << (threadIdx.x & kTeam); }
  template <class T>
  __device__ T team_sum(T value) const {
    for (int step = kTeam / 2; step > 0; step /= 2) value += __shfl_xor_sync(team_mask(), value, step);
    return value;
  }
  template <class T>
  __device__ T team_max(T value) const {
    for (int step = kTeam / 2; step > 0; step /= 2) value = ::max(value, __shfl_xor_sync(team_mask(), value, step));
    return value;
  }
  // Quicker, where every thread of the block takes part.
  __device__ float team_sum_together(float value) const {
    for (int step = kTeam / 2; step > 0; step /= 2) value += __shfl_xor_sync(0xffffffffu, value, step);
    return value;
  }
};

// To two units in the last place, for normal numbers.
__device__ __forceinline__ float rough_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ __forceinline__ float rough_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
// Of pi x.
__device__ __forceinline__ void sine_and_cosine(float x, float* sine, float* cosine) { sincospif(x, sine, cosine); }

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

template <int Resident, class Body>
__global__ void __launch_bounds__(kThreads, Resident) run(const Body body) {
  extern __shared__ __align__(16) char shared[];
  body(Block{}, static_cast<int>(blockIdx.x), shared);
}

// `Resident` blocks are to fit a multiprocessor's registers.
// It neither allocates nor synchronises. `call.device` becomes current; the caller restores its own.
template <int Resident, class Body>
void start(const Call& call, int blocks, int shared_bytes, const Body& body) {
  check(cudaSetDevice(call.device));
  if (shared_bytes > 48 << 10) {
    check(cudaFuncSetAttribute(run<Resident, Body>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_limit(call.device)));
  }
  run<Resident><<<blocks, kThreads, shared_bytes, reinterpret_cast<cudaStream_t>(call.stream)>>>(body);
  check(cudaGetLastError());
}

struct Nothing {
  __device__ void operator()(const Block&, int, char*) const {}
};

int shared_limit(int device) {
  int limit = 0;
  cudaFuncAttributes attributes;
  if (cudaSetDevice(device) == cudaSuccess && cudaFuncGetAttributes(&attributes, run<1, Nothing>) == cudaSuccess &&
      cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device) == cudaSuccess) {
    return limit;
  }
  // An old driver or an unknown chip is an answer here, not an error for the next launch. A full GPU is no answer.
  if (const cudaError_t status = cudaGetLastError(); status == cudaErrorMemoryAllocation) check(status);
  return 0;
}

}  // namespace freqdg::cuda
