"""Logistic regression on scikit-learn's 8×8 digits, sorted by label over the sites."""

from functools import cache

import numpy as np
import torch
from sklearn.datasets import load_digits

TRAINING_IMAGES, STEPS, BATCH = 1437, 20, 16

Data = tuple[torch.Tensor, torch.Tensor]


def make_model() -> torch.nn.Module:
    return torch.nn.Linear(64, 10)


@cache
def load(seed: int, part: str, site: int = 0, sites: int = 1) -> Data:
    """A site's share of the "training" or of the "test" images."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(labels))
    rows = order[:TRAINING_IMAGES] if part == "training" else order[TRAINING_IMAGES:]
    rows = np.array_split(rows[np.argsort(labels[rows], kind="stable")], sites)[site]
    return torch.tensor(images[rows] / 16).float(), torch.tensor(labels[rows])


def train(model: torch.nn.Module, data: Data, rate: float, seed: int) -> None:
    (images, labels), random = data, torch.Generator().manual_seed(seed)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for rows in torch.randint(len(labels), (STEPS, BATCH), generator=random):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()


def accuracy(model: torch.nn.Module, data: Data) -> float:
    return float((model(data[0]).argmax(1) == data[1]).double().mean())
