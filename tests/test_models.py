import copy
import itertools

import pytest
import torch

from benchmarks.paper.baselines import HOFM
from crosskern.models import AFM, DCN, FM, Linear
from tests.targets import KernelCalls, assert_same_bits

FEATURES, FIELDS = 30, 5
BUILDERS = {
    "Linear": lambda **options: Linear(FEATURES, **options),
    "FM": lambda **options: FM(FEATURES, 6, batch_norm=True, dropout=0.3, **options),
    "AFM": lambda **options: AFM(FEATURES, 6, 7, dropout=0.3, attention_dropout=0.3, **options),
    "DCN": lambda **options: DCN(FEATURES, FIELDS, 6, 2, [8, 4], dropout=0.3, **options),
}
every_model = pytest.mark.parametrize("name", BUILDERS)


def randomised(model):
    """Zero biases and tiny embeddings would hide a misplaced term."""
    torch.manual_seed(1)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model.double().eval()


def batch(rows=9):
    values = torch.randn(rows, FIELDS, dtype=torch.float64)
    return torch.randint(FEATURES, (rows, FIELDS)), values * (torch.rand(rows, FIELDS) < 0.7)


def by_hand(model, ids, values, order):
    """One row's linear term, and the products of its present features, `order` at a time."""
    table = model.third_order if order == 3 else model.embedding
    vectors = [table.weight[i] * value for i, value in zip(ids, values, strict=True) if value]
    products = [torch.stack(group).prod(0) for group in itertools.combinations(vectors, order)]
    linear = model.linear.weight[ids, 0] @ values + model.bias
    return linear, torch.stack(products) if products else table.weight[:0]


def test_fm_and_hofm_are_their_formulas():
    fm, hofm = randomised(FM(FEATURES, 6)), randomised(HOFM(FEATURES, 6))
    for ids, values in zip(*batch(), strict=True):
        for model, orders in (fm, [2]), (hofm, [2, 3]):
            terms = [by_hand(model, ids, values, order) for order in orders]
            expected = terms[0][0] + sum(products.sum() for _, products in terms)
            torch.testing.assert_close(model(ids[None], values[None])[0], expected)


def test_afm_is_its_formula():
    afm = randomised(BUILDERS["AFM"]())
    for ids, values in zip(*batch(), strict=True):
        linear, pairs = by_hand(afm, ids, values, 2)
        attention = ((pairs @ afm.pool.weight.T + afm.pool.bias).relu() @ afm.pool.score).softmax(0)
        expected = linear + attention @ pairs @ afm.projection
        torch.testing.assert_close(afm(ids[None], values[None])[0], expected)
    torch.testing.assert_close(afm.l2_penalty(), afm.pool.weight.norm() ** 2)


@pytest.mark.parametrize("hidden", [[8], []], ids=str)
def test_dcn_is_its_formula(hidden):
    dcn, (ids, values) = randomised(DCN(FEATURES, FIELDS, 6, 2, hidden)), batch()
    x = x0 = (dcn.embedding.weight[ids] * values[..., None]).flatten(1)
    for weight, bias in zip(dcn.cross.weights, dcn.cross.bias, strict=True):
        x = x0 * (x @ weight)[:, None] + bias + x
    joined = torch.cat([x, dcn.deep[0](x0).relu()], 1) if hidden else x
    torch.testing.assert_close(dcn(ids, values), dcn.head(joined)[:, 0])


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", ["FM", "AFM", "DCN"])
def test_training_gradients_match_the_reference(backend, name, sparse):
    ids, values = (tensor.to(backend.device) for tensor in batch())
    found = []
    for options in {"backend": "reference"}, {"backend": backend.backend, "sparse": sparse}:
        model = randomised(BUILDERS[name](**options)).to(backend.device).train()
        with KernelCalls() as calls:
            model(ids, values).square().sum().backward()
        assert len(calls.names) == (0 if options["backend"] == "reference" else 2)
        found.append({key: value.grad.to_dense() for key, value in model.named_parameters()})
    assert model.embedding.weight.grad.is_sparse == sparse
    torch.testing.assert_close(*found)


@every_model
def test_no_values_means_ones_and_any_batch_gives_a_vector(name):
    model = randomised(BUILDERS[name]())
    for rows in 0, 1, 4:
        ids, _ = batch(rows)
        assert model(ids).shape == (rows,)
        torch.testing.assert_close(model(ids.int()), model(ids, torch.ones_like(ids)))


