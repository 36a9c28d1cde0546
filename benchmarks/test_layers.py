"""Speed and memory. Each timing is one contender's turn at one problem."""

import functools
from collections.abc import Callable

from pytest_benchmark.fixture import BenchmarkFixture

from benchmarks import suite, switched
from benchmarks.results import Results
from crosskern.selfcheck import measure


@functools.lru_cache(maxsize=1)
def steps_of(problem: suite.Problem) -> Callable[[str], measure.Step]:
    """Each step is built once, and only the current problem's are kept."""
    contest = suite.Contest(problem)
    return functools.cache(lambda contender: contest.steps(contender)[0])


def test_speed(
    benchmark: BenchmarkFixture, results: Results, problem: suite.Problem, turn: int, contender: str
) -> None:
    step = steps_of(problem)(contender)
    step()  # Brings this contender's data back into cache.
    benchmark(step)
    assert benchmark.stats is not None
    results.add(problem, contender, "seconds", benchmark.stats["median"])


def test_memory(results: Results, problem: suite.Problem) -> None:
    for contender in suite.OURS, "libraries":
        results.add(problem, contender, "bytes", measure.peak_bytes(steps_of(problem)(contender)))


def test_switched(results: Results, problem: suite.Problem) -> None:
    for contender, seconds in measure.time_in_turns(switched.steps(problem), 0.15, 5).items():
        results.add(problem, contender, "library seconds", seconds)
