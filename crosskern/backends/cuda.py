"""The CUDA C++ kernels for NVIDIA GPUs. Their library is loaded on first use."""

import torch

from crosskern import _operators
from crosskern.backends import cards, native

operators = _operators.define("crosskern_cuda")


def problem(device_type: str) -> str | None:
    """Why these kernels cannot run on a type of device, if they cannot."""
    if device_type != "cuda":
        return f"it takes CUDA tensors, and these are on {device_type}"
    if unsupported := cards.problem():
        return unsupported
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is not a CUDA build"
    library = native.load("_cuda", "CUDA", "the CUDA toolkit, with nvcc on PATH or in CUDA_HOME")
    return library if isinstance(library, str) else None
