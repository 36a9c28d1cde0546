"""Build, test, sanitize and time the GPU kernels on this machine's card. It needs no network."""

import argparse
import datetime
import importlib.metadata
import itertools
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
STAGES = ("build", "test", "sanitize", "bench")
SANITIZER_TOOLS = ("memcheck", "racecheck")
_PYTEST = (sys.executable, "-m", "pytest", "-q", "-rfEs", "-p", "no:cacheprovider")
_REHEARSED_SHAPES = ["cross_net:4x8x2", "afm_pool:2x3x4x2"]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the folder for logs and results")
    add("--stage", choices=STAGES, action="append", help="run only this stage; may repeat")
    add("--shape", action="append", help="time this, such as cross_net:256x390x3; may repeat")
    add("--all-shapes", action="store_true", help="time every shape of the benchmarks")
    add("--dtype", choices=("float32", "bfloat16", "float16"), action="append")
    add("--eager-only", action="store_true", help="leave out torch.compile")
    add("--rehearse", action="store_true", help="walk through the steps on tiny CPU inputs")
    return parser.parse_args()


class Check:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.out = options, options.out.resolve()
        self.device = "cpu" if options.rehearse else "cuda"
        self.machine = {
            "device": "no GPU (a rehearsal)" if options.rehearse else torch.cuda.get_device_name(),
            "torch": torch.__version__,
            "CUDA": torch.version.cuda,
            "triton": importlib.metadata.version("triton"),
            "Python": platform.python_version(),
            "date": datetime.date.today().isoformat(),
        }

    def note(self, line: str) -> None:
        print(line, flush=True)
        with (self.out / "summary.txt").open("a", encoding="utf-8") as file:
            print(line, file=file)

    def run_together(self, commands: dict[str, Sequence[str]], **environment: str) -> bool:
        """Each writes to its own log as it goes. Failures and skips also reach the summary."""
        processes = {}
        for name, command in commands.items():
            with (self.out / f"{name}.log").open("w") as log:
                processes[name] = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=os.environ | environment | {"PYTHONUNBUFFERED": "1"},
                    stdout=log,
                    stderr=subprocess.STDOUT,
                )
        for name, process in processes.items():
            process.wait()
            lines = (self.out / f"{name}.log").read_text(errors="replace").splitlines()
            reported = [line for line in lines if line.startswith(("FAILED", "ERROR", "SKIPPED"))]
            for line in reported + lines[-1:]:
                self.note(f"  {name}: {line}")
        return not any(process.returncode for process in processes.values())

    def build(self) -> bool:
        action = ["--version"] if self.options.rehearse else ["build_ext", "--inplace"]
        cards = {}
        if not self.options.rehearse and not os.getenv("TORCH_CUDA_ARCH_LIST"):
            cards["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
        built = self.run_together({"build": [sys.executable, "setup.py", *action]}, **cards)
        errors = [] if self.options.rehearse else sorted((ROOT / "crosskern").glob("*.error"))
        for path in errors:
            self.note(f"  FAILED {path.stem}: {path.read_text()}")
        return built and not errors

    def test(self) -> bool:
        """In several processes, since compiling each size's kernels takes most of the time."""
        chosen = ["-n", str(min(12, os.cpu_count() or 1)), "-k", "cuda or test_gpu"]
        if self.options.rehearse:
            chosen = ["-n", "2", "tests/test_gpu.py", "-k", "not small_set"]
        command = [*_PYTEST, "--no-fold-skipped", "--dist=loadgroup", *chosen]
        return self.run_together({"test": command}, OMP_NUM_THREADS="2")

    def sanitize(self) -> bool:
        sanitizer = shutil.which("compute-sanitizer")
        if sanitizer is None:
            self.note("  SKIPPED: compute-sanitizer is not installed")
            return True
        tests = [*_PYTEST, "tests/test_gpu.py", "-k", "small_set"]
        commands: dict[str, Sequence[str]] = {
            tool: [sanitizer, "--tool", tool, "--error-exitcode", "1", *tests]
            for tool in SANITIZER_TOOLS
        }
        # Torch's cache would hide an overrun inside one of its own blocks.
        return self.run_together(commands, PYTORCH_NO_CUDA_MEMORY_CACHING="1")

    def bench(self) -> bool:
        # Not imported before the build, since importing crosskern loads its library.
        from benchmarks import gpu_timing, report, suite
        from benchmarks.results import Results
        from crosskern.selfcheck.measure import MODES

        options = self.options
        shapes = gpu_timing.FULL_LIST if options.all_shapes else gpu_timing.SHORT_LIST
        if chosen := options.shape or (_REHEARSED_SHAPES if options.rehearse else None):
            shapes = [suite.parse_shape(text) for text in chosen]
        dtypes = options.dtype or ["float32", "float16" if options.rehearse else "bfloat16"]
        size = 256 if options.rehearse else 8192
        rates = {f"{d} matmul GFLOP/s": suite.matmul_gflops(d, self.device, size) for d in dtypes}
        results = Results(self.out / "bench")
        results.start(self.machine | rates)
        backends = ["triton", "cpp" if options.rehearse else "cuda"]
        all_ran = True
        for dtype, (operator, sizes), mode in itertools.product(dtypes, shapes, MODES):
            problem = suite.Problem(operator, sizes, mode, dtype)
            try:
                gpu_timing.run(problem, backends, self.device, not options.eager_only, results)
            except (AssertionError, RuntimeError) as error:
                self.note(f"  FAILED {problem} in {dtype}: {error}")
                all_ran = False
        print(report.write(results))
        return all_ran


def main() -> int:
    options = parse_options()
    if options.rehearse:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    elif not torch.cuda.is_available():
        sys.exit(f"gpu-check needs an NVIDIA GPU, and torch {torch.__version__} sees none.")
    check = Check(options)
    check.out.mkdir(parents=True, exist_ok=True)
    check.note(", ".join(f"{key}: {value}" for key, value in check.machine.items()))
    failed = []
    for stage in options.stage or STAGES:
        start = time.monotonic()
        passed = getattr(check, stage)()
        check.note(f"{stage}: {'ok' if passed else 'FAILED'}, {time.monotonic() - start:.0f} s")
        failed += [] if passed else [stage]
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
