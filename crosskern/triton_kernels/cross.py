"""One Cross layer.  x0, x, out: (B, D);  w, b: (D,)

s = x . w       out = s x0 + b [+ x]
ds = g . x0     dx0 = s g      dx = ds w [+ g]      dw = sum_rows ds x      db = sum_rows g
"""

import triton
import triton.language as tl
from torch import Tensor

from crosskern._operators import Results, wide
from crosskern.backends.triton import allocate
from crosskern.triton_kernels import row_tiles
from crosskern.triton_kernels.blocks import (
    SUM_COLUMNS,
    add_rows,
    load_row,
    load_tile,
    store_tile,
    sum_over_programs,
    tile_numbers,
    wide_zeros,
)
from crosskern.triton_kernels.launch import Arguments, ceil_div, launch, zeroed


@triton.jit(do_not_specialize=["rows"])
def cross_forward(
    x0: tl.tuple,
    x: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    RESIDUAL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    row = tile_numbers(tl.program_id(0), ROWS)
    exists = row < rows
    pieces = 1 if RESIDENT else tl.cdiv(width, COLUMNS)

    s = wide_zeros((ROWS, 1), out)
    x_tile = wide_zeros((ROWS, COLUMNS), out)
    for piece in range(pieces):
        column = piece * COLUMNS + tl.arange(0, COLUMNS)
        x_tile = load_tile(x, row, exists, column, width)
        s += tl.sum(x_tile * load_row(weight, 0, column, width), 1, keep_dims=True)

    for piece in range(pieces):
        column = piece * COLUMNS + tl.arange(0, COLUMNS)
        result = s * load_tile(x0, row, exists, column, width) + load_row(bias, 0, column, width)
        if RESIDUAL:
            result += x_tile if RESIDENT else load_tile(x, row, exists, column, width)
        store_tile(out, result, row, exists, column, width)


@triton.jit(do_not_specialize=["rows"])
def cross_backward(
    grad: tl.tuple,
    x0: tl.tuple,
    x: tl.tuple,
    weight: tl.tensor,
    grad_x0: tl.tensor,
    grad_x: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    RESIDUAL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    """`partials` is (programs, 2, D), for dw and db."""
    program = tl.program_id(0)
    pieces = 1 if RESIDENT else tl.cdiv(width, COLUMNS)
    for tile in range(program, tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = tile_numbers(tile, ROWS)
        exists = row < rows
        s, ds = wide_zeros((ROWS, 1), weight), wide_zeros((ROWS, 1), weight)
        g, x_tile = wide_zeros((ROWS, COLUMNS), weight), wide_zeros((ROWS, COLUMNS), weight)
        for piece in range(pieces):
            column = piece * COLUMNS + tl.arange(0, COLUMNS)
            g = load_tile(grad, row, exists, column, width)
            x_tile = load_tile(x, row, exists, column, width)
            ds += tl.sum(g * load_tile(x0, row, exists, column, width), 1, keep_dims=True)
            s += tl.sum(x_tile * load_row(weight, 0, column, width), 1, keep_dims=True)

        for piece in range(pieces):
            column = piece * COLUMNS + tl.arange(0, COLUMNS)
            if not RESIDENT:
                g = load_tile(grad, row, exists, column, width)
                x_tile = load_tile(x, row, exists, column, width)
            if grad_x0 is not None:
                store_tile(grad_x0, s * g, row, exists, column, width)
            if grad_x is not None:
                dx = ds * load_row(weight, 0, column, width)
                store_tile(grad_x, dx + g if RESIDUAL else dx, row, exists, column, width)
            if partials is not None:
                own = partials + program.to(tl.int64) * 2 * width
                add_rows(own, ds * x_tile, column, width, tile != program)
                add_rows(own + width, g, column, width, tile != program)
        tl.debug_barrier()  # Other threads may read these sums back for the next tile.


@triton.jit(do_not_specialize=["programs"])
def cross_finish(
    partials: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    programs: tl.tensor,
    width: tl.tensor,
) -> None:
    column = tile_numbers(tl.program_id(0), SUM_COLUMNS)
    dw = sum_over_programs(partials, 2 * width, programs, column, width)
    db = sum_over_programs(partials + width, 2 * width, programs, column, width)
    tl.store(grad_weight + column, dw, column < width)
    tl.store(grad_bias + column, db, column < width)


def forward(x0: Tensor, x: Tensor, weight: Tensor, bias: Tensor, residual: bool) -> Tensor:
    given = Arguments("x0", x0, 2)
    shape = rows, width = given.shape
    inputs = (
        given.strided("x0", x0, shape),
        given.strided("x", x, shape),
        given.dense("weight", weight, (width,)),
        given.dense("bias", bias, (width,)),
    )
    out = allocate.cross_forward(x0, x, weight, bias, residual)
    if rows and width:
        tiling = row_tiles.tiling(width, x0.dtype, 2)
        programs = ceil_div(rows, tiling["ROWS"])
        launch(cross_forward, programs, x0, *inputs, out, rows, width, residual, **tiling)
    return out


def backward(
    grad: Tensor, x0: Tensor, x: Tensor, weight: Tensor, residual: bool, *wanted: bool
) -> Results:
    given = Arguments("x0", x0, 2)
    shape = rows, width = given.shape
    inputs = (
        given.strided("grad", grad, shape),
        given.strided("x0", x0, shape),
        given.strided("x", x, shape),
        given.dense("weight", weight, (width,)),
    )
    results = allocate.cross_backward(grad, x0, x, weight, residual, *wanted)
    if not (rows and width):
        return zeroed(*results)
    grad_x0, grad_x, grad_weight, grad_bias = results

    tiling = row_tiles.tiling(width, x0.dtype, 3)
    programs = row_tiles.backward_programs(rows, tiling["ROWS"], 2, x0.device)
    partials = None
    if grad_weight is not None:
        partials = x0.new_empty((programs, 2, width), dtype=wide(x0.dtype))
    outputs = grad_x0, grad_x, partials
    launch(cross_backward, programs, x0, *inputs, *outputs, rows, width, residual, **tiling)
    if partials is not None:
        blocks = ceil_div(width, SUM_COLUMNS.value)
        launch(cross_finish, blocks, x0, partials, grad_weight, grad_bias, programs, width)
    return results
