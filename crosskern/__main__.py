"""`python -m crosskern`: check the kernels on this machine, and show what they gain."""

import argparse
import sys
from collections.abc import Sequence

import torch

import crosskern
from crosskern import backends
from crosskern.backends import cpp
from crosskern.selfcheck import accuracy, measure, rivals
from crosskern.selfcheck.cases import AXES, DTYPES, make_case

CHECKED = {
    "cross": (67, 45),
    "cross_net": (67, 45, 4),
    "afm_pool": (33, 7, 10, 20),
    "fm_pool": (33, 7, 10),
}
TIMED = {
    "cross_net": (4096, 390, 3),
    "afm_pool": (1024, 39, 10, 32),
    "cross": (4096, 390),
    "fm_pool": (4096, 39, 10),
}


def check_layers(device: str, dtypes: Sequence[torch.dtype]) -> bool:
    names = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
    print(f"Outputs and gradients against the reference, in {names}:")
    all_right = True
    for operator, sizes in CHECKED.items():
        try:
            for dtype in dtypes:
                case = make_case(operator, sizes, dtype, device, masked="pool" in operator)
                accuracy.check(case, case.on("auto"))
            print(f"  {operator:10} ok")
        except AssertionError as error:
            print(f"  {operator:10} WRONG in {dtype}: {error}")
            all_right = False
    return all_right


def compare_layers() -> None:
    print("\nBeside the fastest eager PyTorch form, in float32:")
    print(f"  {'':38}{'ms':>8}{'PyTorch':>9}{'speed-up':>10}{'peak MB':>10}{'PyTorch':>9}")
    for operator, sizes in TIMED.items():
        case = make_case(operator, sizes)
        label = " ".join(f"{axis}={size}" for axis, size in zip(AXES[operator], sizes, strict=True))
        for mode in measure.MODES:
            forms = [form for form in rivals.EAGER[operator] if form != "naive"]
            steps = {form: measure.rival_step(case, form, mode) for form in forms}
            steps["ours"] = measure.make_step(case, case.on("auto"), mode)
            seconds = measure.time_in_turns(steps)
            rival = min(forms, key=seconds.__getitem__)
            ours_mb, rival_mb = (measure.peak_bytes(steps[name]) / 1e6 for name in ("ours", rival))
            print(
                f"  {operator:10}{label:23}{mode:5}{seconds['ours'] * 1e3:8.2f}"
                f"{seconds[rival] * 1e3:9.2f}{seconds[rival] / seconds['ours']:9.1f}x"
                f"{ours_mb:10.1f}{rival_mb:9.1f}"
            )
    print("These times include page faults; `make bench` leaves those out, and adds torch.compile.")


def main() -> int:
    argparse.ArgumentParser(prog="python -m crosskern", description=__doc__).parse_args()
    print(f"crosskern {crosskern.__version__}, torch {torch.__version__}")
    backend = backends.resolve("auto", "cpu")
    detail = f"instruction set {cpp.instruction_set()}" if backend == "cpp" else "no kernels"
    print(f"CPU: back end {backend}, {detail}, {torch.get_num_threads()} threads")
    if not check_layers("cpu", DTYPES):
        return 1
    compare_layers()
    if torch.cuda.is_available():
        print(f"\n{torch.cuda.get_device_name()}: back end {backends.resolve('auto', 'cuda')}")
        # Two dtypes, since each is compiled on first use.
        if not check_layers("cuda", (torch.float32, torch.bfloat16)):
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
