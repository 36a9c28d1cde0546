// All that the CUDA kernels need from torch. The operator has made its tensors' device current.
#pragma once

#include <cstdint>
#include <memory>

namespace crosskern::cuda {

void* current_stream();

// Uninitialised, from torch's allocator. That is ordered by stream, so the memory may be let go as
// soon as the kernels that use it have been launched.
std::shared_ptr<void> device_memory(int64_t count, int64_t item_bytes);

}  // namespace crosskern::cuda
