// Everything that the kernels share with the rest of the program. An isa_*.cpp includes this before
// it widens the compiler's target, so that no wide instruction lands in an inline function which
// the linker might pick for a CPU that lacks it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../maths.h"
#include "../params.h"
#include "runtime.h"

#define CROSSKERN_PRAGMA(text) _Pragma(#text)

#if defined(__clang__)
#define CROSSKERN_BEGIN_TARGET(features) \
  CROSSKERN_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define CROSSKERN_END_TARGET CROSSKERN_PRAGMA(clang attribute pop)
#define UNROLL CROSSKERN_PRAGMA(unroll)
#else
#define CROSSKERN_BEGIN_TARGET(features) \
  CROSSKERN_PRAGMA(GCC push_options) CROSSKERN_PRAGMA(GCC target(features))
#define CROSSKERN_END_TARGET CROSSKERN_PRAGMA(GCC pop_options)
#define UNROLL CROSSKERN_PRAGMA(GCC unroll 32)
#endif

// Arrays of vectors stay in registers only if all that touches them is inlined and unrolled.
#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
// Gives a hot loop the register file to itself.
#define NOINLINE __attribute__((noinline))

namespace crosskern::cpu {

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

}  // namespace crosskern::cpu
