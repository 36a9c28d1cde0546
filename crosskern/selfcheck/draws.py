"""Random sizes, dtypes, layouts and options, for the sweep and the stress test."""

import dataclasses
import math
import random
from typing import Any

import torch

from crosskern.selfcheck.cases import AXES, DTYPES, Case, make_case
from crosskern.selfcheck.layouts import LAYOUTS

# The least and the most, after B.
_RANGES = {
    "cross": [(1, 20_000)],
    "cross_net": [(1, 20_000), (1, 40)],
    "fm_pool": [(2, 200), (1, 512)],
    "afm_pool": [(2, 200), (1, 512), (1, 512)],
}


@dataclasses.dataclass(frozen=True)
class Draw:
    operator: str
    sizes: tuple[int, ...]
    dtype: torch.dtype
    layout: str
    options: dict[str, Any]

    def __str__(self) -> str:
        words = [self.operator, "x".join(map(str, self.sizes)), str(self.dtype)[len("torch.") :]]
        return " ".join([*words, self.layout, *self.options])

    def case(self, seed: int = 0) -> Case:
        """The inputs that have a row for each example take the layout."""
        case = make_case(self.operator, self.sizes, self.dtype, seed=seed, **self.options)
        if self.layout != "dense":
            for name in {"x0", "x", "embeddings"}.intersection(case.inputs):
                case.inputs[name] = LAYOUTS[self.layout](case.inputs[name])
        return case


def _plain_elements(operator: str, sizes: tuple[int, ...]) -> int:
    """About how many numbers plain PyTorch holds."""
    if operator == "afm_pool":
        rows, fields, width, units = sizes
        return rows * math.comb(fields, 2) * (width + units) + width * units
    return math.prod(sizes)


def draw(generator: random.Random, most_rows: int, most_elements: int) -> Draw:
    """Sizes are uniform in their logarithms."""
    operator = generator.choice(list(AXES))
    while True:
        sizes = tuple(
            int(least * ((most + 1) / least) ** generator.random())
            for least, most in [(1, most_rows), *_RANGES[operator]]
        )
        if _plain_elements(operator, sizes) <= most_elements:
            break
    offered: dict[str, dict[str, Any]] = {
        "cross": {"residual": False},
        "fm_pool": {"masked": True},
        "afm_pool": {"masked": True, "dropout_p": 0.2, "return_attention": True},
    }
    options = {k: v for k, v in offered.get(operator, {}).items() if generator.random() < 0.3}
    layout = generator.choice(list(LAYOUTS)) if generator.random() < 0.5 else "dense"
    return Draw(operator, sizes, generator.choice(DTYPES), layout, options)
