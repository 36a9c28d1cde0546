"""AFM pooling, backward, from the saved attention a and the ReLU's 0/1 pattern m.

    da = r (g . z) + the returned attention's gradient      ds = a (da - sum a da)
    dz = r a g + ds sum_t m_t score_t W_t                   de_i = sum_(j != i) dz e_j
    G_t = sum ds m_t z      n_t = sum ds m_t                (over pairs and rows)
    dW_t = score_t G_t      dbias_t = score_t n_t           dscore_t = W_t . G_t + bias_t n_t

Three launches: ds; then de and partial G side by side; then the sums. Each field gathers its own
de, which forms dz twice for a pair but needs no scatter and no atomic.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from crosskern._operators import Results, bit_planes, wide
from crosskern.backends.triton import allocate
from crosskern.triton_kernels import afm_pairs
from crosskern.triton_kernels.afm_pairs import (
    PLANE_UNITS,
    drop,
    join,
    load_field,
    loop_end,
    multiply_add,
    pair_tile,
    products,
)
from crosskern.triton_kernels.blocks import (
    SUM_COLUMNS,
    load_tile,
    load_wide,
    store_tile,
    sum_over_programs,
    tile_numbers,
    wide_zeros,
    widen,
)
from crosskern.triton_kernels.launch import ceil_div, launch, power_of_two, processors, zeroed

# More tiles than this in one running sum would make it too coarse.
_MOST_TILES_PER_SPLIT = 256


@triton.jit(do_not_specialize=["rows", "threshold"])
def afm_pool_score_gradients(
    e: tl.tuple,
    mask: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    scale: tl.float64,
    grad: tl.tuple,
    attention: tl.tensor,
    grad_attention: tl.tensor,
    ds: tl.tensor,
    rows: tl.tensor,
    K: tl.constexpr,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`ds` holds da until a row's mean is known."""
    P: tl.constexpr = F * (F - 1) // 2
    mean = wide_zeros((ROWS * PAIRS,), ds)
    for step in range((P + PAIRS - 1) // PAIRS):
        pairs, index, exists = pair_tile(mask, tl.program_id(0), step, rows, F, ROWS, PAIRS)
        terms = wide_zeros((ROWS * PAIRS, COLUMNS), ds)
        for first in range(0, K, COLUMNS):
            k = first + tl.arange(0, COLUMNS)
            terms += load_tile(grad, pairs[0], pairs[3], k, K) * products(e, pairs, k, K)
        da = drop(tl.sum(terms, 1), index, seed, threshold, scale)
        if grad_attention is not None:
            da += load_wide(grad_attention + index, pairs[3])
        tl.store(ds + index, da, exists)
        mean += load_wide(attention + index, exists) * da

    row_mean = tl.sum(tl.reshape(mean, (ROWS, PAIRS)), 1, keep_dims=True)
    row = tile_numbers(tl.program_id(0), ROWS)
    tl.debug_barrier()  # Other threads wrote the da that this one reads.
    for step in range((P + PAIRS - 1) // PAIRS):
        pair = step * PAIRS + tl.arange(0, PAIRS)
        a = load_tile((attention, P, 1), row, row < rows, pair, P)
        centred = load_tile((ds, P, 1), row, row < rows, pair, P) - row_mean
        store_tile(ds, a * centred, row, row < rows, pair, P)


@triton.jit
def _pattern(
    bits: tl.tuple,
    index: tl.tensor,
    present: tl.tensor,
    first_unit: tl.tensor,
    T: tl.constexpr,
    UNITS: tl.constexpr,
) -> tl.tensor:
    """m, from (relu_bits, the size of a plane)."""
    plane = first_unit // PLANE_UNITS + tl.arange(0, UNITS // PLANE_UNITS)
    pointers = bits[0] + plane[None, :] * bits[1] + index[:, None]
    words = tl.load(pointers, present[:, None] & (plane * PLANE_UNITS < T)[None, :], other=0)
    on = (words.to(tl.int32)[:, :, None] >> tl.arange(0, PLANE_UNITS)[None, None, :]) & 1
    return tl.reshape(on, (index.shape[0], UNITS)) != 0


@triton.jit
def _field_gradients(
    program: tl.tensor,
    fields: tl.tuple,
    network: tl.tuple,
    saved: tl.tuple,
    mask: tl.tensor,
    seed: tl.tensor,
    dropout: tl.tuple,
    K: tl.constexpr,
    T: tl.constexpr,
    PRECISION: tl.constexpr,
    F: tl.constexpr,
    SLOTS: tl.constexpr,
    UNITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Some columns of de, for a run of the batch's B F fields."""
    e, grad, grad_e, rows = fields
    weight, score, units = network
    attention, ds, bits = saved
    PIECES: tl.constexpr = (K + COLUMNS - 1) // COLUMNS
    k = program % PIECES * COLUMNS + tl.arange(0, COLUMNS)
    slot = tile_numbers(program // PIECES, SLOTS)
    row, field = slot // F, (slot % F).to(tl.int32)
    exists = row < rows

    g = load_tile(grad, row, exists, k, K)
    total = wide_zeros((SLOTS, COLUMNS), ds)
    for distance in range(1, F):
        partner, index, present = join(mask, row, field, distance, exists, F)
        through_relu = wide_zeros((SLOTS, COLUMNS), ds)
        for first_unit in range(0, loop_end(units, T, UNITS), UNITS):
            unit = first_unit + tl.arange(0, UNITS)
            w = load_tile((weight, K, 1), unit.to(tl.int64), unit < T, k, K)
            w *= load_wide(score + unit, unit < T)[:, None]
            m = tl.where(_pattern(bits, index, present, first_unit, T, UNITS), 1.0, 0.0)
            through_relu = multiply_add(m, w, through_relu, e, PRECISION)
        kept = drop(load_wide(attention + index, present), index, seed, dropout[0], dropout[1])
        dz = kept[:, None] * g + load_wide(ds + index, present)[:, None] * through_relu
        total += tl.where(present[:, None], dz * load_field(e, row, partner, present, k, K), 0)
    store_tile(grad_e, total, slot, exists, k, K)


@triton.jit
def _weight_sums(
    program: tl.tensor,
    e: tl.tuple,
    mask: tl.tensor,
    saved: tl.tuple,
    partials: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    K: tl.constexpr,
    T: tl.constexpr,
    PRECISION: tl.constexpr,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    UNITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A block of G over every `splits`-th tile of pairs. `partials` is (splits, T, K + 1): G, n."""
    _attention, ds, bits = saved
    STEPS: tl.constexpr = (F * (F - 1) // 2 + PAIRS - 1) // PAIRS
    PIECES: tl.constexpr = (K + COLUMNS - 1) // COLUMNS
    split, block = program % splits, program // splits
    first_unit, piece = block // PIECES * UNITS, block % PIECES
    k = piece * COLUMNS + tl.arange(0, COLUMNS)

    G, n = wide_zeros((UNITS, COLUMNS), ds), wide_zeros((ROWS * PAIRS, UNITS), ds)
    for tile in range(split, tl.cdiv(rows.to(tl.int64), ROWS) * STEPS, splits):
        step = tl.cast(tile % STEPS, tl.int32)
        pairs, index, _exists = pair_tile(mask, tile // STEPS, step, rows, F, ROWS, PAIRS)
        m = _pattern(bits, index, pairs[3], first_unit, T, UNITS)
        ds_m = tl.where(m, load_wide(ds + index, pairs[3])[:, None], 0)
        G = multiply_add(tl.trans(ds_m), products(e, pairs, k, K), G, e, PRECISION)
        n += ds_m

    unit = first_unit + tl.arange(0, UNITS)
    starts = partials + (split.to(tl.int64) * T + unit) * (K + 1)
    tl.store(starts[:, None] + k[None, :], G, (unit < T)[:, None] & (k < K)[None, :])
    tl.store(starts + K, tl.sum(n, 0), (unit < T) & (piece == 0))


@triton.jit(do_not_specialize=["rows", "threshold", "splits"])
def afm_pool_backward(
    e: tl.tuple,
    mask: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    scale: tl.float64,
    grad: tl.tuple,
    attention: tl.tensor,
    ds: tl.tensor,
    relu_bits: tl.tensor,
    weight: tl.tensor,
    score: tl.tensor,
    grad_e: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    units: tl.tensor,
    K: tl.constexpr,
    T: tl.constexpr,
    PRECISION: tl.constexpr,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    UNITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The first programs sum G, since they run longest. The rest gather de."""
    saved = attention, ds, (relu_bits, rows.to(tl.int64) * (F * (F - 1) // 2))
    summing = splits * ((T + UNITS - 1) // UNITS * ((K + COLUMNS - 1) // COLUMNS))
    program = tl.program_id(0)
    if program < summing:
        if partials is not None:
            _weight_sums(
                program, e, mask, saved, partials, rows, splits,
                K, T, PRECISION, F, ROWS, PAIRS, UNITS, COLUMNS,
            )  # fmt: skip
    elif grad_e is not None:
        _field_gradients(
            program - summing, (e, grad, grad_e, rows), (weight, score, units), saved, mask, seed,
            (threshold, scale), K, T, PRECISION, F, ROWS * PAIRS, UNITS, COLUMNS,
        )  # fmt: skip


@triton.jit(do_not_specialize=["splits"])
def afm_pool_finish(
    partials: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    score: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    grad_score: tl.tensor,
    splits: tl.tensor,
    K: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """A program finishes one hidden unit."""
    unit = tl.program_id(0).to(tl.int64)
    own_score = widen(tl.load(score + unit))
    dscore = wide_zeros((SUM_COLUMNS,), partials)
    for first in range(0, K + 1, SUM_COLUMNS):
        k = first + tl.arange(0, SUM_COLUMNS)
        sums = sum_over_programs(partials + unit * (K + 1), T * (K + 1), splits, k, K + 1)
        tl.store(grad_weight + unit * K + k, own_score * sums, k < K)
        tl.store(grad_bias + unit + k - K, own_score * sums, k == K)
        dscore += sums * load_wide(weight + unit * K + k, k < K)
        if bias is not None:
            dscore += sums * load_wide(bias + unit + k - K, k == K)
    tl.store(grad_score + unit, tl.sum(dscore))


@functools.cache
def _tilings(
    fields: int, width: int, units: int, dtype: torch.dtype, for_weights: bool
) -> tuple[dict[str, Any], ...]:
    # Without tensor cores a product holds far more of its operands in registers.
    pairs = afm_pairs.pair_tiling(fields, 128 // dtype.itemsize)
    scores = {**pairs, "COLUMNS": power_of_two(width, 1, 32)}
    spills_at_32 = dtype == torch.float64 or (dtype == torch.float32 and not for_weights)
    main = {
        **pairs,
        "UNITS": power_of_two(units, 16, 16 if spills_at_32 else 32),
        "COLUMNS": power_of_two(width, 16, 16 if dtype == torch.float64 else 32),
        "num_warps": 8 if dtype == torch.float64 else 4,
        **afm_pairs.COMPILER_OPTIONS,
    }
    return scores, main


def backward(
    grad: Tensor, grad_attention: Tensor | None, embeddings: Tensor, *arguments: Any
) -> Results:
    given, fields, network, dropout, units = afm_pairs.checked_inputs(embeddings, *arguments[:6])
    rows, count, width = given.shape
    per_pair, dtype = (rows, count * (count - 1) // 2), wide(embeddings.dtype)
    attention = given.dense("attention", arguments[6], per_pair, dtype)
    relu_bits = given.dense("relu_bits", arguments[7], (bit_planes(units), *per_pair), torch.int16)
    grad_attention = given.optional("grad_attention", grad_attention, per_pair, dtype)
    shared = *fields, *dropout, given.strided("grad", grad, (rows, width)), attention
    results = allocate.afm_pool_backward(grad, grad_attention, embeddings, *arguments)
    # With K = 0 a row's pairs all score the same, whatever the weights.
    if not (attention.numel() and width):
        return zeroed(*results)
    grad_e, *weight_grads = results

    scores_tiling, tiling = _tilings(count, width, units, embeddings.dtype, arguments[-1])
    row_tiles = ceil_div(rows, tiling["ROWS"])
    ds = torch.empty_like(attention)
    tensors = *shared, grad_attention, ds
    launch(afm_pool_score_gradients, row_tiles, grad, *tensors, rows, width, **scores_tiling)

    pieces = ceil_div(width, tiling["COLUMNS"])
    blocks = pieces * ceil_div(units, tiling["UNITS"])
    splits, partials = 0, None
    if weight_grads[0] is not None and units:
        tiles = row_tiles * ceil_div(per_pair[1], tiling["PAIRS"])
        to_fill_card = ceil_div(4 * processors(grad.device), blocks)
        splits = min(tiles, max(to_fill_card, ceil_div(tiles, _MOST_TILES_PER_SPLIT)))
        partials = ds.new_empty((splits, units, width + 1))
    programs = splits * blocks
    if grad_e is not None:
        programs += pieces * ceil_div(rows * count, tiling["ROWS"] * tiling["PAIRS"])
    if programs:
        weight, _, score = network
        tensors = *shared, ds, relu_bits, weight, score, grad_e, partials
        sizes = rows, splits, units, width, units, afm_pairs.precision(embeddings.dtype)
        launch(afm_pool_backward, programs, grad, *tensors, *sizes, **tiling)
    if partials is not None:
        launch(
            afm_pool_finish, units, grad, partials, *network, *weight_grads, splits, width, units
        )
    return results
