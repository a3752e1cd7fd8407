"""The rounds that a linear model takes to reach its optimum, with and without "auto" momentum."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord

from flwr_scaffold import ScaffoldError

from . import hospitals
from .sites import Task

MOST_ROUNDS = 2000
SITES, DIMENSIONS, STEPS = 5, 10, 5  # of a random quadratic


def rounds_until(
    task: Task, error: Callable[[np.ndarray], float], tolerances: list[float], **options: Any
) -> list[float]:
    """For each tolerance, the round from which the error stays within it, or else infinity."""
    errors: list[float] = []

    def is_done(_: int, arrays: ArrayRecord) -> bool:
        errors.append(error(arrays.to_numpy_ndarrays()[0].ravel()))
        return errors[-1] < min(tolerances) / 10  # go on a little, as momentum can overshoot

    with suppress(ScaffoldError):  # the run has diverged
        task.run(MOST_ROUNDS, is_done, **options)
    if errors[-1] >= min(tolerances):
        return [math.inf] * len(tolerances)
    return [int(np.flatnonzero(np.array(errors) >= limit)[-1]) + 1 for limit in tolerances]


def on_hospitals(folder: Path, seed: int, **options: Any) -> list[float]:
    """Rounds until all coefficients are within 0.1 and 0.001 standard errors of the pooled fit."""
    study = hospitals.load(folder, indicators=True)
    pooled, standard_errors = study.pooled_fit()

    def error(coefficients: np.ndarray) -> float:
        return np.max(np.abs(coefficients - pooled) / standard_errors)

    task = study.task(steps=10, rate=1 / study.curvature(), seed=seed)
    return rounds_until(task, error, [0.1, 0.001], **options)


def on_quadratic(seed: int, **options: Any) -> float:
    """Rounds to a relative distance of 1e-6, on least squares with random data at each site."""
    random = np.random.default_rng(seed)
    scales = np.geomspace(1, random.uniform(3, 10), DIMENSIONS)
    tables = random.normal(size=(SITES, 2 * DIMENSIONS, DIMENSIONS)) * scales
    hessians = tables.transpose(0, 2, 1) @ tables
    slopes = (hessians @ random.normal(size=(SITES, DIMENSIONS, 1)))[..., 0]
    optimum = np.linalg.solve(hessians.sum(0), slopes.sum(0))
    model = torch.nn.Module()
    x = model.x = torch.nn.Parameter(torch.zeros(DIMENSIONS, dtype=torch.float64))

    def losses(site: int) -> Iterator[torch.Tensor]:
        hessian, slope = torch.tensor(hessians[site]), torch.tensor(slopes[site])
        return (x @ (hessian @ x / 2 - slope) for _ in range(STEPS))

    def error(point: np.ndarray) -> float:
        return np.linalg.norm(point - optimum) / np.linalg.norm(optimum)

    optimizer = partial(torch.optim.SGD, lr=1 / np.linalg.eigvalsh(hessians).max())
    task = Task(model=model, sizes=[1] * SITES, losses=losses, optimizer=optimizer, seed=seed)
    return rounds_until(task, error, [1e-6], **options)[0]


def report(name: str, folder: Path | None, quadratics: int, **options: Any) -> None:
    """Print the rounds with all sites in each, and with two of them."""
    for cohort, fraction, seeds in ("all sites", 1.0, [0]), ("two sites", 0.4, [0, 1, 2]):
        given = {"fraction_train": fraction, "min_train_nodes": 2, **options}
        if folder:
            rounds = [on_hospitals(folder, seed, **given) for seed in seeds]
            print(f"{name}, {cohort}, hospitals: median {np.median(rounds, 0)} of {rounds}")
        counts = [on_quadratic(seed, **given) for seed in range(quadratics)]
        print(f"{name}, {cohort}, quadratics: median {np.median(counts)} of {counts}", flush=True)
