"""`accelerate` on the real, pinned libraries."""

import copy
import io
import logging
import socket
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from benchmarks import libraries
from benchmarks.libraries import LAYERS, Host, load
from crosskern import accelerate
from crosskern.switching.libraries import LAYOUTS
from tests.targets import HAS_GPU, KernelCalls, assert_same_bits

FIELDS, WIDTH = 4, 5
every_layer = pytest.mark.parametrize("name", LAYERS)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not HAS_GPU, reason="needs a GPU"))]


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    if HAS_GPU and not libraries.FOLDER.exists():
        pytest.skip("the libraries are not installed, and `make gpu-check` installs nothing")
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: attempts.append(address) or [])
    yield
    assert not attempts


def host(name, size=3, dtype=torch.float64):
    """Libraries start their biases at zero, which would hide a misplaced one."""
    model = Host(name, FIELDS, WIDTH, size).to(dtype)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model


def embeddings(rows=6, dtype=torch.float64):
    return torch.randn(rows, FIELDS, WIDTH, dtype=dtype, generator=torch.Generator().manual_seed(1))


def results(model, x):
    x = x.detach().requires_grad_()
    out = model(x)
    return out, torch.autograd.grad(out.sin().sum(), [x, *model.parameters()], allow_unused=True)


def runs_on_kernels(model, x=None):
    with KernelCalls() as calls:
        model(embeddings() if x is None else x)
    return len(calls.names) > 0


def test_the_tests_cover_every_class_in_the_table():
    layers = [host(name).layer for name in LAYERS]
    assert {f"{type(layer).__module__}.{type(layer).__name__}" for layer in layers} == set(LAYOUTS)


@every_layer
@pytest.mark.parametrize("rows", [1, 6])
def test_outputs_and_gradients_match(name, rows):
    model, x = host(name), embeddings(rows)
    expected = results(model, x)
    assert accelerate(model) is model
    assert runs_on_kernels(model)
    torch.testing.assert_close(results(model, x), expected)


@every_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("device", DEVICES)
def test_dtypes_under_autocast_match(name, dtype, device):
    model, x = host(name, dtype=torch.float32).to(device), embeddings(dtype=dtype).to(device)
    with torch.autocast(device, torch.bfloat16):
        # On a CPU, the layers that use tensordot take only their weights' dtype.
        uses_tensordot = "deepctr" in name or name in ("torchrec cross_net", "recbole cross_net")
        widen = device == "cpu" and uses_tensordot and "fm_pool" not in name.split()
        expected, ours = model(x.float() if widen else x), accelerate(model)(x)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0.05 * expected.abs().max().item())


@every_layer
def test_parameters_keys_hooks_and_random_state_stay(name):
    model = host(name)
    plain, calls = copy.deepcopy(model), []
    model.layer.register_forward_hook(lambda *_: calls.append(1))
    model(embeddings())
    calls_before, parameters, state = len(calls), list(model.parameters()), torch.get_rng_state()

    switched_class = type(accelerate(model).layer)
    assert type(accelerate(model).layer) is switched_class
    model(embeddings())
    assert torch.get_rng_state().equal(state)
    assert len(calls) == 2 * calls_before
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert isinstance(model.layer, type(plain.layer))
    model.load_state_dict(plain.state_dict())
    plain.load_state_dict(model.state_dict())


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def replica(model):
    """What `DataParallel` makes for another card: a shallow copy that holds plain tensors."""
    twin = model._replicate_for_data_parallel()
    for key, child in model._modules.items():
        twin._modules[key] = child if child is None else replica(child)
    for key, parameter in model._parameters.items():
        setattr(twin, key, parameter if parameter is None else parameter.clone())
    return twin


@every_layer
@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled, replica])
def test_a_copy_is_switched_and_has_its_own_weights(name, duplicate):
    model = accelerate(host(name))
    expected = model(embeddings())
    twin = duplicate(model)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert runs_on_kernels(twin)
    assert_same_bits(twin(embeddings()), expected)


@every_layer
@pytest.mark.parametrize("wrap", [torch.fx.symbolic_trace, nn.DataParallel, nn.Module.float])
def test_fx_data_parallel_and_casts(name, wrap):
    model = host(name, dtype=torch.float64 if wrap is nn.Module.float else torch.float32)
    x = embeddings(dtype=torch.float32)
    expected = copy.deepcopy(model).float()(x)
    wrapped = wrap(accelerate(model))
    assert runs_on_kernels(wrapped, x)
    torch.testing.assert_close(wrapped(x).cpu(), expected)


