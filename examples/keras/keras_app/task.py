"""A small network, and scikit-learn's 8×8 digits sorted by label over the sites."""

from functools import cache

import keras
import numpy as np
from sklearn.datasets import load_digits

from flwr_scaffold.keras import corrected

Data = tuple[np.ndarray, np.ndarray]


@cache
def load_model(rate: float) -> keras.Model:
    """One model serves every round, so that its step is compiled once."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(32, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((64,)), *layers])
    optimizer = keras.optimizers.SGD(rate)
    model.compile(corrected(optimizer), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


@cache
def load_site(site: int, sites: int) -> tuple[Data, Data]:
    """The site's training images, and the fifth that it keeps for testing."""
    images, labels = load_digits(return_X_y=True)
    rows = np.array_split(np.argsort(labels, kind="stable"), sites)[site]
    training, test = np.delete(rows, np.s_[::5]), rows[::5]
    return (images[training] / 16, labels[training]), (images[test] / 16, labels[test])
