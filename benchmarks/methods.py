"""The methods that `neural` compares: Flower's strategies, ours, and training on pooled data."""

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import FedAdam, FedAvg, FedAvgM, FedProx, Strategy

from flwr_scaffold import ScaffoldError
from flwr_scaffold.testing import InProcessGrid

from .cases import COHORT, Case, Folders, make_task
from .images import accuracy
from .sites import RunningAverage

Settings = dict[str, float]  # the sites' learning rate as "rate", and a strategy's own arguments
Scores = dict[str, Any]  # the rounds that were checked, and the test accuracy after each

CHECKS = 12
FLOWERS: dict[str, Callable[..., Strategy]] = {
    "FedAvg": FedAvg,
    "FedAvgM": FedAvgM,
    "FedProx": FedProx,
    "FedAdam": FedAdam,
}
OURS: dict[str, dict[str, Any]] = {
    "Scaffold": {},
    "Scaffold-third": {},  # at a third of the learning rate
    "no-controls": {"controls": False, "server_optimizer": "spectral"},
}
METHODS = *FLOWERS, *OURS, "pooled"


def run(case: Case, method: str, settings: Settings, seed: int, folders: Folders) -> Scores:
    if method == "pooled":
        return _run_pooled(case, settings["rate"], seed, folders)
    if method in FLOWERS:
        return _run_flowers(case, method, settings, seed, folders)
    return _run_ours(case, method, settings["rate"], seed, folders)


def _checked_rounds(case: Case) -> list[int]:
    interval = max(case.rounds // CHECKS, 1)
    return list(range(interval, case.rounds + 1, interval))


def _run_flowers(
    case: Case, method: str, settings: Settings, seed: int, folders: Folders
) -> Scores:
    """Flower's strategy as it comes. The average of its models is scored too, as ours has one."""
    task, test = make_task(case, settings["rate"], seed, folders)
    rounds, accuracies, average = _checked_rounds(case), [], RunningAverage()

    def check(number: int, arrays: ArrayRecord) -> None:
        average.add(number, arrays)
        if number in rounds:
            accuracies.append(accuracy(task.model, arrays, test))

    arguments = {name: value for name, value in settings.items() if name != "rate"}
    strategy = FLOWERS[method](
        fraction_train=COHORT / case.sites,
        min_train_nodes=COHORT,
        fraction_evaluate=0.0,
        **arguments,
    )
    random.seed(seed)  # Flower samples with it
    grid, initial = InProcessGrid(task.app(), case.sites), ArrayRecord(task.model.state_dict())
    strategy.start(grid, initial, case.rounds, evaluate_fn=check)
    averaged = accuracy(task.model, average.arrays, test)
    return {"rounds": rounds, "accuracy": accuracies, "averaged": averaged}


def _run_ours(case: Case, method: str, rate: float, seed: int, folders: Folders) -> Scores:
    """Every round is scored, for the figures on stopping early."""
    task, test = make_task(case, rate, seed, folders)
    # We stop a run that reaches NaN. Flower's go on with a model that guesses, so score it alike.
    by_round = [1 / len(test[1].unique())] * (case.rounds + 1)

    def check(number: int, arrays: ArrayRecord) -> None:
        by_round[number] = accuracy(task.model, arrays, test)

    sampling = {"fraction_train": COHORT / case.sites, "min_train_nodes": COHORT}
    with suppress(ScaffoldError):
        task.run(case.rounds, check, **sampling, **OURS[method])
    rounds = _checked_rounds(case)
    return {"rounds": rounds, "accuracy": [by_round[k] for k in rounds], "by round": by_round}


def _run_pooled(case: Case, rate: float, seed: int, folders: Folders) -> Scores:
    """One site with all the data takes the steps of all sites, at a rate that falls to 0."""
    steps = case.rounds * COHORT * case.steps
    pooled = replace(case, split="alike", sites=1, steps=steps)
    task, test = make_task(pooled, rate, seed, folders)
    optimizer = task.optimizer(task.model.parameters())
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=steps)
    for loss in task.losses(0):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return {"rounds": [case.rounds], "accuracy": [accuracy(task.model, None, test)]}
