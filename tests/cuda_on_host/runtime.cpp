// csrc/cuda/runtime.cpp, for CPU tensors.
#include "cuda/runtime.h"

#include "operators/operators.h"

namespace crosskern::cuda {

void* current_stream() { return nullptr; }

std::shared_ptr<void> device_memory(int64_t count, int64_t item_bytes) {
  return allocate_bytes(count, item_bytes, aoti_torch_device_type_cpu(), 0);
}

STABLE_TORCH_LIBRARY_IMPL(crosskern_cuda, CPU, library) { register_operators(library); }

}  // namespace crosskern::cuda
