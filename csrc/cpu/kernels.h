// The kernel table of one instruction set. Each isa_*.cpp compiles this in a namespace of its own.
#pragma once

#include "afm_pool_backward.h"
#include "afm_pool_forward.h"
#include "cross.h"
#include "cross_by_columns.h"
#include "cross_net.h"
#include "dense_copy.h"
#include "fm_pool.h"

namespace crosskern::cpu::CROSSKERN_ISA {

template <template <class> class Kernel, class Params>
void launch(const Params& params) {
  switch (params.dtype) {
    case DType::kFloat32: return Kernel<float>(params).run();
    case DType::kFloat64: return Kernel<double>(params).run();
    case DType::kBFloat16: return Kernel<BFloat16>(params).run();
    case DType::kFloat16: return Kernel<Float16>(params).run();
  }
}

const Kernels kKernels = {
    launch<CrossForwardKernel>,     launch<CrossBackwardKernel>, launch<CrossNetForwardKernel>,
    launch<CrossNetBackwardKernel>, launch<AfmForwardKernel>,    launch<AfmBackwardKernel>,
    launch<FmForwardKernel>,        launch<FmBackwardKernel>,    launch<DenseCopyKernel>,
    launch<CrossByColumnsKernel>,
};

}  // namespace crosskern::cpu::CROSSKERN_ISA
