"""Run the AFM paper's experiments on a folder of libFM files. A second run resumes the first."""

import argparse
import dataclasses
import sys
from pathlib import Path

import cpuinfo
import torch

from benchmarks.paper import libfm, report
from benchmarks.paper.experiments import Experiments
from benchmarks.paper.recipes import RECIPES


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paper", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="it holds a train, a validation and a test file")
    add("--out", type=Path, help="where results go; by default build/paper/<the folder's name>")
    add("--recipe", choices=RECIPES, help="by default movielens for three fields, else frappe")
    add("--epochs", type=positive, help="stop each run after at most this many")
    add("--embed-dim", type=positive, default=256)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    # Before torch starts its threads, which inherit it. The L2 penalty drives weights to denormals.
    torch.set_flush_denormal(True)
    data = libfm.read_folder(options.folder)
    recipe = RECIPES[options.recipe or ("movielens" if data.num_fields == 3 else "frappe")]
    recipe = dataclasses.replace(recipe, embed_dim=options.embed_dim)
    if options.epochs:
        recipe = recipe.shortened(options.epochs)
    out = options.out or Path("build/paper", options.folder.resolve().name)

    experiments = Experiments(data, recipe, out / "runs")
    results = experiments.run_all()
    results["timing"] = experiments.time_epochs()
    results["rows"] = [len(rows.labels) for rows in data.splits]
    processor = cpuinfo.get_cpu_info().get("brand_raw", "CPU")
    results["machine"] = (
        f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    )
    print(report.write(results, recipe, out))
    print(f"This table, the plots and the raw results are in {out}.")


if __name__ == "__main__":
    try:
        main()
    except (libfm.DataError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command resumes after the last finished run.")
