"""When the reference stands in for a kernel, and how it is run so as to behave like one."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from crosskern._checks import is_autocasting
from crosskern._operators import wide


def is_required(tensors: Sequence[Tensor | None]) -> bool:
    """Whether the call is being transformed or recorded by something that needs plain PyTorch."""
    return (
        torch._C._are_functorch_transforms_active()
        # Looking for tangents costs a microsecond, and there are none outside a dual level.
        or (forward_ad._current_level >= 0 and _has_tangent(tensors))
        or torch.compiler.is_exporting()
        or torch.jit.is_tracing()  # type: ignore[attr-defined]
    )


def _has_tangent(tensors: Sequence[Tensor | None]) -> bool:
    return any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(wide(tensor.dtype))


def _without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    if is_autocasting(tensor):
        return torch.autocast(tensor.device.type, enabled=False)
    return contextlib.nullcontext()


def run(function: Callable[..., Any], first: Tensor, *rest: Tensor | None, **options: Any) -> Any:
    """Call a reference function in float32 or wider, and round its results once."""
    with _without_autocast(first):
        result = function(*(t if t is None else _widened(t) for t in (first, *rest)), **options)
    if isinstance(result, tuple):
        return tuple(tensor.to(first.dtype) for tensor in result)
    return result.to(first.dtype)


def gradients(
    function: Callable[..., tuple[Tensor, ...]], inputs: Sequence[Tensor], grads: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Differentiable gradients of a reference function.

    `autograd.grad` on the inputs would count twice a tensor that is passed twice.
    """
    with _without_autocast(inputs[0]):
        pull_back = torch.func.vjp(function, *map(_widened, inputs))[1]
        return pull_back(tuple(map(_widened, grads)))
