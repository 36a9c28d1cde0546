// All that the CPU kernels need from torch: its threads and its allocator.
#pragma once

#include <cstdint>

namespace crosskern::cpu {

int64_t thread_count();

// Calls task(begin, end, context) over [0, count), on torch's threads.
void parallel_for(int64_t count, void (*task)(int64_t, int64_t, void*), void* context);

// Uninitialised and 64-byte aligned. It comes from torch, so torch's profiler counts it.
class Memory {
 public:
  Memory(int64_t count, int64_t item_bytes);
  Memory(Memory&& other) noexcept : owner_(other.owner_), data_(other.data_) {
    other.owner_ = nullptr;
  }
  ~Memory();

  void* data() const { return data_; }

 private:
  void* owner_ = nullptr;
  void* data_ = nullptr;
};

}  // namespace crosskern::cpu
