"""Everything that works on a plain layer works on ours."""

import io
from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from crosskern import AFMPool, Cross, CrossNet, FMPool
from tests.targets import SMALL, KernelCalls, assert_same_bits

pytestmark = pytest.mark.parametrize("operator", SMALL)


class Model(nn.Module):
    """Takes (B, 4, 5), so that one test serves all four layers."""

    def __init__(self, operator, backend, dropout=0.0, **factory):
        super().__init__()
        self.operator = operator
        self.layer = {
            "cross": lambda **options: Cross(20, **options),
            "cross_net": lambda **options: CrossNet(20, 3, **options),
            "afm_pool": lambda **options: AFMPool(5, 7, dropout, **options),
            "fm_pool": FMPool,
        }[operator](backend=backend, **factory)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)

    def forward(self, x):
        if self.operator == "afm_pool":
            return torch.cat(self.layer(x, x[..., 0] > -1, return_attention=True), -1)
        if self.operator == "fm_pool":
            return self.layer(x, x[..., 0] > -1)
        x = x.flatten(-2)
        return self.layer(x, x) if self.operator == "cross" else self.layer(x)


def models(backend, operator, dtype=torch.float64, **options):
    """On the kernels and on the reference, with the same weights."""
    ours, plain = (
        Model(operator, name, device=backend.device, dtype=dtype, **options)
        for name in (backend.backend, "reference")
    )
    plain.load_state_dict(ours.state_dict())
    return ours, plain


def batch(backend, rows=6, dtype=torch.float64):
    return torch.randn(rows, 4, 5, dtype=dtype, device=backend.device)


def results(model, x, call=None):
    x = x.detach().requires_grad_()
    out = (call or model)(x)
    return out, torch.autograd.grad(out.sin().sum(), [x, *model.parameters()])


def operators_profiled(step):
    with torch.autograd.profiler.profile() as profile:
        step()
    return {
        e.name.split("::")[1] for e in profile.function_events if e.name.startswith("crosskern")
    }


@pytest.mark.slow_on("triton-cpu")
def test_compile_keeps_the_kernels_as_the_batch_changes(backend, operator):
    torch.compiler.reset()
    ours, plain = models(backend, operator)
    compiled = torch.compile(ours, fullgraph=True)
    for rows in 2, 3, 1:
        x = batch(backend, rows)
        assert_close(results(compiled, x), results(plain, x))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = batch(backend, 11)
        ran = operators_profiled(lambda: assert_close(results(compiled, x), results(plain, x)))
    assert ran == {f"{operator}_forward", f"{operator}_backward"}
    with torch.no_grad():
        assert_close(compiled(x), plain(x))


