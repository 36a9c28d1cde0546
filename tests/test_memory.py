"""No D×D matrix, no intermediate Cross layer, and no tensor of pairs."""

import pytest
import torch

from crosskern.selfcheck import measure
from crosskern.selfcheck.cases import make_case


@pytest.fixture(autouse=True)
def _two_threads(threads):
    threads(2)  # Each thread has scratch of its own.


def peak(case, mode):
    return measure.peak_bytes(measure.make_step(case, case.on("cpp"), mode))


def test_a_deep_cross_stack_holds_only_its_output_and_gradient():
    case = make_case("cross_net", (2048, 512, 16))
    one_batch = case.inputs["x0"].nbytes
    assert one_batch <= peak(case, "infer") < 1.05 * one_batch
    assert 2 * one_batch <= peak(case, "train") < 2.2 * one_batch


def test_a_cross_stack_saves_its_inputs_and_at_most_two_numbers_per_row_and_layer(backend):
    case = backend.case("cross_net", (50, 40, 9))
    inputs = [tensor.requires_grad_() for tensor in case.inputs.values()]
    (out,) = case.outputs(case.on(backend.backend))
    *saved, dots = out.grad_fn.saved_tensors
    assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in inputs]
    assert dots.numel() <= 50 * (2 * 9 + 1)


def test_afm_inference_memory_grows_only_by_the_output():
    small, large = (peak(make_case("afm_pool", (b, 39, 16, 16)), "infer") for b in (64, 320))
    assert large - small == (320 - 64) * 16 * torch.float32.itemsize


def test_afm_trains_in_a_twentieth_of_the_gather_forms_memory():
    case = make_case("afm_pool", (256, 39, 16, 16))
    assert 20 * peak(case, "train") < measure.peak_bytes(
        measure.rival_step(case, "libraries", "train")
    )
