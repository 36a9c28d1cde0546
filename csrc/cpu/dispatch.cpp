// Chooses the instruction set at run time.
#include <atomic>

#include "prelude.h"

namespace crosskern {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// Those that this CPU can run, fastest first.
std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Older compilers cannot ask for F16C; every CPU with these three has it.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx2 && avx512) found.push_back({"avx512", &cpu::avx512::kKernels});
  if (avx2) found.push_back({"avx2", &cpu::avx2::kKernels});
  found.push_back({"sse2", &cpu::baseline::kKernels});
#elif defined(__aarch64__)
  found.push_back({"neon", &cpu::baseline::kKernels});
#else
  found.push_back({"generic", &cpu::baseline::kKernels});
#endif
  return found;
}

const std::vector<InstructionSet> available = detect();
std::atomic<size_t> selected{0};

}  // namespace

const Kernels& kernels() { return *available[selected].kernels; }

// For crosskern/backends/cpp.py.
#pragma GCC visibility push(default)
extern "C" {

const char* crosskern_instruction_set_name(size_t index) {
  return index < available.size() ? available[index].name : nullptr;
}

size_t crosskern_selected_instruction_set() { return selected; }

void crosskern_select_instruction_set(size_t index) {
  if (index < available.size()) selected = index;
}
}
#pragma GCC visibility pop

}  // namespace crosskern
