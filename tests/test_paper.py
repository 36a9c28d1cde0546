"""The paper's experiments, on a tiny generated data set."""

import json
import random

import pytest
import torch

from benchmarks.paper import libfm, training
from benchmarks.paper.recipes import Run
from crosskern.models import Linear
from tests.test_programs import run

TEXT = "1 7:1 2:0.5 4:1\n-1 3:1\n0.5 9:2 0:1\n"


def folder_of(folder, **texts):
    folder.mkdir(exist_ok=True)
    for split in libfm.SPLITS:
        if (text := texts.get(split, TEXT)) is not None:
            content = text.encode() if isinstance(text, str) else text
            (folder / f"tiny.{split}.libfm").write_bytes(content)
    return folder


def generated(count, seed):
    """The label says whether the first two features agree. Some rows have a fourth."""
    draw = random.Random(seed)
    for _ in range(count):
        ids = [draw.randrange(4), 4 + draw.randrange(4), 8 + draw.randrange(3), 11]
        label = 1 if ids[0] % 2 == ids[1] % 2 else -1
        yield f"{label} {' '.join(f'{index}:1' for index in ids[: draw.choice([3, 4])])}\n"


def test_the_command_makes_its_table_and_plots_and_resumes(tmp_path):
    counts = {"train": 3000, "validation": 100, "test": 100}
    texts = {split: "".join(generated(count, split)) for split, count in counts.items()}
    out = tmp_path / "out"
    command = "-m", "benchmarks.paper", folder_of(tmp_path / "data", **texts), "--out", out

    def results():
        finished = run(*command, "--embed-dim=8", "--epochs=4")
        assert finished.returncode == 0, finished.stderr
        assert finished.stdout.startswith((out / "README.md").read_text(encoding="utf-8"))
        return json.loads((out / "results.json").read_text())["table"]

    first = results()
    errors = {each["model"]: each["test"] for each in first}
    assert list(errors) == ["linear", "FM", "HOFM", "Wide&Deep", "DeepCross", "FM+A", "AFM", "DCN"]
    assert errors["FM"] < 0.5 < 0.9 < errors["linear"]
    assert [each["seed"] for each in first if each["model"] == "AFM"] == [0, 1, 2]
    for plot in "curves.png", "close_look.png":
        assert (out / plot).read_bytes().startswith(b"\x89PNG")

    *kept, lost = sorted((out / "runs").iterdir(), key=lambda path: path.stat().st_mtime)
    written = [path.stat().st_mtime_ns for path in kept]
    lost.unlink()
    assert results() == first
    assert lost.exists()
    assert [path.stat().st_mtime_ns for path in kept] == written


def test_the_stopping_epoch_follows_validation_and_not_test():
    rows = libfm.Rows(torch.tensor([[0], [1]]), None, torch.tensor([1.0, -1.0]))
    data = libfm.Data(rows, rows._replace(labels=0.3 * rows.labels), rows)
    scores = training.train(Linear(2), Run("linear", 20, 0.1), data, 2, lambda count: None)
    assert 0 < scores["best_epoch"] < 20
    assert scores["validation"][scores["best_epoch"]] == min(scores["validation"])
    assert scores["test"] == pytest.approx(0.7, abs=0.05)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text.rstrip(),
        lambda text: "\n" + text.replace("\n", " \n\t\n"),
        lambda text: text.replace(" ", "\t"),
        lambda text: "# a comment\n" + text.replace("\n", " # another\n"),
    ],
)
def test_files_as_people_save_them_keep_their_order_and_lengths(tmp_path, save):
    data = libfm.read_folder(folder_of(tmp_path, train=save(TEXT)))
    assert data.train.ids.tolist() == [[7, 2, 4], [3, 0, 0], [9, 0, 0]]
    assert data.train.values.tolist() == [[1, 0.5, 1], [1, 0, 0], [2, 1, 0]]
    assert (data.train.labels.tolist(), data.num_features) == ([1, -1, 0.5], 10)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n", "has no rows"),
        (TEXT.encode("utf-16"), "is not UTF-8 text"),
        (TEXT.replace(" ", ","), "line 1: the label must be a finite number"),
        (TEXT + "1 5", "line 4: a feature must be index:value, but is '5'"),
        (TEXT + "1 -5:1", "line 4: a feature must be index:value"),
        (TEXT + "1 5:nan", "line 4: a value must be a finite number"),
        (TEXT + "1 99999999999:1", "line 4: an index must be under"),
        ("1" + " 1:1" * 1001, "line 1: a row may have 1000 features"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_malformed_file_is_named_with_its_cause(tmp_path, content, cause):
    with pytest.raises(libfm.DataError, match=rf"tiny\.test\.libfm.*{cause}"):
        libfm.read_folder(folder_of(tmp_path, test=content))


def test_a_missing_file_is_named(tmp_path):
    finished = run("-m", "benchmarks.paper", folder_of(tmp_path, validation=None))
    assert finished.returncode == 1
    assert finished.stderr.startswith(f"error: {tmp_path} has no validation file")
