"""The layers against statements of what they compute that do not rest on the reference."""

import itertools

import pytest
import torch

from crosskern import functional
from crosskern.selfcheck import rivals
from tests.targets import assert_same_bits


def test_worked_example(target):
    with torch.device(target.device):
        x = torch.tensor([[1.0, 2, 3], [0, 1, 2], [2, 3, 2], [10, 20, 30]])
        expected = torch.tensor([[7.0, 14, 21], [0, 4, 8], [16, 24, 16], [610, 1220, 1830]])
        weight, bias = torch.ones(3), torch.zeros(3)
    assert_same_bits(functional.cross(x, x, weight, bias, backend=target.backend), expected)
    out = functional.cross_net(x, weight[None], bias[None], backend=target.backend)
    assert_same_bits(out, expected)


@pytest.mark.parametrize(
    ("operator", "form"), [(name, form) for name, forms in rivals.EAGER.items() for form in forms]
)
def test_equals_each_plain_form_the_naive_outer_product_too(target, operator, form):
    case = target.case(operator, dtype=torch.float64)
    torch.testing.assert_close(target.results(case), case.results(rivals.EAGER[operator][form]))


def test_afm_pool_pair_by_pair(target):
    case = target.case("afm_pool", (3, 5, 4, 6), torch.float64, return_attention=True)
    embeddings, weight, bias, score = case.inputs.values()
    results = target.results(case)
    for row, fields in enumerate(embeddings):
        pairs = [first * second for first, second in itertools.combinations(fields, 2)]
        attention = torch.stack([score @ (weight @ z + bias).relu() for z in pairs]).softmax(0)
        torch.testing.assert_close(results["attention"][row], attention)
        torch.testing.assert_close(results["out"][row], attention @ torch.stack(pairs))


def test_one_pair_has_all_the_attention_and_teaches_the_network_nothing(target):
    results = target.results(target.case("afm_pool", (9, 2, 5, 7), return_attention=True))
    assert results["attention"].eq(1).all()
    for name in "grad_weight", "grad_bias", "grad_score":
        assert results[name].eq(0).all()


def test_no_layer_gives_a_copy(target):
    case = target.case("cross_net", (4, 5, 0))
    (out,) = case.outputs(case.on(target.backend))
    assert_same_bits(out, case.inputs["x0"])
    assert out.data_ptr() != case.inputs["x0"].data_ptr()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("operator", ["cross", "cross_net", "afm_pool", "fm_pool"])
def test_a_bad_value_shows_in_its_own_row_only(target, operator, value):
    case = target.case(operator)
    clean = target.results(case)
    name, first = next(iter(case.inputs.items()))
    first[2].view(-1)[1] = value
    results, others = target.results(case), [0, 1, 3, 4, 5]
    assert not results["out"][2].isfinite().all()
    for key in "out", f"grad_{name}":
        assert_same_bits(results[key][others], clean[key][others])
