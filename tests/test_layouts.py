"""Any strides, any batch axes, and mixed dtypes under autocast."""

import pytest
import torch

from crosskern.selfcheck import accuracy
from crosskern.selfcheck.layouts import LAYOUTS
from tests.targets import DTYPES, SMALL, assert_same_bits


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("operator", SMALL)
def test_strides(kernel, operator, layout, dtype):
    case = kernel.case(operator, dtype=dtype, masked="pool" in operator)
    strided = case.map(LAYOUTS[layout])
    strided.options = {name: LAYOUTS[layout](mask) for name, mask in case.options.items()}
    torch.testing.assert_close(kernel.results(strided), kernel.results(case))


@pytest.mark.slow_on("triton-cpu")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("operator", "sizes"), [("cross", (531, 70)), ("fm_pool", (40, 35, 33))])
def test_transposed_inputs_of_many_tiles(kernel, operator, sizes, dtype):
    case = kernel.case(operator, sizes, dtype).map(LAYOUTS["last two swapped"])
    assert accuracy.check(case, case.on(kernel.backend)) <= 1


@pytest.mark.parametrize("corner", [(0,), (0, 0), (slice(None), slice(1))], ids=str)
@pytest.mark.parametrize("operator", SMALL)
def test_expanded_inputs_and_gradients(kernel, operator, corner):
    case = kernel.case(operator).map(lambda t: t[corner].expand_as(t) if len(t) == 6 else t)
    assert 0 in case.grads[0].stride()
    torch.testing.assert_close(
        kernel.results(case), kernel.results(case.map(torch.Tensor.contiguous))
    )


@pytest.mark.parametrize("batch", [(), (2, 3), (1, 6, 1), (2, 0)], ids=str)
@pytest.mark.parametrize("operator", SMALL)
def test_batch_axes(target, operator, batch):
    rows = torch.Size(batch).numel()
    options = {"return_attention": True, "dropout_p": 0.3} if operator == "afm_pool" else {}
    flat = target.case(operator, (rows, *SMALL[operator][1:]), masked="pool" in operator, **options)

    def unflatten(tensor):
        is_batched = torch.is_tensor(tensor) and len(tensor) == rows
        return tensor.view((*batch, *tensor.shape[1:])) if is_batched else tensor

    shaped = flat.map(unflatten)
    shaped.options = {name: unflatten(value) for name, value in flat.options.items()}
    expected = {name: unflatten(value) for name, value in target.results(flat).items()}
    torch.testing.assert_close(target.results(shaped), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("operator", ["cross", "cross_net", "afm_pool"])
def test_autocast_promotes_and_casts_nothing_down(target, operator, dtype):
    case = target.case(operator)
    first = next(iter(case.inputs))
    case.inputs[first] = case.inputs[first].to(dtype)
    expected = target.results(case.map(torch.Tensor.float))
    expected[f"grad_{first}"] = expected[f"grad_{first}"].to(dtype)
    leaves = [tensor.requires_grad_() for tensor in case.inputs.values()]
    with torch.autocast(target.device, torch.bfloat16):
        (out,) = case.outputs(case.on(target.backend))
    assert_same_bits([out, *torch.autograd.grad(out, leaves, case.grads)], [*expected.values()])
