"""Outputs and every gradient against float64, within plain PyTorch's own error."""

import platform

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from crosskern.selfcheck import accuracy
from crosskern.selfcheck.cases import make_case
from tests.targets import DTYPES, SMALL, assert_same_bits

EVERYTHING = {"masked": True, "dropout_p": 0.3, "return_attention": True}

CASES = [
    ("cross", (37, 45), {}),
    ("cross", (5, 3), {"residual": False}),
    ("cross", (1, 1), {}),
    ("cross", (600, 150), {}),
    ("cross", (3, 5000), {}),
    ("cross_net", (1, 1, 1), {}),
    ("cross_net", (77, 45, 7), {}),
    ("cross_net", (9, 64, 13), {}),
    ("cross_net", (600, 150, 3), {}),
    pytest.param("cross_net", (3, 20000, 2), {}, marks=pytest.mark.slow_on("triton-cpu")),
    ("cross_net", (5, 20, 0), {}),
    ("fm_pool", (33, 7, 19), {}),
    ("fm_pool", (1, 2, 1), {}),
    ("fm_pool", (33, 4, 10), {"masked": True}),
    ("fm_pool", (7, 3, 150), {"masked": True}),
    ("afm_pool", (33, 7, 19, 21), {}),
    ("afm_pool", (1, 39, 16, 16), {}),
    ("afm_pool", (301, 3, 10, 16), {}),
    ("afm_pool", (9, 2, 10, 16), {"return_attention": True}),
    ("afm_pool", (20, 5, 1, 1), {"bias": None}),
    ("afm_pool", (11, 6, 33, 2), {}),
    ("afm_pool", (11, 6, 7, 8), {"dropout_p": 0.5}),
    ("afm_pool", (2, 70, 4, 8), {"masked": True}),
    ("afm_pool", (3, 5, 130, 70), {}),
    ("afm_pool", (50, 5, 10, 40), EVERYTHING),
    pytest.param("afm_pool", (2, 130, 6, 3), EVERYTHING, marks=pytest.mark.slow_on("triton-cpu")),
    ("afm_pool", (2, 4, 1100, 17), {"masked": True}),
    ("cross_net", (70, 3, 300), {}),
    ("cross", (601, 1), {}),
    ("cross_net", (601, 1, 3), {}),
    ("fm_pool", (9, 53, 1), {"masked": True}),
    ("fm_pool", (9, 14, 3), {}),
]

EMPTY = [
    ("cross", (0, 5)),
    ("cross", (5, 0)),
    ("cross_net", (0, 5, 2)),
    ("cross_net", (5, 0, 2)),
    *(("fm_pool", sizes) for sizes in [(0, 3, 4), (2, 0, 4), (2, 1, 4), (2, 3, 0)]),
    *(("afm_pool", sizes) for sizes in [(0, 3, 4, 5), (2, 0, 4, 5), (2, 1, 4, 5), (2, 3, 4, 0)]),
    ("afm_pool", (2, 3, 0, 5)),
]

LARGE = [
    ("cross", (50_000, 70), {}),
    ("cross_net", (4096, 390, 12), {}),
    ("cross_net", (1_000_000, 6, 2), {}),
    ("fm_pool", (4096, 39, 10), {"masked": True}),
    ("afm_pool", (512, 39, 10, 32), {}),
    ("afm_pool", (200_000, 3, 4, 4), EVERYTHING),
    ("afm_pool", (128, 10, 256, 256), {}),
    ("afm_pool", (3, 200, 5, 9), EVERYTHING),
]


def shrunk(operator, sizes):
    """What Triton's interpreter gets through in seconds. Programs still loop over tiles."""
    most = 1200 // max(sizes[1], 1) ** 2 if operator == "afm_pool" else 30_000 // max(sizes[1], 30)
    limits = {"cross_net": (20_000, 20), "afm_pool": (70, 1100, 70)}.get(operator, sizes[1:])
    others = map(min, sizes[1:], limits)
    return (min(sizes[0], max(most, 2)), *others)


def check(target, operator, sizes, dtype, **options):
    if target.is_interpreted:
        sizes = shrunk(operator, sizes)
    case = target.case(operator, sizes, dtype, **options)
    assert accuracy.check(case, case.on(target.backend)) <= 1


@pytest.mark.parametrize(
    "dtype",
    [*DTYPES[:1], pytest.param(DTYPES[1], marks=pytest.mark.slow_on("triton-cpu")), *DTYPES[2:]],
    ids=str,
)
@pytest.mark.parametrize(("operator", "sizes", "options"), CASES, ids=str)
def test_chosen_sizes(target, operator, sizes, options, dtype):
    check(target, operator, sizes, dtype, **options)


@pytest.mark.parametrize(("operator", "sizes"), EMPTY, ids=str)
def test_empty_sizes(target, operator, sizes):
    check(target, operator, sizes, torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("operator", "sizes", "options"), LARGE, ids=str)
