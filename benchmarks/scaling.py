"""How time and memory grow at ten times the usual batch, width, depth or number of pairs."""

import argparse
from pathlib import Path

from benchmarks.markdown import table
from benchmarks.suite import Sizes
from crosskern.selfcheck import measure
from crosskern.selfcheck.cases import make_case

# F = 122 has ten times the pairs of F = 39.
GROWTH: dict[str, tuple[Sizes, dict[str, Sizes]]] = {
    "cross_net": (
        (4096, 390, 3),
        {"B": (40960, 390, 3), "D": (4096, 3900, 3), "L": (4096, 390, 30)},
    ),
    "afm_pool": ((1024, 39, 10, 32), {"B": (10240, 39, 10, 32), "P": (1024, 122, 10, 32)}),
    "cross": ((4096, 390), {"B": (40960, 390), "D": (4096, 3900)}),
    "fm_pool": ((4096, 39, 10), {"B": (40960, 39, 10), "F": (4096, 390, 10)}),
}


def _cost(operator: str, sizes: Sizes, mode: str) -> tuple[float, float, float]:
    """Seconds, peak bytes, and the seconds of a copy of the input, which shows the caches' part."""
    case = make_case(operator, sizes)
    step = measure.make_step(case, case.on("auto"), mode)
    source = next(iter(case.inputs.values()))
    target = source.clone()
    seconds = measure.time_in_turns({"step": step, "copy": lambda: (target.copy_(source),)}, 0.1)
    return seconds["step"], measure.peak_bytes(step), seconds["copy"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="make scaling ARGS=", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/bench/scaling.md"))
    out = parser.parse_args().out
    rows = []
    for operator, (usual, grown) in GROWTH.items():
        for mode in measure.MODES:
            before = _cost(operator, usual, mode)
            for axis, sizes in grown.items():
                after = _cost(operator, sizes, mode)
                ratios = (f"{new / old:.1f}×" for new, old in zip(after, before, strict=True))
                rows.append([f"{operator} {usual}", mode, axis, *ratios])
    header = ["from", "mode", "ten times", "time", "peak memory", "time to copy the input"]
    text = f"# Scaling\n\n{table(header, rows)}\n"
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
