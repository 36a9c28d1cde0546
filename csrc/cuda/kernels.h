// The launchers, each defined in the .cu file of its name.
#pragma once

#include "../params.h"

namespace crosskern::cuda {

void cross_forward(const CrossForward&);
void cross_backward(const CrossBackward&);
void cross_net_forward(const CrossNetForward&);
void cross_net_backward(const CrossNetBackward&);
void afm_pool_forward(const AfmForward&);
void afm_pool_backward(const AfmBackward&);
void fm_pool_forward(const FmForward&);
void fm_pool_backward(const FmBackward&);

}  // namespace crosskern::cuda
