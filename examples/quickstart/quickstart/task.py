"""A small network on scikit-learn's 8×8 digits. Nothing here knows of SCAFFOLD."""

from functools import cache

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRAINING_IMAGES = 1437  # of 1,797


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


@cache
def load_data() -> tuple[TensorDataset, TensorDataset]:
    """The training set and the test set."""
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16).float(), torch.tensor(digits)
    training, test = np.split(np.random.default_rng(0).permutation(len(labels)), [TRAINING_IMAGES])
    return (
        TensorDataset(images[training], labels[training]),
        TensorDataset(images[test], labels[test]),
    )


def load_site(site: int, sites: int) -> TensorDataset:
    """A site's slice of the training set, sorted by label. Of 20 sites, most see a single digit."""
    images, labels = load_data()[0].tensors
    rows = labels.argsort(stable=True).tensor_split(sites)[site]
    return TensorDataset(images[rows], labels[rows])


def fit(model: nn.Module, data: TensorDataset, epochs: int, learning_rate: float) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=learning_rate)
    for _ in range(epochs):
        for images, labels in DataLoader(data, batch_size=16, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()


@torch.no_grad()
def accuracy(model: nn.Module) -> float:
    """The share of the test images that the model gets right."""
    images, labels = load_data()[1].tensors
    return (model(images).argmax(1) == labels).float().mean().item()
