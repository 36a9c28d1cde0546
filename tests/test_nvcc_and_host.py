"""Evidence for csrc/cuda with no card: it compiles cleanly, and gives right numbers on the host."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from crosskern import functional
from tests import cuda_on_host, native
from tests.targets import HAS_GPU

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
pytestmark = pytest.mark.xdist_group("nvcc and host")


@needs_nvcc
@pytest.mark.parametrize(
    "capability", [90, *(pytest.param(n, marks=pytest.mark.slow) for n in (80, 86, 89))]
)
def test_every_kernel_compiles_with_no_warning_spill_or_atomic(capability, tmp_path):
    def report(source):
        flags = ["-std=c++17", "-O3", "--expt-relaxed-constexpr", f"-arch=sm_{capability}"]
        strict = ["--Werror=all-warnings", "-Xcompiler=-Wall,-Werror", "-Xptxas=-v", "--keep"]
        command = ["nvcc", *flags, *strict, "-c", source]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        return run.stderr, (tmp_path / f"{source.stem}.ptx").read_text()

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        reports = list(pool.map(report, native.CSRC.glob("cuda/*.cu")))
    assert len(reports) == 5
    for log, ptx in reports:
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log
        assert re.search(r"\bld(\.global)?\.v4\.[bf]32", ptx)
        assert not re.search(r"\b(atom|red)\.", ptx)


@needs_nvcc
@pytest.mark.skipif(os.getenv("CROSSKERN_CUDA") == "0", reason="CROSSKERN_CUDA is 0")
def test_the_install_built_the_library():
    assert (native.ROOT / "crosskern/_cuda.abi3.so").exists()


@pytest.mark.skipif(HAS_GPU, reason="is about a machine with no GPU")
def test_asking_for_it_says_why_it_cannot_run():
    with pytest.raises(RuntimeError, match="takes CUDA tensors, and these are on cpu"):
        functional.fm_pool(torch.ones(2, 3, 4), backend="cuda")


def on_host(library, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", "--tb=short", *arguments]
    environment = native.sanitizer_environment() | {cuda_on_host.LIBRARY_VARIABLE: str(library)}
    return subprocess.run(command, cwd=native.ROOT, env=environment, capture_output=True, text=True)


QUICK_SUITE = [f"tests/test_{name}.py" for name in ("accuracy", "layouts", "mask_and_dropout")]


@pytest.mark.parametrize(
    "suite", [QUICK_SUITE, pytest.param(["--slow"], marks=pytest.mark.slow)], ids=["quick", "all"]
)
def test_the_shared_suite_passes_on_the_host(suite):
    run = on_host(cuda_on_host.build(), "-n2", "-k", "cuda-cpu", *suite)
    assert run.returncode == 0, run.stdout + run.stderr
    assert int(re.search(r"(\d+) passed", run.stdout)[1]) > 200


@pytest.mark.parametrize(
    ("right", "wrong", "symptom"),
    [
        ("__syncthreads();  // The teams read the factors.", "", "grad_x0 is off by"),
        ("threadIdx.x; d < width &&", "threadIdx.x; d <= width &&", "heap-buffer-overflow"),
    ],
    ids=["missing barrier", "index out of range"],
)
def test_a_planted_fault_is_caught(right, wrong, symptom, tmp_path):
    source = (native.CSRC / "cuda/cross_net.cu").read_text()
    assert source.count(right) == 1
    planted = tmp_path / "cross_net.cu"
    planted.write_text(source.replace(right, wrong))
    library = cuda_on_host.build(cross_net=planted)
    run = on_host(library, QUICK_SUITE[0], "-k", "cuda-cpu and chosen and cross_net and float32")
    assert run.returncode != 0
    assert symptom in run.stdout + run.stderr
