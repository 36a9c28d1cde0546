"""Train a Deep & Cross network and an AFM on the census data, on the kernels and on the reference.

Get `adult.data` from https://archive.ics.uci.edu/dataset/2/adult
(Becker and Kohavi 1996, doi:10.24432/C5XW20, CC BY 4.0).
With no file, it fits a table of eight incomes instead.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import census
import eight_rows
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

from crosskern.models import AFM, DCN

EMBED_DIM = 16
BATCH_SIZE = 512
LEARNING_RATES = {"DCN": 1e-3, "AFM": 1e-2}


def build(name: str, num_features: int, backend: str) -> nn.Module:
    if name == "DCN":
        return DCN(num_features, len(census.FIELDS), EMBED_DIM, 4, (64, 32), backend=backend)
    return AFM(num_features, EMBED_DIM, 16, attention_dropout=0.1, backend=backend)


def auc(scores: Tensor, labels: Tensor) -> float:
    """The chance that a positive row outscores a negative one; a tie counts half."""
    positives, negatives = scores[labels == 1], scores[labels == 0].sort().values
    below, not_above = (torch.searchsorted(negatives, positives, right=r) for r in (False, True))
    return (below + not_above).sum().item() / (2 * len(positives) * len(negatives))


def train(
    model: nn.Module, rate: float, ids: Tensor, labels: Tensor, epochs: int, title: str
) -> float:
    """Returns the median seconds of an epoch."""
    optimiser = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, epochs)
    seconds = []
    with tqdm(total=epochs * len(ids), desc=title, unit="row", unit_scale=True, leave=False) as bar:
        for _ in range(epochs):
            start = time.perf_counter()
            for batch in torch.randperm(len(ids)).split(BATCH_SIZE):
                optimiser.zero_grad()
                nn.functional.binary_cross_entropy_with_logits(
                    model(ids[batch]), labels[batch]
                ).backward()
                optimiser.step()
                bar.update(len(batch))
            schedule.step()
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def draw_attention(model: AFM, ids: Tensor, path: Path) -> None:
    with torch.no_grad():
        explanation = model.explain(ids)
    first, second = explanation.pairs.T
    attention = torch.full((len(census.FIELDS),) * 2, torch.nan)
    attention[first, second] = attention[second, first] = explanation.attention.mean(0)

    figure = Figure(figsize=(7, 6), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(attention))
    axes.set_xticks(range(len(attention)), census.FIELDS, rotation=60, ha="right")
    axes.set_yticks(range(len(attention)), census.FIELDS)
    axes.set_title("Mean attention to each pair of fields, on held-out rows")
    figure.savefig(path)


def fit_census(options: argparse.Namespace) -> None:
    rows, labels = census.read(options.file)
    held_out, training = torch.randperm(len(rows)).tensor_split([len(rows) // 5])
    if len(labels[held_out].unique()) < 2:
        sys.exit(f"error: {options.file} has too few rows of each label to hold a fifth out")
    ids, num_features = census.encode(rows, training)
    print(f"{len(training):,} training rows, {len(held_out):,} held out, {num_features} features")

    print(f"{'model':7}{'runs on':11}{'held-out AUC':>12}{'s/epoch':>10}")
    for name, rate in LEARNING_RATES.items():
        for backend, title in ("reference", "reference"), ("cpp", "kernels"):
            torch.manual_seed(options.seed)
            model = build(name, num_features, backend)
            seconds = train(
                model, rate, ids[training], labels[training], options.epochs, f"{name}, {title}"
            )
            with torch.no_grad():
                score = auc(model.eval()(ids[held_out]), labels[held_out])
            print(f"{name:7}{title:11}{score:12.4f}{seconds:10.3f}")
    assert isinstance(model, AFM)
    draw_attention(model, ids[held_out], options.plot)
    print(f"The AFM's attention between fields is drawn in {options.plot}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", help="the path of adult.data")
    parser.add_argument("--plot", type=Path, default="attention.png", help="the heat map's path")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    if options.plot.suffix not in (".png", ".svg", ".pdf") or not options.plot.parent.is_dir():
        parser.error("--plot must be a .png, .svg or .pdf file in a folder that exists")

    torch.manual_seed(options.seed)
    if options.file is None:
        eight_rows.show()
        return
    try:
        fit_census(options)
    except (census.CensusError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
