"""Logistic regression on scikit-learn's 8×8 digits, sorted by label over sites of unequal size."""

from functools import cache

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

TRAINING_IMAGES = 1437


def make_model() -> torch.nn.Module:
    return torch.nn.Linear(64, 10)


@cache
def load(site: int | None = None, sites: int = 1) -> TensorDataset:
    """A site's records or, without a site, the server's test set, which counts as public."""
    images, labels = load_digits(return_X_y=True)
    rows, test = np.split(np.random.default_rng(0).permutation(len(labels)), [TRAINING_IMAGES])
    sizes = np.linspace(1, 1.5, sites)
    ends = (len(rows) * sizes.cumsum() / sizes.sum()).astype(int)
    shares = np.split(rows[np.argsort(labels[rows], kind="stable")], ends[:-1])
    rows = test if site is None else shares[site]
    return TensorDataset(torch.tensor(images[rows] / 16 - 0.3).float(), torch.tensor(labels[rows]))
