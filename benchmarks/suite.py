"""What is timed: the shapes, the contenders at each, and the work that sets the machine's limit."""

import dataclasses
from typing import Any

import torch

from crosskern import backends
from crosskern.selfcheck import accuracy, measure, rivals
from crosskern.selfcheck.cases import AXES, Case, make_case
from crosskern.selfcheck.measure import Step

Sizes = tuple[int, ...]

# In the order of crosskern.selfcheck.cases.AXES.
SHAPES: dict[str, list[Sizes]] = {
    "cross_net": [
        (1, 624, 3),
        (256, 390, 3),
        (4096, 30, 4),
        (4096, 390, 3),
        (4096, 390, 12),
        (512, 1026, 6),
        (10000, 624, 8),
    ],
    "afm_pool": [
        (4096, 39, 10, 32),
        (4096, 22, 10, 16),
        (4096, 10, 10, 128),
        (4096, 3, 10, 16),
        (2048, 39, 16, 16),
        (1024, 24, 32, 32),
        (128, 10, 256, 256),
        (4096, 3, 256, 8),
        (1, 39, 16, 16),
    ],
    "cross": [(1, 624), (256, 390), (4096, 30), (4096, 390), (10000, 624)],
    "fm_pool": [(1, 39, 16), (4096, 3, 10), (4096, 39, 10), (1024, 24, 32), (4096, 3, 256)],
}
MEMORY_SHAPE = ("afm_pool", (4096, 39, 16, 16))

OURS = "crosskern"
RIVALS = ("libraries", "rewrite", "libraries compiled", "rewrite compiled")
VARIANTS = ("bfloat16", "float16", "mask", "dropout")
OURS_COMPILED = "crosskern compiled"
_NAIVE_BYTES = 2**30
_CHECKED_ROWS = 64


@dataclasses.dataclass(frozen=True)
class Problem:
    operator: str
    sizes: Sizes
    mode: str
    dtype: str = "float32"
    graphed: bool = False  # replayed from a CUDA graph

    def __str__(self) -> str:
        return f"{self.operator}-{'x'.join(map(str, self.sizes))}-{self.mode}"

    @property
    def setting(self) -> str:
        return self.dtype + (", CUDA graph" if self.graphed else "")

    def elements_moved(self) -> int:
        """Each batch-sized input read once in each direction, and each result written once."""
        rows, train = self.sizes[0], self.mode == "train"
        if self.operator.startswith("cross"):
            passes = {"cross": (3, 8), "cross_net": (2, 5)}[self.operator][train]
            return passes * rows * self.sizes[1]
        _, fields, width, *_ = self.sizes
        return rows * width * (3 * fields + 2 if train else fields + 1)

    def multiply_adds(self) -> float:
        if self.operator == "cross_net":
            rows, width, layers = self.sizes
            return rows * width * layers * (3 if self.mode == "train" else 1)
        if self.operator == "afm_pool":
            rows, fields, width, units = self.sizes
            # Backward's two products are table look-ups, each a quarter of the forward's work.
            return (
                rows
                * fields
                * (fields - 1)
                / 2
                * width
                * units
                * (1.5 if self.mode == "train" else 1)
            )
        return 0

    def contenders(self, compiled: bool) -> list[str]:
        forms = rivals.EAGER[self.operator]
        names = [OURS, OURS_COMPILED, *(name for name in RIVALS if name.split()[0] in forms)]
        if self.operator == "afm_pool":
            names.remove("rewrite compiled")  # F slices take minutes to compile.
        if "naive" in forms and 4 * self.sizes[0] * self.sizes[1] ** 2 <= _NAIVE_BYTES:
            names.append("naive")
        names += VARIANTS if self.operator == "afm_pool" else VARIANTS[:2]
        return [name for name in [*names, "copy"] if compiled or "compiled" not in name]


def parse_shape(text: str) -> tuple[str, Sizes]:
    """From the form `cross_net:256x390x3`."""
    operator, _, sizes = text.partition(":")
    parsed = tuple(map(int, sizes.split("x")))
    if len(parsed) != len(AXES.get(operator, "")):
        raise ValueError(text)
    return operator, parsed


class Contest:
    """The contenders at one problem. Each is checked before it is handed out to be timed."""

    def __init__(self, problem: Problem, backend: str = "auto", device: str = "cpu") -> None:
        torch.compiler.reset()
        self.problem, self.backend, self.device = problem, backend, device
        self.case = self._variant(problem.sizes, OURS)

    def steps(self, contender: str, copies: int = 1) -> list[Step]:
        """The step of a contender, or of a back end, on each of `copies` copies of the inputs."""
        mode = self.problem.mode
        if contender == "copy":
            return [self._copy_step() for _ in range(copies)]

        case = self._variant(self.problem.sizes, contender) if contender in VARIANTS else self.case
        cases = [case, *(case.map(torch.clone) for _ in range(copies - 1))]
        if contender in (OURS, OURS_COMPILED, *VARIANTS, *backends.NAMES):
            backend = contender if contender in backends.NAMES else self.backend
            few_rows = (min(self.problem.sizes[0], _CHECKED_ROWS), *self.problem.sizes[1:])
            small = self._variant(few_rows, contender)
            accuracy.check(small, small.on(backend))
            layer = case.on(backend)
            if contender == OURS_COMPILED:
                layer = measure.compiled(layer)
            return [measure.make_step(each, layer, mode) for each in cases]

        form, _, compiled = contender.partition(" ")
        steps = [measure.rival_step(each, form, mode, bool(compiled)) for each in cases]
        # The first result is the output, or in training the input's gradient.
        ours = measure.make_step(case, case.on(self.backend), mode)()[0]
        error = (steps[0]()[0] - ours).float().norm() / ours.float().norm()
        if not error <= max(1e-4, 8 * torch.finfo(ours.dtype).eps):
            raise AssertionError(f"{contender} is off by {error:.3g} at {self.problem}")
        return steps

    def _copy_step(self) -> Step:
        source = self.case.grads[0].new_ones(max(1, self.problem.elements_moved() // 2))
        target = torch.empty_like(source)
        return lambda: (target.copy_(source),)

    def _variant(self, sizes: Sizes, name: str) -> Case:
        dtype = getattr(torch, name if name in ("bfloat16", "float16") else self.problem.dtype)
        options: dict[str, Any] = {"dropout_p": 0.2} if name == "dropout" else {}
        operator = self.problem.operator
        return make_case(operator, sizes, dtype, self.device, masked=name == "mask", **options)


def matmul_gflops(dtype: str, device: str, size: int) -> int:
    matrix = torch.randn(size, size, dtype=getattr(torch, dtype), device=device)

    def step() -> tuple[torch.Tensor]:
        return ((matrix @ matrix)[0, 0].cpu(),)  # The copy waits for a GPU.

    return round(2 * size**3 / measure.time_in_turns({"": step}, 0.2)[""] / 1e9)
