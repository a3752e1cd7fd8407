"""The protocol of the paper's Table 3: rounds until logistic regression reaches an accuracy."""

import math
import statistics
from itertools import product

import numpy as np
from torch import nn

from examples.fashion.fashion import data

from .images import Images, parser

SITES, FRACTION, BATCHES = 100, 0.2, 5
METHODS = {"fedavg": None, "zeros": {"init": "zeros"}, "gradient": {"init": "gradient"}}


def deal(labels, similarity, seed):
    """A share of the data at random, and the rest sorted by label."""
    order = np.random.default_rng(seed).permutation(len(labels))
    mixed, rest = np.split(order, [int(similarity * len(labels))])
    rest = rest[np.argsort(labels[rest], kind="stable")]
    parts = np.array_split(mixed, SITES), np.array_split(rest, SITES)
    return [np.concatenate(pair) for pair in zip(*parts, strict=True)]


def rounds_needed(given, similarity, epochs, options, rate, seed, limit):
    """No epochs stands for SGD: one step on all of a site's data."""
    training, test = data.load(given.data, "train"), data.load(given.data, "test")
    shares = deal(training[1].numpy(), similarity / 100, seed)
    pixels, classes = training[0][0].numel(), int(training[1].max()) + 1
    problem = Images(
        network=lambda: nn.Sequential(nn.Flatten(), nn.Linear(pixels, classes)),
        training=training,
        test=test,
        shares=shares,
        batch_size=math.ceil(len(shares[0]) / (BATCHES if epochs else 1)),
        steps=BATCHES * epochs or 1,
        rate=rate,
        run_seed=seed,
    )
    curve = problem.curve(
        max(limit, 1), FRACTION, options, stop=lambda curve: curve[-1] >= given.target
    )
    return len(curve) if curve[-1] >= given.target else math.inf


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
