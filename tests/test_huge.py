"""Offsets past 32 bits, and batches past a grid's 65,535."""

import pytest
import torch

from crosskern.selfcheck import accuracy
from tests.targets import assert_same_bits

LAST = 4
# Just past 2**31 elements in the input, or for the last in B·P·K.
PAST_32_BITS = [
    ("cross", (2**21 + LAST, 1024)),
    ("cross_net", (2**21 + LAST, 1024, 2)),
    ("fm_pool", (2**21 + LAST, 8, 128)),
    ("afm_pool", (2**22 + LAST, 4, 128, 2)),
    ("afm_pool", (2**17 + LAST, 46, 16, 2)),
]


@pytest.mark.xdist_group("huge")  # One at a time: each takes up to 17 GB.
@pytest.mark.slow_on("cpp")
@pytest.mark.parametrize(("operator", "sizes"), PAST_32_BITS, ids=str)
def test_the_last_rows_of_a_huge_batch_are_right(backend, operator, sizes):
    rows = 3 * LAST if backend.is_emulated else sizes[0]  # There, only a rehearsal.
    few = backend.case(operator, (LAST, *sizes[1:]), torch.float16)
    if operator == "cross":
        few.inputs["x"] = few.inputs["x0"]
    name, first = next(iter(few.inputs.items()))

    whole = first.new_zeros((rows, *first.shape[1:]))
    whole[-LAST:] = first
    whole.requires_grad_()
    grad = few.grads[0][:1]
    few.grads = [grad.expand(LAST, -1)]
    weights = {key: t.requires_grad_() for key, t in few.inputs.items() if key != name}
    inputs = [whole, *(whole.detach() if key == "x" else t for key, t in weights.items())]
    (out,) = few.outputs(few.on(backend.backend), inputs)
    out.backward(grad.expand_as(out))

    results = {"out": out.detach()[-LAST:], f"grad_{name}": whole.grad[-LAST:]}
    if operator in ("cross", "afm_pool"):  # Rows of zeros add nothing to this gradient.
        results["grad_weight"] = weights["weight"].grad
    assert accuracy.Truth(few).check(results) <= 1
    assert_same_bits(out.detach()[0], out.detach()[-LAST - 1])


@pytest.mark.parametrize("operator", ["afm_pool", "fm_pool"])
def test_a_batch_of_65536_small_rows(backend, operator):
    rows = 64 if backend.is_interpreted else 65536
    case = backend.case(operator, (rows, 3, 4, 4)[: 4 if operator == "afm_pool" else 3])
    assert accuracy.check(case, case.on(backend.backend)) <= 1
