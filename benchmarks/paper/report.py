"""The table and the plots, from the results of `Experiments`."""

import json
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from benchmarks.markdown import table
from benchmarks.paper.recipes import Recipe

Record = dict[str, Any]
_LISTED_PAIRS = 5


def _of(results: Record, model: str) -> list[Record]:
    return [run for run in results["table"] if run["model"] == model]


def _best(run: Record) -> float:
    return run["validation"][run["best_epoch"]]


def _scores(results: Record, recipe: Recipe) -> str:
    rows = []
    for model in (run.model for run in recipe.runs):
        runs = _of(results, model)
        tests = [run["test"] for run in runs]
        paper_rmse, paper_parameters = recipe.paper.get(model, (None, ""))
        rows.append(
            [
                model,
                f"**{statistics.fmean(tests):.4f}**",
                f"{min(tests):.4f} to {max(tests):.4f}" if len(runs) > 1 else "one seed",
                f"{paper_rmse:.4f}" if paper_rmse else "",
                f"{runs[0]['parameters']:,}",
                paper_parameters,
                f"{statistics.fmean(map(_best, runs)):.4f}",
                f"{', '.join(str(run['best_epoch']) for run in runs)} of {runs[0]['epochs']}",
            ]
        )
    header = ["model", "test RMSE", f"{recipe.seeds} seeds", f"paper, {recipe.name}"]
    return table([*header, "parameters", "paper", "validation RMSE", "best epoch"], rows)


def _close_look(look: Record) -> str:
    rows = []
    for index, row in enumerate(look["rows"]):
        shares = look["FM+A"]["shares"][index]
        largest = sorted(range(len(shares)), key=lambda pair: -abs(shares[pair]))[:_LISTED_PAIRS]
        for name in "FM", "FM+A":
            own = {key: values[index] for key, values in look[name].items()}
            terms = []
            for pair in largest:
                attention, share = own["attention"][pair], own["shares"][pair]
                interaction = share / attention if attention else 0
                first, second = look["pairs"][pair]
                terms.append(f"{first}–{second}: {attention:.3f} × {interaction:.1f}")
            label, prediction = f"{look['labels'][index]:g}", f"{own['predictions']:.2f}"
            rows.append([str(row), label, name, prediction, "; ".join(terms)])
    header = ["test row", "label", "model", "prediction", "fields: attention × interaction"]
    return table(header, rows)


def _plot_curves(results: Record, path: Path) -> None:
    figure = Figure(figsize=(11, 3.5), layout="constrained")
    by_epoch, by_size, by_l2 = figure.subplots(1, 3)
    for model, colour in ("FM", "C0"), ("AFM", "C1"):
        for split, style in ("validation", "-"), ("training", "--"):
            errors = _of(results, model)[0][split][1:]
            epochs = range(1, len(errors) + 1)
            by_epoch.plot(
                epochs, errors, style, marker=".", color=colour, label=f"{model}, {split}"
            )
    by_epoch.set(xlabel="epoch", ylabel="RMSE", title="By epoch (AFM starts from the FM)")
    by_epoch.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes, key, name in (by_size, "attention_dim", "attention size"), (by_l2, "l2", "λ"):
        runs = results[f"by_{key}"]
        axes.plot([f"{run[key]:g}" for run in runs], list(map(_best, runs)), "C1o-", label="AFM")
        axes.axhline(_best(_of(results, "FM")[0]), color="C0", label="FM")
        fixed = f"T = {runs[0]['attention_dim']}" if key == "l2" else f"λ = {runs[0]['l2']:g}"
        title = f"By {name} ({fixed}, {runs[0]['epochs']} epochs)"
        axes.set(xlabel=name, ylabel="validation RMSE", title=title)
    for axes in figure.axes:
        axes.legend(frameon=False, fontsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def _plot_close_look(look: Record, path: Path) -> None:
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    panels = figure.subplots(len(look["rows"]), 1, sharex=True, squeeze=False)[:, 0]
    places = range(len(look["pairs"]))
    for index, axes in enumerate(panels):
        for name, offset in ("FM", -0.2), ("FM+A", 0.2):
            axes.bar([place + offset for place in places], look[name]["shares"][index], 0.4)
        axes.set_ylabel(f"test row {look['rows'][index]}")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_title("Attention times interaction, for each pair of fields")
    panels[0].legend(["FM", "FM+A"], frameon=False)
    if len(places) <= 100:
        panels[-1].set_xticks(places, [f"{i}–{j}" for i, j in look["pairs"]], rotation=90)
    figure.savefig(path, dpi=100)


def write(results: Record, recipe: Recipe, folder: Path) -> str:
    """Write the raw results, `README.md` and the plots, and return the text."""
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))
    (folder / "results.json").write_text(json.dumps(rounded) + "\n")
    _plot_curves(results, folder / "curves.png")
    _plot_close_look(results["close_look"], folder / "close_look.png")
    timing = results["timing"]
    sections = [
        f"# The AFM paper's experiments, with the {recipe.name} recipe",
        "{} training, {} validation and {} test rows.".format(*(f"{n:,}" for n in results["rows"])),
        _scores(results, recipe),
        f"An AFM epoch at K = {recipe.embed_dim} and T = {recipe.paper_attention_dim} takes "
        f"{timing['auto']:.1f} s on the kernels and {timing['reference']:.1f} s "
        f"on the reference: **{timing['reference'] / timing['auto']:.1f}×** "
        f"({results['machine']}).",
        "![RMSE by epoch, by attention size and by λ](curves.png)",
        "## Three test rows",
        "The pairs that count most under FM+A. Rows and fields count from 0.",
        _close_look(results["close_look"]),
        "![Each pair's share of the prediction](close_look.png)",
    ]
    text = "\n\n".join(sections) + "\n"
    (folder / "README.md").write_text(text, encoding="utf-8")
    return text
