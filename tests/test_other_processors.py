"""The CPU kernels' source, built for what this machine may lack, and with Clang."""

import dataclasses
import random
import shutil
import subprocess

import pytest
import torch

from crosskern import _dropout
from crosskern.selfcheck import accuracy, draws
from tests import native
from tests.targets import DTYPES, noting

# The compiler, the bytes in a vector, and what runs the program.
BUILDS = {
    "512 bits": ("g++", 64, []),
    "neon": ("aarch64-linux-gnu-g++", 16, ["qemu-aarch64"]),
    "clang": ("clang++", 16, []),
}


def results_of(program, draw, case, truth):
    options = case.options
    tensors = [*([options["mask"]] if "mask" in options else []), *case.inputs.values()]
    tensors += case.grads
    if dropout_p := options.get("dropout_p", 0):
        torch.manual_seed(0)
        tensors.append(_dropout.draw_seed(dropout_p, "cpu"))
    flag = options.get("residual", True) if draw.operator == "cross" else "mask" in options
    arguments = draw.operator, DTYPES.index(draw.dtype), int(flag), dropout_p, *draw.sizes
    data = b"".join(tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors)
    output = subprocess.check_output([*program, *map(str, arguments)], input=data)
    values = torch.frombuffer(bytearray(output), dtype=draw.dtype)
    pieces = values.split([value.numel() for value in truth.values.values()])
    pairs = zip(truth.values.items(), pieces, strict=True)
    return {name: piece.view(value.shape) for (name, value), piece in pairs}


@pytest.mark.parametrize(
    "build", ["512 bits", *(pytest.param(n, marks=pytest.mark.slow) for n in ("neon", "clang"))]
)
def test_random_cases_are_right(build):
    compiler, vector_bytes, emulator = BUILDS[build]
    for tool in compiler, *emulator:
        if not shutil.which(tool):
            pytest.skip(f"needs {tool}")
    flags = [f"-I{native.CSRC}", f"-DCROSSKERN_VECTOR_BYTES={vector_bytes}", "-Wno-psabi"]
    flags += ["-O3", "-ffp-contract=fast", "-static"] if emulator else ["-O1"]
    driver = native.build(compiler, [native.ROOT / "tests/other_processors/driver.cpp"], flags)

    generator = random.Random(build)
    for seed in range(400):
        draw = draws.draw(generator, most_rows=3000, most_elements=2**17)
        draw.options.pop("return_attention", None)
        draw = dataclasses.replace(draw, layout="dense")
        case = draw.case(seed)
        truth = accuracy.Truth(case)
        with noting(f"in {draw}, seed {seed}"):
            assert truth.check(results_of([*emulator, driver], draw, case, truth)) <= 1
