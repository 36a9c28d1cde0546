"""Compiles the Triton kernels for a card that is not there, and prints what each one needs.

    python -m tests.ahead_of_time 90 '[["afm_pool", [4096, 39, 10, 32], "bfloat16", {}]]'

The real launchers run on meta tensors, through Triton's own argument binding, so what is compiled
is what they would launch. It must run without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from crosskern import backends, triton_kernels
from crosskern.selfcheck.cases import make_case


class AbsentCard:
    """As much of a Triton driver as compiling asks for."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def needs(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    used = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    return {
        "kernel": kernel.name,
        "registers": used["REG"],
        "spilled": used["STACK"] + used["LOCAL"],
        "shared": kernel.metadata.shared,
        "tensor_cores": sorted(
            set(re.findall(r"\b(?:wg)?mma\.\S*\.(bf16|f16|tf32|f64)\b", kernel.asm["ptx"]))
        ),
        "atomics": bool(re.search(r"\b(atom|red)\.", kernel.asm["ptx"])),
    }


def launches(operator, sizes, precision, options):
    """Compile inference and a training step. `frozen` names inputs that want no gradient."""
    torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    dtype = getattr(torch, "float32" if precision == "tf32" else precision)
    frozen, found = options.pop("frozen", ()), []

    def compile_only(kernel, *arguments, grid, warmup, **constants):
        found.append(run(kernel, *arguments, grid=grid, warmup=True, **constants))

    def with_all_rows(tensor):
        is_batched = torch.is_tensor(tensor) and tensor.dim() > 1 and len(tensor) == 0
        return tensor.new_empty((sizes[0], *tensor.shape[1:])) if is_batched else tensor

    case = make_case(operator, (0, *sizes[1:]), dtype, "meta", **options).map(with_all_rows)
    case.options = {name: with_all_rows(value) for name, value in case.options.items()}
    run, triton.JITFunction.run = triton.JITFunction.run, compile_only
    try:
        case.outputs(case.on("triton"))
        leaves = [t.requires_grad_() for name, t in case.inputs.items() if name not in frozen]
        torch.autograd.grad(case.outputs(case.on("triton")), leaves, case.grads)
    finally:
        triton.JITFunction.run = run
    return [needs(kernel) | {"hash": kernel.hash} for kernel in found]


def main(capability, cases):
    triton.runtime.driver.set_active(AbsentCard(int(capability)))
    backends.OPERATORS["triton"] = triton_kernels.LAUNCHERS
    backends.triton.problem = lambda device_type: None
    for case in json.loads(cases):
        print(json.dumps(launches(*case)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
