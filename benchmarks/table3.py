"""The protocol of the paper's Table 3: rounds until logistic regression reaches an accuracy."""

import argparse
import contextlib
import math
import random
import statistics
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import FedAvg
from torch import nn

from examples.fashion.fashion import data
from flwr_scaffold.testing import InProcessGrid

from .images import accuracy, classification, parser

SITES, FRACTION, BATCHES = 100, 0.2, 5
METHODS = {"fedavg": None, "zeros": {"init": "zeros"}, "gradient": {"init": "gradient"}}


def deal(labels, similarity, seed):
    """A share of the data at random, and the rest sorted by label."""
    order = np.random.default_rng(seed).permutation(len(labels))
    mixed, rest = np.split(order, [int(similarity * len(labels))])
    rest = rest[np.argsort(labels[rest], kind="stable")]
    parts = np.array_split(mixed, SITES), np.array_split(rest, SITES)
    return [np.concatenate(pair) for pair in zip(*parts, strict=True)]


class ReachedError(Exception):
    """Ends a run, which Flower's FedAvg has no other way to do."""


def rounds_needed(
    given: argparse.Namespace,
    similarity: int,
    epochs: int,
    options: Any,
    rate: float,
    seed: int,
    limit: int,
) -> float:
    """No epochs stands for SGD: one step on all of a site's data."""
    training, test = data.load(given.data, "train"), data.load(given.data, "test")
    shares = deal(training[1].numpy(), similarity / 100, seed)
    pixels, classes = training[0][0].numel(), int(training[1].max()) + 1
    task = classification(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(pixels, classes)),
        training,
        shares,
        partial(torch.optim.SGD, lr=rate),
        steps=BATCHES * epochs or 1,
        batch_size=math.ceil(len(shares[0]) / (BATCHES if epochs else 1)),
        replacement=False,
        seed=seed,
    )
    reached = math.inf

    def check(number: int, arrays: ArrayRecord) -> None:
        nonlocal reached
        if number and accuracy(task.model, arrays, test) >= given.target:
            reached = number
            raise ReachedError

    with contextlib.suppress(ReachedError):
        if options:
            task.run(max(limit, 1), check, fraction_train=FRACTION, **options)
        else:
            random.seed(seed)
            grid, initial = InProcessGrid(task.app(), SITES), ArrayRecord(task.model.state_dict())
            FedAvg(FRACTION, 0.0).start(grid, initial, max(limit, 1), evaluate_fn=check)
    return reached


def at_best_step(given, *cell):
    """The least median over the seeds, and its step. Runs that cannot change it are cut short."""
    best, chosen = given.limit + 1, None
    for rate in given.rates:
        rounds = []
        for seed in given.seeds:
            hopeless = 2 * rounds.count(math.inf) >= len(given.seeds)
            rounds += [math.inf if hopeless else rounds_needed(given, *cell, rate, seed, best - 1)]
        if (median := statistics.median_high(rounds)) < best:
            best, chosen = median, rate
    return f"{best} (η = {chosen})" if chosen else f"over {given.limit}"


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments.add_argument("--target", type=float, default=0.8)
    arguments.add_argument("--limit", type=int, default=400, help="the most rounds to try")
    arguments.add_argument("--rates", type=float, nargs="+", default=[0.3, 1.0, 0.1, 3.0])
    arguments.add_argument("--similarities", type=int, nargs="+", default=[0, 10, 100])
    arguments.add_argument("--epochs", type=int, nargs="+", default=[5, 1, 0], help="0 is SGD")
    arguments.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    given = arguments.parse_args()
    for epochs, similarity, name in product(given.epochs, given.similarities, given.methods):
        if epochs or name == "fedavg":
            result = at_best_step(given, similarity, epochs, METHODS[name])
            print(f"{similarity}%, {epochs} epochs, {name}: {result}", flush=True)


if __name__ == "__main__":
    main()
