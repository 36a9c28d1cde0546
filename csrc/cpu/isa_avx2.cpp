#if defined(__x86_64__)
#include "prelude.h"

#define CROSSKERN_ISA avx2
#define CROSSKERN_VECTOR_BYTES 32
#define CROSSKERN_AVX2
CROSSKERN_BEGIN_TARGET("avx2,fma,f16c,bmi,bmi2")
#include "kernels.h"
CROSSKERN_END_TARGET
#endif
