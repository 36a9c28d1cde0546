"""Ways to lay a tensor out in memory. Each keeps its values."""

from collections.abc import Callable

import torch
from torch import Tensor


def _reversed_axes(tensor: Tensor) -> Tensor:
    order = list(range(tensor.dim()))[::-1]
    return tensor.permute(order).contiguous().permute(order)


def _swapped(tensor: Tensor, first: int, second: int) -> Tensor:
    if tensor.dim() < 2:
        return tensor
    return tensor.transpose(first, second).contiguous().transpose(first, second)


def _padded(tensor: Tensor, axis: int, before: int, after: int) -> Tensor:
    """A slice of a larger tensor that holds junk, like the gradient that comes out of a `cat`."""
    sizes = list(tensor.shape)
    sizes[axis] += before + after
    larger = tensor.new_full(sizes, True if tensor.dtype == torch.bool else torch.nan)
    return larger.narrow(axis, before, tensor.shape[axis]).copy_(tensor)


LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "transposed": _reversed_axes,
    "batch second": lambda t: _swapped(t, 0, -2),
    "last two swapped": lambda t: _swapped(t, -2, -1),
    "every other": lambda t: torch.stack([t, t.roll(1)], -1)[..., 0],
    "columns of a cat": lambda t: _padded(t, -1, 3, 2),
    "some fields": lambda t: _padded(t, min(1, t.dim() - 1), 1, 1),
    "offset": lambda t: _padded(t, 0, 1, 0),
}
