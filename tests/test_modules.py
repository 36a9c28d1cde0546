import copy
import pickle

import pytest
import torch

from crosskern import AFMPool, Cross, CrossNet, FMPool, reference
from tests.targets import assert_same_bits

# The constructor, the inputs' shapes, the reference, and the parameters as they are stored.
MODULES = {
    "Cross": (
        lambda **options: Cross(5, **options),
        [(3, 5), (3, 5)],
        reference.cross,
        {"weights": (5,), "bias": (5,)},
    ),
    "CrossNet": (
        lambda **options: CrossNet(5, 2, **options),
        [(3, 5)],
        reference.cross_net,
        {"weights": (2, 5), "bias": (2, 5)},
    ),
    "AFMPool": (
        lambda **options: AFMPool(5, 7, **options),
        [(3, 4, 5)],
        reference.afm_pool,
        {"weight": (7, 5), "bias": (7,), "score": (7,)},
    ),
    "FMPool": (FMPool, [(3, 4, 5)], reference.fm_pool, {}),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_loads_its_stored_form_and_computes_its_function(target, name):
    make, shapes, function, parameters = MODULES[name]
    factory = {"device": target.device, "dtype": torch.float64}
    module = make(backend=target.backend, **factory)
    state = {key: torch.randn(shape, **factory) for key, shape in parameters.items()}
    module.load_state_dict(state)
    inputs = [torch.randn(shape, **factory) for shape in shapes]
    torch.testing.assert_close(module(*inputs), function(*inputs, *state.values()))
    for twin in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert_same_bits(twin(*inputs), module(*inputs))


@pytest.mark.parametrize("module", [Cross(400), CrossNet(400, 3), AFMPool(400, 400)], ids=str)
def test_weights_start_scaled_by_fan_in_and_biases_at_zero(module):
    for parameter in module.parameters():
        parameter.data.fill_(9)
    module.reset_parameters()
    for name, parameter in module.named_parameters():
        expected = 0 if name == "bias" else (3 * 400) ** -0.5
        assert parameter.square().mean().sqrt().item() == pytest.approx(expected, rel=0.1)


def test_options_reach_the_functions():
    x0, x, embeddings = torch.randn(3, 5), torch.randn(3, 5), torch.randn(3, 4, 5)
    mask = torch.rand(3, 4) < 0.7
    cross, pool = Cross(5, residual=False), AFMPool(5, 7, bias=False)
    torch.testing.assert_close(cross(x0, x), x0 * (x @ cross.weights)[:, None])
    torch.testing.assert_close(
        pool(embeddings, mask, return_attention=True),
        reference.afm_pool(
            embeddings, pool.weight, None, pool.score, mask=mask, return_attention=True
        ),
    )
    torch.testing.assert_close(FMPool()(embeddings, mask), reference.fm_pool(embeddings, mask=mask))
    assert list(pool.state_dict()) == ["weight", "score"]


def test_attention_dropout_is_on_in_training_only():
    pool, embeddings = AFMPool(5, 7, attention_dropout=0.5), torch.randn(8, 6, 5)
    assert not pool(embeddings).equal(pool(embeddings))
    pool.eval()
    assert pool(embeddings).equal(pool(embeddings))


def test_repr():
    assert repr(Cross(5)) == "Cross(input_features=5, residual=True)"
    assert repr(CrossNet(5, 2)) == "CrossNet(input_features=5, num_layers=2)"
    assert repr(AFMPool(5, 7)) == (
        "AFMPool(embed_dim=5, attention_dim=7, attention_dropout=0.0, bias=True)"
    )
    assert repr(FMPool(backend="cpp")) == "FMPool(backend='cpp')"


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: Cross(-1), "input_features"),
        (lambda: CrossNet(4, 2.0), "num_layers"),
        (lambda: AFMPool("4", 2), "embed_dim"),
        (lambda: AFMPool(4, 2, 1.5), "attention_dropout"),
        (lambda: FMPool(backend="gpu"), "backend"),
    ],
)
def test_bad_settings_are_named(make, name):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        make()
