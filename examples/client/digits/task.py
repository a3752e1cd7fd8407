"""Logistic regression on scikit-learn's 8×8 digits, dealt to the sites by label."""

from functools import cache

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

TRAINING_IMAGES = 1437  # of 1,797


def make_model(seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    return torch.nn.Linear(64, 10)


@cache
def load_data(seed: int) -> list[TensorDataset]:
    """The training set and the test set."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(labels))
    return [
        TensorDataset(torch.tensor(images[rows] / 16).float(), torch.tensor(labels[rows]))
        for rows in np.split(order, [TRAINING_IMAGES])
    ]


def load_site(site: int, sites: int, skew: float, seed: int) -> DataLoader:
    images, labels = load_data(seed)[0].tensors
    cut = int(skew * len(labels))
    by_label, at_random = labels[:cut].argsort(stable=True), torch.arange(cut, len(labels))
    rows = torch.cat([part.tensor_split(sites)[site] for part in (by_label, at_random)])
    data = TensorDataset(images[rows], labels[rows])
    return DataLoader(data, 16, shuffle=True, generator=torch.Generator().manual_seed(seed + site))


def get_weights(model: torch.nn.Module) -> list[np.ndarray]:
    return [tensor.numpy() for tensor in model.state_dict().values()]


def set_weights(model: torch.nn.Module, weights: list[np.ndarray]) -> None:
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, weights), strict=True)))