def test_large_sizes(kernel, operator, sizes, options, dtype):
    check(kernel, operator, sizes, dtype, **options)


choices, seeds, rows = st.data(), st.integers(0, 999), st.integers(1, 70)


@pytest.mark.slow_on("triton-cpu")
@given(st.tuples(rows, st.integers(1, 200)), choices, seeds, st.booleans())
def test_any_cross(kernel, sizes, choice, seed, residual):
    dtype = choice.draw(st.sampled_from(kernel.dtypes))
    check(kernel, "cross", sizes, dtype, seed=seed, residual=residual)


@pytest.mark.slow_on("triton-cpu")
@given(st.tuples(rows, st.integers(1, 200), st.integers(0, 14)), choices, seeds)
def test_any_cross_net(kernel, sizes, choice, seed):
    dtype = choice.draw(st.sampled_from(kernel.dtypes))
    check(kernel, "cross_net", sizes, dtype, seed=seed)


@pytest.mark.slow_on("triton-cpu")
@given(st.tuples(rows, st.integers(0, 12), st.integers(1, 90)), choices, seeds, st.booleans())
def test_any_fm_pool(kernel, sizes, choice, seed, masked):
    dtype = choice.draw(st.sampled_from(kernel.dtypes))
    check(kernel, "fm_pool", sizes, dtype, seed=seed, masked=masked)


# With only a few pairs a unit is often on for all of them. Its bias's true gradient is then zero,
# and an allowance relative to that has no meaning.
@pytest.mark.slow_on("triton-cpu")
@given(
    st.tuples(st.integers(8, 40), st.integers(3, 12), st.integers(2, 40), st.integers(1, 70)),
    choices,
    seeds,
    st.fixed_dictionaries(
        {}, optional={k: st.just(v) for k, v in (EVERYTHING | {"bias": None}).items()}
    ),
)
def test_any_afm_pool(kernel, sizes, choice, seed, options):
    dtype = choice.draw(st.sampled_from(kernel.dtypes))
    check(kernel, "afm_pool", sizes, dtype, seed=seed, **options)


def test_fm_pool_does_not_cancel_when_one_field_is_huge(target):
    case = target.case("fm_pool", (64, 8, 16))
    case.inputs["embeddings"][:, 3] *= 1e4
    assert accuracy.check(case, case.on(target.backend)) <= 1


def test_large_scores_do_not_overflow(target):
    case = target.case("afm_pool", return_attention=True)
    case.inputs["score"] *= 1e6
    results = target.results(case)
    assert all(tensor.isfinite().all() for tensor in results.values())
    torch.testing.assert_close(results["attention"].sum(1).cpu(), torch.ones(6))


def test_float16_intermediates_do_not_overflow(target):
    """x0 . w is 102,400, past float16's largest value; the output is not."""
    case = target.case("cross_net", (2, 1024, 1), torch.float16)
    for name, value in {"x0": 0.125, "weight": 800, "bias": 0}.items():
        case.inputs[name].fill_(value)
    assert case.outputs(case.on(target.backend))[0].unique().tolist() == [12800]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_half_value_converts_and_rounds_as_in_torch(kernel, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, 128)
    case = kernel.case("fm_pool", (512, 2, 128), dtype)
    case.inputs["embeddings"][:, 0] = values
    first, second = case.inputs["embeddings"].float().unbind(1)
    (out,) = case.outputs(case.on(kernel.backend))
    torch.testing.assert_close(out, (first * second).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "count", [2, *(pytest.param(n, marks=pytest.mark.slow_on("triton-cpu")) for n in (1, 5))]
)
@pytest.mark.parametrize(
    ("operator", "sizes"),
    [
        ("cross", (1500, 130)),
        ("cross_net", (1500, 130, 4)),
        ("afm_pool", (203, 9, 10, 20)),
        ("fm_pool", (1500, 20, 9)),
    ],
    ids=str,
)
def test_any_thread_count_is_right_and_repeats_its_bits(backend, threads, count, operator, sizes):
    threads(count)
    case = backend.case(operator, shrunk(operator, sizes) if backend.is_interpreted else sizes)
    first = backend.results(case)
    accuracy.Truth(case).check(first)
    for _ in range(2):
        assert_same_bits(backend.results(case), first)


@pytest.mark.parametrize("operator", SMALL)
def test_the_bound_catches_rounding_to_ten_bits(operator):
    case = make_case(operator, SMALL[operator])
    coarse = case.map(lambda tensor: tensor.half().float()).results(case.reference)
    truth = accuracy.Truth(case)
    assert sum(error > truth.allowed[name] for name, error in truth.errors(coarse).items()) > 1
    with pytest.raises(AssertionError, match="out is off by"):
        truth.check(coarse)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the fill is glibc's")
def test_an_output_that_is_not_written_would_hold_nan():
    assert torch.empty(1000).isnan().all()
