"""Logistic regression at the four hospitals of the UCI Heart Disease data.

The data is from Janosi, Steinbrunn, Pfisterer and Detrano.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.special import expit
from torch.nn.functional import binary_cross_entropy_with_logits

from .sites import Task

NAMES = "cleveland", "hungarian", "switzerland", "va"
FEATURES = 10  # most hospitals did not record the next three
CATEGORIES = 2, 6  # the columns of the kind of chest pain, and of the ECG's result


@dataclass(frozen=True)
class Study:
    features: np.ndarray  # standardised, and then a column of ones
    labels: np.ndarray
    hospitals: np.ndarray  # each row's site

    def task(self, steps: int, rate: float, decay: float = 0.0, seed: int = 0) -> Task:
        """Each hospital takes its steps on all of its rows, from coefficients of 0."""
        model = torch.nn.Linear(self.features.shape[1], 1, bias=False, dtype=torch.float64)
        torch.nn.init.zeros_(model.weight)

        def losses(site: int) -> Iterator[torch.Tensor]:
            rows = self.hospitals == site
            features, labels = torch.tensor(self.features[rows]), torch.tensor(self.labels[rows])
            for _ in range(steps):
                yield binary_cross_entropy_with_logits(model(features)[:, 0], labels)

        optimizer = partial(torch.optim.SGD, lr=rate, weight_decay=decay)
        sizes = np.bincount(self.hospitals).tolist()
        return Task(model=model, sizes=sizes, losses=losses, optimizer=optimizer, seed=seed)

    def pooled_fit(self, decay: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients on all rows together, by Newton's method, and their standard errors."""
        rows, columns = self.features.shape
        coefficients, penalty = np.zeros(columns), rows * decay * np.eye(columns)
        for _ in range(20):
            risks = expit(self.features @ coefficients)
            hessian = self.features.T * (risks * (1 - risks)) @ self.features + penalty
            gradient = self.features.T @ (risks - self.labels) + penalty @ coefficients
            coefficients -= np.linalg.solve(hessian, gradient)
        return coefficients, np.sqrt(np.diag(np.linalg.inv(hessian)))

    def curvature(self) -> float:
        """A bound on the curvature of any hospital's loss. Its inverse is a safe learning rate."""
        tables = [self.features[self.hospitals == site] for site in range(len(NAMES))]
        return max(np.linalg.norm(table, 2) ** 2 / (4 * len(table)) for table in tables)


def load(folder: Path, *, indicators: bool) -> Study:
    """The complete records. With `indicators`, each category but the first gets its own column."""
    tables = [np.genfromtxt(folder / f"processed.{name}.data", delimiter=",") for name in NAMES]
    tables = [table[~np.isnan(table[:, :FEATURES]).any(1)] for table in tables]
    records, columns = np.concatenate(tables), []
    for index, column in enumerate(records[:, :FEATURES].T):
        if indicators and index in CATEGORIES:
            columns += [column == category for category in np.unique(column)[1:]]
        else:
            columns.append(column)
    standardised = [(column - column.mean()) / column.std() for column in columns]
    return Study(
        features=np.column_stack([*standardised, np.ones(len(records))]),
        labels=(records[:, -1] > 0).astype(float),
        hospitals=np.repeat(range(len(NAMES)), [len(table) for table in tables]),
    )
