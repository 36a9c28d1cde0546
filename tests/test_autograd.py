import itertools

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from crosskern import functional, reference
from tests.targets import SMALL, assert_same_bits

TINY = [
    ("cross", (3, 4), {}),
    ("cross", (3, 4), {"residual": False}),
    ("cross_net", (3, 4, 3), {}),
    ("fm_pool", (3, 4, 2), {"masked": True}),
    ("afm_pool", (2, 3, 3, 4), {"bias": None}),
    ("afm_pool", (3, 4, 2, 3), {"masked": True, "dropout_p": 0.3, "return_attention": True}),
]
tiny_cases = pytest.mark.parametrize(("operator", "sizes", "options"), TINY, ids=str)


@tiny_cases
@pytest.mark.slow_on("triton-cpu")
@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_finite_differences(target, check, operator, sizes, options):
    case = target.case(operator, sizes, torch.float64, **options)
    leaves = [tensor.requires_grad_() for tensor in case.inputs.values()]
    assert check(lambda *inputs: case.outputs(case.on(target.backend), inputs), leaves)


@tiny_cases
def test_create_graph_leaves_first_gradients_alone(backend, operator, sizes, options):
    case = backend.case(operator, sizes, torch.float64, **options)
    torch.testing.assert_close(backend.results(case, create_graph=True), backend.results(case))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_tensor_passed_twice_counts_twice_and_no_more(backend, create_graph):
    case = backend.case("cross", dtype=torch.float64)
    _, x, weight, _ = (tensor.requires_grad_() for tensor in case.inputs.values())
    ours = functional.cross(x, x, weight, weight, backend=backend.backend)
    torch.testing.assert_close(
        torch.autograd.grad(ours, (x, weight), case.grads, create_graph=create_graph),
        torch.autograd.grad(reference.cross(x, x, weight, weight), (x, weight), case.grads),
    )


@pytest.mark.parametrize("operator", SMALL)
def test_any_inputs_may_be_frozen(kernel, operator):
    case = kernel.case(operator)
    expected = kernel.results(case)
    for count in range(1, len(case.inputs) + 1):
        for trained in itertools.combinations(case.inputs, count):
            inputs = {n: t.detach().requires_grad_(n in trained) for n, t in case.inputs.items()}
            case.on(kernel.backend)(**inputs).backward(*case.grads)
            for name in trained:
                torch.testing.assert_close(inputs[name].grad, expected[f"grad_{name}"])


def test_only_the_attention_may_be_used(backend):
    case = backend.case("afm_pool", dtype=torch.float64, return_attention=True)
    leaves = [tensor.requires_grad_() for tensor in case.inputs.values()]
    ours, plain = (
        torch.autograd.grad(case.outputs(layer)[1], leaves, case.grads[1])
        for layer in (case.on(backend.backend), case.reference)
    )
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize("operator", SMALL)
def test_inputs_and_incoming_gradient_are_not_written(kernel, operator):
    case = kernel.case(operator)
    before = case.map(torch.clone)
    kernel.results(case)
    assert_same_bits((case.inputs, case.grads), (before.inputs, before.grads))


@pytest.mark.parametrize("operator", SMALL)
def test_output_may_change_in_place_and_backward_may_run_twice(backend, operator):
    case = backend.case(operator)
    leaves = [tensor.requires_grad_() for tensor in case.inputs.values()]
    out = case.outputs(case.on(backend.backend))[0].relu_()
    expected = torch.autograd.grad(case.outputs(case.reference)[0].relu(), leaves, case.grads)
    for _ in range(2):
        grads = torch.autograd.grad(out, leaves, case.grads, retain_graph=True)
        torch.testing.assert_close(grads, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("operator", SMALL)
def test_changing_an_input_before_backward_raises(backend, operator):
    case = backend.case(operator)
    inputs = [tensor.requires_grad_().clone() for tensor in case.inputs.values()]
    (out,) = case.outputs(case.on(backend.backend), inputs)
    inputs[0].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
