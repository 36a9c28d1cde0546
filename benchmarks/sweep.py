"""Time seeded random calls that nobody tuned for, through each interface, beside a rival.

The rival is the libraries' eager form; for a compiled call, that form compiled; for a switched
layer, the library's own code; and for a whole model, itself on the reference.
"""

import argparse
import copy
import dataclasses
import math
import random
import statistics
from pathlib import Path
from typing import Any

import cpuinfo
import torch
from torch import Tensor, nn
from tqdm import tqdm

import crosskern
from benchmarks import libraries, switched
from benchmarks.markdown import table
from crosskern import models
from crosskern.selfcheck import draws, measure
from crosskern.selfcheck.cases import Case
from crosskern.selfcheck.measure import Step

INTERFACES = ("function", "module", "accelerate", "models", "compile")
_FEATURES = 2000
_LISTED = 8


@dataclasses.dataclass(frozen=True)
class Call:
    interface: str
    draw: draws.Draw
    mode: str
    threads: int
    library_layer: str = ""

    def __str__(self) -> str:
        return f"{self.library_layer or self.interface}: {self.draw}, {self.mode}, {self.threads}t"


def draw_call(interface: str, generator: random.Random, threads: int) -> Call:
    draw, layer = draws.draw(generator, most_rows=100_000, most_elements=2**24), ""
    if interface in ("accelerate", "models"):
        draw = dataclasses.replace(draw, options={})
    if interface == "accelerate":
        layer = generator.choice([n for n in libraries.LAYERS if n.split()[1] == draw.operator])
    if interface == "models":
        draw = dataclasses.replace(draw, layout="dense")
    mode = generator.choice(measure.MODES)
    return Call(interface, draw, mode, generator.choice([1, threads]), layer)


def _module_step(case: Case, mode: str) -> Step:
    inputs, options = dict(case.inputs), dict(case.options)
    weight = inputs.pop("weight", None)
    module: nn.Module = crosskern.FMPool()
    if weight is not None:
        if case.operator == "afm_pool":
            units, width = weight.shape
            module = crosskern.AFMPool(width, units, options.pop("dropout_p", 0.0))
        elif case.operator == "cross_net":
            module = crosskern.CrossNet(*weight.shape[::-1])
        else:
            module = crosskern.Cross(len(weight), options.pop("residual", True))
        state = {n: inputs.pop(n) if n in inputs else weight for n, _ in module.named_parameters()}
        module.load_state_dict(state, assign=True)
    data = [tensor.detach().requires_grad_(mode == "train") for tensor in inputs.values()]
    return _step(module, data, options, case.grads, mode)


def _step(
    module: nn.Module, data: list[Tensor], options: dict[str, Any], grads: list[Tensor], mode: str
) -> Step:
    module.requires_grad_(mode == "train")
    leaves = [tensor for tensor in (*data, *module.parameters()) if tensor.requires_grad]
    if mode == "train":
        return lambda: torch.autograd.grad(module(*data, **options), leaves, grads)
    return lambda: (module(*data, **options),)


def _model_steps(call: Call) -> list[Step]:
    operator, (rows, *sizes), dtype = call.draw.operator, call.draw.sizes, call.draw.dtype
    if operator.startswith("cross"):
        fields = math.isqrt(sizes[0])
        layers = sizes[1] if operator == "cross_net" else 1
        kind: Any = models.DCN
        arguments: list[Any] = [fields, sizes[0] // fields, layers, [64]]
    else:
        fields, *arguments = sizes
        kind = models.AFM if operator == "afm_pool" else models.FM
    ids, grads = torch.randint(_FEATURES, (rows, fields)), [torch.randn(rows, dtype=dtype)]
    return [
        _step(kind(_FEATURES, *arguments, backend=name, dtype=dtype), [ids], {}, grads, call.mode)
        for name in ("auto", "reference")
    ]


def _switched_steps(call: Call, case: Case) -> list[Step]:
    embeddings, sizes = next(iter(case.inputs.values())), call.draw.sizes
    if case.operator.startswith("cross"):
        embeddings = embeddings.unsqueeze(1)
    host = libraries.Host(call.library_layer, embeddings.shape[1], embeddings.shape[2], sizes[-1])
    for name, parameter in host.named_parameters():
        # Some libraries start a Cross stack so large that it overflows.
        if case.operator == "cross_net" and "bias" not in name:
            nn.init.normal_(parameter, std=(sizes[1] * sizes[2]) ** -0.5)
    hosts = crosskern.accelerate(copy.deepcopy(host)), host
    return [switched.layer_step(h.to(embeddings.dtype), embeddings, call.mode) for h in hosts]


def time_call(call: Call) -> tuple[float, float]:
    """Our seconds, and the rival's."""
    torch.set_num_threads(call.threads)
    torch.manual_seed(0)
    if call.interface == "models":
        ours, rival = _model_steps(call)
    elif call.interface == "accelerate":
        ours, rival = _switched_steps(call, call.draw.case())
    else:
        case, is_compiled = call.draw.case(), call.interface == "compile"
        rival = measure.rival_step(case, "libraries", call.mode, is_compiled)
        if is_compiled:
            torch.compiler.reset()
            ours = measure.make_step(case, measure.compiled(case.on("auto")), call.mode)
        elif call.interface == "module":
            ours = _module_step(case, call.mode)
        else:
            ours = measure.make_step(case, case.on("auto"), call.mode)
    seconds = measure.time_in_turns({"ours": ours, "rival": rival}, 0.015)
    return seconds["ours"], seconds["rival"]


def summary(times: list[tuple[Call, float, float]]) -> str:
    rows, worst = [], []
    for interface in dict.fromkeys(call.interface for call, *_ in times):
        own = sorted((r / o, str(c), o) for c, o, r in times if c.interface == interface)
        gains = [gain for gain, *_ in own]
        shares = (f"{sum(gain >= least for gain in gains) / len(gains):.0%}" for least in (2, 1))
        middle, least = f"{statistics.median(gains):.1f}×", f"{gains[0]:.2f}×"
        rows.append([interface, str(len(own)), middle, *shares, least])
        worst += [
            [name, f"{ours * 1e6:,.0f}", f"{gain:.2f}×"] for gain, name, ours in own[:_LISTED]
        ]
    header = ["interface", "calls", "median speed-up", "2× or more", "1× or more", "least"]
    listed = table(["call", "µs", "speed-up"], worst)
    return f"{table(header, rows)}\n\nThe worst of each interface:\n\n{listed}\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="make sweep ARGS=", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--calls", type=int, default=150, help="for each interface; an eighth as many compiled")
    add("--interface", choices=INTERFACES, action="append", help="only this one; may repeat")
    add("--out", type=Path, default=Path("build/bench/sweep.md"))
    options = parser.parse_args()
    threads = torch.get_num_threads()
    calls = []
    for interface in options.interface or INTERFACES:
        generator = random.Random(f"{options.seed} {interface}")
        count = math.ceil(options.calls / 8) if interface == "compile" else options.calls
        calls += [draw_call(interface, generator, threads) for _ in range(count)]
    times = [(call, *time_call(call)) for call in tqdm(calls, unit="call", disable=None)]
    machine = f"{cpuinfo.get_cpu_info().get('brand_raw')}, torch {torch.__version__}"
    text = f"# Sweep\n\nSeed {options.seed}; {machine}. `2t` is two threads.\n\n{summary(times)}"
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
