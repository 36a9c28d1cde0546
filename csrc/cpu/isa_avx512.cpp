#if defined(__x86_64__)
#include "prelude.h"

#define CROSSKERN_ISA avx512
#define CROSSKERN_VECTOR_BYTES 64
#define CROSSKERN_AVX512
CROSSKERN_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c,bmi,bmi2")
#include "kernels.h"
CROSSKERN_END_TARGET
#endif
