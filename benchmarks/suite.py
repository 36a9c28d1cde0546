"""What is timed: the shapes, the contenders at each, and the work that sets the machine's limit."""

import dataclasses
import functools
from collections.abc import Callable

import torch

from crosskern.selfcheck import accuracy, measure, rivals
from crosskern.selfcheck.cases import Case, make_case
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
_NAIVE_BYTES = 2**30
_CHECKED_ROWS = 64


@dataclasses.dataclass(frozen=True)
class Problem:
    operator: str
    sizes: Sizes
    mode: str

    def __str__(self) -> str:
        return f"{self.operator}-{'x'.join(map(str, self.sizes))}-{self.mode}"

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
        names = [OURS, *(name for name in RIVALS if name.split()[0] in forms)]
        if self.operator == "afm_pool":
            names.remove("rewrite compiled")  # F slices take minutes to compile.
        if "naive" in forms and 4 * self.sizes[0] * self.sizes[1] ** 2 <= _NAIVE_BYTES:
            names.append("naive")
        names += VARIANTS if self.operator == "afm_pool" else VARIANTS[:2]
        return [name for name in [*names, "copy"] if compiled or "compiled" not in name]


@functools.lru_cache(maxsize=1)
def steps_of(problem: Problem) -> Callable[[str], Step]:
    """A problem's steps, each built and checked once. Only the current problem's are kept."""
    torch.compiler.reset()
    case = make_case(problem.operator, problem.sizes)
    return functools.cache(functools.partial(_checked_step, problem, case))


def _checked_step(problem: Problem, case: Case, contender: str) -> Step:
    if contender == "copy":
        source = torch.ones(max(1, problem.elements_moved() // 2))
        target = torch.empty_like(source)
        return lambda: (target.copy_(source),)

    if contender == OURS or contender in VARIANTS:
        few_rows = (min(problem.sizes[0], _CHECKED_ROWS), *problem.sizes[1:])
        small = _variant(problem.operator, few_rows, contender)
        accuracy.check(small, small.on("auto"))
        if contender != OURS:
            case = _variant(problem.operator, problem.sizes, contender)
        return measure.make_step(case, case.on("auto"), problem.mode)

    form, _, compiled = contender.partition(" ")
    step = measure.rival_step(case, form, problem.mode, bool(compiled))
    # The first result is the output, or in training the input's gradient.
    ours = measure.make_step(case, case.on("auto"), problem.mode)()[0]
    torch.testing.assert_close(step()[0], ours, rtol=0, atol=1e-4 * ours.abs().max().item())
    return step


def _variant(operator: str, sizes: Sizes, name: str) -> Case:
    if name == "dropout":
        return make_case(operator, sizes, dropout_p=0.2)
    dtype = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(name, torch.float32)
    return make_case(operator, sizes, dtype, masked=name == "mask")
