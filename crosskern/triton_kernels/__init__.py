"""The Triton kernels. Importing this imports Triton and registers them as operators."""

import torch

from crosskern._operators import Operators
from crosskern.backends.triton import NAMESPACE
from crosskern.triton_kernels import afm_pool_backward, afm_pool_forward, cross, cross_net, fm_pool
from crosskern.triton_kernels.launch import INTERPRETED

LAUNCHERS = Operators(
    cross.forward,
    cross.backward,
    cross_net.forward,
    cross_net.backward,
    afm_pool_forward.forward,
    afm_pool_backward.backward,
    fm_pool.forward,
    fm_pool.backward,
)

_library = torch.library.Library(NAMESPACE, "IMPL")
for _name, _launcher in LAUNCHERS._asdict().items():
    for _key in ("CUDA", "CPU") if INTERPRETED else ("CUDA",):
        _library.impl(_name, _launcher, _key)
