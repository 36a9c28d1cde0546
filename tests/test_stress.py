"""Random cases, extreme values, long runs and forked workers. `make stress` runs all of it."""

import ctypes
import gc
import platform
import random

import pytest
import torch

from crosskern import AFMPool, CrossNet, functional
from crosskern.backends import cpp
from crosskern.selfcheck import accuracy, draws
from crosskern.selfcheck.cases import make_case
from tests.targets import SMALL, assert_same_bits, noting

BLOCK_CASES, BLOCKS = 200, 100
needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc")

SPOILERS = [
    lambda tensor: tensor.unsqueeze(-1).expand(*tensor.shape, tensor.shape[-1] + 1),
    lambda tensor: torch.cat([tensor, tensor], -1),
    lambda tensor: tensor[..., 1:],
    lambda tensor: tensor.flatten()[0],
    lambda tensor: tensor.long(),
    lambda tensor: tensor.to("meta"),
    lambda tensor: tensor.to_sparse(),
    lambda tensor: tensor.tolist(),
]


def check_a_bad_argument(case, generator):
    """fm_pool's embeddings, with no mask, are left out: no other size has to match theirs."""
    arguments = case.inputs | case.options
    tensors = [name for name, value in arguments.items() if torch.is_tensor(value)]
    if len(tensors) > 1:
        name = generator.choice(tensors[1:])
        arguments[name] = generator.choice(SPOILERS)(arguments[name])
        with pytest.raises((ValueError, TypeError, NotImplementedError)):
            case.on("cpp")(**arguments)


def truth_is_noise(case):
    """A unit that is on for all pairs has a bias gradient of zero, where float64 gives 1e-17."""
    if case.operator != "afm_pool" or case.grads[0].dtype != torch.float64:
        return False
    return 0 < case.results(case.reference)["grad_bias"].abs().max() < 1e-14


@pytest.mark.parametrize(
    "block", [0, *(pytest.param(block, marks=pytest.mark.on_request) for block in range(1, BLOCKS))]
)
def test_random_cases_on_cpp(threads, block):
    generator = random.Random(block)
    for seed in range(BLOCK_CASES):
        draw = draws.draw(generator, most_rows=3000, most_elements=2**15)
        case, isa = draw.case(seed), generator.choice(cpp.instruction_sets())
        if truth_is_noise(case):
            case.options["bias"] = None
            del case.inputs["bias"]
        threads(generator.choice([1, 1, 2]))
        with cpp.use_instruction_set(isa), noting(f"in {draw}, seed {seed}, on {isa}"):
            assert accuracy.check(case, case.on("cpp")) <= 1
            check_a_bad_argument(case, generator)


def with_denormals(tensor, share):
    return tensor * torch.where(torch.rand(tensor.shape, device=tensor.device) < share, 1e-40, 1)


@pytest.mark.parametrize("operator", ["cross", "cross_net", "afm_pool"])
def test_denormal_weights_give_right_results(kernel, operator):
    case = kernel.case(operator)
    for name in {"weight", "bias", "score"}.intersection(case.inputs):
        case.inputs[name] = with_denormals(case.inputs[name], 0.4)
    assert accuracy.check(case, case.on(kernel.backend)) <= 1


@pytest.mark.parametrize("isa", cpp.instruction_sets())
def test_on_cpp_a_unit_of_denormal_weights_still_gets_its_gradient(isa):
    case = make_case("afm_pool", SMALL["afm_pool"], bias=None)
    case.inputs["weight"][2] *= 1e-39
    with cpp.use_instruction_set(isa):
        assert accuracy.check(case, case.on("cpp")) <= 1


def touches_a_denormal(step):
    """By the flag that x86 sets in MXCSR, which is word 7 of glibc's `fenv_t`."""
    libm, environment = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(environment)
    environment[7] &= ~2
    libm.fesetenv(environment)
    step()
    libm.fegetenv(environment)
    return bool(environment[7] & 2)


@needs_glibc
@pytest.mark.skipif(platform.machine() != "x86_64", reason="denormals are slow on x86")
@pytest.mark.parametrize("isa", cpp.instruction_sets())
@pytest.mark.parametrize("operator", ["cross", "cross_net", "afm_pool"])
def test_on_cpp_no_arithmetic_meets_a_denormal_weight(operator, isa):
    case = make_case(operator, SMALL[operator])
    case.inputs["weight"] = with_denormals(case.inputs["weight"], 0.5)
    assert touches_a_denormal(lambda: case.results(case.reference))
    with cpp.use_instruction_set(isa):
        assert not touches_a_denormal(lambda: case.results(case.on("cpp")))


@pytest.mark.parametrize(
    ("operator", "sizes"),
    [("cross", (5,)), ("cross_net", (5, 2)), ("fm_pool", (3, 2)), ("afm_pool", (3, 2, 2))],
    ids=str,
)
def test_on_cpp_a_million_rows_are_right(operator, sizes):
    case = make_case(operator, (1_000_000, *sizes))
    assert accuracy.check(case, case.on("cpp")) <= 1


class MallocTotals(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped f g in_use i j".split()]  # noqa: SIM905


def allocated_bytes():
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocTotals
    totals = mallinfo()
    return totals.mapped + totals.in_use


@needs_glibc
@pytest.mark.parametrize("steps", [3000, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("operator", SMALL)
def test_memory_stays_flat(operator, steps):
    options = {"dropout_p": 0.2, "return_attention": True} if operator == "afm_pool" else {}
    case = make_case(operator, SMALL[operator], masked="pool" in operator, **options)
    case = case.map(lambda tensor: tensor.t().contiguous().t() if tensor.dim() == 2 else tensor)
    arguments = {name: t.requires_grad_() for name, t in case.inputs.items()} | case.options
    readings = []
    for count in 1000, steps:
        for _ in range(count):
            torch.autograd.backward(case.on("cpp")(**arguments), case.grads)
        readings.append(allocated_bytes())
    assert readings[1] - readings[0] < 8 * steps  # Half of malloc's least block.


@pytest.mark.parametrize("operator", SMALL)
def test_on_cpp_a_batch_too_large_to_allocate_raises_and_the_process_lives(operator):
    case = make_case(operator, SMALL[operator])
    batched = {"x0", "x", "embeddings"}.intersection(case.inputs)
    rows = {name: case.inputs[name][0] for name in batched}
    huge = {name: row.expand(2**50, *row.shape) for name, row in rows.items()}
    with pytest.raises(RuntimeError, match="not enough memory for an array of shape"):
        case.on("cpp")(**case.inputs | huge)
    assert accuracy.check(case, case.on("cpp")) <= 1


def test_forked_data_loader_workers_run_the_cpp_kernels(threads):
    net, pool = CrossNet(200, 3, backend="cpp"), AFMPool(10, 8, backend="cpp")

    def results(embeddings):
        embeddings = embeddings.clone().requires_grad_()
        out = net(embeddings.flatten(1))[:, :10] + pool(embeddings)
        out = out + functional.fm_pool(embeddings, backend="cpp")
        return out.detach(), torch.autograd.grad(out, embeddings, torch.ones_like(out))[0]

    batches = list(torch.randn(4, 512, 20, 10))
    threads(2)  # The parent's threads must exist before the fork.
    expected = [results(batch) for batch in batches]
    loader = torch.utils.data.DataLoader(
        batches, None, collate_fn=results, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    assert_same_bits(list(loader), expected)
