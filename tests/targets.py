"""The back ends under test. One that joins KERNELS inherits the whole suite."""

import contextlib
import ctypes
import dataclasses
import os

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from crosskern.backends import cpp, cuda
from crosskern.selfcheck.cases import DTYPES, make_case
from tests import cuda_on_host

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

# A small, odd size for each operator.
SMALL = {"cross": (6, 19), "cross_net": (6, 19, 3), "afm_pool": (6, 4, 5, 7), "fm_pool": (6, 4, 5)}


@dataclasses.dataclass(frozen=True)
class Target:
    backend: str
    device: str = "cpu"
    isa: str | None = None

    def __str__(self):
        return f"{self.backend}-{self.isa or self.device}"

    @property
    def is_emulated(self):
        """A GPU back end on the host, which is slow."""
        return self.backend in ("triton", "cuda") and self.device == "cpu"

    @property
    def is_interpreted(self):
        """Slower still."""
        return self.is_emulated and self.backend == "triton"

    @property
    def dtypes(self):
        return [dtype for dtype in DTYPES if not (self.is_interpreted and dtype == torch.bfloat16)]

    def case(self, operator, sizes=None, dtype=torch.float32, **options):
        if dtype not in self.dtypes:
            pytest.skip("Triton's interpreter computes bfloat16 wrongly")
        return make_case(operator, sizes or SMALL[operator], dtype, self.device, **options)

    def results(self, case, **options):
        return case.results(case.on(self.backend), **options)


TRITON = Target("triton", "cuda" if HAS_GPU else "cpu")
GPU_KERNELS = [TRITON, Target("cuda", "cuda")] if HAS_GPU else [TRITON]
if library := os.environ.get(cuda_on_host.LIBRARY_VARIABLE):
    ctypes.CDLL(library)
    cuda.problem = lambda device_type: None
    GPU_KERNELS = [Target("cuda")]
# If the kernels did not build or load, this raises and every test fails.
KERNELS = [*(Target("cpp", isa=name) for name in cpp.instruction_sets()), *GPU_KERNELS]
REFERENCE = Target("reference")


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@contextlib.contextmanager
def noting(text):
    """Says which case of a loop failed."""
    try:
        yield
    except BaseException as error:
        error.add_note(text)
        raise


class KernelCalls(TorchDispatchMode):
    """Notes the calls of our operators, with the results that each one computed."""

    def __init__(self):
        super().__init__()
        self.names, self.results = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.namespace.startswith("crosskern"):
            self.names.append(operator.overloadpacket.__name__)
            self.results.append(result)
        return result
