"""The Cross stack in one pass.  x0, out: (B, D);  w, b: (L, D)

    c_l = b_0 + ... + b_(l-1)    q_l = c_l . w_l    p_l = x0 . w_l
    alpha_0 = 1    alpha_(l+1) = alpha_l (1 + p_l) + q_l    out = alpha_L x0 + c_L

    delta_L = g . x0    delta_l = delta_(l+1) (1 + p_l)
    dp_l = delta_(l+1) alpha_l    dq_l = sum_rows delta_(l+1)
    dx0 = alpha_L g + sum_l dp_l w_l
    dw_l = sum_rows dp_l x0 + dq_l c_l    db_j = sum_rows g + sum_(l>j) dq_l w_l

`dots` is (2 L + 1, B): alpha_0, p_0, alpha_1, ..., alpha_L. Saving alpha spares backward the q.
"""

import triton
import triton.language as tl
from torch import Tensor

from crosskern._checks import shape_of
from crosskern._operators import Results, wide
from crosskern.backends.triton import allocate
from crosskern.triton_kernels import row_tiles
from crosskern.triton_kernels.blocks import (
    SUM_COLUMNS,
    add_rows,
    load_row,
    load_tile,
    load_wide,
    store_tile,
    sum_over_programs,
    tile_numbers,
    wide_zeros,
)
from crosskern.triton_kernels.launch import Arguments, ceil_div, launch, power_of_two, zeroed

FINISH_LAYERS = tl.constexpr(16)


