// Runs the CPU kernels with no torch, so that they can be built for a processor that is not here.
//
//   driver OPERATOR DTYPE RESIDUAL_OR_MASKED DROPOUT_P SIZES...
//
// It reads a step's tensors from standard input and writes its results, in the order of `Case`.
#include <cstdio>
#include <cstdlib>
#include <string>

#define CROSSKERN_ISA baseline
#include "cpu/kernels.h"

namespace crosskern::cpu {

int64_t thread_count() { return 3; }

void parallel_for(int64_t count, void (*task)(int64_t, int64_t, void*), void* context) {
  task(0, count, context);
}

std::shared_ptr<void> host_memory(int64_t count, int64_t item_bytes) {
  if (count == 0) return nullptr;
  void* data = std::aligned_alloc(64, round_up(count * item_bytes, 64));
  return {std::memset(data, 0xff, count * item_bytes), std::free};
}

}  // namespace crosskern::cpu

using namespace crosskern;

namespace {

const Kernels& run = cpu::baseline::kKernels;
std::vector<std::shared_ptr<void>> arrays;
std::vector<std::pair<void*, int64_t>> results;
int64_t stored_bytes, wide_bytes;

void* array(int64_t count, int64_t bytes) {
  return arrays.emplace_back(cpu::host_memory(count, bytes)).get();
}

void* input(int64_t count, int64_t bytes = stored_bytes) {
  void* data = array(count, bytes);
  if (std::fread(data, bytes, count, stdin) != size_t(count)) std::abort();
  return data;
}

void* result(int64_t count) {
  return results.emplace_back(array(count, stored_bytes), count).first;
}

void cross(DType dtype, int64_t B, int64_t D, bool residual) {
  const CrossInputs in{dtype, B, D, {input(B * D), D}, {input(B * D), D}, input(D), residual};
  run.cross_forward({in, input(D), result(B * D)});
  run.cross_backward({in, {input(B * D), D}, result(B * D), result(B * D), result(D), result(D)});
}

void cross_net(DType dtype, int64_t B, int64_t D, int64_t L) {
  const CrossNetInputs in{dtype, B, D, L, {input(B * D), D}, input(L * D), input(L * D)};
  void* dots = array(L * B, wide_bytes);
  run.cross_net_forward({in, result(B * D), dots});
  run.cross_net_backward(
      {in, {input(B * D), D}, dots, result(B * D), result(L * D), result(L * D)});
}

FmInputs fields(DType dtype, int64_t B, int64_t F, int64_t K, bool masked) {
  const auto* mask = static_cast<uint8_t*>(masked ? input(B * F, 1) : nullptr);
  return {dtype, B, F, K, {input(B * F * K), F * K, K, mask}};
}

void fm_pool(const FmInputs& in) {
  const int64_t B = in.rows, K = in.width;
  run.fm_pool_forward({in, result(B * K)});
  run.fm_pool_backward({in, {input(B * K), K}, result(B * in.fields * K)});
}

void afm_pool(const FmInputs& e, int64_t T, double dropout_p) {
  const int64_t B = e.rows, K = e.width, pairs = B * pair_count(e.fields);
  AfmInputs in{e, T, input(T * K), input(T), input(T), nullptr, dropout_p};
  const Rows grad{input(B * K), K};
  if (dropout_p > 0) in.seed = static_cast<int64_t*>(input(1, 8));
  void* attention = array(pairs, wide_bytes);
  auto* bits = static_cast<uint16_t*>(array(bit_planes(T) * pairs, 2));
  run.afm_pool_forward({in, result(B * K), attention, bits});
  run.afm_pool_backward({in, grad, attention, nullptr, bits, result(B * e.fields * K),
                         result(T * K), result(T), result(T)});
}

}  // namespace

int main(int count, char** words) {
  const std::string name = words[1];
  const DType dtype{std::atoi(words[2])};
  const bool flag = std::atoi(words[3]);
  int64_t n[4] = {};
  for (int i = 5; i < count; ++i) n[i - 5] = std::atoll(words[i]);
  wide_bytes = dtype == DType::kFloat64 ? 8 : 4;
  stored_bytes = dtype == DType::kBFloat16 || dtype == DType::kFloat16 ? 2 : wide_bytes;

  if (name == "cross") cross(dtype, n[0], n[1], flag);
  if (name == "cross_net") cross_net(dtype, n[0], n[1], n[2]);
  if (name == "fm_pool") fm_pool(fields(dtype, n[0], n[1], n[2], flag));
  if (name == "afm_pool")
    afm_pool(fields(dtype, n[0], n[1], n[2], flag), n[3], std::atof(words[4]));
  for (const auto& [data, size] : results) std::fwrite(data, stored_bytes, size, stdout);
}
