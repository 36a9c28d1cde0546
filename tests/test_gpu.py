"""What only a card can show. With none, what can be rehearsed runs in Triton's interpreter."""

import pytest
import torch

from crosskern import backends
from crosskern.selfcheck import accuracy
from tests.targets import HAS_GPU, SMALL, TRITON, assert_same_bits

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
operators = pytest.mark.parametrize("operator", SMALL)


def busy_case(gpu, operator, dtype=torch.float32, sizes=None, seed=0):
    options = {"dropout_p": 0.2, "return_attention": True} if operator == "afm_pool" else {}
    return gpu.case(operator, sizes, dtype, masked="pool" in operator, seed=seed, **options)


@pytest.mark.parametrize(
    ("operator", "sizes"), [*SMALL.items(), ("cross_net", (3, 9000, 2))], ids=str
)
def test_small_set_for_the_sanitizer(gpu, operator, sizes):
    case = busy_case(gpu, operator, torch.bfloat16 if HAS_GPU else torch.float16, sizes)
    accuracy.Truth(case).check(gpu.results(case))


@needs_gpu
def test_auto_takes_the_kernels():
    assert backends.resolve("auto", "cuda") == "triton"


@needs_gpu
@operators
def test_no_step_waits_for_the_card(gpu, operator):
    case = busy_case(gpu, operator)
    expected = gpu.results(case)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = gpu.results(case)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(results, expected)


@needs_gpu
@operators
def test_a_stream_of_the_callers(gpu, operator):
    case = busy_case(gpu, operator)
    expected, late = gpu.results(case), case.map(torch.zeros_like)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on another stream would run now, and read zeros.
        torch.cuda._sleep(10**8)
        for name, tensor in case.inputs.items():
            late.inputs[name].copy_(tensor)
        late.grads = case.grads
        results = gpu.results(late)
    torch.cuda.synchronize()
    assert_same_bits(results, expected)


def captured(step):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    return graph, results


@needs_gpu
@operators
def test_a_cuda_graph_replays_on_new_values(gpu, operator):
    case, other = gpu.case(operator), gpu.case(operator, seed=1)
    graph, results = captured(lambda: gpu.results(case))
    for name, tensor in other.inputs.items():
        case.inputs[name].copy_(tensor)
    graph.replay()
    assert_same_bits(results, gpu.results(case))


@needs_gpu
def test_a_cuda_graph_drops_other_pairs_at_each_replay(gpu):
    case = gpu.case("afm_pool")
    graph, out = captured(lambda: case.on(gpu.backend)(**case.inputs, dropout_p=0.5))
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not first.equal(out)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
@operators
def test_tensors_on_a_card_that_is_not_the_current_one(gpu, operator):
    case = gpu.case(operator)
    results = gpu.results(case.map(lambda tensor: tensor.to("cuda:1")))
    torch.testing.assert_close(results, gpu.results(case), check_device=False)
    assert torch.cuda.current_device() == 0


def test_tf32_is_used_only_when_torch_allows_it():
    # Dyadic, so that TF32 flips no ReLU.
    case = TRITON.case("afm_pool", (9, 5, 16, 16), torch.float16).map(torch.Tensor.float)
    exact, before = TRITON.results(case), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        from crosskern.triton_kernels.afm_pairs import precision

        assert precision(torch.float32) == "tf32"
        coarse = TRITON.results(case)
    finally:
        torch.set_float32_matmul_precision(before)
    assert precision(torch.float32) == "ieee"
    torch.testing.assert_close(coarse, exact, rtol=1e-2, atol=1e-2)


@pytest.mark.skipif(HAS_GPU, reason="is about the interpreter")
def test_the_interpreter_refuses_bfloat16():
    case = TRITON.case("fm_pool").map(torch.Tensor.bfloat16)
    with pytest.raises(TypeError, match="interpreter computes wrongly"):
        TRITON.results(case)
