"""Autograd around a back end's forward and backward operators.

These Functions take `ctx` in `forward`: one with `setup_context` costs 30 µs more a call.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from crosskern import _fallback, reference
from crosskern.backends import OPERATORS

Gradients = tuple[Tensor | None, ...]


def _will_be_differentiated(*grads: Tensor | None) -> bool:
    return torch.is_grad_enabled() or _fallback.is_required(grads)


class Cross(Function):
    @staticmethod
    def forward(
        ctx: Any, x0: Tensor, x: Tensor, weight: Tensor, bias: Tensor, residual: bool, backend: str
    ) -> Tensor:
        ctx.save_for_backward(x0, x, weight)
        ctx.residual, ctx.backend = residual, backend
        return OPERATORS[backend].cross_forward(x0, x, weight, bias, residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x0, x, weight = ctx.saved_tensors
        needs = ctx.needs_input_grad
        if _will_be_differentiated(grad):
            # No gradient depends on the bias's value.
            grads = _fallback.gradients(
                lambda *inputs: (reference.cross(*inputs, residual=ctx.residual),),
                (x0, x, weight, torch.zeros_like(weight)),
                (grad,),
            )
        else:
            grads = OPERATORS[ctx.backend].cross_backward(
                grad, x0, x, weight, ctx.residual, needs[0], needs[1], needs[2] or needs[3]
            )
        return *grads, None, None


class CrossNet(Function):
    @staticmethod
    def forward(ctx: Any, x0: Tensor, weight: Tensor, bias: Tensor, backend: str) -> Tensor:
        out, dots = OPERATORS[backend].cross_net_forward(x0, weight, bias, True)
        ctx.save_for_backward(x0, weight, bias, dots)
        ctx.backend = backend
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x0, weight, bias, dots = ctx.saved_tensors
        needs = ctx.needs_input_grad
        if _will_be_differentiated(grad):
            grads = _fallback.gradients(
                lambda *inputs: (reference.cross_net(*inputs),), (x0, weight, bias), (grad,)
            )
        else:
            grads = OPERATORS[ctx.backend].cross_net_backward(
                grad, x0, weight, bias, dots, needs[0], needs[1] or needs[2]
            )
        return *grads, None


class AfmPool(Function):
    """Returns the attention too, in float32 or wider, if asked to."""

    @staticmethod
    def forward(
        ctx: Any,
        embeddings: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        score: Tensor,
        mask: Tensor | None,
        seed: Tensor | None,
        dropout_p: float,
        return_attention: bool,
        backend: str,
    ) -> Tensor | tuple[Tensor, Tensor]:
        pooled, attention, relu_bits = OPERATORS[backend].afm_pool_forward(
            embeddings, weight, bias, score, mask, seed, dropout_p, return_attention, True
        )
        ctx.save_for_backward(embeddings, weight, bias, score, mask, seed, attention, relu_bits)
        ctx.dropout_p, ctx.backend = dropout_p, backend
        return (pooled, attention) if return_attention else pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_attention: Tensor | None = None) -> Gradients:
        embeddings, weight, bias, score, mask, seed, attention, relu_bits = ctx.saved_tensors
        needs = ctx.needs_input_grad
        if _will_be_differentiated(grad, grad_attention):
            incoming = (grad,) if grad_attention is None else (grad, grad_attention)

            def replay(e: Tensor, w: Tensor, b: Tensor, s: Tensor) -> tuple[Tensor, ...]:
                results = reference._seeded_afm_pool(e, w, b, s, mask, seed, ctx.dropout_p)
                return results[: len(incoming)]

            bias = torch.zeros_like(score) if bias is None else bias
            grads = _fallback.gradients(replay, (embeddings, weight, bias, score), incoming)
        else:
            inputs = embeddings, weight, bias, score, mask, seed, ctx.dropout_p
            for_weights = needs[1] or needs[2] or needs[3]
            grads = OPERATORS[ctx.backend].afm_pool_backward(
                grad, grad_attention, *inputs, attention, relu_bits, needs[0], for_weights
            )
        grad_bias = grads[2] if needs[2] else None
        return grads[0], grads[1], grad_bias, grads[3], None, None, None, None, None


class FmPool(Function):
    @staticmethod
    def forward(ctx: Any, embeddings: Tensor, mask: Tensor | None, backend: str) -> Tensor:
        ctx.save_for_backward(embeddings, mask)
        ctx.backend = backend
        return OPERATORS[backend].fm_pool_forward(embeddings, mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        embeddings, mask = ctx.saved_tensors
        if _will_be_differentiated(grad):
            (result,) = _fallback.gradients(
                lambda e: (reference.fm_pool(e, mask=mask),), (embeddings,), (grad,)
            )
        else:
            result = OPERATORS[ctx.backend].fm_pool_backward(grad, embeddings, mask)
        return result, None, None
