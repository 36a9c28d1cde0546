// Runs a grid on one host thread: block after block, with a fibre for each CUDA thread.
//
// Between two barriers the warps run one at a time, in a shuffled order, and so do the lanes
// between two shuffles. Shared memory starts as NaN. A missing barrier therefore gives wrong
// numbers, where a card might hide it.
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, gridDim;

namespace crosskern::cuda {
alignas(16) char shared_memory[48 << 10];
}

namespace {

using crosskern::cuda::shared_memory;
constexpr int kWarp = 32, kMostThreads = 1024, kStackBytes = 256 << 10;

enum class Stop { kShuffle, kBarrier, kEnd };
using Jump = void* [5];

struct Fibre {
  Jump resume;
  Stop stop;
  uint64_t offered, received;
  int lane_mask;
  std::unique_ptr<char[]> stack;
};

Fibre fibres[kMostThreads];
Jump scheduler;
const std::function<void()>* thread_body;
std::minstd_rand generator;

// swapcontext() would cost a system call, and AddressSanitizer intercepts longjmp().
__attribute__((noinline, no_sanitize("address"))) void jump(Jump to) { __builtin_longjmp(to, 1); }

__attribute__((noinline, no_sanitize("address"))) void transfer(Jump from, Jump to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

void pause_at(Stop stop) {
  fibres[threadIdx.x].stop = stop;
  transfer(fibres[threadIdx.x].resume, scheduler);
}

void fibre_main() {
  for (;;) {
    pause_at(Stop::kEnd);
    (*thread_body)();
  }
}

__attribute__((noinline, no_sanitize("address"))) void start(Fibre& fibre) {
  fibre.stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fibre.stack.get(), .ss_size = kStackBytes};
  makecontext(&context, fibre_main, 0);
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

bool stopped_together(const Fibre* first, int count) {
  return std::all_of(first, first + count, [&](const Fibre& f) { return f.stop == first->stop; });
}

// Up to its next barrier or its end.
bool run_warp(int warp) {
  Fibre* lanes = fibres + warp * kWarp;
  for (;;) {
    const int flip = generator() % kWarp;
    for (int lane = 0; lane < kWarp; ++lane) {
      threadIdx.x = warp * kWarp + (lane ^ flip);
      transfer(scheduler, fibres[threadIdx.x].resume);
    }
    if (!stopped_together(lanes, kWarp)) return false;
    if (lanes->stop != Stop::kShuffle) return true;
    for (int i = 0; i < kWarp; ++i) lanes[i].received = lanes[i ^ lanes[i].lane_mask].offered;
  }
}

bool run_block(int threads) {
  std::vector<int> warps(threads / kWarp);
  std::iota(warps.begin(), warps.end(), 0);
  do {
    std::shuffle(warps.begin(), warps.end(), generator);
    if (!std::all_of(warps.begin(), warps.end(), run_warp)) return false;
    if (!stopped_together(fibres, threads)) return false;
  } while (fibres->stop != Stop::kEnd);
  return true;
}

}  // namespace

void __syncthreads() { pause_at(Stop::kBarrier); }

uint64_t exchange_in_warp(uint64_t bits, int lane_mask) {
  Fibre& own = fibres[threadIdx.x];
  own.offered = bits;
  own.lane_mask = lane_mask;
  pause_at(Stop::kShuffle);
  return own.received;
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  const unsigned threads = config.blockDim.x, shared_bytes = config.dynamicSmemBytes;
  if (config.gridDim.x == 0 || config.gridDim.x > INT32_MAX || threads > kMostThreads ||
      threads % kWarp || config.dynamicSmemBytes > sizeof(shared_memory)) {
    return "invalid configuration argument";
  }
  for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
    if (!fibres[threadIdx.x].stack) start(fibres[threadIdx.x]);
  }
  thread_body = &thread;
  gridDim = config.gridDim;
  ASAN_POISON_MEMORY_REGION(shared_memory, sizeof(shared_memory));
  ASAN_UNPOISON_MEMORY_REGION(shared_memory, shared_bytes);
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    std::memset(shared_memory, 0xff, shared_bytes);
    if (run_block(threads)) continue;
    for (Fibre& fibre : fibres) fibre.stack.reset();
    return "a block's threads did not all reach the same barrier or shuffle";
  }
  return cudaSuccess;
}
