"""The paper's other models, each called as those of `crosskern.models` are."""

from typing import Any

import torch
from torch import Tensor, nn

from crosskern.models import FM, Linear
from crosskern.models.dcn import perceptron
from crosskern.models.features import FeatureTable


class HOFM(FM):
    """An FM, plus the triples of features from a table of their own (Blondel et al. 2016)."""

    def __init__(self, num_features: int, embed_dim: int, **options: Any) -> None:
        super().__init__(num_features, embed_dim, **options)
        self.third_order = FeatureTable(num_features, embed_dim, 0.01)

    def predict(self, ids: Tensor, values: Tensor | None) -> Tensor:
        first, *others = self.third_order(ids, values).unbind(1)
        singles, pairs, triples = first, torch.zeros_like(first), torch.zeros_like(first)
        for field in others:
            triples = torch.addcmul(triples, pairs, field)
            pairs = torch.addcmul(pairs, singles, field)
            singles = singles + field
        return super().predict(ids, values) + self.dropout(triples).sum(1)


class WideAndDeep(Linear):
    """The linear model, plus a perceptron on the joined embeddings (Cheng et al. 2016)."""

    def __init__(self, num_features: int, num_fields: int, embed_dim: int, dropout: float) -> None:
        super().__init__(num_features)
        self.embedding = FeatureTable(num_features, embed_dim, 0.01)
        self.deep = perceptron([num_fields * embed_dim, 1024, 512, 256], dropout)
        self.head = nn.Linear(256, 1)

    def predict(self, ids: Tensor, values: Tensor | None) -> Tensor:
        deep = self.head(self.deep(self.embedding(ids, values).flatten(1)))
        return super().predict(ids, values) + deep.squeeze(1)


class DeepCross(nn.Module):
    """Five residual units on the joined embeddings (Shan et al. 2016). It has no Cross layer."""

    def __init__(self, num_features: int, num_fields: int, embed_dim: int, dropout: float) -> None:
        super().__init__()
        width = num_fields * embed_dim
        self.embedding = FeatureTable(num_features, embed_dim, 0.01)
        self.units = nn.ModuleList(
            perceptron([width, hidden], dropout).append(nn.Linear(hidden, width))
            for hidden in (512, 512, 256, 128, 64)
        )
        self.head = nn.Linear(width, 1)

    def forward(self, ids: Tensor, values: Tensor | None = None) -> Tensor:
        x = self.embedding(ids, values).flatten(1)
        for unit in self.units:
            x = torch.relu(x + unit(x))
        return self.head(x).squeeze(1)
