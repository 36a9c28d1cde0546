"""Argument checks, for every back end. Each check of a tensor is one test until it fails."""

import numbers
import warnings
from collections.abc import Sequence
from typing import NoReturn, TypeVar

import torch
from torch import Tensor

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
MOST_AFM_FIELDS = 2**16

# A check is no part of a trace, so it cannot make one wrong. Torch excuses its own the same way.
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=__name__)  # type: ignore[attr-defined]

Tensors = TypeVar("Tensors", bound=tuple[Tensor | None, ...])


def shape_of(name: str, tensor: Tensor, axes: str, least: int, most: int = 64) -> torch.Size:
    """The shape of a tensor that sets sizes for others, once it has `least` to `most` axes."""
    if not isinstance(tensor, Tensor):
        _not_a_tensor(name, tensor)
    shape = tensor.shape
    if not least <= len(shape) <= most:
        raise ValueError(f"{name} must have shape {axes}, but has {tuple(shape)}")
    if tensor.dtype not in _FLOATS:
        _not_float(name, tensor)
    return shape


def matches(
    name: str, tensor: Tensor, shape: Sequence[int], first_name: str, first: Tensor
) -> bool:
    """Check a tensor against the call's first. False means that autocast has mixed the dtypes."""
    if not isinstance(tensor, Tensor):
        _not_a_tensor(name, tensor)
    if tensor.shape != shape or tensor.device != first.device:
        _misfit(name, tensor, shape, first_name, first)
    if tensor.dtype is first.dtype:
        return True
    if tensor.dtype not in _FLOATS:
        _not_float(name, tensor)
    if not is_autocasting(first):
        raise TypeError(
            f"{name} must have the dtype of {first_name}, {first.dtype}, but has {tensor.dtype}"
        )
    return False


def check_exactly(
    name: str,
    tensor: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype,
    first_name: str,
    first: Tensor,
) -> None:
    if not isinstance(tensor, Tensor):
        _not_a_tensor(name, tensor)
    if tensor.shape != shape or tensor.device != first.device:
        _misfit(name, tensor, shape, first_name, first)
    if tensor.dtype is not dtype:
        raise TypeError(f"{name} must have dtype {dtype}, but has {tensor.dtype}")


def check_mask(mask: Tensor, embeddings: Tensor) -> None:
    check_exactly("mask", mask, embeddings.shape[:-1], torch.bool, "embeddings", embeddings)


def check_afm_fields(fields: int) -> None:
    if fields > MOST_AFM_FIELDS:
        raise ValueError(f"embeddings must have at most {MOST_AFM_FIELDS} fields, but has {fields}")


def check_probability(name: str, p: float) -> None:
    if not isinstance(p, (int, float)):
        raise TypeError(f"{name} must be a number, but is a {type(p).__name__}")
    if not 0 <= p <= 1:
        raise ValueError(f"{name} must be in [0, 1], but is {p}")


def size(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, but is {value!r}")
    if value < 0:
        raise ValueError(f"{name} must not be negative, but is {value}")
    return int(value)


def check_ids(ids: Tensor, values: Tensor | None, fields: int | None) -> None:
    if not isinstance(ids, Tensor):
        _not_a_tensor("ids", ids)
    if ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"ids must be int64 or int32, but is {ids.dtype}")
    if ids.dim() != 2 or (fields is not None and ids.shape[1] != fields):
        wanted = "F" if fields is None else fields
        raise ValueError(f"ids must have shape (B, {wanted}), but has {tuple(ids.shape)}")
    if values is None:
        return
    if not isinstance(values, Tensor):
        _not_a_tensor("values", values)
    if values.shape != ids.shape or values.device != ids.device:
        _misfit("values", values, ids.shape, "ids", ids)


def is_autocasting(tensor: Tensor) -> bool:
    device_type = tensor.device.type
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


def promoted(tensors: Tensors) -> Tensors:
    """All in the narrowest dtype that holds each of them."""
    dtypes = [tensor.dtype for tensor in tensors if tensor is not None]
    dtype = dtypes[0]
    for other in dtypes:
        dtype = torch.promote_types(dtype, other)
    return tuple(t if t is None else t.to(dtype) for t in tensors)  # type: ignore[return-value]


def _misfit(
    name: str, tensor: Tensor, shape: Sequence[int], first_name: str, first: Tensor
) -> NoReturn:
    if tensor.shape != shape:
        raise ValueError(
            f"{name} must have shape {tuple(shape)}, but has {tuple(tensor.shape)} "
            f"({first_name} has {tuple(first.shape)})"
        )
    raise ValueError(
        f"{name} must be on the device of {first_name}, {first.device}, but is on {tensor.device}"
    )


def _not_a_tensor(name: str, value: object) -> NoReturn:
    raise TypeError(f"{name} must be a tensor, but is a {type(value).__name__}")


def _not_float(name: str, tensor: Tensor) -> NoReturn:
    raise TypeError(f"{name} must be float32, float64, bfloat16 or float16, but is {tensor.dtype}")
