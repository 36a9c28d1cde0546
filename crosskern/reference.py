"""The four operators in plain PyTorch: the specification that the kernels are tested against.

`crosskern.functional` documents the arguments, and checks them.
"""

import torch
from torch import Tensor

from crosskern import _dropout

__all__ = ["afm_pool", "cross", "cross_net", "fm_pool"]


def cross(x0: Tensor, x: Tensor, weight: Tensor, bias: Tensor, *, residual: bool = True) -> Tensor:
    out = x0 * (x @ weight).unsqueeze(-1) + bias
    return out + x if residual else out


def cross_net(x0: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    layers = list(zip(weight.unbind(), bias.unbind(), strict=True))
    # With no layer the result is still a new tensor, and the empty weights still get a gradient.
    x = x0 if layers else x0 + (weight + bias).sum(0)
    for layer_weight, layer_bias in layers:
        x = cross(x0, x, layer_weight, layer_bias)
    return x


def fm_pool(embeddings: Tensor, *, mask: Tensor | None = None) -> Tensor:
    if mask is not None:
        embeddings, _ = _without_absent(embeddings, mask)
    # The usual square of the sum less the sum of squares cancels when one field is much larger.
    return (embeddings[..., 1:, :] * embeddings[..., :-1, :].cumsum(-2)).sum(-2)


def afm_pool(
    embeddings: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    score: Tensor,
    *,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    return_attention: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    seed = _dropout.draw_seed(dropout_p, embeddings.device)
    pooled, attention = _seeded_afm_pool(embeddings, weight, bias, score, mask, seed, dropout_p)
    return (pooled, attention) if return_attention else pooled


def _seeded_afm_pool(
    embeddings: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    score: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
) -> tuple[Tensor, Tensor]:
    if mask is not None:
        embeddings, mask = _without_absent(embeddings, mask)
    first, second = _pairs(embeddings.shape[-2], embeddings.device).unbind()
    pairs = embeddings.index_select(-2, first) * embeddings.index_select(-2, second)
    scores = torch.relu(torch.nn.functional.linear(pairs, weight, bias)) @ score

    if mask is None:
        attention = scores.softmax(-1)
    else:
        present = mask.index_select(-1, first) & mask.index_select(-1, second)
        # Not minus infinity, which would give NaN in a row with no pair.
        attention = scores.where(present, torch.finfo(scores.dtype).min).softmax(-1)
        attention = attention.where(present, 0)

    kept = attention if seed is None else _dropout.apply(attention, seed, dropout_p)
    return (kept.unsqueeze(-1) * pairs).sum(-2), attention


def _pairs(fields: int, device: torch.device) -> Tensor:
    """(2, P): each pair's first and second field."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        # The ONNX exporter that traces has no triu_indices.
        return torch.ones(fields, fields, device=device).triu(1).nonzero().t()
    return torch.triu_indices(fields, fields, 1, device=device)


def _without_absent(embeddings: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Select, since a product with zero would keep a NaN. A field with no partner is absent too."""
    mask = mask & (mask.sum(-1, keepdim=True) > 1)
    return embeddings.where(mask.unsqueeze(-1), 0), mask
