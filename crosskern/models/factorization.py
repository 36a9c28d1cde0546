"""The linear model, and the factorization machines that add pairs of features to it."""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from crosskern import _checks, backends, reference
from crosskern.models.features import FeatureTable, check_batch
from crosskern.modules import AFMPool, Device, FMPool


class Linear(nn.Module):
    """A bias, plus a weight for each feature. It runs no kernel, and takes `backend` like the rest.

    `sparse` gives the tables sparse gradients, as in `nn.Embedding`.
    """

    def __init__(
        self,
        num_features: int,
        *,
        sparse: bool = False,
        backend: str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        backends.check_name(backend)
        self.linear = FeatureTable(num_features, 1, 0.0, sparse=sparse, device=device, dtype=dtype)
        self.bias = nn.Parameter(torch.zeros((), device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)

    def forward(self, ids: Tensor, values: Tensor | None = None) -> Tensor:
        return self.predict(check_batch(ids, values, self.linear), values)

    def predict(self, ids: Tensor, values: Tensor | None) -> Tensor:
        """`forward` on a checked batch: what a subclass adds to."""
        return self.linear(ids, values).sum((1, 2)) + self.bias


class FM(Linear):
    """The linear model, plus the dot product of each pair's embeddings (Rendle 2010).

    Batch norm and then dropout act on the pooled vector, before its coordinates are summed.
    """

    def __init__(
        self,
        num_features: int,
        embed_dim: int,
        *,
        batch_norm: bool = False,
        dropout: float = 0.0,
        sparse: bool = False,
        backend: str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        super().__init__(num_features, sparse=sparse, **factory)
        embed_dim = _checks.size("embed_dim", embed_dim)
        self.embedding = FeatureTable(num_features, embed_dim, 0.01, sparse=sparse, **factory)
        self.pool = FMPool(backend=backend)
        # TensorFlow's epsilon. Torch's 1e-5 magnifies the small first products, and Frappe's RMSE
        # stalls at 0.46 where this reaches 0.34.
        self.norm = nn.BatchNorm1d(embed_dim, 1e-3, **factory) if batch_norm else None
        self.dropout = nn.Dropout(dropout)

    def predict(self, ids: Tensor, values: Tensor | None) -> Tensor:
        pooled = self.pool(self.embedding(ids, values))
        if self.norm is not None:
            pooled = self.norm(pooled)
        return super().predict(ids, values) + self.dropout(pooled).sum(1)


class Explanation(NamedTuple):
    """A prediction is `shares.sum(1) + linear.sum(1) + bias`."""

    pairs: Tensor  # (P, 2): each pair's two fields
    attention: Tensor  # (B, P)
    shares: Tensor  # (B, P): attention times interaction
    linear: Tensor  # (B, F)
    bias: Tensor  # ()


class AFM(Linear):
    """The linear model, plus a projection of the attention-pooled pairs (Xiao et al. 2017).

    `dropout` acts on the pooled vector, and `attention_dropout` on the attention weights.
    """

    def __init__(
        self,
        num_features: int,
        embed_dim: int,
        attention_dim: int,
        *,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        sparse: bool = False,
        backend: str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        super().__init__(num_features, sparse=sparse, **factory)
        pool = AFMPool(embed_dim, attention_dim, attention_dropout, backend=backend, **factory)
        # Larger than an FM's, since the pairs are averaged where it sums them.
        self.embedding = FeatureTable(num_features, embed_dim, 0.1, sparse=sparse, **factory)
        self.pool = pool
        self.dropout = nn.Dropout(dropout)
        self.projection = nn.Parameter(torch.ones(embed_dim, **factory))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.ones_(self.projection)

    def predict(self, ids: Tensor, values: Tensor | None) -> Tensor:
        pooled = self.pool(self.embedding(ids, values), _present(values))
        return super().predict(ids, values) + (self.dropout(pooled) * self.projection).sum(1)

    def l2_penalty(self) -> Tensor:
        """‖W‖² of the attention network. The paper adds λ/2 of it to half the squared error."""
        return self.pool.weight.square().sum()

    def explain(self, ids: Tensor, values: Tensor | None = None) -> Explanation:
        """Split each row's prediction, as in eval mode, into its terms."""
        ids = check_batch(ids, values, self.linear)
        embeddings = self.embedding(ids, values)
        _, attention = self.pool(embeddings, _present(values), return_attention=True)
        first, second = pairs = reference._pairs(ids.shape[1], ids.device)
        interactions = ((embeddings * self.projection) @ embeddings.mT)[:, first, second]
        linear = self.linear(ids, values).squeeze(2)
        return Explanation(pairs.T, attention, attention * interactions, linear, self.bias.clone())

    @classmethod
    def from_fm(
        cls,
        fm: FM,
        attention_dim: int,
        num_fields: int,
        *,
        scale: float = 1.0,
        freeze_embeddings: bool = False,
        **options: Any,
    ) -> Self:
        """An AFM that starts as a copy of a trained FM, with uniform attention.

        A plain copy would stall, since losing the batch norm and averaging the pairs shrink the
        pair term up to a thousandfold. Both are folded into the embeddings here.

        Args:
            fm: it is left unchanged, and sets the device, the dtype and the default back end.
            attention_dim: T.
            num_fields: how many features a row has present.
            scale: a further factor on the embeddings. With 1, rows of `num_fields` features get
                the FM's predictions. Less leaves more room for further training.
            freeze_embeddings: train all but the embeddings, as the paper's FM+A does.
            options: for the constructor.
        """
        if not isinstance(fm, FM):
            raise TypeError(f"fm must be a crosskern.models.FM, but is a {type(fm).__name__}")
        if _checks.size("num_fields", num_fields) < 2:
            raise ValueError(f"num_fields must be at least 2, but is {num_fields}")
        table = fm.embedding.weight
        like_fm = {"backend": fm.pool.backend, "sparse": fm.embedding.sparse}
        options = {**like_fm, "device": table.device, "dtype": table.dtype, **options}
        afm = cls(fm.embedding.num_embeddings, fm.embedding.embedding_dim, attention_dim, **options)
        with torch.no_grad():
            gain, shift = _as_affine(fm.norm, table)
            stretch = scale * (math.comb(num_fields, 2) * gain.abs()).sqrt()
            afm.embedding.weight.copy_(table * stretch)
            afm.projection.copy_(gain.sign())
            afm.linear.weight.copy_(fm.linear.weight)
            afm.bias.copy_(fm.bias + shift)
            afm.pool.score.zero_()
        afm.embedding.requires_grad_(not freeze_embeddings)
        return afm


def _present(values: Tensor | None) -> Tensor | None:
    return None if values is None else values != 0


def _as_affine(norm: Any, table: Tensor) -> tuple[Tensor, Tensor | float]:
    """A batch norm in eval mode, as a gain for each coordinate and a shift of their sum."""
    if norm is None:
        return table.new_ones(table.shape[1]), 0.0
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    return gain, (norm.bias - norm.running_mean * gain).sum()
