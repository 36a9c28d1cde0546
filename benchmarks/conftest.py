"""The options of a benchmark run, and the order in which the contenders take their turns."""

import os
import platform
from pathlib import Path

import cpuinfo
import pytest
import torch

from benchmarks import report, suite, switched
from benchmarks.results import Results
from crosskern.backends import cpp
from crosskern.selfcheck import measure


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("crosskern").addoption
    add("--results", type=Path, default=Path("build/bench"), help="the folder to write to")
    add(
        "--shape",
        type=suite.parse_shape,
        action="append",
        help="such as cross_net:256x390x3; may repeat",
    )
    add("--turns", type=int, default=5, help="how often each contender is timed")
    add("--eager-only", action="store_true", help="leave out torch.compile, which starts slowly")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    option = metafunc.config.option
    if metafunc.function.__name__ == "test_switched":
        metafunc.parametrize("problem", [] if option.shape else switched.PROBLEMS, ids=str)
        return
    if metafunc.function.__name__ == "test_memory":
        shapes = option.shape or [suite.MEMORY_SHAPE, ("cross_net", (4096, 390, 12))]
    else:
        shapes = option.shape or [(op, s) for op, sizes in suite.SHAPES.items() for s in sizes]
    problems = [suite.Problem(op, sizes, mode) for op, sizes in shapes for mode in measure.MODES]
    if "contender" in metafunc.fixturenames:
        turns = [
            (problem, turn, contender)
            for problem in problems
            for turn in range(option.turns)
            for contender in problem.contenders(compiled=not option.eager_only)
        ]
        metafunc.parametrize(("problem", "turn", "contender"), turns, ids=str)
    else:
        metafunc.parametrize("problem", problems, ids=str)


@pytest.fixture(scope="session")
def results(pytestconfig: pytest.Config) -> Results:
    cpu = cpuinfo.get_cpu_info()
    results = Results(pytestconfig.option.results)
    results.start(
        {
            "device": f"{cpu.get('brand_raw', platform.machine())} (family {cpu.get('family')})",
            "threads": torch.get_num_threads(),
            "instruction set": cpp.instruction_set(),
            "torch": torch.__version__,
            "float32 matmul GFLOP/s": suite.matmul_gflops("float32", "cpu", 1536),
            "malloc": {
                key: value for key, value in os.environ.items() if key.startswith("MALLOC_")
            },
        }
    )
    pytestconfig.stash[_RESULTS] = results
    return results


_RESULTS = pytest.StashKey[Results]()


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    if results := terminalreporter.config.stash.get(_RESULTS, None):
        terminalreporter.write_line("\n" + report.write(results))
