// All that the CPU kernels need from torch: its threads and its allocator.
#pragma once

#include <cstdint>
#include <memory>

namespace crosskern::cpu {

int64_t thread_count();

// Calls task(begin, end, context) over [0, count), on torch's threads.
void parallel_for(int64_t count, void (*task)(int64_t, int64_t, void*), void* context);

// Uninitialised and 64-byte aligned. Above 16 KiB it comes from torch, whose profiler then counts
// it; a tensor for less would show in the cost of a small call.
std::shared_ptr<void> host_memory(int64_t count, int64_t item_bytes);

}  // namespace crosskern::cpu
