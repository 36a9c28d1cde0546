"""What counts as correct.

Truth is the reference in float64 on the same inputs. A result may be off by
`4 * (E + eps * max|truth|)`, where E is plain PyTorch's own error in the same dtype: the largest
over the inputs and four copies of them that are jittered by a few eps. Float64 may be off by 1e-10
of the largest value.
"""

import math

import torch
from torch import Tensor

from crosskern.selfcheck.cases import Case, Layer

_JITTERED_RUNS = 4


def _largest(tensor: Tensor) -> float:
    return tensor.abs().max().item() if tensor.numel() else 0.0


class Truth:
    """The true results of a case, and the error allowed in each."""

    def __init__(self, case: Case) -> None:
        self.dtype = case.grads[0].dtype
        self.values = case.map(Tensor.double).results(case.reference)
        if self.dtype == torch.float64:
            self.allowed = {name: 1e-10 * _largest(value) for name, value in self.values.items()}
            return

        eps = torch.finfo(self.dtype).eps
        generator = torch.Generator().manual_seed(0)

        def jitter(tensor: Tensor) -> Tensor:
            steps = torch.randint(-2, 3, tensor.shape, generator=generator, dtype=tensor.dtype)
            return tensor * (1 + eps * steps.to(tensor.device))

        plain = [self.errors(case.results(case.reference))]
        plain += [
            self.errors(case.map(jitter).results(case.reference)) for _ in range(_JITTERED_RUNS)
        ]
        self.allowed = {}
        for name, value in self.values.items():
            if not all(math.isfinite(errors[name]) for errors in plain):
                raise AssertionError(f"plain PyTorch's {name} is not finite, so it sets no bound")
            self.allowed[name] = 4 * (max(errors[name] for errors in plain) + eps * _largest(value))

    def errors(self, results: dict[str, Tensor]) -> dict[str, float]:
        return {name: _largest(got.double() - self.values[name]) for name, got in results.items()}

    def check(self, results: dict[str, Tensor]) -> float:
        """Raise if a result is wrong. Return the largest share of an allowance that was used."""
        for name, got in results.items():
            if (got.shape, got.dtype) != (self.values[name].shape, self.dtype):
                raise AssertionError(f"{name} has shape {tuple(got.shape)} and dtype {got.dtype}")
        errors = self.errors(results)
        for name, error in errors.items():
            if not error <= self.allowed[name]:
                raise AssertionError(
                    f"{name} is off by {error:.3g}, and {self.allowed[name]:.3g} is allowed"
                )
        return max(error and error / self.allowed[name] for name, error in errors.items())


def check(case: Case, layer: Layer) -> float:
    """Check a layer's outputs, with and without autograd, and its gradients."""
    truth = Truth(case)
    with torch.no_grad():
        inferred = dict(zip(("out", "attention"), case.outputs(layer), strict=False))
    return max(truth.check(inferred), truth.check(case.results(layer)))
