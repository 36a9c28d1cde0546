// Splits rows between blocks, and a block's work between teams of threads.
#pragma once

#include <climits>

#include "access.h"

namespace crosskern::cuda {

constexpr int kThreads = 256, kWarp = 32, kWarps = kThreads / kWarp;

extern __shared__ __align__(16) char shared_memory[];

// Shared memory starts with room for each warp to hand on this much of a team's sum.
constexpr int kMostReducedBytes = 256, kTeamBytes = kWarps * kMostReducedBytes;

// Calls body(first, count) for each of this block's tiles.
template <class Body>
DEVICE void for_each_tile(int64_t rows, int tile_rows, Body body) {
  const int64_t step = int64_t{gridDim.x} * tile_rows;
  for (int64_t first = int64_t{blockIdx.x} * tile_rows; first < rows; first += step) {
    body(first, int(std::min<int64_t>(tile_rows, rows - first)));
  }
}

// Neighbouring threads that share one item, such as a row: a power of two of them, up to a block.
// Every thread of the block must take part in each call.
struct Team {
  // The smallest with at least that many threads.
  static constexpr Team of(int64_t threads) {
    int size = 1;
    while (size < threads && size < kThreads) size *= 2;
    return {size};
  }

  // The largest with which a block takes all `items` at once, and each thread has some `work`.
  static constexpr Team sharing(int64_t items, int64_t work) {
    return {std::min(kThreads / of(items).size, of(work).size)};
  }

  constexpr int per_block() const { return kThreads / size; }

  // Calls body(item, lane). A team that is left over gets a lane past the end of any loop.
  template <class Body>
  DEVICE void each(int64_t items, Body body) const {
    for (int64_t first = 0; first < items; first += per_block()) {
      const int64_t item = first + threadIdx.x / size;
      body(std::min(item, items - 1), item < items ? int(threadIdx.x % size) : INT_MAX);
    }
  }

  // Every thread of a team gets the same result, combined in a fixed order.
  template <class X, class Combine>
  DEVICE X reduce(X value, Combine combine) const {
    static_assert(sizeof(X) <= kMostReducedBytes);
    for (int step = (size < kWarp ? size : kWarp) / 2; step > 0; step /= 2) {
      value = combine(value, exchange(value, step));
    }
    if (size <= kWarp) return value;
    X* warps = reinterpret_cast<X*>(shared_memory);
    __syncthreads();  // The last call's results may still be being read.
    if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = value;
    __syncthreads();
    warps += threadIdx.x / size * (size / kWarp);
    value = warps[0];
    for (int warp = 1; warp < size / kWarp; ++warp) value = combine(value, warps[warp]);
    return value;
  }

  template <class X>
  DEVICE X sum(X value) const {
    return reduce(value, [](X a, X b) { return a + b; });
  }

  int size;

 private:
  template <class A>
  static DEVICE A exchange(A value, int step) {
    return __shfl_xor_sync(0xffffffff, value, step);
  }

  template <class A, int N>
  static DEVICE Pack<A, N> exchange(Pack<A, N> pack, int step) {
    UNROLL for (int i = 0; i < N; ++i) pack[i] = exchange(pack[i], step);
    return pack;
  }
};

}  // namespace crosskern::cuda