def test_compile_with_frozen_weights_batch_axes_and_dropout(backend, operator):
    torch.compiler.reset()
    ours, plain = (model.requires_grad_(False) for model in models(backend, operator, dropout=0.4))
    x = batch(backend).view(2, 3, 4, 5).requires_grad_()
    found = []
    for model in torch.compile(ours, fullgraph=True, backend="aot_eager"), plain:
        torch.manual_seed(0)
        found.append(torch.autograd.grad(model(x).sin().sum(), x))
    assert_close(*found)


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_gradients_and_takes_any_batch(backend, operator, strict):
    ours, _ = models(backend, operator)
    shapes = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(ours, (batch(backend, 2),), dynamic_shapes=shapes, strict=strict)
    x = batch(backend, 5)
    assert_close(results(program.module(), x), results(ours, x))


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning:crosskern.(?!_checks)")
def test_a_trace_saves_and_takes_any_batch(backend, operator):
    ours, _ = models(backend, operator)
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(ours, batch(backend, 2)), file)
    x = batch(backend, 5)
    assert_close(results(torch.jit.load(io.BytesIO(file.getvalue())), x), results(ours, x))


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_runs_at_other_batch_sizes(operator, dynamo, tmp_path):
    ours, path = Model(operator, "auto").eval(), tmp_path / "model.onnx"
    shapes = {"dynamic_shapes": ({0: "rows"},)} if dynamo else {"dynamic_axes": {"x": {0: "rows"}}}
    torch.onnx.export(
        ours, (torch.randn(2, 4, 5),), path, input_names=["x"], dynamo=dynamo, **shapes
    )
    session = onnxruntime.InferenceSession(path)
    for x in torch.randn(1, 4, 5), torch.randn(5, 4, 5):
        (out,) = session.run(None, {"x": x.numpy()})
        assert_close(torch.from_numpy(out), ours(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_backward_inside_autocast(backend, operator, dtype):
    ours, plain = models(backend, operator, torch.float32)
    x = batch(backend, dtype=dtype)
    expected = results(plain, x.float())
    with torch.autocast(backend.device, torch.float16):
        out, grads = results(ours, x)
    assert out.dtype == (dtype if operator == "fm_pool" else torch.float32)
    assert grads[0].dtype == dtype
    assert_close((out, grads), expected, rtol=2e-2, atol=2e-2, check_dtype=False)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(backend, operator, reentrant):
    ours, _ = models(backend, operator, dropout=0.5)
    x = batch(backend).requires_grad_()
    found = []
    for call in ours, lambda x: checkpoint(ours, x, use_reentrant=reentrant):
        torch.manual_seed(0)
        call(x).sin().sum().backward()
        found.append([tensor.grad for tensor in (x, *ours.parameters())])
        x.grad = None
        ours.zero_grad()
    assert_same_bits(*found)


def test_inference_mode(backend, operator):
    ours, plain = models(backend, operator)
    with torch.inference_mode(), KernelCalls() as calls:
        x = batch(backend)
        assert_close(ours(x), plain(x))
    assert calls.names == [f"{operator}_forward"]


def test_the_meta_device(operator):
    real = Model(operator, "auto", dropout=0.5)
    with torch.device("meta"):
        model = Model(operator, "auto", dropout=0.5)
        out, grads = results(model, torch.empty(6, 4, 5))
    assert out.shape == real(torch.randn(6, 4, 5)).shape
    assert [grad.shape for grad in grads[1:]] == [p.shape for p in real.parameters()]
    model.to_empty(device="cpu").layer.reset_parameters()
    assert model(torch.randn(6, 4, 5)).isfinite().all()


def test_several_threads_at_once(backend, operator):
    if backend.is_interpreted:
        pytest.skip("Triton's interpreter keeps its state in globals")
    ours, _ = models(backend, operator)
    batches = [batch(backend, 3000 + rows) for rows in range(24)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda x: results(ours, x), batches))
    assert_close(together, [results(ours, x) for x in batches])


@pytest.mark.parametrize("frozen", ["weights", "input"])
def test_work_for_frozen_tensors_is_skipped(backend, operator, frozen):
    ours, _ = models(backend, operator)
    ours.requires_grad_(frozen != "weights")
    x = batch(backend).requires_grad_(frozen != "input")
    with KernelCalls() as calls:
        out = ours(x)
        if out.requires_grad:
            out.sum().backward()
    if operator == "fm_pool":
        assert len(calls.names) == (2 if frozen == "weights" else 1)
        return
    computed = [result is not None for result in calls.results[1]]
    inputs = 2 if operator == "cross" else 1
    assert computed == [(i < inputs) == (frozen == "weights") for i in range(len(computed))]


def loss_of(model):
    return lambda weights, x: func.functional_call(model, weights, x).sin().sum()


def with_tangent(model, x):
    with forward_ad.dual_level(), torch.no_grad():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def penalty_gradients(model, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])


def weights_of(model):
    return dict(model.named_parameters())


TRANSFORMS = {
    "vmap": lambda m, x: func.vmap(m)(x),
    "grad": lambda m, x: func.grad(loss_of(m), (0, 1))(weights_of(m), x),
    "jvp": lambda m, x: func.jvp(m, (x,), (x.cos(),)),
    "per-sample": lambda m, x: func.vmap(func.grad(loss_of(m), (0, 1)), (None, 0))(
        weights_of(m), x
    ),
    "hessian": lambda m, x: func.hessian(loss_of(m), 1)(weights_of(m), x[0]),
    "forward mode": with_tangent,
    "batched backward": lambda m, x: torch.autograd.functional.jacobian(m, x[:1], vectorize=True),
    "gradient penalty": penalty_gradients,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(backend, operator, transform):
    ours, plain = models(backend, operator)
    x = batch(backend)
    found = TRANSFORMS[transform](ours, x)
    assert found is not None
    assert_close(found, TRANSFORMS[transform](plain, x))


def test_transforms_agree_with_the_kernels_own_gradients(backend, operator):
    ours, _ = models(backend, operator)
    x = batch(backend)
    _, (grad_x, *grad_weights) = results(ours, x)
    per_sample, per_row = TRANSFORMS["per-sample"](ours, x)
    assert_close([per_row, *(g.sum(0) for g in per_sample.values())], [grad_x, *grad_weights])
    out, tangent = TRANSFORMS["jvp"](ours, x)
    assert_close((out.cos() * tangent).sum(), (grad_x * x.cos()).sum())


def test_the_output_may_also_feed_a_residual(backend, operator):
    """Both branches then get the same gradient tensor, which the kernel must not overwrite."""
    ours, plain = models(backend, operator)
    x = batch(backend)

    def with_residual(model):
        return results(model, x, lambda x: x.flatten(1)[:, :1].exp().expand_as(model(x)) + model(x))

    assert_close(with_residual(ours), with_residual(plain))
