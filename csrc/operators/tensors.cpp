#include "tensors.h"

#include <algorithm>
#include <memory>
#include <string>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace crosskern {
namespace {

template <class Sizes>
std::string describe(const Sizes& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + ")";
}

ScalarType dtype_of(const char* name, const Tensor& tensor) {
  require(tensor.defined(), name, " must be a tensor, but is None");
  return tensor.scalar_type();
}

DType kernel_dtype(const char* name, ScalarType dtype) {
  if (dtype == ScalarType::Double) return DType::kFloat64;
  if (dtype == ScalarType::BFloat16) return DType::kBFloat16;
  if (dtype == ScalarType::Half) return DType::kFloat16;
  require(dtype == ScalarType::Float, name,
          " must be float32, float64, bfloat16 or float16, but is ", dtype);
  return DType::kFloat32;
}

std::pair<int32_t, int32_t> device_of(const Tensor& tensor) {
  int32_t type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  return {type, tensor.get_device_index()};
}

bool last_axis_is_dense(const Tensor& tensor) {
  return tensor.stride(-1) == 1 || tensor.size(-1) == 1;
}

// glibc maps every block of 32 MiB or more afresh, and faulting it in by small pages takes several
// times as long as the kernel that fills it.
void advise_huge_pages([[maybe_unused]] AtenTensorHandle tensor, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr size_t kHugePage = 2 << 20;
  void* data;
  if (bytes < 16 * kHugePage || aoti_torch_get_data_ptr(tensor, &data)) return;
  std::align(kHugePage, kHugePage, data, bytes);
  madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

// Contiguous, and owned by the caller.
AtenTensorHandle allocate(Shape shape, int32_t dtype, int32_t device_type, int32_t device_index) {
  int64_t strides[3], stride = 1;
  bool overflows = false;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = std::max<int64_t>(stride, 1);
    overflows |= __builtin_mul_overflow(stride, shape.begin()[axis], &stride);
  }
  AtenTensorHandle handle = nullptr;
  if (overflows || aoti_torch_empty_strided(shape.size(), shape.begin(), strides, dtype,
                                            device_type, device_index, &handle)) {
    require(false, "not enough memory for an array of shape ", describe(shape));
  }
  if (device_type == aoti_torch_device_type_cpu()) {
    advise_huge_pages(handle, stride * aoti_torch_dtype_element_size(dtype));
  }
  return handle;
}

}  // namespace

std::shared_ptr<void> allocate_bytes(int64_t count, int64_t item_bytes, int32_t device_type,
                                     int32_t device_index) {
  const Tensor owner(
      allocate({count, item_bytes}, aoti_torch_dtype_uint8(), device_type, device_index));
  return {owner.mutable_data_ptr(), [owner](void*) {}};
}

int64_t size_of(const char* name, const Tensor& tensor, int64_t dimensions, int64_t axis) {
  dtype_of(name, tensor);
  require(tensor.dim() == dimensions, name, " must have ", dimensions, " dimensions, but has ",
          tensor.dim());
  return tensor.size(axis);
}

void* output_pointer(const Tensor& tensor) {
  return tensor.defined() ? tensor.mutable_data_ptr() : nullptr;
}

Call::Call(const char* name, const Tensor& first)
    : stored_(dtype_of(name, first)), dtype_(kernel_dtype(name, stored_)) {
  std::tie(device_type_, device_index_) = device_of(first);
  if (device_type_ != aoti_torch_device_type_cpu()) current_device_.emplace(device_index_);
}

void Call::check(const char* name, const Tensor& tensor, Shape shape, ScalarType dtype) const {
  const ScalarType found = dtype_of(name, tensor);
  require(found == dtype, name, " must have dtype ", dtype, ", but has ", found);
  require(device_of(tensor) == std::pair(device_type_, device_index_), name,
          " must be on the device of the first argument");
  const auto sizes = tensor.sizes();
  if (!std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end())) {
    require(false, name, " must have shape ", describe(shape), ", but has ", describe(sizes));
  }
  if (tensor.numel() == 0) return;

  // A storage can shrink under its tensor: sharded training frees parameters that way.
  int64_t bytes, last = tensor.storage_offset();
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  const auto strides = tensor.strides();
  for (size_t axis = 0; axis < sizes.size(); ++axis) last += (sizes[axis] - 1) * strides[axis];
  require(last < bytes / int64_t(tensor.element_size()), name,
          "'s storage has been freed or shrunk");
}

const Tensor& Call::contiguous(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : copies_.emplace_back(torch::stable::contiguous(tensor));
}

const Tensor& Call::with_dense_rows(const Tensor& tensor) {
  if (last_axis_is_dense(tensor)) return tensor;
  if (tensor.numel() == 0 || !kernels().dense_copy) return contiguous(tensor);
  const int64_t rows = tensor.size(-2), width = tensor.size(-1);
  const int64_t count = tensor.numel() / (rows * width);
  const Tensor& copy = copies_.emplace_back(tensor.dim() == 2 ? output({rows, width})
                                                              : output({count, rows, width}));
  kernels().dense_copy({dtype_, count, rows, width, tensor.const_data_ptr(), tensor.stride(0),
                        tensor.stride(-2), tensor.stride(-1), copy.mutable_data_ptr()});
  return copy;
}

const void* Call::dense(const char* name, const Tensor& tensor, Shape shape, ScalarType dtype) {
  check(name, tensor, shape, dtype);
  return contiguous(tensor).const_data_ptr();
}

Rows Call::rows(const char* name, const Tensor& tensor, int64_t rows, int64_t width) {
  check(name, tensor, {rows, width}, stored_);
  if (rows > 1 && tensor.stride(0) == 0 && !last_axis_is_dense(tensor)) {
    // The gradient of a sum or a mean: one row serves for all.
    return {contiguous(torch::stable::select(tensor, 0, 0)).const_data_ptr(), 0};
  }
  const Tensor& readable = with_dense_rows(tensor);
  return {readable.const_data_ptr(), readable.stride(0)};
}

Rows Call::columns(const char* name, const Tensor& transposed, int64_t rows, int64_t width) {
  check(name, transposed, {rows, width}, stored_);
  return {transposed.const_data_ptr(), transposed.stride(1)};
}

FmInputs Call::fields(const Tensor& embeddings, const std::optional<Tensor>& mask,
                      bool columns_may_be_rows) {
  const int64_t rows = size_of("embeddings", embeddings, 3, 0);
  const int64_t fields = embeddings.size(1), width = embeddings.size(2);
  check("embeddings", embeddings, {rows, fields, width}, stored_);
  const void* present = mask ? dense("mask", *mask, {rows, fields}, ScalarType::Bool) : nullptr;
  if (columns_may_be_rows && !mask && embeddings.stride(1) == 1 &&
      embeddings.stride(0) == width * embeddings.stride(2)) {
    return {
        dtype_, rows * width, fields, 1, {embeddings.const_data_ptr(), embeddings.stride(2), 1}};
  }
  const Tensor& e = with_dense_rows(embeddings);
  return {dtype_,
          rows,
          fields,
          width,
          {e.const_data_ptr(), e.stride(0), e.stride(1), static_cast<const uint8_t*>(present)}};
}

Tensor Call::output(Shape shape, bool wanted, ScalarType dtype) const {
  if (!wanted) return Tensor();
  const auto code = torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype));
  return Tensor(allocate(shape, code, device_type_, device_index_));
}

}  // namespace crosskern
