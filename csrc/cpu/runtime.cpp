#include "runtime.h"

#include <new>

#include "../operators/operators.h"

namespace crosskern::cpu {

constexpr int64_t kSmallBytes = 16 << 10;
constexpr std::align_val_t kAlignment{64};

int64_t thread_count() { return torch::stable::get_num_threads(); }

void parallel_for(int64_t count, void (*task)(int64_t, int64_t, void*), void* context) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, 1, task, context));
}

std::shared_ptr<void> host_memory(int64_t count, int64_t item_bytes) {
  if (count == 0) return nullptr;
  if (count > kSmallBytes / item_bytes) {
    return allocate_bytes(count, item_bytes, aoti_torch_device_type_cpu(), 0);
  }
  return {operator new(count * item_bytes, kAlignment),
          [](void* data) { operator delete(data, kAlignment); }};
}

STABLE_TORCH_LIBRARY_IMPL(crosskern, CPU, library) { register_operators(library); }

}  // namespace crosskern::cpu
