"""The time and the memory of one step of a layer."""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from crosskern.selfcheck import rivals
from crosskern.selfcheck.cases import Case, Layer

Step = Callable[[], tuple[Tensor, ...]]
MODES = ("train", "infer")


def make_step(case: Case, layer: Layer, mode: str, split_layers: bool = False) -> Step:
    """Forward and backward to all inputs for "train"; for "infer", forward with no graph.

    `split_layers` passes a Cross stack's weights as a tensor per layer, as the libraries hold them.
    """
    leaves: list[Tensor] = []

    def leaf(tensor: Tensor) -> Tensor:
        leaves.append(tensor.detach().requires_grad_(mode == "train"))
        return leaves[-1]

    arguments: dict[str, Any] = dict(case.options)
    for name, tensor in case.inputs.items():
        split = split_layers and name != "x0"
        arguments[name] = [leaf(row) for row in tensor] if split else leaf(tensor)

    def train() -> tuple[Tensor, ...]:
        return torch.autograd.grad(layer(**arguments), leaves, case.grads)

    def infer() -> tuple[Tensor, ...]:
        return (layer(**arguments),)

    return train if mode == "train" else infer


def compiled(layer: Layer) -> Layer:
    return torch.compile(layer, fullgraph=True, dynamic=False)


def rival_step(case: Case, form: str, mode: str, is_compiled: bool = False) -> Step:
    layer = rivals.EAGER[case.operator][form]
    split_layers = case.operator == "cross_net" and form != "rewrite"
    return make_step(case, compiled(layer) if is_compiled else layer, mode, split_layers)


def time_in_turns(
    steps: Mapping[str, Step], seconds: float = 0.05, turns: int = 3
) -> dict[str, float]:
    """Median seconds per step. Taking turns spreads the machine's noise evenly."""
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(turns):
        for name, step in steps.items():
            step()
            now = time.perf_counter()
            deadline = now + seconds
            while now < deadline:
                start = now
                step()
                now = time.perf_counter()
                samples[name].append(now - start)
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_bytes(step: Step) -> int:
    """The most that a step holds at once, beyond its inputs, by torch's allocator."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it prints each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))
