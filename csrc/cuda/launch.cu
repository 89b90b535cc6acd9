#include "launch.h"

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "jacobi.h"

namespace freqdg::jacobi {
namespace {

struct CudaBlock {
  __device__ int thread() const { return threadIdx.x; }
  __device__ int threads() const { return blockDim.x; }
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
    for (int step = kTeam / 2; step > 0; step /= 2) value = max(value, __shfl_xor_sync(team_mask(), value, step));
    return value;
  }
};

template <int Parts, int Slots>
__global__ void __launch_bounds__(Slots * kTeam * kTeam / 2)
    solve(int n, const double* gram, double* vectors, double* values) {
  extern __shared__ __align__(16) double shared[];
  const std::int64_t index = blockIdx.x, size = n * n * Parts;
  CudaBlock block;
  Solver<Parts, Slots, CudaBlock>(block, n, gram + index * size * Parts, vectors + index * size, values + index * n,
                                  shared)
      .run();
}

using Kernel = void (*)(int, const double*, double*, double*);

Kernel kernel_for(int n, int parts) {
  return with_variant(
      n, parts, [](auto variant) -> Kernel { return solve<decltype(variant)::kParts, decltype(variant)::kSlots>; });
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

}  // namespace

bool fits(int device, int n, int parts) {
  int limit = 0;
  cudaFuncAttributes attributes;
  const bool usable = cudaSetDevice(device) == cudaSuccess &&
                      cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device) == cudaSuccess &&
                      cudaFuncGetAttributes(&attributes, kernel_for(n, parts)) == cudaSuccess;
  if (!usable) {
    cudaGetLastError();  // an old driver or an unknown chip is an answer here, not an error for the next launch
    return false;
  }
  limit -= static_cast<int>(attributes.sharedSizeBytes);
  if (n > kMostColumns || shared_bytes(n, parts) > static_cast<std::size_t>(limit)) return false;
  check(cudaFuncSetAttribute(kernel_for(n, parts), cudaFuncAttributeMaxDynamicSharedMemorySize, limit));
  return true;
}

void launch(int device, std::uintptr_t stream, std::int64_t batch, int n, int parts, const double* gram,
            double* vectors, double* values) {
  if (batch < 1 || batch > INT32_MAX || n < 1 || n > kMostColumns || (parts != 1 && parts != 2)) {
    throw std::invalid_argument("a size is outside the solver's range");
  }
  check(cudaSetDevice(device));
  kernel_for(n, parts)<<<static_cast<unsigned>(batch), block_threads(n), shared_bytes(n, parts),
                         reinterpret_cast<cudaStream_t>(stream)>>>(n, gram, vectors, values);
  check(cudaGetLastError());
}

}  // namespace freqdg::jacobi
