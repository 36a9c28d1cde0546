"""Reads the UCI Adult census file, and turns each field's values into feature ids."""

import csv
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

FIELDS = (
    "age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation",
    "relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week",
    "native-country",
)  # fmt: skip
NUMERIC = ("age", "fnlwgt", "education-num", "capital-gain", "capital-loss", "hours-per-week")
LABELS = {"<=50K": 0.0, ">50K": 1.0}
MISSING = ("?", "")
BINS = 64

Row = list[str | float]


class CensusError(ValueError):
    """The message names the file and the cause."""


def read(path: Path) -> tuple[list[Row], Tensor]:
    """The rows and their labels. Blank lines, `|` comments and a header line are passed over."""
    rows, labels = [], []
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, skipinitialspace=True, strict=True)
            for record in reader:
                cells = [cell.strip() for cell in record]
                if not any(cells) or cells[0].startswith("|") or cells[0].lower() == FIELDS[0]:
                    continue
                row, label = _parse(cells, f"{path}, line {reader.line_num}")
                rows.append(row)
                labels.append(label)
    except OSError as error:
        raise CensusError(f"cannot read {path}: {error.strerror}") from None
    except (UnicodeDecodeError, csv.Error) as error:
        raise CensusError(f"{path} is not comma-separated UTF-8 text: {error}") from None
    if not rows:
        raise CensusError(f"{path} has no rows")
    return rows, torch.tensor(labels)


def _parse(cells: list[str], place: str) -> tuple[Row, float]:
    if len(cells) != len(FIELDS) + 1:
        raise CensusError(
            f"{place}: expected {len(FIELDS) + 1} values separated by commas, found {len(cells)}"
        )
    *values, label = cells
    label = label.removesuffix(".").upper()  # UCI's test file ends each label with a full stop.
    if label not in LABELS:
        raise CensusError(f"{place}: the label must be <=50K or >50K, but is {cells[-1]!r}")
    row: Row = []
    for field, value in zip(FIELDS, values, strict=True):
        if field not in NUMERIC:
            row.append("?" if value in MISSING else value)
            continue
        try:
            row.append(math.nan if value in MISSING else float(value))
        except ValueError:
            raise CensusError(f"{place}: {field} must be a number, but is {value!r}") from None
    return row, LABELS[label]


def encode(rows: list[Row], training: Tensor) -> tuple[Tensor, int]:
    """(N, F) ids, and how many there are. Numbers are binned on the `training` rows alone."""
    columns, count = [], 0
    for field, column in zip(FIELDS, zip(*rows, strict=True), strict=True):
        values = np.array(column)
        if field in NUMERIC:
            # Quantiles of the distinct values: nine in ten capital gains are zero.
            seen = np.unique(values[training.numpy()])
            edges = seen[np.isfinite(seen)][:: math.ceil(len(seen) / BINS)]
            values = np.where(np.isnan(values), -1, np.searchsorted(edges, values, side="right"))
        distinct, ids = np.unique(values, return_inverse=True)
        columns.append(torch.from_numpy(ids) + count)
        count += len(distinct)
    return torch.stack(columns, 1), count
