"""FM pooling, a thread to each number of the output.  e: (B, F, K);  out: (B, K)

out = sum_j e_j (sum_(i<j) e_i)      de_j = g (sum_i e_i - e_j)
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from crosskern.backends.triton import allocate
from crosskern.triton_kernels.blocks import load_wide, tile_numbers, wide_zeros
from crosskern.triton_kernels.launch import Arguments, ceil_div, launch

BLOCK = tl.constexpr(256)
# Loads in flight for each thread.
UNROLL = tl.constexpr(4)


@triton.jit
def _load_field(
    e: tl.tuple,
    mask: tl.tensor,
    row: tl.tensor,
    field: tl.tensor,
    k: tl.tensor,
    rows: tl.tensor,
    fields: tl.tensor,
) -> tl.tuple:
    present = row < rows
    if mask is not None:
        present &= tl.load(mask + row * fields + field, present, other=0) != 0
    offsets = row * e[1] + tl.cast(field, tl.int64) * e[2] + k * e[3]
    return load_wide(e[0] + offsets, present), present


@triton.jit(do_not_specialize=["rows"])
def fm_pool_forward(
    e: tl.tuple,
    mask: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    fields: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    index = tile_numbers(tl.program_id(0), BLOCK)
    row, k = index // WIDTH, index % WIDTH
    before, present = _load_field(e, mask, row, 0, k, rows, fields)
    total, count = wide_zeros((BLOCK,), out), present.to(tl.int32)
    for field in tl.range(1, fields, loop_unroll_factor=UNROLL):
        value, present = _load_field(e, mask, row, field, k, rows, fields)
        total += value * before
        before += value
        count += present.to(tl.int32)
    tl.store(out + index, tl.where(count > 1, total, 0), row < rows)


@triton.jit(do_not_specialize=["rows"])
def fm_pool_backward(
    grad: tl.tuple,
    e: tl.tuple,
    mask: tl.tensor,
    grad_e: tl.tensor,
    rows: tl.tensor,
    fields: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    index = tile_numbers(tl.program_id(0), BLOCK)
    row, k = index // WIDTH, index % WIDTH
    # The sum keeps its rounding error (Knuth's two-sum), so taking a large field out of it leaves
    # the small ones whole.
    high, low = wide_zeros((BLOCK,), grad_e), wide_zeros((BLOCK,), grad_e)
    count = tl.zeros((BLOCK,), tl.int32)
    for field in tl.range(fields, loop_unroll_factor=UNROLL):
        value, present = _load_field(e, mask, row, field, k, rows, fields)
        total = high + value
        taken = total - high
        low += (high - (total - taken)) + (value - taken)
        high = total
        count += present.to(tl.int32)

    g = load_wide(grad[0] + row * grad[1] + k * grad[2], row < rows)
    for field in tl.range(fields, loop_unroll_factor=UNROLL):
        value, present = _load_field(e, mask, row, field, k, rows, fields)
        result = tl.where(present & (count > 1), g * ((high - value) + low), 0)
        tl.store(grad_e + (row * fields + field) * WIDTH + k, result, row < rows)


def checked_fields(given: Arguments, embeddings: Tensor, mask: Tensor | None) -> tuple[Any, ...]:
    strided = given.strided("embeddings", embeddings, given.shape)
    return strided, given.optional("mask", mask, given.shape[:2], torch.bool)


def forward(embeddings: Tensor, mask: Tensor | None) -> Tensor:
    given = Arguments("embeddings", embeddings, 3)
    inputs = checked_fields(given, embeddings, mask)
    out = allocate.fm_pool_forward(embeddings, mask)
    if not embeddings.numel():
        return out.zero_()
    launch(fm_pool_forward, ceil_div(out.numel(), BLOCK.value), out, *inputs, out, *given.shape)
    return out


def backward(grad: Tensor, embeddings: Tensor, mask: Tensor | None) -> Tensor:
    given = Arguments("embeddings", embeddings, 3)
    rows, _, width = given.shape
    inputs = given.strided("grad", grad, (rows, width)), *checked_fields(given, embeddings, mask)
    result = allocate.fm_pool_backward(grad, embeddings, mask)
    if result.numel():
        programs = ceil_div(rows * width, BLOCK.value)
        launch(fm_pool_backward, programs, grad, *inputs, result, *given.shape)
    return result