@every_layer
def test_compiles_whole_and_exports(name):
    torch.compiler.reset()
    model, x = host(name), embeddings()
    expected = results(model, x)
    accelerate(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, x), expected)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), expected[0])


def test_a_bare_layer_with_keyword_arguments():
    layer, x = host("rechub cross").layer, embeddings().flatten(1)
    expected = layer(x, 2 * x)
    assert accelerate(layer) is layer
    torch.testing.assert_close(layer(x_i=2 * x, x_0=x), expected)
    torch.testing.assert_close(torch.fx.symbolic_trace(layer)(x, 2 * x), expected)
    with pytest.raises(TypeError, match="unexpected keyword argument 'y'"):
        layer(x, y=x)


@pytest.mark.parametrize("name", [name for name in LAYERS if name.endswith("cross_net")])
def test_a_stack_of_no_layers(name):
    assert_same_bits(accelerate(host(name, 0))(embeddings()), embeddings().flatten(1))


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("torchfm fm_pool vector", [(2, 3, 4, 5)]),
        ("torchfm fm_pool vector", [(2, 3)]),
        ("rechub cross", [(1, 20), (3, 20)]),
    ],
)
def test_unusual_shapes_keep_the_librarys_meaning(name, shapes):
    layer, inputs = host(name).layer, [torch.randn(s, dtype=torch.float64) for s in shapes]
    expected = layer(*inputs)
    assert_same_bits(accelerate(layer)(*inputs), expected)


def test_deepctr_still_shows_its_attention():
    model = host("deepctr afm_pool")

    def attention_and_gradient():
        model(embeddings())
        attention = model.layer.normalized_att_score
        return attention, torch.autograd.grad(attention.square().sum(), model.layer.attention_W)

    expected = attention_and_gradient()
    accelerate(model)
    torch.testing.assert_close(attention_and_gradient(), expected)


def test_torchfm_drops_out_in_training_only():
    model, x = host("torchfm afm_pool"), embeddings()
    expected = model(x)
    accelerate(model)
    for dropouts in (0.5, 0), (0, 0.5):
        model.layer.dropouts = dropouts
        assert not model.train()(x).equal(model(x))
        torch.testing.assert_close(model.eval()(x), expected)


def own_forward(model):
    class Doubled(type(model.layer)):
        def forward(self, x):
            return 2 * super().forward(x)

    model.layer.__class__ = Doubled


def patched_forward(model):
    model.layer.forward = lambda x: x


def with_bias(model):
    model.layer.w[1] = nn.Linear(FIELDS * WIDTH, 1, dtype=torch.float64)


# The layer, what is done to it, and the reason that must be given.
TAMPERING = {
    "subclass": ("torchfm cross_net", own_forward, "its own forward"),
    "patched": ("torchfm cross_net", patched_forward, "its own forward"),
    "pruned": (
        "deepctr cross_net",
        lambda m: prune.l1_unstructured(m.layer, "kernels", 9),
        "pruned",
    ),
    "parametrised": (
        "deepctr afm_pool",
        lambda m: parametrizations.weight_norm(m.layer, "attention_W"),
        "parametrised",
    ),
    "pruned child": (
        "torchfm cross_net",
        lambda m: prune.l1_unstructured(m.layer.w[1], "weight", 9),
        "w.* is hooked, pruned",
    ),
    "spectral child": (
        "torchfm afm_pool",
        lambda m: nn.utils.spectral_norm(m.layer.attention.eval()),
        "attention is hooked",
    ),
    "parametrised child": (
        "recbole afm_pool",
        lambda m: parametrizations.weight_norm(m.layer.attlayer.w),
        "attlayer.w is",
    ),
    "hooked child": (
        "recbole afm_pool",
        lambda m: m.layer.attlayer.register_forward_hook(lambda _, __, out: 2 * out),
        "attlayer is hooked",
    ),
    "replaced child": ("rechub cross_net", with_bias, "w.* is"),
}


@pytest.mark.parametrize("how", TAMPERING)
def test_an_altered_layer_is_left_alone(how, caplog):
    name, tamper, reason = TAMPERING[how]
    model = host(name)
    tamper(model)
    cls = type(model.layer)
    with (
        caplog.at_level(logging.INFO),
        pytest.warns(UserWarning, match="nothing to switch") as seen,
    ):
        accelerate(model)
    assert type(model.layer) is cls
    assert reason in caplog.text
    assert reason in str(seen[0].message)


