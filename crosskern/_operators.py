"""The operators that every back end implements: their schemas, and the shapes of their results.

They take one batch axis and one dtype. A result that a flag turns off is None, as in torch's own
backward operators.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

UNITS_PER_PLANE = 16

_AFM_INPUTS = (
    "Tensor embeddings, Tensor weight, Tensor? bias, Tensor score, Tensor? mask, Tensor? seed, "
    "float dropout_p"
)
SCHEMAS = {
    "cross_forward": "(Tensor x0, Tensor x, Tensor weight, Tensor bias, bool residual) -> Tensor",
    "cross_backward": (
        "(Tensor grad, Tensor x0, Tensor x, Tensor weight, bool residual, bool for_x0, bool for_x, "
        "bool for_weights) -> (Tensor, Tensor, Tensor, Tensor)"
    ),
    "cross_net_forward": "(Tensor x0, Tensor weight, Tensor bias, bool save) -> (Tensor, Tensor)",
    "cross_net_backward": (
        "(Tensor grad, Tensor x0, Tensor weight, Tensor bias, Tensor dots, bool for_x0, "
        "bool for_weights) -> (Tensor, Tensor, Tensor)"
    ),
    "afm_pool_forward": (
        f"({_AFM_INPUTS}, bool return_attention, bool save) -> (Tensor, Tensor, Tensor)"
    ),
    "afm_pool_backward": (
        f"(Tensor grad, Tensor? grad_attention, {_AFM_INPUTS}, Tensor attention, Tensor relu_bits, "
        "bool for_embeddings, bool for_weights) -> (Tensor, Tensor, Tensor, Tensor)"
    ),
    "fm_pool_forward": "(Tensor embeddings, Tensor? mask) -> Tensor",
    "fm_pool_backward": "(Tensor grad, Tensor embeddings, Tensor? mask) -> Tensor",
}


Results = tuple[Any, ...]  # tensors, and None for those turned off


class Operators(NamedTuple):
    cross_forward: Callable[..., Tensor]
    cross_backward: Callable[..., Results]
    cross_net_forward: Callable[..., Results]
    cross_net_backward: Callable[..., Results]
    afm_pool_forward: Callable[..., Results]
    afm_pool_backward: Callable[..., Results]
    fm_pool_forward: Callable[..., Tensor]
    fm_pool_backward: Callable[..., Tensor]


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums, and of what is saved for backward."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def bit_planes(units: int) -> int:
    """AFM saves its ReLU's pattern as (planes, B, P) int16, a bit for each hidden unit."""
    return torch.sym_max(1, (units + UNITS_PER_PLANE - 1) // UNITS_PER_PLANE)


def _empty(like: Tensor, wanted: bool = True) -> Any:
    return like.new_empty(like.shape) if wanted else None


def _cross_forward(x0: Tensor, x: Tensor, weight: Tensor, bias: Tensor, residual: bool) -> Tensor:
    return _empty(x0)


def _cross_backward(
    grad: Tensor,
    x0: Tensor,
    x: Tensor,
    weight: Tensor,
    residual: bool,
    for_x0: bool,
    for_x: bool,
    for_weights: bool,
) -> Results:
    grad_weight, grad_bias = _empty(weight, for_weights), _empty(weight, for_weights)
    return _empty(x0, for_x0), _empty(x, for_x), grad_weight, grad_bias


def _cross_net_forward(x0: Tensor, weight: Tensor, bias: Tensor, save: bool) -> Results:
    dots_shape = weight.shape[0], x0.shape[0]
    return _empty(x0), x0.new_empty(dots_shape, dtype=wide(x0.dtype)) if save else None


def _cross_net_backward(
    grad: Tensor,
    x0: Tensor,
    weight: Tensor,
    bias: Tensor,
    dots: Tensor,
    for_x0: bool,
    for_weights: bool,
) -> Results:
    return _empty(x0, for_x0), _empty(weight, for_weights), _empty(bias, for_weights)


def _afm_pool_forward(embeddings: Tensor, weight: Tensor, *rest: Any) -> Results:
    return_attention, save = rest[-2:]
    rows, fields, width = embeddings.shape
    pairs = fields * (fields - 1) // 2
    planes = bit_planes(weight.shape[0])
    keep = return_attention or save
    return (
        embeddings.new_empty((rows, width)),
        embeddings.new_empty((rows, pairs), dtype=wide(embeddings.dtype)) if keep else None,
        embeddings.new_empty((planes, rows, pairs), dtype=torch.int16) if save else None,
    )


def _afm_pool_backward(
    grad: Tensor,
    grad_attention: Tensor | None,
    embeddings: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    score: Tensor,
    *rest: Any,
) -> Results:
    for_embeddings, for_weights = rest[-2:]
    grad_weight, grad_score = _empty(weight, for_weights), _empty(score, for_weights)
    return _empty(embeddings, for_embeddings), grad_weight, _empty(score, for_weights), grad_score


def _fm_pool_forward(embeddings: Tensor, mask: Tensor | None) -> Tensor:
    return embeddings.new_empty((embeddings.shape[0], embeddings.shape[2]))


def _fm_pool_backward(grad: Tensor, embeddings: Tensor, mask: Tensor | None) -> Tensor:
    return _empty(embeddings)


# Each operator with its work left out: it only allocates the results.
allocate = Operators(
    _cross_forward,
    _cross_backward,
    _cross_net_forward,
    _cross_net_backward,
    _afm_pool_forward,
    _afm_pool_backward,
    _fm_pool_forward,
    _fm_pool_backward,
)


def _on_one_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """One meta tensor sends a call to the fake, which must not pass off an empty result as real."""

    def checked(*arguments: Any) -> Any:
        devices = {argument.device for argument in arguments if isinstance(argument, Tensor)}
        if len(devices) > 1:
            raise RuntimeError(f"crosskern: tensors must share one device, but are on {devices}")
        return function(*arguments)

    return checked


def define(namespace: str, fakes: Operators = allocate) -> Operators:
    """Declare the operators as `torch.ops.<namespace>.*`, for a back end to implement."""
    for name, fake in fakes._asdict().items():
        torch.library.define(
            f"{namespace}::{name}", SCHEMAS[name], tags=(torch.Tag.pt2_compliant_tag,)
        )
        torch.library.register_fake(f"{namespace}::{name}", _on_one_device(fake))
    library = getattr(torch.ops, namespace)
    return Operators(*(getattr(library, name).default for name in Operators._fields))
