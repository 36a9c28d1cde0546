"""The Triton kernels for NVIDIA GPUs. Triton itself is imported on first use."""

import importlib

from torch import Tensor

from crosskern import _operators
from crosskern.backends import cards

NAMESPACE = "crosskern_triton"


def _cross_net_forward(x0: Tensor, weight: Tensor, bias: Tensor, save: bool) -> _operators.Results:
    """These kernels save each layer's alpha beside its dot product."""
    shape = 2 * weight.shape[0] + 1, x0.shape[0]
    dots = x0.new_empty(shape, dtype=_operators.wide(x0.dtype)) if save else None
    return x0.new_empty(x0.shape), dots


allocate = _operators.allocate._replace(cross_net_forward=_cross_net_forward)
operators = _operators.define(NAMESPACE, allocate)


def problem(device_type: str) -> str | None:
    """Why these kernels cannot run on a type of device, if they cannot."""
    if device_type == "cuda" and (unsupported := cards.problem()):
        return unsupported
    try:
        kernels = importlib.import_module("crosskern.triton_kernels")
    except ImportError as error:
        return f"Triton did not load: {error}. Install it with `pip install 'triton>=3.6'`"
    if device_type == "cuda" or (device_type == "cpu" and kernels.INTERPRETED):
        return None
    return f"it takes CUDA tensors (CPU ones with TRITON_INTERPRET=1); these are on {device_type}"
