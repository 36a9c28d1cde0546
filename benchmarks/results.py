"""The raw results: a folder with `rows.csv`, written as the run goes, and `machine.json`."""

import csv
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.suite import Problem

_COLUMNS = ("operator", "sizes", "mode", "dtype", "graphed", "contender", "unit", "value")

Medians = dict[Problem, dict[str, float]]


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._rows, self._machine = folder / "rows.csv", folder / "machine.json"

    def start(self, machine: dict[str, Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._machine.write_text(json.dumps(machine, indent=2) + "\n")
        self._rows.write_text(",".join(_COLUMNS) + "\n")

    def add(self, problem: Problem, contender: str, unit: str, value: float) -> None:
        sizes = "x".join(map(str, problem.sizes))
        setting = problem.mode, problem.dtype, int(problem.graphed)
        with self._rows.open("a") as file:
            print(
                problem.operator,
                sizes,
                *setting,
                contender,
                unit,
                f"{value:.5g}",
                sep=",",
                file=file,
            )

    def machine(self) -> dict[str, Any]:
        return json.loads(self._machine.read_text())

    def medians(self, unit: str) -> Medians:
        """The median over the turns, for each problem and contender."""
        values: dict[Problem, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        with self._rows.open(newline="") as file:
            for row in csv.DictReader(file):
                if row["unit"] == unit:
                    sizes = tuple(map(int, row["sizes"].split("x")))
                    problem = Problem(
                        row["operator"], sizes, row["mode"], row["dtype"], row["graphed"] == "1"
                    )
                    values[problem][row["contender"]].append(float(row["value"]))
        return {
            problem: {name: statistics.median(turns) for name, turns in contenders.items()}
            for problem, contenders in values.items()
        }
