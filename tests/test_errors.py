"""Bad arguments to the public functions, and what happens with no kernels."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import crosskern
from crosskern import backends, functional
from crosskern.selfcheck.cases import make_case
from tests.targets import SMALL

FAULTS = {
    "longer": (lambda t: torch.cat([t, t], -1), ValueError, "must have shape"),
    "scalar": (lambda t: t.flatten()[0], ValueError, "must have shape"),
    "integer": (lambda t: t.long(), TypeError, "torch.int64"),
    "float64": (lambda t: t.double(), TypeError, "torch.float64"),
    "device": (lambda t: t.to("meta"), ValueError, "is on meta"),
    "list": (lambda t: t.tolist(), TypeError, "must be a tensor, but is a list"),
}
ARGUMENTS = [
    *(("cross", name) for name in ["x", "weight", "bias"]),
    *(("cross_net", name) for name in ["weight", "bias"]),
    *(("afm_pool", name) for name in ["weight", "bias", "score", "mask"]),
    ("fm_pool", "mask"),
]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("operator", "name"), ARGUMENTS)
def test_the_error_names_the_argument(operator, name, fault):
    case = make_case(operator, SMALL[operator], masked="pool" in operator)
    spoil, error, message = FAULTS[fault]
    arguments = case.inputs | case.options
    arguments[name] = spoil(arguments[name])
    with pytest.raises(error, match=f"^{name} ") as raised:
        case.on("auto")(**arguments)
    assert message in str(raised.value)


@pytest.mark.parametrize("fault", ["scalar", "integer", "list"])
@pytest.mark.parametrize("operator", SMALL)
def test_a_bad_first_argument(operator, fault):
    case = make_case(operator, SMALL[operator])
    name, tensor = next(iter(case.inputs.items()))
    spoil, error, message = FAULTS[fault]
    with pytest.raises(error, match=f"^{name} .*{message[5:]}"):
        case.on("auto")(**case.inputs | {name: spoil(tensor)})


@pytest.mark.parametrize("p", [-0.1, 1.5, torch.nan, "0.1", None])
def test_dropout_must_be_a_probability(p):
    case = make_case("afm_pool", SMALL["afm_pool"])
    with pytest.raises((ValueError, TypeError), match=r"^dropout_p must"):
        functional.afm_pool(**case.inputs, dropout_p=p)


def test_too_many_fields_are_refused():
    one = torch.ones(1)
    with pytest.raises(ValueError, match="at most 65536 fields, but has 65537"):
        functional.afm_pool(one.expand(1, 65537, 1), one[None], one, one)


@pytest.mark.parametrize("name", ["fast", None, ["cpp"]])
def test_unknown_back_end(name):
    with pytest.raises(ValueError, match="backend must be one of auto, cpp, triton"):
        functional.fm_pool(torch.ones(2, 3, 4), backend=name)


def test_a_named_back_end_runs_or_raises_and_auto_finds_the_reference():
    embeddings = torch.ones(2, 3, 4, device="meta")
    with pytest.raises(RuntimeError, match="takes CPU tensors, and these are on meta"):
        functional.fm_pool(embeddings, backend="cpp")
    assert functional.fm_pool(embeddings).shape == (2, 4)


WITHOUT_KERNELS = """
import warnings, torch
from crosskern.functional import fm_pool
warnings.simplefilter("always")
print([fm_pool(torch.ones(3, 1)).item() for _ in range(3)])
fm_pool(torch.ones(3, 1), backend="cpp")
"""


@pytest.mark.parametrize(
    ("file", "cause"),
    [("_cpu.error", "were not built: no compiler here"), ("_cpu.abi3.so", "did not load")],
)
def test_without_kernels_auto_warns_once_with_cause_and_fix(tmp_path, file, cause):
    package = tmp_path / "crosskern"
    shutil.copytree(
        Path(crosskern.__file__).parent, package, ignore=shutil.ignore_patterns("_cpu*")
    )
    (package / file).write_text("no compiler here")
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT_KERNELS], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.stdout == "[3.0, 3.0, 3.0]\n"
    (warning,) = [line for line in run.stderr.splitlines() if "RuntimeWarning" in line]
    assert cause in warning
    assert "pip install" in warning
    assert "RuntimeError: backend='cpp' cannot run" in run.stderr


@pytest.mark.parametrize(
    ("hip", "capability", "cause"),
    [("7.0", (9, 4), "do not support ROCm"), (None, (7, 5), "compute capability 8.0")],
)
def test_on_an_unsupported_card_auto_takes_the_reference(monkeypatch, hip, capability, cause):
    monkeypatch.setattr(backends, "_resolved", {})
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda card: capability)
    with pytest.warns(RuntimeWarning, match=cause):
        assert backends.resolve("auto", "cuda") == "reference"
    for name in "triton", "cuda":
        with pytest.raises(RuntimeError, match=cause):
            backends.resolve(name, "cuda")


def test_a_library_that_nvcc_did_not_build_says_why(monkeypatch, tmp_path):
    (tmp_path / "_cuda.error").write_text("nvcc was not found")
    monkeypatch.setattr(backends, "_resolved", {})
    monkeypatch.setattr(backends.native, "__file__", str(tmp_path / "backends/native.py"))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(RuntimeError, match=r"not built: nvcc was not found\. Install the CUDA"):
        backends.resolve("cuda", "cuda")
