"""From tensors to kernel arguments, and the launch itself.

Tile sizes follow from the layer's sizes by rule. Nothing is tuned at run time, and no kernel is
specialised on the batch size.
"""

import functools
from typing import Any

import torch
import triton
from torch import Tensor

from crosskern import _checks

INTERPRETED: bool = triton.knobs.runtime.interpret


def ceil_div(n: int, divisor: int) -> int:
    return -(-n // divisor)


def power_of_two(n: int, least: int = 1, most: int = 2**30) -> int:
    """The first that holds n, within limits."""
    return max(least, min(1 << max(n - 1, 0).bit_length(), most))


@functools.cache
def processors(device: torch.device) -> int:
    if device.type != "cuda":
        return 2  # Few, so that small tests make each program loop.
    return torch.cuda.get_device_properties(device).multi_processor_count


def launch(kernel: Any, programs: int, like: Tensor, *arguments: Any, **constants: Any) -> None:
    """On the device of `like` and its current stream. Only a grid's first axis passes 65,535."""
    with torch.cuda.device(like.get_device()):
        # With no register limit given, ptxas trades a small spill for occupancy.
        kernel[(programs,)](*arguments, **constants, maxnreg=255)


def zeroed(*results: Tensor | None) -> tuple[Any, ...]:
    """For sizes that leave nothing to launch."""
    return tuple(result if result is None else result.zero_() for result in results)


class Arguments:
    """Checks one call's tensors, so that a direct call of an operator cannot read out of bounds."""

    def __init__(self, name: str, first: Tensor, dimensions: int) -> None:
        self.shape = _checks.shape_of(name, first, f"of {dimensions} axes", dimensions, dimensions)
        self._name, self._first = name, first
        if INTERPRETED and first.dtype == torch.bfloat16:
            raise TypeError(f"{name} is bfloat16, which Triton's interpreter computes wrongly")

    def strided(
        self, name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None
    ) -> tuple[Any, ...]:
        """The tensor and its strides: kernels read batch-sized inputs in place."""
        return self._checked(name, tensor, shape, dtype), *tensor.stride()

    def dense(
        self, name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None
    ) -> Tensor:
        return self._checked(name, tensor, shape, dtype).contiguous()

    def optional(
        self,
        name: str,
        tensor: Tensor | None,
        shape: tuple[int, ...],
        dtype: torch.dtype | None = None,
    ) -> Tensor | None:
        return None if tensor is None else self.dense(name, tensor, shape, dtype)

    def _checked(
        self, name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None
    ) -> Tensor:
        _checks.check_exactly(
            name, tensor, shape, dtype or self._first.dtype, self._name, self._first
        )
        if not tensor.untyped_storage().nbytes() and tensor.numel():
            raise RuntimeError(f"{name}'s storage has been freed")
        return tensor
