"""Times the GPU kernels beside their rivals, with and without CUDA graphs."""

import dataclasses
from collections.abc import Sequence

import torch

from benchmarks import suite
from benchmarks.results import Results
from crosskern.selfcheck import measure
from crosskern.selfcheck.measure import Step

# Compiling the rivals takes most of the time, so the default list is short.
SHORT_LIST = [
    ("cross_net", (256, 390, 3)),
    ("cross_net", (4096, 390, 3)),
    ("cross_net", (65536, 624, 3)),
    ("afm_pool", (4096, 39, 10, 32)),
    ("afm_pool", (128, 10, 256, 256)),
]
FULL_LIST = [
    *((operator, sizes) for operator, shapes in suite.SHAPES.items() for sizes in shapes),
    ("cross_net", (65536, 624, 3)),
    ("afm_pool", (65536, 39, 10, 32)),
    suite.MEMORY_SHAPE,
]
_MOST_COPIES = 32
_STEPS_PER_WAIT = 32


def _copies(contest: suite.Contest) -> int:
    """Enough to push each one out of the card's L2 before its next turn, unless they are tiny."""
    if contest.device == "cpu":
        return 2
    input_bytes = next(iter(contest.case.inputs.values())).nbytes
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    return min(_MOST_COPIES, 1 + 2 * l2_bytes // input_bytes)


def _run_all(steps: Sequence[Step]) -> None:
    for step in steps:
        step()


def _captured(steps: Sequence[Step]) -> torch.cuda.CUDAGraph:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        _run_all(steps)
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        _run_all(steps)
    return graph


def _burst(steps: Sequence[Step], graphed: bool, device: str) -> Step:
    """Many steps and then one wait, so that launches overlap kernels as they do in training."""
    graph = _captured(steps) if graphed else None

    def burst() -> tuple[()]:
        if graph is None:
            _run_all(steps)
        else:
            graph.replay()
        getattr(torch, device).synchronize()
        return ()

    return burst


def _peak_bytes(step: Step, device: str) -> int:
    if device == "cpu":
        return measure.peak_bytes(step)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def run(
    problem: suite.Problem, backends: Sequence[str], device: str, compiled: bool, results: Results
) -> None:
    """The first back end stands as crosskern, and the others beside it under their own names."""
    contest = suite.Contest(problem, backends[0], device)
    copies = _copies(contest)
    count = _STEPS_PER_WAIT if device == "cuda" else copies
    left_out = (*suite.VARIANTS, suite.OURS_COMPILED)
    names = [name for name in problem.contenders(compiled) if name not in left_out]
    names += backends[1:]
    steps = {name: (contest.steps(name, copies) * count)[:count] for name in names}

    for graphed in (False, True) if device == "cuda" else (False,):
        bursts = {name: _burst(own, graphed, device) for name, own in steps.items()}
        for name, seconds in measure.time_in_turns(bursts).items():
            results.add(
                dataclasses.replace(problem, graphed=graphed), name, "seconds", seconds / count
            )
    for name in suite.OURS, "libraries":
        results.add(problem, name, "bytes", _peak_bytes(steps[name][0], device))
