"""Pieces that the kernels share.

A `matrix` is (pointer, row stride, column stride). Row numbers are 64-bit, and so are offsets.
"""

import triton
import triton.language as tl

# A block of partial sums, as the kernels that finish a weight gradient read them.
SUM_PROGRAMS = tl.constexpr(64)
SUM_COLUMNS = tl.constexpr(32)


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """To the dtype of sums. After this, bfloat16 and float16 are the same to a kernel."""
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def wide_zeros(shape: tl.constexpr, pointer: tl.tensor) -> tl.tensor:
    return widen(tl.zeros(shape, pointer.dtype.element_ty))


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return widen(tl.load(pointers, mask, other=0.0))


@triton.jit
def tile_numbers(tile: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.cast(tile, tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def load_tile(
    matrix: tl.tuple, row: tl.tensor, row_exists: tl.tensor, column: tl.tensor, width: tl.tensor
) -> tl.tensor:
    offsets = row[:, None] * matrix[1] + column[None, :].to(tl.int64) * matrix[2]
    return load_wide(matrix[0] + offsets, row_exists[:, None] & (column < width)[None, :])


@triton.jit
def store_tile(
    pointer: tl.tensor,
    values: tl.tensor,
    row: tl.tensor,
    row_exists: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
) -> None:
    pointers = pointer + row[:, None] * width + column[None, :]
    tl.store(pointers, values, row_exists[:, None] & (column < width)[None, :])


@triton.jit
def load_row(pointer: tl.tensor, row: tl.tensor, column: tl.tensor, width: tl.tensor) -> tl.tensor:
    """One row of a contiguous matrix, shaped to broadcast over a tile."""
    column = column[None, :]
    return load_wide(pointer + tl.cast(row, tl.int64) * width + column, column < width)


@triton.jit
def add_rows(
    partial: tl.tensor, values: tl.tensor, column: tl.tensor, width: tl.tensor, started: tl.tensor
) -> None:
    """Add a tile's rows to sums that this program alone owns, so no atomic is needed."""
    column = column[None, :]
    before = load_wide(partial + column, (column < width) & started)
    tl.store(partial + column, before + tl.sum(values, 0, keep_dims=True), column < width)


@triton.jit
def sum_over_programs(
    partials: tl.tensor, stride: tl.tensor, programs: tl.tensor, column: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Columns of the programs' partial sums, added in a fixed order."""
    total = wide_zeros((SUM_PROGRAMS, column.shape[0]), partials)
    for tile in range(tl.cdiv(programs, SUM_PROGRAMS)):
        program = tile_numbers(tile, SUM_PROGRAMS)
        total += load_tile((partials, stride, 1), program, program < programs, column, width)
    return tl.sum(total, 0)
