"""Other libraries' layers and whole models, on their own code and after `accelerate`."""

import copy

import torch
from torch import Tensor, nn

from benchmarks import libraries
from benchmarks.suite import OURS, Problem
from crosskern import accelerate
from crosskern.selfcheck.measure import Step

# Criteo's: B, F, K, and then L or T.
_CROSS, _AFM = (4096, 39, 10, 3), (4096, 39, 10, 32)
_DEEP_SIZES = [256, 128]
PROBLEMS = [
    *(Problem(name, _CROSS, "train") for name in libraries.LAYERS if "cross_net" in name),
    *(Problem(name, _AFM, "train") for name in libraries.LAYERS if "afm_pool" in name),
    *(Problem(f"{name} AFM", _AFM, "train") for name in ("deepctr", "torchfm", "recbole")),
    *(Problem(f"{n} DCN", _CROSS, "train") for n in ("deepctr", "torchfm", "rechub", "recbole")),
]


def layer_step(host: libraries.Host, embeddings: Tensor, mode: str) -> Step:
    """Of the library's layer alone, on inputs that are already in its form."""
    layer, inputs = host.prepare(embeddings)
    inputs = [tensor.detach().requires_grad_(mode == "train") for tensor in inputs]
    leaves = [*inputs, *host.requires_grad_(mode == "train").parameters()]
    grad = torch.randn_like(layer(*inputs))

    def train() -> tuple[Tensor, ...]:
        return torch.autograd.grad(layer(*inputs), leaves, grad, allow_unused=True)

    return train if mode == "train" else lambda: (layer(*inputs),)


def _model_step(model: nn.Module, predict: libraries.Predict, ids: Tensor) -> Step:
    labels = (ids[:, 0] % 2).float()
    # With a rate of 0 it does all of its work, and each turn times the same weights.
    optimiser = torch.optim.Adam(model.parameters(), lr=0)

    def step() -> tuple[Tensor]:
        optimiser.zero_grad()
        loss = nn.functional.binary_cross_entropy(predict(model, ids), labels)
        loss.backward()
        optimiser.step()
        return (loss,)

    return step


def steps(problem: Problem) -> dict[str, Step]:
    """Checked against each other."""
    rows, fields, width, size = problem.sizes
    torch.manual_seed(0)
    if problem.operator in libraries.LAYERS:
        host = libraries.Host(problem.operator, fields, width, size)
        embeddings = 0.1 * torch.randn(rows, fields, width)
        pair = []
        for each in host, accelerate(copy.deepcopy(host)):
            torch.manual_seed(0)
            pair.append(layer_step(each, embeddings, problem.mode))
    else:
        library, kind = problem.operator.split()
        model, predict = libraries.whole_model(library, kind, fields, width, size, _DEEP_SIZES, 0)
        ids = torch.randint(libraries.VOCABULARY, (rows, fields))
        pair = [_model_step(m, predict, ids) for m in (model, accelerate(copy.deepcopy(model)))]
    own, ours = (step()[0].detach() for step in pair)
    if not (own - ours).norm() <= 1e-4 * own.norm():
        raise AssertionError(f"{problem} changes its result when it is switched")
    return {"libraries": pair[0], OURS: pair[1]}
