// A stand-in for as much of CUDA as csrc/cuda uses, so that its source runs on the host in tests.
// scheduler.cpp says how.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct dim3 {
  explicit dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};

extern dim3 threadIdx, blockIdx, gridDim;

using cudaStream_t = struct Stream*;
using cudaError_t = const char*;
constexpr cudaError_t cudaSuccess = nullptr;
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);
uint64_t exchange_in_warp(uint64_t bits, int lane_mask);
void __syncthreads();

template <class A>
A __shfl_xor_sync(unsigned, A value, int lane_mask) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(A));
  bits = exchange_in_warp(bits, lane_mask);
  std::memcpy(&value, &bits, sizeof(A));
  return value;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return run_grid(*config, [&] { kernel(arguments...); });
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) { return error; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }

// One processor, so that small tests make each block loop over tiles.
inline cudaError_t cudaDeviceGetAttribute(int* count, cudaDeviceAttr, int) {
  return *count = 1, cudaSuccess;
}
