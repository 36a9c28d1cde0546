#pragma once

#include "tensors.h"

namespace crosskern {

// Implements the operators of a back end's namespace with its kernels().
void register_operators(torch::stable::detail::StableLibrary& library);

}  // namespace crosskern
