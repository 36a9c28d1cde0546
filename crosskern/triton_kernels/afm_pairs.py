"""What AFM's forward and backward share: tiles of pairs, dropout, and the launch rules.

A tile is ROWS rows by PAIRS pairs, flattened, so F = 3 packs many rows into one matrix product.
Pair number n joins field n % F with the field n // F + 1 places on, around the circle. That visits
each pair once, with no table and no square root. Arrays in memory keep the usual order.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from crosskern import _checks, _dropout, _operators
from crosskern.triton_kernels.blocks import load_wide
from crosskern.triton_kernels.fm_pool import checked_fields
from crosskern.triton_kernels.launch import Arguments, ceil_div, power_of_two

PLANE_UNITS = tl.constexpr(_operators.UNITS_PER_PLANE)
# Operands are computed, not loaded, so there is nothing to pipeline.
COMPILER_OPTIONS = {"num_stages": 1}
_DISCARDED_BITS = tl.constexpr(32 - _dropout.DRAW_BITS)


@triton.jit
def join(
    mask: tl.tensor,
    row: tl.tensor,
    field: tl.tensor,
    distance: tl.tensor,
    exists: tl.tensor,
    F: tl.constexpr,
) -> tl.tuple:
    """The partner of `field`, the pair's index in a (B, P) array, and whether it is present."""
    partner = field + distance
    partner = tl.where(partner >= F, partner - F, partner)
    first = tl.minimum(field, partner).to(tl.uint32)
    second = tl.maximum(field, partner).to(tl.uint32)
    pair = first * (2 * F - 1 - first) // 2 + second - first - 1
    present = exists
    if mask is not None:
        present &= tl.load(mask + row * F + field, exists, other=0) != 0
        present &= tl.load(mask + row * F + partner, exists, other=0) != 0
    return partner, row * (F * (F - 1) // 2) + pair.to(tl.int64), present


@triton.jit
def pair_tile(
    mask: tl.tensor,
    row_tile: tl.tensor,
    step: tl.tensor,
    rows: tl.tensor,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tuple:
    """For each slot: (row, field, partner, present), its index, and whether it exists."""
    slot = tl.arange(0, ROWS * PAIRS)
    row = tl.cast(row_tile, tl.int64) * ROWS + slot // PAIRS
    number = step * PAIRS + slot % PAIRS
    exists = (row < rows) & (number < F * (F - 1) // 2)
    field = number % F
    partner, index, present = join(mask, row, field, number // F + 1, exists, F)
    return (row, field, partner, present), index, exists


@triton.jit
def load_field(
    e: tl.tuple, row: tl.tensor, field: tl.tensor, present: tl.tensor, k: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    starts = e[0] + row * e[1] + field.to(tl.int64) * e[2]
    pointers = starts[:, None] + k[None, :].to(tl.int64) * e[3]
    return load_wide(pointers, present[:, None] & (k < K)[None, :])


@triton.jit
def products(e: tl.tuple, pairs: tl.tuple, k: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """z. The fields of an absent pair are never read."""
    row, field, partner, present = pairs
    return load_field(e, row, field, present, k, K) * load_field(e, row, partner, present, k, K)


@triton.jit
def multiply_add(
    a: tl.tensor, b: tl.tensor, total: tl.tensor, e: tl.tuple, PRECISION: tl.constexpr
) -> tl.tensor:
    """total + a @ b, with a and b in the embeddings' dtype: that is what uses the tensor cores."""
    a, b = a.to(e[0].dtype.element_ty), b.to(e[0].dtype.element_ty)
    if a.dtype == tl.float64:
        # Triton's float64 dot fails to compile once a mask has had a part in an operand.
        total += tl.sum(a[:, :, None] * b[None, :, :], 1)
    else:
        total = tl.dot(a, b, total, input_precision=PRECISION)
    return total


@triton.jit
def loop_end(size: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """A constant where one step does, so that the loop vanishes. Otherwise a value from run time:
    a loop of known length gets unrolled, and spills registers."""
    return STEP if SIZE <= STEP else size


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def drop(
    values: tl.tensor, index: tl.tensor, seed: tl.tensor, threshold: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """The same draws as `crosskern._dropout`."""
    if seed is not None:
        key = tl.load(seed)
        low = index.to(tl.uint32) + key.to(tl.uint32)
        high = (index >> 32).to(tl.uint32) + (key >> 32).to(tl.uint32)
        kept = (_mix(_mix(low) ^ high) >> _DISCARDED_BITS).to(tl.int32) >= threshold
        values *= tl.where(kept, tl.full((), scale, values.dtype), 0)
    return values


class Inputs(NamedTuple):
    """The arguments of both operators, checked, as the kernels take them."""

    given: Arguments
    fields: tuple[Any, ...]  # e, mask
    network: tuple[Any, ...]  # weight, bias, score
    dropout: tuple[Any, ...]  # seed, threshold, scale
    units: int


def checked_inputs(
    embeddings: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    score: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
) -> Inputs:
    given = Arguments("embeddings", embeddings, 3)
    _, fields, width = given.shape
    units = _checks.shape_of("weight", weight, "(T, K)", 2, 2)[0]
    _checks.check_afm_fields(fields)
    _checks.check_probability("dropout_p", dropout_p)
    if seed is None and dropout_p:
        raise ValueError("seed must be given when dropout_p is not 0")
    network = (
        given.dense("weight", weight, (units, width)),
        given.optional("bias", bias, (units,)),
        given.dense("score", score, (units,)),
    )
    seed = given.optional("seed", seed, (), torch.int64)
    dropout = seed, _dropout.threshold(dropout_p), _dropout.scale(dropout_p)
    return Inputs(given, checked_fields(given, embeddings, mask), network, dropout, units)


def precision(dtype: torch.dtype) -> str:
    """Triton's default for float32 is TF32; torch's is full accuracy."""
    allows_tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allows_tf32 else "ieee"


@functools.cache
def pair_tiling(fields: int, slots: int) -> dict[str, int]:
    """Few rows to a tile give many programs, so take more only where that saves much padding."""
    pairs = fields * (fields - 1) // 2
    per_row = power_of_two(pairs, most=slots)
    if ceil_div(pairs, per_row) * per_row > 1.5 * pairs:
        per_row //= 4
    return {"F": fields, "ROWS": slots // per_row, "PAIRS": per_row}
