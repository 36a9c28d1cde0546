"""The demo, the example and the benchmarks, run as users run them."""

import csv
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.targets import HAS_GPU

ROOT = Path(__file__).parents[1]


def run(*arguments, cwd=ROOT):
    command = [sys.executable, *map(str, arguments)]
    # pytest-benchmark would take a run for a worker of this one, and time nothing.
    environment = {key: value for key, value in os.environ.items() if "XDIST" not in key}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def test_the_demo_runs_from_any_folder(tmp_path):
    demo = run("-m", "crosskern", cwd=tmp_path)
    assert demo.returncode == 0, demo.stderr
    assert re.search(r"back end cpp, instruction set \w+", demo.stdout)
    assert len(re.findall(r" ok$", demo.stdout, re.M)) >= 4
    assert len(re.findall(r"(train|infer) .*\dx", demo.stdout)) >= 8


def test_the_benchmarks_write_rows_tables_and_a_chart(tmp_path):
    shapes = ["cross_net:4x8x2", "afm_pool:4x3x4x2", "cross:4x8", "fm_pool:4x3x2"]
    options = [f"--results={tmp_path}", "--turns=1", "--eager-only", "--benchmark-max-time=0.001"]
    bench = run("-m", "pytest", "benchmarks", *options, *(f"--shape={shape}" for shape in shapes))
    assert bench.returncode == 0, bench.stdout
    with (tmp_path / "rows.csv").open() as file:
        contenders = {row["contender"] for row in csv.DictReader(file)}
    assert {"crosskern", "naive", "libraries", "rewrite", "copy", "dropout"} <= contenders
    assert bench.stdout.count("Geometric mean: train") == 4
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def census_lines(count):
    """Made-up people, whose income depends on how two fields combine."""
    draw = random.Random(0)
    for _ in range(count):
        job, sex = draw.choice(["Sales", "Tech-support"]), draw.choice(["Male", "Female"])
        label = ">50K" if (job == "Sales") == (sex == "Male") else "<=50K"
        yield (
            f"{draw.randint(20, 23)}, ?, 1000, HS-grad, 9, Divorced, {job}, Unmarried, Other, "
            f"{sex}, 0, 0, 40, Canada, {label}"
        )


def test_the_example_learns_an_interaction_on_both_back_ends(tmp_path):
    (tmp_path / "data").write_text("\n".join(census_lines(5000)))
    plot = tmp_path / "attention.png"
    example = run("examples/income.py", tmp_path / "data", "--epochs=30", "--plot", plot)
    assert example.returncode == 0, example.stderr
    scores = re.findall(r"^(?:DCN|AFM) +(?:kernels|reference) +(\S+)", example.stdout, re.M)
    assert [float(score) for score in scores] == pytest.approx([1] * 4, abs=0.003)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_with_no_file_the_example_shows_what_a_linear_model_cannot_fit():
    example = run("examples/income.py")
    assert example.returncode == 0, example.stderr
    linear, fm, afm = map(float, re.search(r"^RMSE(.*)", example.stdout, re.M)[1].split())
    assert linear == pytest.approx(0.1, abs=1e-3)  # The best that any linear model can do.
    assert max(fm, afm) < 1e-3


@pytest.fixture
def census(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return __import__("census")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: "\n" + text.replace("\n", "\n \n,,,\n"),
        lambda text: text.replace(", ", ","),
        lambda text: text.replace("?", "").replace("Sales", '"Sales"'),
        lambda text: "Age,Workclass,and so on\n" + text,
        lambda text: "|1x3 Cross validator\n" + text.replace("50K", "50K."),
    ],
)
def test_census_files_as_people_save_them(tmp_path, census, save):
    text = "\n".join(census_lines(9))
    (tmp_path / "clean").write_text(text)
    (tmp_path / "saved").write_bytes(save(text).encode())
    (rows, labels), clean = census.read(tmp_path / "saved"), census.read(tmp_path / "clean")
    assert (len(rows), rows, labels.tolist()) == (9, clean[0], clean[1].tolist())


LINE = next(census_lines(1))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "has no rows"),
        (LINE.encode("utf-16"), "not comma-separated UTF-8"),
        (
            LINE.replace(",", ";").encode(),
            "line 1: expected 15 values separated by commas, found 1",
        ),
        (f"{LINE}\n{LINE.replace('1000', 'many')}".encode(), "line 2: fnlwgt must be a number"),
        (LINE.replace("50K", "60K").encode(), "line 1: the label must be"),
        (LINE.encode(), "too few rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_census_file_gets_its_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "data").write_bytes(content)
    example = run("examples/income.py", tmp_path / "data")
    assert example.returncode == 1
    assert example.stderr.startswith("error: ")
    assert str(tmp_path / "data") in example.stderr
    assert cause in example.stderr


@pytest.mark.skipif(HAS_GPU, reason="is about a machine with no GPU")
def test_gpu_check_says_when_there_is_no_card(tmp_path):
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"OUT={tmp_path}"]
    check = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert check.returncode != 0
    assert "gpu-check needs an NVIDIA GPU" in check.stderr


def test_gpu_check_rehearses_every_stage(tmp_path, monkeypatch):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\nshift 4\nexec "$@"\n')
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    check = run(
        "-m", "benchmarks.gpu_check", "--rehearse", "--eager-only", "--out", tmp_path / "out"
    )
    assert check.returncode == 0, check.stdout + check.stderr
    summary = (tmp_path / "out/summary.txt").read_text()
    assert re.findall(r"^(\w+): ok", summary, re.M) == ["build", "test", "sanitize", "bench"]
    assert re.search(r"SKIPPED .*not_the_current_one.*needs a second GPU", summary)
    assert re.search(r"racecheck: 5 passed", summary)
    results = (tmp_path / "out/bench/README.md").read_text()
    assert "## afm_pool, float16" in results
    assert "On the cpp back end: train" in results  # It stands in for "cuda".
