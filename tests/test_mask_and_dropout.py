import pytest
import torch

from crosskern import functional
from tests.targets import assert_same_bits

POOLS = ["afm_pool", "fm_pool"]


def with_mask(target, operator, **options):
    """Rows with 0, 1, 2, 3 and 4 fields."""
    case = target.case(operator, dtype=torch.float64, **options)
    rows = [[0, 0, 0, 0], [0, 1, 0, 0], [1, 0, 0, 1], [0, 1, 1, 1], [1, 1, 1, 1], [1, 1, 0, 1]]
    case.options["mask"] = torch.tensor(rows, dtype=torch.bool, device=target.device)
    return case


@pytest.mark.parametrize("operator", POOLS)
def test_a_mask_equals_leaving_the_fields_out(target, operator):
    case = with_mask(target, operator)
    (out,) = case.outputs(case.on(target.backend))
    embeddings, *weights = case.inputs.values()
    for row, present in enumerate(case.options["mask"]):
        torch.testing.assert_close(out[row], case.reference(embeddings[row, present], *weights))


@pytest.mark.parametrize("junk", [torch.nan, torch.inf, 1e300])
@pytest.mark.parametrize("operator", POOLS)
def test_what_an_absent_or_lone_field_holds_reaches_nothing(target, operator, junk):
    case = with_mask(target, operator)
    clean, absent = target.results(case), ~case.options["mask"]
    case.inputs["embeddings"][absent] = junk
    case.inputs["embeddings"][1] = junk
    results = target.results(case)
    assert_same_bits(results, clean)
    assert results["out"][:2].eq(0).all()
    assert results["grad_embeddings"][:2].eq(0).all()
    assert results["grad_embeddings"][absent].eq(0).all()


def test_absent_pairs_get_no_attention_and_ignore_its_gradient(target):
    case = with_mask(target, "afm_pool", return_attention=True)
    clean = target.results(case)
    assert clean["attention"].gt(0).sum(1).tolist() == [0, 0, 1, 3, 6, 3]
    # As from an entropy penalty, whose gradient at zero is not finite.
    case.grads[1][clean["attention"] == 0] = torch.nan
    assert_same_bits(target.results(case), clean)


def kept_pairs(target, p, rows=40, backend=None):
    """Each pair's product is a unit vector of its own, so the output shows its dropout factor."""
    first, second = torch.triu_indices(6, 6, 1)
    embeddings = (torch.eye(6)[first] + torch.eye(6)[second]).T.expand(rows, 6, 15)
    inputs = [t.to(target.device) for t in (embeddings, torch.zeros(1, 15), torch.zeros(1))]
    out, attention = functional.afm_pool(
        *inputs, inputs[-1], dropout_p=p, return_attention=True, backend=backend or target.backend
    )
    torch.testing.assert_close(attention, torch.full_like(attention, 1 / 15))
    kept = out != 0
    torch.testing.assert_close(out * 15 * (1 - p), kept.float())
    return kept.cpu()


@pytest.mark.slow_on("triton-cpu")
@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_dropout_has_its_rate_and_no_pattern(target, p):
    kept = kept_pairs(target, p, 4000).float()
    assert (kept.mean(0) - (1 - p)).abs().max() < 0.03
    with_next_row = torch.cat([kept[:-1], kept[1:]], 1)
    assert (with_next_row.T.corrcoef() - torch.eye(30)).abs().max() < 0.08


def test_dropout_of_one_drops_all(target):
    results = target.results(target.case("afm_pool", dropout_p=1.0))
    assert all(tensor.eq(0).all() for tensor in results.values())


def test_one_seed_drops_the_same_pairs_in_every_back_end(kernel):
    torch.manual_seed(7)
    first, second = kept_pairs(kernel, 0.4), kept_pairs(kernel, 0.4)
    torch.manual_seed(7)
    assert kept_pairs(kernel, 0.4, backend="reference").equal(first)
    assert not first.equal(second)


def test_no_dropout_draws_no_number(target):
    state = torch.get_rng_state()
    assert kept_pairs(target, 0.0).all()
    assert torch.get_rng_state().equal(state)
