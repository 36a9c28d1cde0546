"""The layers as functions.

Each takes `backend`: "auto" (the fastest kernel for the device, or else the reference), "cpp",
"triton", "cuda" or "reference". Tensors share one device and one of float32, float64, bfloat16 and
float16. Under autocast dtypes may differ, and the result has the promoted one.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from crosskern import _autograd, _checks, _dropout, _fallback, backends, reference
from crosskern._checks import matches, shape_of
from crosskern.backends import OPERATORS

__all__ = ["afm_pool", "cross", "cross_net", "fm_pool"]


def _choose(backend: str, first: Tensor, tensors: tuple[Tensor | None, ...]) -> str:
    name = backends.resolve(backend, "cpu" if first.is_cpu else first.device.type)
    return "reference" if _fallback.is_required(tensors) else name


def _needs_grad(tensors: tuple[Tensor | None, ...]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _as_batch(tensor: Tensor, row_axes: int) -> Tensor:
    """With one batch axis. Spelt out, since -1 is ambiguous for an empty tensor."""
    shape = tensor.shape
    return tensor.reshape(math.prod(shape[:-row_axes]), *shape[-row_axes:])


def cross(
    x0: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    residual: bool = True,
    backend: str = "auto",
) -> Tensor:
    """One Cross layer, `x0 * (x · weight) + bias + x` (Wang et al. 2017).

    Args:
        x0: (..., D), the input of the first layer.
        x: (..., D), the input of this layer.
        weight: (D,).
        bias: (D,).
        residual: whether to add `x`.

    Returns:
        (..., D).
    """
    tensors = x0, x, weight, bias
    if has_torch_function(tensors):
        return handle_torch_function(cross, tensors, *tensors, residual=residual, backend=backend)
    shape = shape_of("x0", x0, "(..., D)", 1)
    if not (
        matches("x", x, shape, "x0", x0)
        & matches("weight", weight, (shape[-1],), "x0", x0)
        & matches("bias", bias, (shape[-1],), "x0", x0)
    ):
        x0, x, weight, bias = _checks.promoted(tensors)

    backend = _choose(backend, x0, tensors)
    if backend == "reference":
        return _fallback.run(reference.cross, x0, x, weight, bias, residual=residual)
    if len(shape) != 2:
        x0, x = _as_batch(x0, 1), _as_batch(x, 1)
    if _needs_grad(tensors):
        if x is x0 and torch.compiler.is_compiling():
            x = x.view_as(x)  # The compiler refuses a Function that gets one tensor twice.
        out = _autograd.Cross.apply(x0, x, weight, bias, residual, backend)
    else:
        out = OPERATORS[backend].cross_forward(x0, x, weight, bias, residual)
    return out if len(shape) == 2 else out.view(shape)


def cross_net(x0: Tensor, weight: Tensor, bias: Tensor, *, backend: str = "auto") -> Tensor:
    """L ≥ 0 Cross layers, starting at `x = x0`, in one pass over `x0`.

    Args:
        x0: (..., D).
        weight: (L, D).
        bias: (L, D).

    Returns:
        (..., D).
    """
    tensors = x0, weight, bias
    if has_torch_function(tensors):
        return handle_torch_function(cross_net, tensors, *tensors, backend=backend)
    shape = shape_of("x0", x0, "(..., D)", 1)
    stack = shape_of("weight", weight, "(L, D)", 2, 2)[0], shape[-1]
    if not (matches("weight", weight, stack, "x0", x0) & matches("bias", bias, stack, "x0", x0)):
        x0, weight, bias = _checks.promoted(tensors)

    backend = _choose(backend, x0, tensors)
    if backend == "reference":
        return _fallback.run(reference.cross_net, x0, weight, bias)
    if len(shape) != 2:
        x0 = _as_batch(x0, 1)
    if _needs_grad(tensors):
        out = _autograd.CrossNet.apply(x0, weight, bias, backend)
    else:
        out = OPERATORS[backend].cross_net_forward(x0, weight, bias, False)[0]
    return out if len(shape) == 2 else out.view(shape)


@overload
def afm_pool(
    embeddings: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    score: Tensor,
    *,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    return_attention: Literal[False] = False,
    backend: str = "auto",
) -> Tensor: ...
@overload
def afm_pool(
    embeddings: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    score: Tensor,
    *,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    return_attention: bool,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]: ...
def afm_pool(
    embeddings: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    score: Tensor,
    *,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    return_attention: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention pooling over all pairs of fields (Xiao et al. 2017).

    For i < j, `z = e_i * e_j` scores `score · relu(weight @ z + bias)`. The result is the sum of
    the z, weighted by the softmax of their scores.

    Args:
        embeddings: (..., F, K).
        weight: (T, K).
        bias: (T,) or None.
        score: (T,).
        mask: (..., F), bool, True where a field is present. What an absent slot holds is ignored,
            and a row with under two fields gives zeros.
        dropout_p: the chance that an attention weight is dropped. The rest are scaled by
            1 / (1 - p).
        return_attention: whether to return the weights too, from before dropout.

    Returns:
        (..., K), or that and the attention, (..., P). Pairs go (0, 1), (0, 2), ..., (1, 2), ...
    """
    tensors = embeddings, weight, bias, score
    if has_torch_function((*tensors, mask)):
        public: Callable[..., Any] = afm_pool
        return handle_torch_function(
            public,
            (*tensors, mask),
            *tensors,
            mask=mask,
            dropout_p=dropout_p,
            return_attention=return_attention,
            backend=backend,
        )
    shape = shape_of("embeddings", embeddings, "(..., F, K)", 2)
    units = shape_of("weight", weight, "(T, K)", 2, 2)[0]
    _checks.check_afm_fields(shape[-2])
    _checks.check_probability("dropout_p", dropout_p)
    if mask is not None:
        _checks.check_mask(mask, embeddings)
    if not (
        matches("weight", weight, (units, shape[-1]), "embeddings", embeddings)
        & (bias is None or matches("bias", bias, (units,), "embeddings", embeddings))
        & matches("score", score, (units,), "embeddings", embeddings)
    ):
        embeddings, weight, bias, score = tensors = _checks.promoted(tensors)

    backend = _choose(backend, embeddings, tensors)
    if backend == "reference":
        return _fallback.run(
            reference.afm_pool,
            *tensors,
            mask=mask,
            dropout_p=dropout_p,
            return_attention=return_attention,
        )
    if len(shape) != 3:
        embeddings, mask = _as_batch(embeddings, 2), mask if mask is None else _as_batch(mask, 1)
    seed = _dropout.draw_seed(dropout_p, embeddings.device)
    inputs = embeddings, weight, bias, score, mask, seed, dropout_p, return_attention
    if not _needs_grad(tensors):
        pooled, attention, _ = OPERATORS[backend].afm_pool_forward(*inputs, False)
    elif return_attention:
        pooled, attention = _autograd.AfmPool.apply(*inputs, backend)
    else:
        pooled = _autograd.AfmPool.apply(*inputs, backend)
    if len(shape) != 3:
        pooled = pooled.view(*shape[:-2], shape[-1])
    if return_attention:
        return pooled, attention.to(pooled.dtype).view(*shape[:-2], attention.shape[-1])
    return pooled


def fm_pool(embeddings: Tensor, *, mask: Tensor | None = None, backend: str = "auto") -> Tensor:
    """The sum of `e_i * e_j` over all pairs of fields i < j.

    Args:
        embeddings: (..., F, K).
        mask: as in `afm_pool`.

    Returns:
        (..., K).
    """
    if has_torch_function((embeddings, mask)):
        return handle_torch_function(
            fm_pool, (embeddings, mask), embeddings, mask=mask, backend=backend
        )
    shape = shape_of("embeddings", embeddings, "(..., F, K)", 2)
    if mask is not None:
        _checks.check_mask(mask, embeddings)

    backend = _choose(backend, embeddings, (embeddings,))
    if backend == "reference":
        return _fallback.run(reference.fm_pool, embeddings, mask=mask)
    if len(shape) != 3:
        embeddings, mask = _as_batch(embeddings, 2), mask if mask is None else _as_batch(mask, 1)
    if _needs_grad((embeddings,)):
        out = _autograd.FmPool.apply(embeddings, mask, backend)
    else:
        out = OPERATORS[backend].fm_pool_forward(embeddings, mask)
    return out if len(shape) == 3 else out.view(*shape[:-2], shape[-1])
