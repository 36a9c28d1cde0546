// Plans a kernel's memory and grid, launches it, and sums the weight gradients of its blocks.
#pragma once

#include <stdexcept>
#include <string>

#include "runtime.h"
#include "scratch.h"

#define KERNEL(blocks_per_processor) __global__ __launch_bounds__(kThreads, blocks_per_processor)

namespace crosskern::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next call would report it again.
  throw std::runtime_error(std::string("crosskern: CUDA error: ") + cudaGetErrorString(status));
}

inline int64_t processor_count() {
  int device, count;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, int64_t shared_bytes,
            const Arguments&... arguments) {
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(std::min<int64_t>(blocks, INT_MAX));  // Kernels loop over the rest.
  config.blockDim = dim3(kThreads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(current_stream());
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class Weights>
KERNEL(1)
void fill_weights(Weights weights, typename Weights::Item* target) {
  weights.fill(target, blockIdx.x, gridDim.x);
}

// Up to three gradients. A block leaves its share of them end to end in one region.
struct Gradients {
  constexpr int64_t size() const { return sizes[0] + sizes[1] + sizes[2]; }

  void* data[3];
  int64_t sizes[3];
};

// A warp's lanes take neighbouring numbers, and the warps take the shares in turns.
template <class T>
KERNEL(1)
void sum_shares(Workspace workspace, Region<Wide<T>> shares, int count, Gradients out) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  double* sums = reinterpret_cast<double*>(shared_memory);
  for_each_tile(out.size(), kWarp, [&](int64_t first, int lanes) {
    int64_t index = first + lane;
    double sum = 0;
    if (lane < lanes) {
      _Pragma("unroll 8") for (int block = warp; block < count; block += kWarps) {
        sum += workspace.of_block(block, shares)[index];
      }
    }
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (warp == 0 && lane < lanes) {
      UNROLL for (int other = 1; other < kWarps; ++other) sum += sums[other * kWarp + lane];
      UNROLL for (int i = 0; i < 3; index -= out.sizes[i++]) {
        if (index >= 0 && index < out.sizes[i]) static_cast<T*>(out.data[i])[index] = Wide<T>(sum);
      }
    }
    __syncthreads();
  });
}

class Plan {
 public:
  // Reserve first what is read most.
  template <class Item>
  Region<Item> reserve(int64_t count) {
    return place<Item>(count, fits<Item>(count));
  }

  template <class Weights>
  Staged<Weights> stage(const Weights& weights) {
    using Item = typename Weights::Item;
    if (fits<Item>(2 * weights.size())) return {weights, reserve<Item>(weights.size()), nullptr};
    weights_ = device_memory(weights.size(), sizeof(Item));
    Item* target = static_cast<Item*>(weights_.get());
    launch(fill_weights<Weights>, weights.blocks(), kTeamBytes, weights, target);
    return {weights, {}, target};
  }

  // For a block's share of the gradients, or nothing if they are not wanted.
  template <class A>
  Region<A> reserve_share(const Gradients& gradients) {
    return place<A>(gradients.data[0] ? gradients.size() : 0, false);
  }

  // Launches kernel(workspace, arguments...) on up to `blocks` blocks, which share all tiles.
  template <class Kernel, class... Arguments>
  void run(Kernel kernel, int64_t blocks, const Arguments&... arguments) {
    blocks_ = std::min(blocks, kBlocksPerProcessor * processor_count());
    if (slice_bytes_ > 0) {
      blocks_ = std::clamp<int64_t>(kMostSliceBytes / slice_bytes_, 1, blocks_);
      slices_ = device_memory(blocks_, slice_bytes_);
    }
    launch(kernel, blocks_, shared_bytes_, workspace(), arguments...);
  }

  // After run(). The order is fixed, so a repeat gives the same bits.
  template <class T>
  void sum(Region<Wide<T>> shares, const Gradients& gradients) const {
    if (!gradients.data[0] || gradients.size() == 0) return;
    launch(sum_shares<T>, ceil_div(gradients.size(), kWarp), kThreads * sizeof(double), workspace(),
           shares, int(blocks_), gradients);
  }

 private:
  // What a block gets on every card without asking, and two blocks fit on an sm_86.
  static constexpr int64_t kSharedBytes = 48 << 10;
  static constexpr int64_t kBlocksPerProcessor = 4, kMostSliceBytes = 128 << 20;

  template <class Item>
  bool fits(int64_t count) const {
    return count <= (kSharedBytes - shared_bytes_) / int64_t{sizeof(Item)};
  }

  template <class Item>
  Region<Item> place(int64_t count, bool is_shared) {
    int64_t& used = is_shared ? shared_bytes_ : slice_bytes_;
    const Region<Item> region{used, is_shared};
    used += round_up(count * sizeof(Item), 16);
    return region;
  }

  Workspace workspace() const { return {static_cast<char*>(slices_.get()), slice_bytes_}; }

  int64_t shared_bytes_ = kTeamBytes, slice_bytes_ = 0, blocks_ = 0;
  std::shared_ptr<void> weights_, slices_;
};

}  // namespace crosskern::cuda
