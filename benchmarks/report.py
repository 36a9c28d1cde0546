"""Tables and a chart from raw results: `python -m benchmarks.report FOLDER` draws them again."""

import argparse
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from matplotlib.figure import Figure

from benchmarks.markdown import table
from benchmarks.results import Medians, Results
from benchmarks.suite import OURS, OURS_COMPILED, RIVALS, VARIANTS, Problem
from crosskern import backends
from crosskern.selfcheck.cases import AXES
from crosskern.selfcheck.measure import MODES

TITLES = {"cross_net": "Cross stack", "afm_pool": "AFM pooling"}


def speed_up(times: dict[str, float], ours: str = OURS) -> float:
    return min(times[name] for name in RIVALS if name in times) / times[ours]


def _share_of_limit(problem: Problem, times: dict[str, float], matmul_gflops: float) -> str:
    limits = {"copy": times["copy"], "matmul": 2 * problem.multiply_adds() / (matmul_gflops * 1e9)}
    name = max(limits, key=limits.__getitem__)
    return f"{limits[name] / times[OURS]:.0%} of {name}"


def _label(problem: Problem) -> str:
    return ", ".join(map(str, problem.sizes))


def _speed_section(times: Medians, machine: dict[str, Any]) -> str:
    first = next(iter(times))
    operator, matmul_gflops = first.operator, machine[f"{first.dtype} matmul GFLOP/s"]
    known = (*backends.NAMES, *RIVALS, "naive", *VARIANTS)
    others = [name for name in known if any(name in row for row in times.values())]
    rows = [
        [
            _label(problem),
            problem.mode,
            f"{row[OURS] * 1e3:.3f}",
            f"**{speed_up(row):.1f}×**",
            _share_of_limit(problem, row, matmul_gflops),
            *(f"{row[name] / row[OURS]:.2f}" if name in row else "" for name in others),
        ]
        for problem, row in sorted(times.items(), key=lambda item: MODES.index(item[0].mode))
    ]
    header = [", ".join(AXES[operator]), "mode", "ms", "speed-up", "limit", *others]
    summary = f"Geometric mean: {_means(times, OURS)}."
    for backend in set(backends.NAMES).intersection(others):
        summary += f" On the {backend} back end: {_means(times, backend)}."
    added = [row[OURS_COMPILED] - row[OURS] for row in times.values() if OURS_COMPILED in row]
    if added:
        summary += (
            f" Under `torch.compile` a step takes {median(added) * 1e6:.0f} µs more at the median, "
            f"and {max(added) * 1e6:.0f} µs at most."
        )
    return f"## {operator}, {first.setting}\n\n{summary}\n\n{table(header, rows)}"


def _means(times: Medians, ours: str) -> str:
    means = []
    for mode in MODES:
        if gains := [speed_up(row, ours) for problem, row in times.items() if problem.mode == mode]:
            means.append(f"{mode} {geometric_mean(gains):.2f}× (least {min(gains):.2f}×)")
    return ", ".join(means)


def _switched_section(times: Medians) -> str:
    rows = [
        [
            problem.operator,
            _label(problem),
            *(f"{row[name] * 1e3:.2f}" for name in ("libraries", OURS)),
            f"**{speed_up(row):.1f}×**",
        ]
        for problem, row in times.items()
    ]
    header = ["layer, or whole model", "B, F, K, L or T", "own code, ms", "switched", "speed-up"]
    return f"## A training step in other libraries, with `accelerate`\n\n{table(header, rows)}"


def _memory_section(peaks: Medians) -> str:
    rows = [
        [
            f"{problem.operator} {_label(problem)}, {problem.dtype}",
            problem.mode,
            *(f"{row[name] / 1e6:.1f}" for name in (OURS, "libraries")),
            f"{row['libraries'] / row[OURS]:.1f}",
        ]
        for problem, row in peaks.items()
    ]
    header = ["case", "mode", "crosskern MB", "libraries MB", "ratio"]
    return f"## Peak memory beyond the inputs\n\n{table(header, rows)}"


def _chart(times: Medians, caption: str, path: Path) -> None:
    figure = Figure(figsize=(10, 3.9), layout="constrained")
    for axes, (operator, title) in zip(figure.subplots(1, 2), TITLES.items(), strict=True):
        labels = list(dict.fromkeys(_label(p) for p in times if p.operator == operator))
        for mode, offset in zip(MODES, (-0.2, 0.2), strict=True):
            shown = [p for p in times if (p.operator, p.mode) == (operator, mode)]
            places = [labels.index(_label(problem)) + offset for problem in shown]
            bars = axes.barh(places, [speed_up(times[p]) for p in shown], 0.38, label=mode)
            axes.bar_label(bars, fmt="%.1f×", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(labels)), labels, fontsize=9)
        axes.set_title(f"{title} ({', '.join(AXES[operator])})", fontsize=11)
        axes.set_xlabel("speed-up over the fastest of eager and torch.compile", fontsize=9)
        axes.margins(x=0.12)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(axes.containers, MODES, loc="outside upper center", ncols=2, frameon=False)
    figure.supxlabel(caption, fontsize=8)
    figure.savefig(path, dpi=110)


def write(results: Results) -> str:
    """Write `README.md` and `chart.png` beside the raw rows, and return the text."""
    machine, times = results.machine(), results.medians("seconds")
    caption = ", ".join(f"{key} {value}" for key, value in machine.items() if key != "malloc")
    caption = caption.removeprefix("device ")
    sections = [
        f"# Benchmark results\n\n{caption}.\n\n"
        "`ms` is crosskern's time and `speed-up` is over the fastest rival. The columns after "
        "`limit` are times, as multiples of crosskern's."
    ]
    for group in dict.fromkeys((problem.operator, problem.setting) for problem in times):
        own = {p: row for p, row in times.items() if (p.operator, p.setting) == group}
        sections.append(_speed_section(own, machine))
    if switched := results.medians("library seconds"):
        sections.append(_switched_section(switched))
    if peaks := results.medians("bytes"):
        sections.append(_memory_section(peaks))
    text = "\n\n".join(sections) + "\n"
    (results.folder / "README.md").write_text(text, encoding="utf-8")
    setting = next((problem.setting for problem in times), "")
    charted = {problem: row for problem, row in times.items() if problem.setting == setting}
    _chart(charted, f"{setting}; {caption}", results.folder / "chart.png")
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    print(write(Results(parser.parse_args().folder)))