@pytest.mark.parametrize("name", ["Linear", "FM", "AFM"])
def test_a_value_of_zero_is_an_absent_feature(name):
    model, (ids, values) = randomised(BUILDERS[name]()), batch()
    for length in range(FIELDS):
        padded = values * (torch.arange(FIELDS) < length)
        torch.testing.assert_close(model(ids, padded), model(ids[:, :length], values[:, :length]))


@every_model
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda ids, values: (ids.fill_(FEATURES),), IndexError, r"in \[0, 30\).* one is 30"),
        (lambda ids, values: (ids.fill_(-1),), IndexError, "one is -1"),
        (lambda ids, values: (values,), TypeError, "ids must be int64 or int32"),
        (lambda ids, values: (ids.tolist(),), TypeError, "ids must be a tensor"),
        (lambda ids, values: (ids[0],), ValueError, r"ids must have shape \(B, "),
        (lambda ids, values: (ids, values[:1]), ValueError, "values must have shape"),
    ],
)
def test_bad_batches_are_named(name, change, error, message):
    with pytest.raises(error, match=message):
        BUILDERS[name]()(*change(*batch()))


@every_model
def test_it_compiles_exports_traces_and_copies(name):
    model, (ids, values) = randomised(BUILDERS[name]()), batch()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    exported = torch.export.export(model, (ids, values)).module()
    for other in compiled, exported, torch.fx.symbolic_trace(model), copy.deepcopy(model):
        torch.testing.assert_close(other(ids, values), model(ids, values))
    with pytest.raises(RuntimeError, match="ids must be in"):
        compiled(ids - FEATURES, values)


def test_stored_forms():
    linear = ["bias", "linear.weight"]
    norm = ["bias", "num_batches_tracked", "running_mean", "running_var", "weight"]
    layers = itertools.product(["deep.0", "deep.3", "head"], ["bias", "weight"])
    expected = {
        "Linear": linear,
        "FM": [*linear, "embedding.weight", *(f"norm.{key}" for key in norm)],
        "AFM": [
            *linear,
            "embedding.weight",
            "pool.bias",
            "pool.score",
            "pool.weight",
            "projection",
        ],
        "DCN": ["cross.bias", "cross.weights", "embedding.weight", *map(".".join, layers)],
    }
    for name, keys in expected.items():
        assert sorted(BUILDERS[name]().state_dict()) == sorted(keys)


@pytest.mark.parametrize("batch_norm", [False, True])
def test_an_afm_from_an_fm_starts_with_its_predictions(batch_norm):
    fm, (ids, _) = randomised(FM(FEATURES, 6, batch_norm=batch_norm)), batch()
    fm.train()(ids)  # Moves the running statistics.
    before = copy.deepcopy(fm.eval().state_dict())
    torch.testing.assert_close(AFM.from_fm(fm, 7, FIELDS, scale=1)(ids), fm(ids))
    assert_same_bits(fm.state_dict(), before)


@pytest.mark.parametrize("frozen", [False, True])
def test_an_afm_from_an_fm_learns_attention_and_may_keep_its_embeddings(frozen):
    fm, (ids, _) = randomised(FM(FEATURES, 6)), batch()
    afm = AFM.from_fm(fm, 7, FIELDS, freeze_embeddings=frozen)
    before, optimiser = copy.deepcopy(afm), torch.optim.SGD(afm.parameters(), 1e-3)
    for _ in range(2):
        afm(ids).square().mean().backward()
        optimiser.step()
    assert afm.embedding.weight.equal(before.embedding.weight) == frozen
    assert not afm.pool.weight.equal(before.pool.weight)


def test_an_explanation_adds_up_to_the_prediction_in_either_mode():
    afm, (ids, values) = randomised(BUILDERS["AFM"]()), batch(40)
    expected = afm(ids, values)
    pairs, attention, shares, linear, bias = afm.train().explain(ids, values)
    torch.testing.assert_close(shares.sum(1) + linear.sum(1) + bias, expected)
    assert pairs.tolist() == [list(pair) for pair in itertools.combinations(range(FIELDS), 2)]
    present = (values != 0)[:, pairs].all(2)
    assert (attention > 0).equal(present)
    torch.testing.assert_close(attention.sum(1), present.any(1).double())
