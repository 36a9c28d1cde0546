#include "runtime.h"

#include <new>

#include "../operators/tensors.h"

namespace crosskern::cpu {

constexpr int64_t kSmallBytes = 16 << 10;
constexpr std::align_val_t kAlignment{64};

int64_t thread_count() { return torch::stable::get_num_threads(); }

void parallel_for(int64_t count, void (*task)(int64_t, int64_t, void*), void* context) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, 1, task, context));
}

Memory::Memory(int64_t count, int64_t item_bytes) {
  if (count == 0) return;
  if (count <= kSmallBytes / item_bytes) {
    data_ = operator new(count * item_bytes, kAlignment);
    return;
  }
  const AtenTensorHandle handle =
      allocate({count, item_bytes}, aoti_torch_dtype_uint8(), aoti_torch_device_type_cpu(), 0);
  owner_ = handle;
  aoti_torch_get_data_ptr(handle, &data_);
}

Memory::~Memory() {
  if (owner_) aoti_torch_delete_tensor_object(static_cast<AtenTensorHandle>(owner_));
  else operator delete(data_, kAlignment);
}

}  // namespace crosskern::cpu
