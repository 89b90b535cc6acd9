// One block of threads, and a launch. Every kernel is written over these, and the tests replace this file with one that
// runs the same code on the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <cuda_runtime.h>

#include <atomic>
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

  // The rest take a whole warp. This is the value of the lane whose number differs in the bit `distance`.
  template <class T>
  __device__ T swap(T value, int distance) const {
    return __shfl_xor_sync(0xffffffffu, value, distance);
  }
  // fragments.h describes the operands.
  template <bool Half>
  __device__ void multiply(float (&c)[4], const Word (&a)[4], Word b0, Word b1) const {
#define FREQDG_MMA(shape, type)                                    \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (Half) {
      FREQDG_MMA("m16n8k16", "bf16");
    } else {
      FREQDG_MMA("m16n8k8", "tf32");
    }
  }
  // 8 x 8, and one number deep in each lane.
  __device__ void multiply(double& c0, double& c1, double a, double b) const {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(c0), "+d"(c1)
        : "d"(a), "d"(b));
  }

  // Copies of 16 bytes into shared memory, in groups. A thread waits until only its last `Pending` are under way.
  __device__ void start_copy(void* to, const void* from) const { __pipeline_memcpy_async(to, from, 16); }
  __device__ void end_copies() const { __pipeline_commit(); }
  template <int Pending>
  __device__ void wait_for_copies() const {
    __pipeline_wait_prior(Pending);
  }
};

__device__ __forceinline__ Word two_bfloat16(float low, float high) {
  Word word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

__device__ __forceinline__ void fetch_into_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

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
__global__ void __launch_bounds__(kThreads, Resident) run(const __grid_constant__ Body body) {
  extern __shared__ __align__(128) char shared[];
  body(Block{}, static_cast<int>(blockIdx.x), shared);
}

// `Resident` blocks are to fit a multiprocessor's registers.
// It neither allocates nor synchronises. `call.device` becomes current; the caller restores its own.
template <int Resident, class Body>
void start(const Call& call, int blocks, int shared_bytes, const Body& body) {
  check(cudaSetDevice(call.device));
  static std::atomic<std::uint64_t> raised;  // a bit for each device on which this kernel may take all of it
  const std::uint64_t bit = call.device < 64 ? std::uint64_t{1} << call.device : 0;
  if (shared_bytes > 48 << 10 && !(raised & bit)) {
    check(cudaFuncSetAttribute(run<Resident, Body>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_limit(call.device)));
    raised |= bit;
  }
  run<Resident><<<blocks, kThreads, shared_bytes, reinterpret_cast<cudaStream_t>(call.stream)>>>(body);
  check(cudaGetLastError());
}

struct Nothing {
  __device__ void operator()(const Block&, int, char*) const {}
};

inline int shared_limit_of(int device) {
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