@pytest.mark.parametrize("how", [how for how in TAMPERING if how != "subclass"])
def test_altering_a_layer_after_the_switch_takes_effect(how):
    name, tamper, _ = TAMPERING[how]
    plain = host(name)
    switched = accelerate(copy.deepcopy(plain))
    for model in plain, switched:
        torch.manual_seed(0)
        tamper(model)
        for parameter in model.parameters():
            nn.init.normal_(parameter, std=0.3)
    torch.testing.assert_close(results(switched, embeddings()), results(plain, embeddings()))


def test_a_subclass_that_keeps_forward_is_switched():
    model = host("torchfm cross_net")
    model.layer.__class__ = type("Mine", (type(model.layer),), {"note": "kept"})
    assert runs_on_kernels(accelerate(model))
    assert model.layer.note == "kept"


def test_look_alikes_are_left_and_logged(caplog):
    fuxictr = "fuxictr.pytorch.layers.interactions"
    model = nn.Sequential(
        load("deepctr_torch.layers.CrossNet")(4, 2, "matrix"),
        load("deepctr_torch.layers.CrossNetMix")(4),
        load("torchrec.modules.crossnet.CrossNet")(4, 2),
        load("torchrec.modules.crossnet.LowRankCrossNet")(4, 2),
        load("torchrec.modules.deepfm.FactorizationMachine")(),
        load(f"{fuxictr}.cross_net.CrossNetV2")(4, 2),
        load(f"{fuxictr}.inner_product.InnerProductInteraction")(4, "inner_product"),
        libraries.whole_model("rechub", "AFM", 3, 4, 2, [], 0)[0],
    )
    classes = [type(layer) for layer in model]
    with caplog.at_level(logging.INFO):
        accelerate(model)
    assert [type(layer) for layer in model] == classes
    assert [line.split()[:2] for line in caplog.messages] == [
        *(["left", str(i)] for i in range(8)),
        ["switched", "7.fm"],
    ]


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, but is a dict"):
        accelerate({})
    with pytest.raises(ValueError, match="backend must be"):
        accelerate(nn.ReLU(), backend="fast")


def test_crosskern_imports_no_library_nor_triton_nor_the_compiler():
    code = "import sys, crosskern; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {*(path.partition(".")[0] for path in LAYOUTS), "triton", "torch._dynamo"} & {
        *modules
    }


def losses(model, predict, switch):
    """The optimiser is built before the switch."""
    torch.manual_seed(0)
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    if switch:
        accelerate(model)
    found = []
    for _ in range(12):
        ids = torch.randint(3, (32, FIELDS))
        optimiser.zero_grad()
        with KernelCalls() as calls:
            predictions = predict(model, ids)
        assert bool(calls.names) == switch
        loss = (predictions - (ids[:, 0] == ids[:, 1]).float()).square().mean()
        if hasattr(model, "get_regularization_loss"):
            loss = loss + 100 * model.get_regularization_loss().sum()
        loss.backward()
        optimiser.step()
        found.append(loss.item())
    return found


@pytest.mark.parametrize("kind", ["DCN", "AFM"])
@pytest.mark.parametrize("library", ["deepctr", "torchfm", "rechub", "recbole"])
def test_a_whole_model_trains_step_for_step_as_before(library, kind):
    runs = []
    for switch in False, True:
        torch.manual_seed(0)
        runs.append(
            losses(*libraries.whole_model(library, kind, FIELDS, WIDTH, 3, [8], 0.2), switch)
        )
    assert runs[1] == pytest.approx(runs[0], rel=1e-4)


@pytest.mark.parametrize(
    "name", ["fuxictr cross_net", "fuxictr fm_pool vector", "torchrec cross_net"]
)
def test_a_small_model_trains_step_for_step_as_before(name):
    layer = host(name, dtype=torch.float32)
    model = nn.Sequential(
        nn.Embedding(3, WIDTH), layer, nn.LazyLinear(1), nn.Sigmoid(), nn.Flatten(0)
    )
    model(torch.zeros(1, FIELDS, dtype=torch.long))
    runs = [losses(copy.deepcopy(model), nn.Module.__call__, switch) for switch in (False, True)]
    assert runs[1] == pytest.approx(runs[0], rel=1e-4)
