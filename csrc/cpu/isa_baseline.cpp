// What every CPU of the architecture has: SSE2 on x86-64, NEON on Arm.
#define CROSSKERN_ISA baseline
#define CROSSKERN_VECTOR_BYTES 16
#include "kernels.h"
