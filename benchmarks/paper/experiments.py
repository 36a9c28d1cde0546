"""Runs a recipe on a data set. Each finished run is kept in a folder, and is not run again."""

import dataclasses
import hashlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from benchmarks.paper import baselines, training
from benchmarks.paper.libfm import Data
from benchmarks.paper.recipes import Recipe, Run
from crosskern import models

_STARTS_FROM_FM = ("Wide&Deep", "DeepCross", "FM+A", "AFM", "DCN")
_KEPT_WEIGHTS = ("FM", "FM+A")
_EXAMINED_ROWS = 3


class Experiments:
    def __init__(self, data: Data, recipe: Recipe, folder: Path) -> None:
        self.data, self.recipe, self.folder = data, recipe, folder
        self.fingerprint = data.fingerprint()
        folder.mkdir(parents=True, exist_ok=True)

    def run_all(self) -> dict[str, Any]:
        """All that the report needs."""
        recipe = self.recipe
        table = [
            run.but(seed=seed)
            for seed in range(recipe.seeds)
            for run in recipe.runs
            if seed == 0 or run.model in ("FM", "AFM")
        ]
        groups = {
            "table": table,
            "by_attention_dim": [recipe.curve.but(attention_dim=t) for t in recipe.attention_dims],
            "by_l2": [recipe.curve.but(l2=l2) for l2 in recipe.penalties],
        }
        runs = dict.fromkeys(run for group in groups.values() for run in group)
        pending = [run for run in runs if not self._path(run).exists()]
        rows = len(self.data.train.labels) * sum(run.epochs for run in pending)
        with tqdm(total=rows, unit="row", unit_scale=True, disable=not pending) as bar:
            for run in pending:
                bar.set_description(f"{run.model}, seed {run.seed}")
                self._train(run, bar.update)
        results: dict[str, Any] = {
            name: [dataclasses.asdict(run) | self._load(run)["scores"] for run in group]
            for name, group in groups.items()
        }
        return results | {"close_look": self._close_look()}

    def time_epochs(self) -> dict[str, float]:
        """The seconds of a whole AFM epoch on the kernels, and on the reference."""
        run = self.recipe.run_of("AFM").but(attention_dim=self.recipe.paper_attention_dim)
        rows, seconds = self.data.train, {}
        for backend in "auto", "reference":
            model = self._start(run, backend)
            optimiser = training.make_optimiser(model, run)
            with tqdm(desc=f"timing {backend}", total=len(rows.labels), leave=False) as bar:
                start = time.perf_counter()
                training.train_epoch(
                    model, optimiser, run, rows, self.recipe.batch_size, bar.update
                )
                seconds[backend] = time.perf_counter() - start
        return seconds

    def _fm_of(self, run: Run) -> Run:
        return self.recipe.run_of("FM").but(seed=run.seed)

    def _path(self, run: Run) -> Path:
        """Named for all that the result depends on. `repr` would tell 2 from 2.0."""
        start = self._path(self._fm_of(run)).name if run.model in _STARTS_FROM_FM else None
        settings = [
            value if isinstance(value, str) else float(value) for value in vars(run).values()
        ]
        key = repr(
            (self.fingerprint, self.recipe.batch_size, self.recipe.embed_dim, settings, start)
        )
        return self.folder / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.pt"

    def _load(self, run: Run) -> dict[str, Any]:
        return torch.load(self._path(run))

    def _train(self, run: Run, advance: Callable[[int], object]) -> None:
        model = self._start(run)
        scores = training.train(model, run, self.data, self.recipe.batch_size, advance)
        weights = model.state_dict() if run.model in _KEPT_WEIGHTS else None
        partial = self._path(run).with_suffix(".partial")
        torch.save({"scores": scores, "weights": weights}, partial)
        partial.replace(self._path(run))

    def _trained(self, run: Run) -> Any:
        model = self._start(run)
        model.load_state_dict(self._load(run)["weights"])
        return model.eval()

    def _start(self, run: Run, backend: str = "auto") -> nn.Module:
        fm = self._trained(self._fm_of(run)) if run.model in _STARTS_FROM_FM else None
        torch.manual_seed(run.seed)
        features, fields, width = (
            self.data.num_features,
            self.data.num_fields,
            self.recipe.embed_dim,
        )
        if run.model == "linear":
            return models.Linear(features)
        if fm is None:
            kind = models.FM if run.model == "FM" else baselines.HOFM
            return kind(features, width, batch_norm=True, dropout=run.dropout)
        if run.model in ("AFM", "FM+A"):
            return models.AFM.from_fm(
                fm,
                run.attention_dim,
                fields,
                scale=run.scale,
                freeze_embeddings=run.model == "FM+A",
                dropout=run.dropout,
                backend=backend,
            )
        model: Any
        if run.model == "DCN":
            model = models.DCN(features, fields, width, 3, (512, 256), dropout=run.dropout)
        else:
            deep = baselines.WideAndDeep if run.model == "Wide&Deep" else baselines.DeepCross
            model = deep(features, fields, width, run.dropout)
        model.embedding.load_state_dict({"weight": run.scale * fm.embedding.weight})
        return model

    def _close_look(self) -> dict[str, Any]:
        """The first test rows with the highest label, under the FM and under FM+A."""
        test = self.data.test
        chosen = test.labels.argsort(descending=True, stable=True)[:_EXAMINED_ROWS]
        ids, values, labels = test.take(chosen)
        fm, attentive = (self._trained(self.recipe.run_of(name)) for name in ("FM", "FM+A"))
        with torch.no_grad():
            weighted = attentive.explain(ids, values)
            # An FM is an AFM with uniform attention, which a short row spreads over fewer pairs.
            uniform = models.AFM.from_fm(fm, 1, self.data.num_fields).explain(ids, values)
            present = (uniform.attention > 0).float().mean(1, keepdim=True)
            terms = {
                "FM": (fm(ids, values), uniform.attention, uniform.shares * present),
                "FM+A": (attentive(ids, values), weighted.attention, weighted.shares),
            }
        look = {"rows": chosen.tolist(), "labels": labels.tolist(), "pairs": uniform.pairs.tolist()}
        keys = "predictions", "attention", "shares"
        return look | {
            name: dict(zip(keys, map(torch.Tensor.tolist, own), strict=True))
            for name, own in terms.items()
        }
