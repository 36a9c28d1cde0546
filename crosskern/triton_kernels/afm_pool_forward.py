"""AFM pooling, forward, in one pass.  e: (B, F, K);  W: (T, K);  out: (B, K)

    z = e_i e_j for i < j    s = score . relu(W z + bias)    a = softmax(s)    out = sum r a z

r is the dropout factor. Each slot of a tile runs a softmax of its own over the pairs that pass
through it, and a row's slots are merged at the end, so the loop has no sum across pairs.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from crosskern._operators import Results
from crosskern.backends.triton import allocate
from crosskern.triton_kernels import afm_pairs
from crosskern.triton_kernels.afm_pairs import (
    PLANE_UNITS,
    drop,
    loop_end,
    multiply_add,
    pair_tile,
    products,
)
from crosskern.triton_kernels.blocks import (
    load_tile,
    load_wide,
    store_tile,
    tile_numbers,
    wide_zeros,
)
from crosskern.triton_kernels.launch import ceil_div, launch, power_of_two, zeroed


@triton.jit
def _shift(top: tl.tensor) -> tl.tensor:
    """What to take from scores before exp. With no pair so far, the top is minus infinity."""
    return tl.where(top == -float("inf"), 0, top)


@triton.jit
def _save_bits(
    relu_bits: tl.tensor,
    hidden: tl.tensor,
    first_unit: tl.tensor,
    index: tl.tensor,
    saves: tl.tensor,
    plane_size: tl.tensor,
    T: tl.constexpr,
) -> None:
    SLOTS: tl.constexpr = hidden.shape[0]
    PLANES: tl.constexpr = hidden.shape[1] // PLANE_UNITS
    bit = 1 << (tl.arange(0, hidden.shape[1]) % PLANE_UNITS)
    bits = tl.sum(
        tl.reshape(tl.where(hidden > 0, bit[None, :], 0), (SLOTS, PLANES, PLANE_UNITS)), 2
    )
    plane = first_unit // PLANE_UNITS + tl.arange(0, PLANES)
    wanted = saves[:, None] & ((plane == 0) | (plane * PLANE_UNITS < T))[None, :]
    tl.store(relu_bits + plane[None, :] * plane_size + index[:, None], bits.to(tl.int16), wanted)


@triton.jit(do_not_specialize=["rows", "threshold"])
def afm_pool_forward(
    e: tl.tuple,
    mask: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    score: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    scale: tl.float64,
    out: tl.tensor,
    attention: tl.tensor,
    relu_bits: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    units: tl.tensor,
    K: tl.constexpr,
    T: tl.constexpr,
    PRECISION: tl.constexpr,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    UNITS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program pools COLUMNS of K. Its matrix products are UNITS wide and DEPTH deep."""
    P: tl.constexpr = F * (F - 1) // 2
    SLOTS: tl.constexpr = ROWS * PAIRS
    PIECES: tl.constexpr = (K + COLUMNS - 1) // COLUMNS + (K == 0)
    row_tile, piece = tl.program_id(0) // PIECES, tl.program_id(0) % PIECES
    column = piece * COLUMNS + tl.arange(0, COLUMNS)

    pooled, total = wide_zeros((SLOTS, COLUMNS), out), wide_zeros((SLOTS,), out)
    top = total - float("inf")
    for step in range((P + PAIRS - 1) // PAIRS):
        pairs, index, exists = pair_tile(mask, row_tile, step, rows, F, ROWS, PAIRS)
        saves = exists & (piece == 0)
        if K <= DEPTH:
            z = products(e, pairs, column, K)

        s = wide_zeros((SLOTS,), out)
        for first_unit in range(0, loop_end(units, T, UNITS), UNITS):
            unit = first_unit + tl.arange(0, UNITS)
            hidden = wide_zeros((SLOTS, UNITS), out)
            for first in range(0, loop_end(width, K, DEPTH), DEPTH):
                k = first + tl.arange(0, DEPTH)
                w = load_tile((weight, 1, K), k, k < K, unit, T)
                part = z if K <= DEPTH else products(e, pairs, k, K)
                hidden = multiply_add(part, w, hidden, e, PRECISION)
            if bias is not None:
                hidden += load_wide(bias + unit, unit < T)[None, :]
            # Not tl.maximum, which would lose a NaN.
            s += tl.sum(
                tl.where(hidden < 0, 0, hidden) * load_wide(score + unit, unit < T)[None, :], 1
            )
            if relu_bits is not None:
                _save_bits(relu_bits, hidden, first_unit, index, saves, rows.to(tl.int64) * P, T)
        s = tl.where(pairs[3], s, -float("inf"))
        if attention is not None:
            tl.store(attention + index, s, saves)

        new_top = tl.maximum(top, s)
        fade, share = tl.exp(top - _shift(new_top)), tl.exp(s - _shift(new_top))
        top, total = new_top, total * fade + share
        if K > DEPTH:
            z = products(e, pairs, column, K)
        pooled = pooled * fade[:, None] + drop(share, index, seed, threshold, scale)[:, None] * z

    slot_tops = tl.reshape(top, (ROWS, PAIRS))
    row_top = _shift(tl.max(slot_tops, 1, keep_dims=True))
    fades = tl.exp(slot_tops - row_top)
    row_total = tl.sum(tl.reshape(total, (ROWS, PAIRS)) * fades, 1, keep_dims=True)
    row_total = tl.where(row_total == 0, 1, row_total)
    result = tl.sum(tl.reshape(pooled, (ROWS, PAIRS, COLUMNS)) * fades[:, :, None], 1) / row_total
    row = tile_numbers(row_tile, ROWS)
    store_tile(out, result, row, row < rows, column, K)

    if attention is not None:
        tl.debug_barrier()  # Other threads wrote the scores that this one turns into attention.
        for step in range((P + PAIRS - 1) // PAIRS):
            pair = step * PAIRS + tl.arange(0, PAIRS)
            owned = (row < rows) & (piece == 0)
            scores = load_tile((attention, P, 1), row, owned, pair, P)
            store_tile(attention, tl.exp(scores - row_top) / row_total, row, owned, pair, P)


@functools.cache
def _tiling(fields: int, width: int, units: int, dtype: torch.dtype) -> dict[str, Any]:
    """Wider dtypes get smaller tiles: the largest that spill no register on sm_80 to sm_90."""
    size = dtype.itemsize
    columns = power_of_two(width, 16, 128 if size == 8 else 256)
    is_narrow = columns <= 32
    return {
        **afm_pairs.pair_tiling(fields, 16 if size == 8 else 64 if columns <= 64 else 32),
        "UNITS": power_of_two(units, 16, (128 if is_narrow or size == 8 else 256) // size),
        "DEPTH": min(columns, 16 if size == 8 else 32),
        "COLUMNS": columns,
        "num_warps": 4 if columns * size <= 64 else 8,
        **afm_pairs.COMPILER_OPTIONS,
    }


def forward(embeddings: Tensor, *arguments: Any) -> Results:
    inputs = afm_pairs.checked_inputs(embeddings, *arguments[:-2])
    rows, fields, width = inputs.given.shape
    results = allocate.afm_pool_forward(embeddings, *arguments)
    if not rows or fields < 2:
        return zeroed(*results)
    tiling = _tiling(fields, width, inputs.units, embeddings.dtype)
    programs = ceil_div(rows, tiling["ROWS"]) * max(1, ceil_div(width, tiling["COLUMNS"]))
    tensors = *inputs.fields, *inputs.network, *inputs.dropout, *results
    sizes = rows, *(width, inputs.units) * 2, afm_pairs.precision(embeddings.dtype)
    launch(afm_pool_forward, programs, embeddings, *tensors, *sizes, **tiling)
    return results
