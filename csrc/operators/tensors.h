// From torch tensors to the pointers of params.h. crosskern.functional has checked its arguments
// already; these checks keep a direct call of an operator from reading out of bounds.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <initializer_list>
#include <memory>
#include <optional>
#include <vector>

#include "../params.h"

namespace crosskern {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Shape = std::initializer_list<int64_t>;

// Uninitialised memory from torch's allocator. The device's type is torch's C code.
std::shared_ptr<void> allocate_bytes(int64_t count, int64_t item_bytes, int32_t device_type,
                                     int32_t device_index);

// The size of an axis, once the tensor is known to have `dimensions` of them.
int64_t size_of(const char* name, const Tensor& tensor, int64_t dimensions, int64_t axis);

// Null for an output that is not wanted.
void* output_pointer(const Tensor& tensor);

// One operator call. Its first tensor sets the dtype and the device, which it makes current. It
// keeps alive the copies that it makes of inputs whose layout the kernels cannot read.
class Call {
 public:
  Call(const char* name, const Tensor& first);

  DType dtype() const { return dtype_; }
  ScalarType stored() const { return stored_; }
  ScalarType wide() const { return dtype_ == DType::kFloat64 ? stored_ : ScalarType::Float; }

  // Each checks a tensor's shape, dtype and device, and returns its data.
  const void* dense(const char* name, const Tensor& tensor, Shape shape, ScalarType dtype);
  const void* dense(const char* name, const Tensor& tensor, Shape shape) {
    return dense(name, tensor, shape, stored_);
  }
  Rows rows(const char* name, const Tensor& tensor, int64_t rows, int64_t width);
  Rows columns(const char* name, const Tensor& transposed, int64_t rows, int64_t width);
  // With `columns_may_be_rows`, the transpose of a (B, K, F) tensor is read in place, as (B K, F,
  // 1).
  FmInputs fields(const Tensor& embeddings, const std::optional<Tensor>& mask,
                  bool columns_may_be_rows = false);

  // An output that is not wanted is undefined, which Python sees as None.
  Tensor output(Shape shape, bool wanted, ScalarType dtype) const;
  Tensor output(Shape shape, bool wanted = true) const { return output(shape, wanted, stored_); }

 private:
  void check(const char* name, const Tensor& tensor, Shape shape, ScalarType dtype) const;
  const Tensor& contiguous(const Tensor& tensor);
  const Tensor& with_dense_rows(const Tensor& tensor);

  ScalarType stored_;
  DType dtype_;
  int32_t device_type_, device_index_;
  std::optional<torch::stable::accelerator::DeviceGuard> current_device_;
  std::vector<Tensor> copies_;
};

template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (condition) return;
  std::ostringstream text;
  ((text << "crosskern: ") << ... << message);
  throw std::runtime_error(text.str());
}

}  // namespace crosskern
