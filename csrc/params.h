// What a back end implements: a forward and a backward kernel per operator, each taking one struct
// of pointers, sizes and strides. Nothing here knows torch.
//
// B rows, D width, L layers, F fields, P pairs, K embedding size, T attention size.
// Strides count elements, and the last axis is always dense. Outputs and weights are contiguous.
// A null output is one that the caller does not want. "Wide" data is float64 for float64 inputs
// and float32 for the rest.
#pragma once

#include <cstdint>

namespace crosskern {

enum class DType { kFloat32, kFloat64, kBFloat16, kFloat16 };

struct Rows {
  const void* data;
  int64_t stride;
};

struct Fields {
  const void* data;
  int64_t row_stride, field_stride;
  const uint8_t* mask;  // (B, F), or null when every field is present
};

struct CrossInputs {
  DType dtype;
  int64_t rows, width;
  Rows x0, x;
  const void* weight;
  bool residual;
};

struct CrossForward : CrossInputs {
  const void* bias;
  void* out;
};

struct CrossBackward : CrossInputs {
  Rows grad;
  void *grad_x0, *grad_x;
  void *grad_weight, *grad_bias;  // both or neither
};

struct CrossNetInputs {
  DType dtype;
  int64_t rows, width, layers;
  Rows x0;
  const void *weight, *bias;
};

struct CrossNetForward : CrossNetInputs {
  void* out;
  void* dots;  // (L, B), wide: x0 . weight[l]
};

struct CrossNetBackward : CrossNetInputs {
  Rows grad;
  const void* dots;
  void* grad_x0;
  void *grad_weight, *grad_bias;  // both or neither
};

struct FmInputs {
  DType dtype;
  int64_t rows, fields, width;
  Fields embeddings;
};

struct FmForward : FmInputs {
  void* out;
};

struct FmBackward : FmInputs {
  Rows grad;
  void* grad_embeddings;
};

struct AfmInputs : FmInputs {
  int64_t units;
  const void *weight, *bias, *score;  // bias may be null
  const int64_t* seed;                // null without dropout
  double dropout_p;
};

struct AfmForward : AfmInputs {
  void* out;
  void* attention;      // (B, P), wide
  uint16_t* relu_bits;  // (bit_planes(T), B, P): bit t % 16 of plane t / 16 says that unit t is on
};

struct AfmBackward : AfmInputs {
  Rows grad;
  const void *attention, *grad_attention;  // (B, P), wide; the second may be null
  const uint16_t* relu_bits;
  void* grad_embeddings;
  void *grad_weight, *grad_bias, *grad_score;  // all or none
};

// Matrices whose rows are not dense, to be copied into contiguous ones.
struct DenseCopy {
  DType dtype;
  int64_t count, rows, width;
  const void* source;
  int64_t matrix_stride, row_stride, column_stride;
  void* out;
};

struct Kernels {
  void (*cross_forward)(const CrossForward&);
  void (*cross_backward)(const CrossBackward&);
  void (*cross_net_forward)(const CrossNetForward&);
  void (*cross_net_backward)(const CrossNetBackward&);
  void (*afm_pool_forward)(const AfmForward&);
  void (*afm_pool_backward)(const AfmBackward&);
  void (*fm_pool_forward)(const FmForward&);
  void (*fm_pool_backward)(const FmBackward&);

  // These may be null. The second takes dense columns, and the strides between them.
  void (*dense_copy)(const DenseCopy&);
  void (*cross_forward_by_columns)(const CrossForward&);
};

// Defined by the back end that the operators are linked with.
const Kernels& kernels();

}  // namespace crosskern
