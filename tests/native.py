"""Compiles the C++ test aids, keeping what has not changed in `build/tests`.

`python -m tests.native COMMAND...` runs a command that loads a sanitized library.
"""

import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
CSRC = ROOT / "csrc"


def _made(command, *contents):
    key = hashlib.sha256(repr((command, contents, torch.__version__)).encode()).hexdigest()[:16]
    target = ROOT / "build/tests" / key
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(f".{os.getpid()}")
        run = subprocess.run([*command, "-o", partial], capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        partial.rename(target)
    return target


def build(compiler, sources, flags, link_flags=()):
    headers = [
        path.read_bytes() for path in sorted([*CSRC.rglob("*.h"), *ROOT.glob("tests/*/*.h")])
    ]

    def compiled(source):
        command = [compiler, "-std=c++17", *flags, "-c", "-xc++", source]
        return _made(command, headers, source.read_bytes())

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compiled, sorted(sources)))
    return _made([compiler, *flags, *objects, *link_flags])


def sanitizer_environment():
    """Python is not built with AddressSanitizer, so its runtime has to be preloaded."""
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    options = (
        "detect_leaks=0:allocator_may_return_null=1:detect_stack_use_after_return=0:"
        "malloc_fill_byte=255:max_malloc_fill_size=1073741824:malloc_context_size=0"
    )
    return os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": options}


if __name__ == "__main__":
    os.execvpe(sys.argv[1], sys.argv[1:], sanitizer_environment())
