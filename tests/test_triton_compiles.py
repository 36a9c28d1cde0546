"""Evidence with no card: each configuration compiles, fits, and uses the tensor cores."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.suite import SHAPES

# The most that one block may have, in bytes.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
TENSOR_CORES = {"float16": ["f16"], "bfloat16": ["bf16"], "tf32": ["tf32"], "float32": []}
LAUNCHES = {"cross": 4, "cross_net": 4, "fm_pool": 3, "afm_pool": 5}  # one inference, one step

EXTREMES = {
    "cross": [(64, 20000)],
    "cross_net": [(65536, 624, 3), (64, 8000, 3), (64, 20000, 40)],
    "fm_pool": [(64, 200, 16)],
    "afm_pool": [(64, 200, 16, 16)],
}
EVERYTHING = {"masked": True, "dropout_p": 0.1, "return_attention": True}
OPTIONS = {
    "cross": [{"residual": False, "frozen": ["x0", "weight", "bias"]}, {"frozen": ["x"]}],
    "cross_net": [{"frozen": ["x0"]}, {"frozen": ["weight", "bias"]}],
    "fm_pool": [{"masked": True}],
    "afm_pool": [
        EVERYTHING,
        {"bias": None, "frozen": ["embeddings"]},
        {"masked": True, "frozen": ["weight", "bias", "score"]},
    ],
}


def compile_cases(capability, cases):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}

    def compile_share(share):
        command = [sys.executable, "-m", "tests.ahead_of_time", str(capability), json.dumps(share)]
        root = Path(__file__).parents[1]
        run = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        return list(zip(share, map(json.loads, run.stdout.splitlines()), strict=True))

    workers = min(len(cases), os.cpu_count())
    with ThreadPoolExecutor(workers) as pool:
        shares = pool.map(compile_share, [cases[i::workers] for i in range(workers)])
    return [result for share in shares for result in share]


def check(capability, cases):
    faults = []
    for case, kernels in compile_cases(capability, cases):
        operator, _, precision, _ = case
        assert 0 < len(kernels) <= LAUNCHES[operator]
        for kernel in kernels:
            multiplies = kernel["kernel"] in ("afm_pool_forward", "afm_pool_backward")
            expected = TENSOR_CORES.get(precision, kernel["tensor_cores"]) if multiplies else []
            if (
                kernel["shared"] > SHARED_MEMORY[capability]
                or kernel["spilled"]
                or kernel["atomics"]
                or kernel["tensor_cores"] != expected
            ):
                faults.append(f"{case}: {kernel}")
    assert not faults, "\n".join(faults)


SAMPLES = {
    80: [
        ("cross_net", (4096, 30, 4), "float16", {}),
        ("cross", (4096, 390), "float64", {}),
        ("afm_pool", (4096, 3, 10, 16), "tf32", EVERYTHING),
    ],
    86: [
        ("cross_net", (64, 20000, 40), "float32", {}),
        ("fm_pool", (4096, 39, 10), "bfloat16", {"masked": True}),
        ("afm_pool", (128, 10, 256, 256), "float32", {}),
    ],
    90: [
        ("cross_net", (65536, 624, 3), "bfloat16", {}),
        ("afm_pool", (4096, 39, 10, 32), "bfloat16", EVERYTHING),
        ("afm_pool", (64, 200, 16, 16), "float16", {}),
    ],
}


@pytest.mark.parametrize("capability", SAMPLES)
def test_a_sample(capability):
    check(capability, SAMPLES[capability])


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("operator", SHAPES)
def test_every_configuration(operator, capability):
    precisions = ["float32", "bfloat16", "float16", "float64", *["tf32"] * (operator == "afm_pool")]
    cases = [
        (operator, sizes, precision, options)
        for sizes in SHAPES[operator] + EXTREMES[operator]
        for precision in precisions
        for options in [{}, *OPTIONS[operator]]
    ]
    check(capability, cases)


@pytest.mark.parametrize(("operator", "sizes"), [("cross_net", (48, 3)), ("afm_pool", (4, 8, 8))])
def test_a_new_batch_size_compiles_nothing_new(operator, sizes):
    cases = [(operator, (rows, *sizes), "float16", {}) for rows in (1, 16, 1001, 70_000)]
    hashes = [[kernel["hash"] for kernel in kernels] for _, kernels in compile_cases(90, cases)]
    assert hashes[1:] == hashes[:-1]