@triton.jit
def _saved(dots: tl.tensor, index: tl.tensor, row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return dots + tl.cast(index, tl.int64) * rows + row[:, None]


@triton.jit
def _advance(
    alpha: tl.tensor,
    p: tl.tensor,
    q: tl.tensor,
    dots: tl.tensor,
    layer: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
) -> tl.tensor:
    if dots is not None:
        tl.store(_saved(dots, 2 * layer, row, rows), alpha, (row < rows)[:, None])
        tl.store(_saved(dots, 2 * layer + 1, row, rows), p, (row < rows)[:, None])
    return alpha * (1 + p) + q


@triton.jit(do_not_specialize=["rows", "layers"])
def cross_net_forward(
    x0: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    dots: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    layers: tl.tensor,
    LAYERS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    row = tile_numbers(tl.program_id(0), ROWS)
    exists = row < rows
    alpha = wide_zeros((ROWS, 1), out) + 1

    if RESIDENT:
        column = tl.arange(0, COLUMNS)
        x = load_tile(x0, row, exists, column, width)
        c = wide_zeros((1, COLUMNS), out)
        for layer in range(layers):
            w = load_row(weight, layer, column, width)
            p, q = tl.sum(x * w, 1, keep_dims=True), tl.sum(c * w, 1, keep_dims=True)
            alpha = _advance(alpha, p, q, dots, layer, row, rows)
            c += load_row(bias, layer, column, width)
        store_tile(out, alpha * x + c, row, exists, column, width)
    else:
        # All layers' dots are gathered piece by piece, so x0 is read twice at any depth.
        slot = tl.arange(0, LAYERS)[None, :]
        all_p, all_q = wide_zeros((ROWS, LAYERS), out), wide_zeros((1, LAYERS), out)
        for first in range(0, width, COLUMNS):
            column = first + tl.arange(0, COLUMNS)
            x = load_tile(x0, row, exists, column, width)
            c = wide_zeros((1, COLUMNS), out)
            for layer in range(layers):
                w = load_row(weight, layer, column, width)
                all_p += tl.where(slot == layer, tl.sum(x * w, 1, keep_dims=True), 0)
                all_q += tl.where(slot == layer, tl.sum(c * w, 1, keep_dims=True), 0)
                c += load_row(bias, layer, column, width)
        for layer in range(layers):
            p = tl.sum(tl.where(slot == layer, all_p, 0), 1, keep_dims=True)
            q = tl.sum(tl.where(slot == layer, all_q, 0), 1, keep_dims=True)
            alpha = _advance(alpha, p, q, dots, layer, row, rows)
        for first in range(0, width, COLUMNS):
            column = first + tl.arange(0, COLUMNS)
            c = wide_zeros((1, COLUMNS), out)
            for layer in range(layers):
                c += load_row(bias, layer, column, width)
            x = load_tile(x0, row, exists, column, width)
            store_tile(out, alpha * x + c, row, exists, column, width)

    if dots is not None:
        tl.store(_saved(dots, 2 * layers, row, rows), alpha, exists[:, None])


@triton.jit(do_not_specialize=["rows", "layers"])
def cross_net_backward(
    grad: tl.tuple,
    x0: tl.tuple,
    weight: tl.tensor,
    dots: tl.tensor,
    grad_x0: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    layers: tl.tensor,
    LAYERS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    """A program's `partials` are L rows for dp x0, one for g, and then LAYERS numbers for dq."""
    program = tl.program_id(0)
    pieces = 1 if RESIDENT else tl.cdiv(width, COLUMNS)
    row_size = tl.cast(width, tl.int64)
    own = program * ((layers + 1) * row_size + LAYERS)
    slot = tl.arange(0, LAYERS)
    dq = wide_zeros((LAYERS,), dots)

    for tile in range(program, tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = tile_numbers(tile, ROWS)
        exists = row < rows
        last_delta = wide_zeros((ROWS, 1), dots)
        g, x = wide_zeros((ROWS, COLUMNS), dots), wide_zeros((ROWS, COLUMNS), dots)
        for piece in range(pieces):
            column = piece * COLUMNS + tl.arange(0, COLUMNS)
            g = load_tile(grad, row, exists, column, width)
            x = load_tile(x0, row, exists, column, width)
            last_delta += tl.sum(g * x, 1, keep_dims=True)

        for piece in range(pieces):
            column = piece * COLUMNS + tl.arange(0, COLUMNS)
            if not RESIDENT:
                g = load_tile(grad, row, exists, column, width)
                x = load_tile(x0, row, exists, column, width)
            if partials is not None:
                add_rows(partials + own + layers * row_size, g, column, width, tile != program)
            dx = g * load_wide(_saved(dots, 2 * layers, row, rows), exists[:, None])
            delta = last_delta
            for step in range(layers):
                layer = layers - 1 - step
                dp = delta * load_wide(_saved(dots, 2 * layer, row, rows), exists[:, None])
                if grad_x0 is not None:
                    dx += dp * load_row(weight, layer, column, width)
                if partials is not None:
                    add_rows(
                        partials + own + layer * row_size, dp * x, column, width, tile != program
                    )
                    dq += tl.where((slot == layer) & (piece == 0), tl.sum(delta, 0), 0)
                delta += delta * load_wide(_saved(dots, 2 * layer + 1, row, rows), exists[:, None])
            if grad_x0 is not None:
                store_tile(grad_x0, dx, row, exists, column, width)
        tl.debug_barrier()  # Other threads may read these sums back for the next tile.

    if partials is not None:
        tl.store(partials + own + (layers + 1) * row_size + slot, dq)


@triton.jit(do_not_specialize=["programs", "layers"])
def cross_net_finish(
    partials: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    programs: tl.tensor,
    width: tl.tensor,
    layers: tl.tensor,
    LAYERS: tl.constexpr,
) -> None:
    """A program finishes some columns of one layer."""
    layer = tl.program_id(0) % layers
    column = tile_numbers(tl.program_id(0) // layers, SUM_COLUMNS)
    row_size = tl.cast(width, tl.int64)
    stride = (layers + 1) * row_size + LAYERS
    dw = sum_over_programs(partials + layer * row_size, stride, programs, column, width)
    db = sum_over_programs(partials + layers * row_size, stride, programs, column, width)

    own_dq, c = wide_zeros((FINISH_LAYERS,), partials), wide_zeros((SUM_COLUMNS,), partials)
    for tile in range(tl.cdiv(layers, FINISH_LAYERS)):
        other = tile_numbers(tile, FINISH_LAYERS)
        dq = sum_over_programs(partials + (layers + 1) * row_size, stride, programs, other, layers)
        own_dq += tl.where(other == layer, dq, 0)
        c += tl.sum(load_tile((bias, width, 1), other, other < layer, column, width), 0)
        later = load_tile(
            (weight, width, 1), other, (other > layer) & (other < layers), column, width
        )
        db += tl.sum(tl.where(other > layer, dq, 0)[:, None] * later, 0)
    tl.store(grad_weight + layer * row_size + column, dw + tl.sum(own_dq) * c, column < width)
    tl.store(grad_bias + layer * row_size + column, db, column < width)


def _checked_weights(given: Arguments, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    stack = shape_of("weight", weight, "(L, D)", 2, 2)[0], given.shape[1]
    return given.dense("weight", weight, stack), given.dense("bias", bias, stack)


def forward(x0: Tensor, weight: Tensor, bias: Tensor, save: bool) -> Results:
    given = Arguments("x0", x0, 2)
    rows, width = given.shape
    weight, bias = _checked_weights(given, weight, bias)
    inputs = given.strided("x0", x0, given.shape), weight, bias
    results = allocate.cross_net_forward(x0, weight, bias, save)
    if not (rows and width):
        return zeroed(*results)
    layers, tiling = weight.shape[0], row_tiles.tiling(width, x0.dtype, 1)
    sizes = rows, width, layers, power_of_two(layers, 16)
    launch(
        cross_net_forward, ceil_div(rows, tiling["ROWS"]), x0, *inputs, *results, *sizes, **tiling
    )
    return results


def backward(
    grad: Tensor, x0: Tensor, weight: Tensor, bias: Tensor, dots: Tensor, *wanted: bool
) -> Results:
    given = Arguments("x0", x0, 2)
    shape = rows, width = given.shape
    weight, bias = _checked_weights(given, weight, bias)
    layers = weight.shape[0]
    dots = given.dense("dots", dots, (2 * layers + 1, rows), wide(x0.dtype))
    inputs = given.strided("grad", grad, shape), given.strided("x0", x0, shape), weight, dots
    results = allocate.cross_net_backward(grad, x0, weight, bias, dots, *wanted)
    if not (rows and width):
        return zeroed(*results)
    grad_x0, grad_weight, grad_bias = results

    tiling = row_tiles.tiling(width, x0.dtype, 2)
    programs = row_tiles.backward_programs(rows, tiling["ROWS"], layers + 1, x0.device)
    slots = power_of_two(layers, 16)
    sizes = width, layers, slots
    partials = None
    if grad_weight is not None and layers:
        partials = dots.new_empty((programs, (layers + 1) * width + slots))
    launch(cross_net_backward, programs, x0, *inputs, grad_x0, partials, rows, *sizes, **tiling)
    if partials is not None:
        blocks = layers * ceil_div(width, SUM_COLUMNS.value)
        tensors = partials, weight, bias, grad_weight, grad_bias
        launch(cross_net_finish, blocks, x0, *tensors, programs, *sizes)
    return results
