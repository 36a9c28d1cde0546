"""The settings of each run, and the paper's figures."""

import dataclasses
from typing import Any, Self


@dataclasses.dataclass(frozen=True)
class Run:
    model: str
    epochs: int
    learning_rate: float
    dropout: float = 0.0
    attention_dim: int = 0
    l2: float = 0.0  # the paper's λ
    scale: float = 1.0  # of the embeddings taken from the FM
    seed: int = 0

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True)
class Recipe:
    name: str
    batch_size: int
    runs: tuple[Run, ...]  # one for each row of the table
    curve: Run  # a shorter AFM run, which the plots vary
    paper: dict[str, tuple[float, str]]  # test RMSE and parameters
    paper_attention_dim: int  # at which an epoch is timed
    embed_dim: int = 256
    seeds: int = 3  # for FM and AFM
    attention_dims: tuple[int, ...] = (1, 4, 16, 32, 64, 256)
    penalties: tuple[float, ...] = (0, 0.5, 2, 16, 64)

    def run_of(self, model: str) -> Run:
        return next(run for run in self.runs if run.model == model)

    def shortened(self, epochs: int) -> Self:
        def short(run: Run) -> Run:
            return run.but(epochs=min(run.epochs, epochs))

        return dataclasses.replace(self, runs=tuple(map(short, self.runs)), curve=short(self.curve))


_FRAPPE_AFM = Run("AFM", 14, 0.045, dropout=0.1, attention_dim=32, l2=2, scale=0.22)
FRAPPE = Recipe(
    "Frappe",
    batch_size=128,
    runs=(
        Run("linear", 10, 0.05),
        Run("FM", 54, 0.01, dropout=0.3),
        Run("HOFM", 16, 0.01, dropout=0.3),
        Run("Wide&Deep", 5, 0.003, dropout=0.2),
        Run("DeepCross", 3, 0.003, dropout=0.2),
        Run("FM+A", 6, 0.015, dropout=0.2, attention_dim=32, l2=2),
        _FRAPPE_AFM,
        Run("DCN", 5, 0.003, dropout=0.2),
    ),
    curve=_FRAPPE_AFM.but(epochs=4),
    paper={
        "FM": (0.3385, "1.38M"),
        "HOFM": (0.3331, "2.76M"),
        "Wide&Deep": (0.3246, "4.66M"),
        "DeepCross": (0.3548, "8.93M"),
        "AFM": (0.3102, "1.45M"),
    },
    paper_attention_dim=256,
)

# The authors' settings where they gave any. None has been tried on this data.
_MOVIELENS_AFM = Run("AFM", 20, 0.1, dropout=0.5, attention_dim=8, l2=2, scale=0.4)
MOVIELENS = Recipe(
    "MovieLens-tag",
    batch_size=4096,
    runs=(
        Run("linear", 10, 0.05),
        Run("FM", 20, 0.01, dropout=0.3),
        Run("HOFM", 20, 0.01, dropout=0.3),
        Run("Wide&Deep", 10, 0.003, dropout=0.2),
        Run("DeepCross", 10, 0.003, dropout=0.2),
        _MOVIELENS_AFM.but(model="FM+A", epochs=5, scale=1.0),
        _MOVIELENS_AFM,
        Run("DCN", 10, 0.003, dropout=0.2),
    ),
    curve=_MOVIELENS_AFM.but(epochs=8),
    paper={
        "FM": (0.4735, "23.24M"),
        "HOFM": (0.4636, "46.40M"),
        "Wide&Deep": (0.4512, "24.69M"),
        "DeepCross": (0.5130, "25.42M"),
        "AFM": (0.4325, "23.26M"),
    },
    paper_attention_dim=8,
)

RECIPES = {"frappe": FRAPPE, "movielens": MOVIELENS}
