"""From a batch of feature ids and values to each feature's weights."""

from typing import Any

import torch
from torch import Tensor, nn

from crosskern import _checks, _fallback

# A check cannot be traced, so torch.fx records a call to it.
torch.fx.wrap("checked_ids")


class FeatureTable(nn.Embedding):
    """A vector for each feature, drawn from a normal distribution."""

    def __init__(self, num_features: int, width: int, std: float, **options: Any) -> None:
        self.std = std
        super().__init__(_checks.size("num_features", num_features), width, **options)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.std)

    def forward(self, ids: Tensor, values: Tensor | None = None) -> Tensor:
        """(B, F, width), scaled by `values`."""
        if isinstance(ids, Tensor) and ids.is_cpu and self._index_select_serves():
            rows = self.weight.index_select(0, ids.flatten()).view(*ids.shape, self.embedding_dim)
        else:
            rows = super().forward(ids)
        return rows if values is None else rows * values.unsqueeze(-1).to(rows.dtype)

    def _index_select_serves(self) -> bool:
        """On a CPU its backward pass is 2 to 10 times as fast as that of `embedding`."""
        return not self.sparse and self.padding_idx is None and self.max_norm is None


def check_batch(
    ids: Tensor, values: Tensor | None, table: nn.Embedding, fields: int | None = None
) -> Tensor:
    """Returns the ids to use."""
    return checked_ids(ids, values, table.num_embeddings, fields)


def checked_ids(ids: Tensor, values: Tensor | None, features: int, fields: int | None) -> Tensor:
    _checks.check_ids(ids, values, fields)
    if torch.compiler.is_exporting():
        return ids
    if torch.compiler.is_compiling() or (ids.is_cuda and torch.cuda.is_current_stream_capturing()):
        # No value can be read here, and compiled code would wrap a negative id around.
        in_range = ids.clamp(0, features - 1)
        torch._assert_async((in_range == ids).all(), "ids must be in [0, num_features)")
        return in_range
    if not (ids.is_meta or _fallback.is_required(())) and ids.numel():
        for found in map(int, ids.aminmax()):
            if not 0 <= found < features:
                raise IndexError(
                    f"ids must be in [0, {features}), as num_features is {features}, "
                    f"but one is {found}"
                )
    return ids
