"""How both Cross operators tile their (B, D) inputs."""

import functools
from typing import Any

import torch

from crosskern.triton_kernels.launch import ceil_div, power_of_two, processors

_MOST_ROWS = 64
_STREAMED_COLUMNS = 2048


@functools.cache
def tiling(width: int, dtype: torch.dtype, arrays: int) -> dict[str, Any]:
    """For a kernel that holds `arrays` tiles at once.

    A row that fits in registers is RESIDENT, and is read once. A wider one is read twice in pieces,
    the second time from cache. Few warps to a row keep its sums cheap.
    """
    per_warp = 32 * (32 if arrays == 1 else 16) // (2 if dtype == torch.float64 else 1)
    columns = power_of_two(width)
    resident = columns <= 8 * per_warp
    if not resident:
        columns = _STREAMED_COLUMNS
    warps = 8 if columns > 1024 else 4
    return {
        "ROWS": min(_MOST_ROWS, max(1, warps * per_warp // columns)),
        "COLUMNS": columns,
        "RESIDENT": resident,
        "num_warps": warps,
    }


def backward_programs(rows: int, tile_rows: int, sum_rows: int, device: torch.device) -> int:
    """Enough to fill the card, while their `sum_rows` rows of sums stay smaller than the input."""
    return min(ceil_div(rows, max(tile_rows, sum_rows)), 4 * processors(device))
