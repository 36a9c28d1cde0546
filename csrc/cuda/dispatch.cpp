#include "kernels.h"

namespace crosskern {

const Kernels& kernels() {
  using namespace cuda;
  static const Kernels table = {cross_forward,      cross_backward,   cross_net_forward,
                                cross_net_backward, afm_pool_forward, afm_pool_backward,
                                fm_pool_forward,    fm_pool_backward, nullptr};
  return table;
}

}  // namespace crosskern
