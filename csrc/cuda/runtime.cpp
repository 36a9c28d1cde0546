#include "runtime.h"

#include "../operators/operators.h"

// Torch's header declares this only for builds against a CUDA torch, which ours need not be.
extern "C" AOTITorchError aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);

namespace crosskern::cuda {

using torch::stable::accelerator::getCurrentDeviceIndex;

void* current_stream() {
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(getCurrentDeviceIndex(), &stream));
  return stream;
}

std::shared_ptr<void> device_memory(int64_t count, int64_t item_bytes) {
  return allocate_bytes(count, item_bytes, aoti_torch_device_type_cuda(), getCurrentDeviceIndex());
}

STABLE_TORCH_LIBRARY_IMPL(crosskern_cuda, CUDA, library) { register_operators(library); }

}  // namespace crosskern::cuda
