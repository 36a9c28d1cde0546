"""Train a Deep & Cross network and an AFM on the census data, on the kernels and on the reference.

Get `adult.data` from https://archive.ics.uci.edu/dataset/2/adult
(Becker and Kohavi 1996, doi:10.24432/C5XW20, CC BY 4.0).
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import census
import torch
from torch import Tensor, nn
from tqdm import tqdm

from crosskern import AFMPool, CrossNet

EMBED_DIM = 16
BATCH_SIZE = 512


def embedding(num_features: int, dim: int, std: float) -> nn.Embedding:
    table = nn.Embedding(num_features, dim)
    nn.init.normal_(table.weight, std=std)
    return table


class DeepAndCross(nn.Module):
    def __init__(self, num_features: int, backend: str) -> None:
        super().__init__()
        width = len(census.FIELDS) * EMBED_DIM
        self.embedding = embedding(num_features, EMBED_DIM, 0.05)
        self.cross = CrossNet(width, num_layers=4, backend=backend)
        self.deep = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU())
        self.head = nn.Linear(width + 32, 1)

    def forward(self, ids: Tensor) -> Tensor:
        x0 = self.embedding(ids).flatten(1)
        logits = self.head(torch.cat([self.cross(x0), self.deep(x0)], 1))
        return logits.squeeze(1)


class AttentionalFM(nn.Module):
    def __init__(self, num_features: int, backend: str) -> None:
        super().__init__()
        self.linear = embedding(num_features, 1, 0.01)
        self.embedding = embedding(num_features, EMBED_DIM, 0.3)
        self.pool = AFMPool(EMBED_DIM, attention_dim=16, attention_dropout=0.1, backend=backend)
        self.head = nn.Linear(EMBED_DIM, 1)

    def forward(self, ids: Tensor) -> Tensor:
        logits = self.linear(ids).sum(1) + self.head(self.pool(self.embedding(ids)))
        return logits.squeeze(1)


# Each with its learning rate.
MODELS = {"DCN": (DeepAndCross, 1e-3), "AFM": (AttentionalFM, 1e-2)}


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the path of adult.data")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")

    try:
        rows, labels = census.read(options.file)
    except census.CensusError as error:
        sys.exit(f"error: {error}")
    torch.manual_seed(options.seed)
    held_out, training = torch.randperm(len(rows)).tensor_split([len(rows) // 5])
    if len(labels[held_out].unique()) < 2:
        sys.exit(f"error: {options.file} has too few rows of each label to hold a fifth out")
    ids, num_features = census.encode(rows, training)
    print(f"{len(training):,} training rows, {len(held_out):,} held out, {num_features} features")

    print(f"{'model':7}{'runs on':11}{'held-out AUC':>12}{'s/epoch':>10}")
    for name, (build, rate) in MODELS.items():
        for backend, title in ("cpp", "kernels"), ("reference", "reference"):
            torch.manual_seed(options.seed)
            model = build(num_features, backend)
            seconds = train(
                model, rate, ids[training], labels[training], options.epochs, f"{name}, {title}"
            )
            with torch.no_grad():
                score = auc(model.eval()(ids[held_out]), labels[held_out])
            print(f"{name:7}{title:11}{score:12.4f}{seconds:10.3f}")


if __name__ == "__main__":
    main()
