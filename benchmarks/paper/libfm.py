"""Reads a folder of libFM files, whose lines are `label index:value index:value ...`."""

import array
import dataclasses
import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

SPLITS = {"train": ("train",), "validation": ("validation", "valid", "val"), "test": ("test",)}
MOST_FEATURES = 10_000_000
MOST_FIELDS = 1000
_LARGEST = torch.finfo(torch.float32).max


class DataError(ValueError):
    """The message names the file and the cause."""


class Rows(NamedTuple):
    """Features are in the file's order. A short row is padded with id 0 and value 0."""

    ids: Tensor  # (N, F)
    values: Tensor | None  # (N, F), or None if all are 1
    labels: Tensor  # (N,)

    def take(self, index: Tensor | slice) -> "Rows":
        values = None if self.values is None else self.values[index]
        return Rows(self.ids[index], values, self.labels[index])


@dataclasses.dataclass(frozen=True)
class Data:
    train: Rows
    validation: Rows
    test: Rows

    @property
    def splits(self) -> tuple[Rows, ...]:
        return self.train, self.validation, self.test

    @property
    def num_features(self) -> int:
        return 1 + max(int(rows.ids.max()) for rows in self.splits)

    @property
    def num_fields(self) -> int:
        return self.train.ids.shape[1]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for rows in self.splits:
            for tensor in rows:
                digest.update(b"" if tensor is None else tensor.numpy().tobytes())
        return digest.hexdigest()[:16]


def read_folder(folder: Path) -> Data:
    """Files are known by a part of their names, as in `frappe.train.libfm` or `train.txt`."""
    try:
        files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise DataError(f"cannot read the folder {folder}: {error.strerror}") from None
    paths = [_find(split, files, folder) for split in SPLITS]
    parsed = [_read(path) for path in paths]
    fields = max(int(lengths.max()) for lengths, *_ in parsed)
    if fields < 2:
        raise DataError(f"no row of {paths[0]} has two features, so there is no pair to learn from")
    if len(parsed[0][0]) < 2:
        raise DataError(f"{paths[0]} has one row, and training needs more")
    return Data(*(_padded(fields, *arrays) for arrays in parsed))


def _find(split: str, files: list[Path], folder: Path) -> Path:
    separators = str.maketrans("_-", "..")
    found = [
        path
        for path in files
        if set(SPLITS[split]) & set(path.name.lower().translate(separators).split("."))
    ]
    if not found:
        raise DataError(f"{folder} has no {split} file, such as NAME.{split}.libfm")
    if len(found) > 1:
        raise DataError(f"{folder} has several {split} files: {', '.join(p.name for p in found)}")
    return found[0]


def _read(path: Path) -> tuple[np.ndarray, ...]:
    """Each row's length and label, and all rows' ids and values end to end."""
    lengths, ids = array.array("q"), array.array("q")
    labels, values = array.array("f"), array.array("f")
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if not (words := line.partition("#")[0].split()):
                    continue
                try:
                    label, features = _parse(words)
                except DataError as error:
                    raise DataError(f"{path}, line {number}: {error}") from None
                labels.append(label)
                lengths.append(len(features))
                ids.extend(index for index, _ in features)
                values.extend(value for _, value in features)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text: {error}") from None
    if not labels:
        raise DataError(f"{path} has no rows")
    return tuple(map(np.array, (lengths, labels, ids, values)))


def _parse(words: list[str]) -> tuple[float, list[tuple[int, float]]]:
    label, features = _number("the label", words[0]), []
    if len(words) - 1 > MOST_FIELDS:
        raise DataError(f"a row may have {MOST_FIELDS} features, and this has {len(words) - 1}")
    for word in words[1:]:
        index, colon, value = word.partition(":")
        if not (colon and index.isdecimal()):
            raise DataError(f"a feature must be index:value, but is {word[:40]!r}")
        if len(index) > 20 or int(index) >= MOST_FEATURES:
            raise DataError(f"an index must be under {MOST_FEATURES:,}, but is {index[:40]}")
        features.append((int(index), _number("a value", value)))
    return label, features


def _number(name: str, word: str) -> float:
    try:
        if abs(number := float(word)) <= _LARGEST:
            return number
    except ValueError:
        pass
    raise DataError(f"{name} must be a finite number followed by a space, but is {word[:40]!r}")


def _padded(
    fields: int, lengths: np.ndarray, labels: np.ndarray, ids: np.ndarray, values: np.ndarray
) -> Rows:
    present = torch.arange(fields) < torch.from_numpy(lengths)[:, None]
    all_ids, all_values = (
        flat.new_zeros(present.shape).masked_scatter_(present, flat)
        for flat in map(torch.from_numpy, (ids, values))
    )
    return Rows(all_ids, None if all_values.eq(1).all() else all_values, torch.from_numpy(labels))
