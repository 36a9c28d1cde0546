"""The Deep & Cross Network."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from crosskern import _checks
from crosskern.models.features import FeatureTable, check_batch
from crosskern.modules import CrossNet, Device


def perceptron(sizes: Sequence[int], dropout: float, **factory: Any) -> nn.Sequential:
    """A linear layer, a ReLU and dropout between each size and the next."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += nn.Linear(inputs, outputs, **factory), nn.ReLU(), nn.Dropout(dropout)
    return nn.Sequential(*layers)


class DCN(nn.Module):
    """A Cross stack beside a perceptron, on the joined embeddings (Wang et al. 2017).

    `dropout` follows each hidden layer. With no `hidden_sizes` there is only the Cross stack.
    """

    def __init__(
        self,
        num_features: int,
        num_fields: int,
        embed_dim: int,
        num_layers: int,
        hidden_sizes: Sequence[int],
        *,
        dropout: float = 0.0,
        sparse: bool = False,
        backend: str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.num_fields = _checks.size("num_fields", num_fields)
        width = self.num_fields * _checks.size("embed_dim", embed_dim)
        hidden = [_checks.size("each of hidden_sizes", size) for size in hidden_sizes]
        self.embedding = FeatureTable(num_features, embed_dim, 0.05, sparse=sparse, **factory)
        self.cross = CrossNet(width, num_layers, backend=backend, **factory)
        self.deep = perceptron([width, *hidden], dropout, **factory) if hidden else None
        self.head = nn.Linear(width + (hidden[-1] if hidden else 0), 1, **factory)

    def forward(self, ids: Tensor, values: Tensor | None = None) -> Tensor:
        ids = check_batch(ids, values, self.embedding, self.num_fields)
        x0 = self.embedding(ids, values).flatten(1)
        features = self.cross(x0)
        if self.deep is not None:
            features = torch.cat([features, self.deep(x0)], 1)
        return self.head(features).squeeze(1)
