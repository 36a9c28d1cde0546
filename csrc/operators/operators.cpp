// The operators: each checks its tensors, allocates its outputs and calls a kernel of params.h.
// Their schemas are in crosskern/_operators.py, since a back end in Python needs them too.
#include "operators.h"

#include "../maths.h"

namespace crosskern {
namespace {

using MaybeTensor = std::optional<Tensor>;

// With no row or no pair there is nothing to launch, and every result is zero.
template <class... Outputs>
bool zeroed_if(bool trivial, Outputs&... outputs) {
  if (trivial) ((outputs.defined() ? torch::stable::zero_(outputs) : outputs), ...);
  return trivial;
}

bool is_transposed(const Tensor& matrix) {
  return matrix.defined() && matrix.dim() == 2 && matrix.stride(0) == 1 && matrix.stride(1) > 1;
}

CrossInputs cross_inputs(Call& call, const Tensor& x0, const Tensor& x, const Tensor& weight,
                         bool residual, bool by_columns = false) {
  const int64_t rows = size_of("x0", x0, 2, 0), width = x0.size(1);
  const auto read = by_columns ? &Call::columns : &Call::rows;
  return {call.dtype(),
          rows,
          width,
          (call.*read)("x0", x0, rows, width),
          (call.*read)("x", x, rows, width),
          call.dense("weight", weight, {width}),
          residual};
}

Tensor cross_forward(const Tensor& x0, const Tensor& x, const Tensor& weight, const Tensor& bias,
                     bool residual) {
  Call call("x0", x0);
  const bool by_columns =
      kernels().cross_forward_by_columns && is_transposed(x0) && is_transposed(x);
  const CrossInputs in = cross_inputs(call, x0, x, weight, residual, by_columns);
  const void* bias_data = call.dense("bias", bias, {in.width});
  Tensor out = call.output({in.rows, in.width});
  const auto kernel = by_columns ? kernels().cross_forward_by_columns : kernels().cross_forward;
  if (out.numel() > 0) kernel({in, bias_data, output_pointer(out)});
  return out;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> cross_backward(const Tensor& grad, const Tensor& x0,
                                                          const Tensor& x, const Tensor& weight,
                                                          bool residual, bool for_x0, bool for_x,
                                                          bool for_weights) {
  Call call("x0", x0);
  const CrossInputs in = cross_inputs(call, x0, x, weight, residual);
  const Rows grad_rows = call.rows("grad", grad, in.rows, in.width);
  Tensor grad_x0 = call.output({in.rows, in.width}, for_x0);
  Tensor grad_x = call.output({in.rows, in.width}, for_x);
  Tensor grad_weight = call.output({in.width}, for_weights);
  Tensor grad_bias = call.output({in.width}, for_weights);
  if (!zeroed_if(x0.numel() == 0, grad_weight, grad_bias)) {
    kernels().cross_backward({in, grad_rows, output_pointer(grad_x0), output_pointer(grad_x),
                              output_pointer(grad_weight), output_pointer(grad_bias)});
  }
  return {grad_x0, grad_x, grad_weight, grad_bias};
}

CrossNetInputs cross_net_inputs(Call& call, const Tensor& x0, const Tensor& weight,
                                const Tensor& bias) {
  const int64_t rows = size_of("x0", x0, 2, 0), width = x0.size(1);
  const int64_t layers = size_of("weight", weight, 2, 0);
  return {call.dtype(),
          rows,
          width,
          layers,
          call.rows("x0", x0, rows, width),
          call.dense("weight", weight, {layers, width}),
          call.dense("bias", bias, {layers, width})};
}

std::tuple<Tensor, Tensor> cross_net_forward(const Tensor& x0, const Tensor& weight,
                                             const Tensor& bias, bool save) {
  Call call("x0", x0);
  const CrossNetInputs in = cross_net_inputs(call, x0, weight, bias);
  Tensor out = call.output({in.rows, in.width});
  Tensor dots = call.output({in.layers, in.rows}, save, call.wide());
  if (!zeroed_if(out.numel() == 0, dots)) {
    kernels().cross_net_forward({in, output_pointer(out), output_pointer(dots)});
  }
  return {out, dots};
}

std::tuple<Tensor, Tensor, Tensor> cross_net_backward(const Tensor& grad, const Tensor& x0,
                                                      const Tensor& weight, const Tensor& bias,
                                                      const Tensor& dots, bool for_x0,
                                                      bool for_weights) {
  Call call("x0", x0);
  const CrossNetInputs in = cross_net_inputs(call, x0, weight, bias);
  const Rows grad_rows = call.rows("grad", grad, in.rows, in.width);
  const void* dots_data = call.dense("dots", dots, {in.layers, in.rows}, call.wide());
  Tensor grad_x0 = call.output({in.rows, in.width}, for_x0);
  Tensor grad_weight = call.output({in.layers, in.width}, for_weights);
  Tensor grad_bias = call.output({in.layers, in.width}, for_weights);
  if (!zeroed_if(x0.numel() == 0, grad_weight, grad_bias)) {
    kernels().cross_net_backward({in, grad_rows, dots_data, output_pointer(grad_x0),
                                  output_pointer(grad_weight), output_pointer(grad_bias)});
  }
  return {grad_x0, grad_weight, grad_bias};
}

bool has_no_pair(const FmInputs& in) { return in.rows == 0 || in.fields < 2; }

Tensor fm_pool_forward(const Tensor& embeddings, const MaybeTensor& mask) {
  Call call("embeddings", embeddings);
  const FmInputs in = call.fields(embeddings, mask, /*columns_may_be_rows=*/true);
  Tensor out = call.output({embeddings.size(0), embeddings.size(2)});
  if (!zeroed_if(has_no_pair(in) || in.width == 0, out)) {
    kernels().fm_pool_forward({in, output_pointer(out)});
  }
  return out;
}

Tensor fm_pool_backward(const Tensor& grad, const Tensor& embeddings, const MaybeTensor& mask) {
  Call call("embeddings", embeddings);
  const FmInputs in = call.fields(embeddings, mask);
  const Rows grad_rows = call.rows("grad", grad, in.rows, in.width);
  Tensor grad_embeddings = call.output({in.rows, in.fields, in.width});
  if (!zeroed_if(has_no_pair(in) || in.width == 0, grad_embeddings)) {
    kernels().fm_pool_backward({in, grad_rows, output_pointer(grad_embeddings)});
  }
  return grad_embeddings;
}

AfmInputs afm_inputs(Call& call, const Tensor& embeddings, const Tensor& weight,
                     const MaybeTensor& bias, const Tensor& score, const MaybeTensor& mask,
                     const MaybeTensor& seed, double dropout_p) {
  constexpr int64_t kMostFields = 1 << 16;
  const FmInputs in = call.fields(embeddings, mask);
  const int64_t units = size_of("weight", weight, 2, 0);
  require(in.fields <= kMostFields, "embeddings must have at most ", kMostFields,
          " fields, but has ", in.fields);
  require(dropout_p >= 0 && dropout_p <= 1, "dropout_p must be in [0, 1], but is ", dropout_p);
  require(seed || dropout_p == 0, "seed must be given when dropout_p is not 0");
  return {
      in,
      units,
      call.dense("weight", weight, {units, in.width}),
      bias ? call.dense("bias", *bias, {units}) : nullptr,
      call.dense("score", score, {units}),
      static_cast<const int64_t*>(seed ? call.dense("seed", *seed, {}, ScalarType::Long) : nullptr),
      dropout_p};
}

std::tuple<Tensor, Tensor, Tensor> afm_pool_forward(const Tensor& embeddings, const Tensor& weight,
                                                    const MaybeTensor& bias, const Tensor& score,
                                                    const MaybeTensor& mask,
                                                    const MaybeTensor& seed, double dropout_p,
                                                    bool return_attention, bool save) {
  Call call("embeddings", embeddings);
  const AfmInputs in = afm_inputs(call, embeddings, weight, bias, score, mask, seed, dropout_p);
  const int64_t pairs = pair_count(in.fields);
  Tensor out = call.output({in.rows, in.width});
  Tensor attention = call.output({in.rows, pairs}, return_attention || save, call.wide());
  Tensor relu_bits = call.output({bit_planes(in.units), in.rows, pairs}, save, ScalarType::Short);
  if (!zeroed_if(has_no_pair(in), out)) {
    kernels().afm_pool_forward({in, output_pointer(out), output_pointer(attention),
                                static_cast<uint16_t*>(output_pointer(relu_bits))});
  }
  return {out, attention, relu_bits};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> afm_pool_backward(
    const Tensor& grad, const MaybeTensor& grad_attention, const Tensor& embeddings,
    const Tensor& weight, const MaybeTensor& bias, const Tensor& score, const MaybeTensor& mask,
    const MaybeTensor& seed, double dropout_p, const Tensor& attention, const Tensor& relu_bits,
    bool for_embeddings, bool for_weights) {
  Call call("embeddings", embeddings);
  const AfmInputs in = afm_inputs(call, embeddings, weight, bias, score, mask, seed, dropout_p);
  const int64_t pairs = pair_count(in.fields);
  AfmBackward p{in};
  p.grad = call.rows("grad", grad, in.rows, in.width);
  p.attention = call.dense("attention", attention, {in.rows, pairs}, call.wide());
  if (grad_attention) {
    p.grad_attention = call.dense("grad_attention", *grad_attention, {in.rows, pairs}, call.wide());
  }
  p.relu_bits = static_cast<const uint16_t*>(call.dense(
      "relu_bits", relu_bits, {bit_planes(in.units), in.rows, pairs}, ScalarType::Short));

  Tensor grad_embeddings = call.output({in.rows, in.fields, in.width}, for_embeddings);
  Tensor grad_weight = call.output({in.units, in.width}, for_weights);
  Tensor grad_bias = call.output({in.units}, for_weights);
  Tensor grad_score = call.output({in.units}, for_weights);
  // With K = 0 a row's pairs all score the same, whatever the weights.
  if (!zeroed_if(has_no_pair(in) || in.width == 0, grad_embeddings, grad_weight, grad_bias,
                 grad_score)) {
    p.grad_embeddings = output_pointer(grad_embeddings);
    p.grad_weight = output_pointer(grad_weight);
    p.grad_bias = output_pointer(grad_bias);
    p.grad_score = output_pointer(grad_score);
    kernels().afm_pool_backward(p);
  }
  return {grad_embeddings, grad_weight, grad_bias, grad_score};
}

}  // namespace

void register_operators(torch::stable::detail::StableLibrary& library) {
  library.impl("cross_forward", TORCH_BOX(&cross_forward));
  library.impl("cross_backward", TORCH_BOX(&cross_backward));
  library.impl("cross_net_forward", TORCH_BOX(&cross_net_forward));
  library.impl("cross_net_backward", TORCH_BOX(&cross_net_backward));
  library.impl("afm_pool_forward", TORCH_BOX(&afm_pool_forward));
  library.impl("afm_pool_backward", TORCH_BOX(&afm_pool_backward));
  library.impl("fm_pool_forward", TORCH_BOX(&fm_pool_forward));
  library.impl("fm_pool_backward", TORCH_BOX(&fm_pool_backward));
}

}  // namespace crosskern
