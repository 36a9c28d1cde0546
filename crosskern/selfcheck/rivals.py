"""The ways to compute these layers in plain PyTorch, each written to be as fast as it can."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import dropout, linear, pad

from crosskern.selfcheck.cases import Layer


def cross(x0: Tensor, x: Tensor, weight: Tensor, bias: Tensor, residual: bool = True) -> Tensor:
    out = x0 * (x @ weight).unsqueeze(1) + bias
    return out + x if residual else out


def cross_addcmul(x0: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.addcmul(x + bias, x0, (x @ weight).unsqueeze(1))


def cross_outer_product(x0: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    outer = torch.bmm(x0[:, :, None], x[:, None, :])
    return torch.tensordot(outer, weight, 1) + bias + x


def layer_by_layer(
    x0: Tensor, weight: Sequence[Tensor], bias: Sequence[Tensor], layer: Layer = cross
) -> Tensor:
    x = x0
    for layer_weight, layer_bias in zip(weight, bias, strict=True):
        x = layer(x0, x, layer_weight, layer_bias)
    return x


def closed_form(x0: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The kernel's algebra: every layer's output is `alpha * x0 + c`."""
    c = pad(bias.cumsum(0), (0, 0, 1, 0))
    q = (c[:-1] * weight).sum(1).unbind()
    alpha, *factors = (1 + linear(x0, weight)).unsqueeze(2).unbind(1)
    for factor, offset in zip(factors, q[1:], strict=True):
        alpha = torch.addcmul(offset, alpha, factor)
    return torch.addcmul(c[-1], alpha, x0)


@functools.cache
def _pair_indices(fields: int, device: torch.device) -> tuple[Tensor, ...]:
    return torch.triu_indices(fields, fields, 1, device=device).unbind()


def afm_gather(
    embeddings: Tensor,
    weight: Tensor,
    bias: Tensor,
    score: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    return_attention: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    fields, device = embeddings.shape[1], embeddings.device
    if torch.compiler.is_compiling():
        first, second = torch.triu_indices(fields, fields, 1, device=device).unbind()
    else:
        first, second = _pair_indices(fields, device)
    pairs = embeddings[:, first] * embeddings[:, second]
    scores = linear(pairs, weight, bias).relu() @ score
    if mask is not None:
        scores = scores.where(mask[:, first] & mask[:, second], torch.finfo(scores.dtype).min)
    attention = scores.softmax(1)
    kept = dropout(attention, dropout_p) if dropout_p else attention
    pooled = (kept.unsqueeze(2) * pairs).sum(1)
    return (pooled, attention) if return_attention else pooled


def afm_slices(embeddings: Tensor, weight: Tensor, bias: Tensor, score: Tensor) -> Tensor:
    fields = range(embeddings.shape[1] - 1)
    pairs = torch.cat([embeddings[:, i : i + 1] * embeddings[:, i + 1 :] for i in fields], 1)
    attention = (linear(pairs, weight, bias).relu() @ score).softmax(1)
    return torch.bmm(attention.unsqueeze(1), pairs).squeeze(1)


def fm_square_of_sum(embeddings: Tensor, mask: Tensor | None = None) -> Tensor:
    if mask is not None:
        embeddings = embeddings * mask.unsqueeze(2)
    return 0.5 * (embeddings.sum(1).square() - embeddings.square().sum(1))


# "libraries" is the form that DeepCTR-Torch, torchfm and their like use.
EAGER: dict[str, dict[str, Layer]] = {
    "cross": {"libraries": cross, "rewrite": cross_addcmul, "naive": cross_outer_product},
    "cross_net": {
        "libraries": layer_by_layer,
        "rewrite": closed_form,
        "naive": functools.partial(layer_by_layer, layer=cross_outer_product),
    },
    "afm_pool": {"libraries": afm_gather, "rewrite": afm_slices},
    "fm_pool": {"libraries": fm_square_of_sum},
}
