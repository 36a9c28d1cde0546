import contextlib
import ctypes
import platform
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import crosskern
from crosskern.backends import cpp
from tests.targets import GPU_KERNELS, KERNELS, REFERENCE, Target

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_report_header():
    return f"crosskern from {Path(crosskern.__file__).parent}"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the slow tests too")
    parser.addoption("--all", action="store_true", help="run the tests marked on_request too")


def _is_slow(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    targets = [str(value) for value in parameters if isinstance(value, Target)]
    slow_targets = tuple(marker.args[0] for marker in item.iter_markers("slow_on"))
    return item.get_closest_marker("slow") or any(name.startswith(slow_targets) for name in targets)


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if item.get_closest_marker("on_request"):
            return config.getoption("--all")
        return config.getoption("--slow") or not _is_slow(item)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture(autouse=True, scope="session")
def _fresh_memory_holds_nan():
    """glibc fills what it hands out with the complement of this value's low byte."""
    if platform.libc_ver()[0] == "glibc":
        m_perturb = -6
        ctypes.CDLL(None).mallopt(m_perturb, 0x100)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def _activate(target):
    with cpp.use_instruction_set(target.isa) if target.isa else _nan_in_empty_tensors():
        yield target


@contextlib.contextmanager
def _nan_in_empty_tensors():
    """On any device, deterministic mode fills what `torch.empty` returns."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=KERNELS, ids=str)
def kernel(request):
    """Each back end with kernels, on each instruction set."""
    yield from _activate(request.param)


@pytest.fixture(params=[*KERNELS, REFERENCE], ids=str)
def target(request):
    """The kernels and the reference."""
    yield from _activate(request.param)


@pytest.fixture(params=list({target.backend: target for target in KERNELS[::-1]}.values()), ids=str)
def backend(request):
    """Each back end with kernels once, for what does not depend on the instruction set."""
    yield from _activate(request.param)


@pytest.fixture(params=GPU_KERNELS, ids=str)
def gpu(request):
    """Each back end for GPUs."""
    return request.param


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
