"""Trains one model as the paper does, and keeps its best epoch on the validation split."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from benchmarks.paper.libfm import Data, Rows
from benchmarks.paper.recipes import Run

_EVALUATED_TRAINING_ROWS = 10_000
_AVERAGED_STEPS = 32  # in each epoch


def rmse(model: nn.Module, rows: Rows, limits: tuple[float, float]) -> float:
    """With predictions clipped to the range of the training labels."""
    model.eval()
    total = 0.0
    with torch.no_grad():
        for first in range(0, len(rows.labels), 1024):
            ids, values, labels = rows.take(slice(first, first + 1024))
            total += (model(ids, values).clamp(*limits) - labels).square().sum().item()
    return math.sqrt(total / len(rows.labels))


def make_optimiser(model: nn.Module, run: Run) -> torch.optim.Optimizer:
    """TensorFlow's Adagrad. Fused, since plain Adagrad would take most of each step."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.Adagrad(
        trained, run.learning_rate, initial_accumulator_value=1e-8, eps=0, fused=True
    )


def train_epoch(
    model: Any,
    optimiser: torch.optim.Optimizer,
    run: Run,
    rows: Rows,
    batch_size: int,
    advance: Callable[[int], object],
) -> nn.Module:
    """Returns a copy with the epoch's mean weights, which evens out the last steps' noise."""
    mean = AveragedModel(model.train(), use_buffers=True)
    order = torch.randperm(len(rows.labels))
    # Even sizes, since batch norm refuses a last batch of one row.
    batches = order.tensor_split(math.ceil(len(order) / batch_size))
    for step, batch in enumerate(batches, 1):
        ids, values, labels = rows.take(batch)
        loss = (model(ids, values) - labels).square().sum()
        if run.l2:
            loss = loss + run.l2 * model.l2_penalty()
        optimiser.zero_grad()
        (loss / 2).backward()
        optimiser.step()
        advance(len(batch))
        if step % math.ceil(len(batches) / _AVERAGED_STEPS) == 0:
            mean.update_parameters(model)
    return mean.module


def train(
    model: nn.Module, run: Run, data: Data, batch_size: int, advance: Callable[[int], object]
) -> dict[str, Any]:
    """Leaves the model at its best epoch, which alone meets the test split."""
    limits = data.train.labels.min().item(), data.train.labels.max().item()
    sample = data.train.take(torch.randperm(len(data.train.labels))[:_EVALUATED_TRAINING_ROWS])
    optimiser = make_optimiser(model, run)
    training: list[float] = []
    validation: list[float] = []
    best, judged = 0, model
    for epoch in range(run.epochs + 1):
        if epoch:
            judged = train_epoch(model, optimiser, run, data.train, batch_size, advance)
        training.append(rmse(judged, sample, limits))
        validation.append(rmse(judged, data.validation, limits))
        if epoch == 0 or validation[epoch] < validation[best]:
            best, state = epoch, copy.deepcopy(judged.state_dict())
    model.load_state_dict(state)
    return {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "best_epoch": best,
        "test": rmse(model, data.test, limits),
        "training": training,
        "validation": validation,
    }
