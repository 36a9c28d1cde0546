"""Seeded inputs for each operator."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from crosskern import functional, reference

AXES = {"cross": "BD", "cross_net": "BDL", "afm_pool": "BFKT", "fm_pool": "BFK"}
DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

Layer = Callable[..., Any]


@dataclasses.dataclass
class Case:
    operator: str
    inputs: dict[str, Tensor]  # the differentiable ones
    options: dict[str, Any]
    grads: list[Tensor]  # one for each output

    def on(self, backend: str) -> Layer:
        return functools.partial(getattr(functional, self.operator), backend=backend)

    @property
    def reference(self) -> Layer:
        return getattr(reference, self.operator)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Case":
        inputs = {name: change(tensor) for name, tensor in self.inputs.items()}
        return Case(self.operator, inputs, self.options, [change(grad) for grad in self.grads])

    def outputs(self, layer: Layer, inputs: Sequence[Tensor] | None = None) -> tuple[Tensor, ...]:
        """Run forward. Dropout drops the same pairs every time."""
        named = self.inputs if inputs is None else dict(zip(self.inputs, inputs, strict=True))
        if self.options.get("dropout_p"):
            torch.manual_seed(0)
        result = layer(**named, **self.options)
        return result if isinstance(result, tuple) else (result,)

    def results(self, layer: Layer, create_graph: bool = False) -> dict[str, Tensor]:
        """The outputs and every gradient."""
        leaves = [tensor.detach().requires_grad_() for tensor in self.inputs.values()]
        outputs = self.outputs(layer, leaves)
        grads = torch.autograd.grad(outputs, leaves, self.grads, create_graph=create_graph)
        names = [*("out", "attention")[: len(outputs)], *(f"grad_{name}" for name in self.inputs)]
        return {n: t.detach() for n, t in zip(names, (*outputs, *grads), strict=True)}


def make_case(
    operator: str,
    sizes: Sequence[int],
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
    *,
    seed: int = 0,
    masked: bool = False,
    **options: Any,
) -> Case:
    """`sizes` follow `AXES`. For AFM, `bias=None` leaves the bias out."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int, fan_in: int = 1) -> Tensor:
        values = torch.randn(
            shape, generator=generator, dtype=torch.promote_types(dtype, torch.float32)
        )
        return (values / max(fan_in, 1) ** 0.5).to(dtype)

    rows = sizes[0]
    if operator == "cross":
        width = sizes[1]
        inputs = {"x0": normal(rows, width), "x": normal(rows, width)}
        inputs |= {"weight": normal(width, fan_in=width), "bias": normal(width)}
    elif operator == "cross_net":
        _, width, layers = sizes
        inputs = {"x0": normal(rows, width), "weight": normal(layers, width, fan_in=width * layers)}
        inputs["bias"] = normal(layers, width, fan_in=layers)
    else:
        fields, width = sizes[1:3]
        inputs = {"embeddings": normal(rows, fields, width)}
        if masked:
            options["mask"] = (torch.rand(rows, fields, generator=generator) < 0.75).to(device)
    grads = [normal(rows, width)]

    if operator == "afm_pool":
        units = sizes[3]
        inputs["weight"] = normal(units, width, fan_in=width)
        if "bias" not in options:
            inputs["bias"] = normal(units, fan_in=16)
        inputs["score"] = normal(units, fan_in=units)
        if dtype.itemsize == 2:
            _make_dyadic(inputs)
        else:
            _redraw_near_kink(inputs, normal)
        if options.get("return_attention"):
            grads.append(normal(rows, fields * (fields - 1) // 2))
    return Case(operator, inputs, options, grads).map(lambda tensor: tensor.to(device))


def _make_dyadic(inputs: dict[str, Tensor]) -> None:
    """Hidden units become exact in any order of summation, so that no ReLU flips by rounding."""
    step = 2.0 ** -(inputs["weight"].shape[1].bit_length() // 2 + 1)
    inputs["embeddings"] = (inputs["embeddings"] * 2).round().clamp(-4, 4) / 2
    inputs["weight"] = (inputs["weight"] / step).round() * step
    if "bias" in inputs:
        inputs["bias"] = ((inputs["bias"] * 4 / step).round().clamp(-63, 63) + 0.5) * step / 4


def _redraw_near_kink(inputs: dict[str, Tensor], normal: Callable[..., Tensor]) -> None:
    """Draw again each field that puts a hidden unit within rounding of zero."""
    weight, (_, fields, width) = inputs["weight"], inputs["embeddings"].shape
    bias = inputs.get("bias", weight.new_zeros(len(weight)))
    first, second = torch.triu_indices(fields, fields, 1)
    margin = 8 * torch.finfo(weight.dtype).eps
    chunk_rows = 1 + 2**21 // (1 + len(first) * (len(weight) + width))
    for chunk in inputs["embeddings"].split(chunk_rows):
        rows = torch.arange(len(chunk))
        while len(rows):
            pairs = chunk[rows][:, first] * chunk[rows][:, second]
            rounding = margin * (pairs.abs() @ weight.abs().T + bias.abs())
            row, pair = ((pairs @ weight.T + bias).abs() < rounding).any(-1).nonzero().T
            chunk[rows[row], second[pair]] = normal(len(chunk), fields, width)[
                rows[row], second[pair]
            ]
            rows = rows[row.unique()]
