"""The AFM authors' income table, which takes pairs of features to fit.

Junior bankers earn less than junior engineers, and senior bankers more than senior engineers.
"""

import torch
from torch import Tensor, nn

from crosskern.models import AFM, FM, Linear

INCOMES = {
    (gender, occupation, level): income
    for gender in ("female", "male")
    for occupation, level, income in [
        ("banker", "junior", 0.4),
        ("engineer", "junior", 0.6),
        ("banker", "senior", 0.9),
        ("engineer", "senior", 0.7),
    ]
}


def fit(model: nn.Module, ids: Tensor, incomes: Tensor) -> Tensor:
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(300):
        optimiser.zero_grad()
        nn.functional.mse_loss(model(ids), incomes).backward()
        optimiser.step()
    return model(ids).detach()


def show() -> None:
    features = sorted({feature for row in INCOMES for feature in row})
    ids = torch.tensor([[features.index(feature) for feature in row] for row in INCOMES])
    incomes, count = torch.tensor(list(INCOMES.values())), len(features)
    models = {"linear": Linear(count), "FM": FM(count, 4), "AFM": AFM(count, 4, 4)}
    fits = torch.stack([fit(model, ids, incomes) for model in models.values()], 1)

    print(f"{'':24}{'income':>8}", *(f"{name:>7}" for name in models))
    for (row, income), predictions in zip(INCOMES.items(), fits, strict=True):
        print(f"{' '.join(row):24}{income:8.2f}", *(f"{value:7.2f}" for value in predictions))
    errors = (fits - incomes[:, None]).square().mean(0).sqrt()
    print(f"{'RMSE':32}", *(f"{error:7.4f}" for error in errors))
