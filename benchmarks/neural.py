"""Neural networks under label skew: FedAvg, plain SCAFFOLD and SCAFFOLD with the guard."""

import statistics
from pathlib import Path

import numpy as np
from torch import nn

from examples.fashion.fashion import data

from .images import Images, parser

METHODS = {"fedavg": None, "scaffold": {"init": "zeros"}, "guard": {"init": "zeros", "guard": True}}


def small():
    return nn.Sequential(nn.Conv2d(1, 8, 3, 2), nn.ReLU(), nn.Flatten(), *dense(288, 64, 32, 10))


def lenet():
    convolutions = [nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)]
    convolutions += [nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*convolutions, nn.Flatten(), *dense(256, 120, 84, 10))


def dense(*sizes):
    layers = [[nn.Linear(*sizes[i : i + 2]), nn.ReLU()] for i in range(len(sizes) - 1)]
    return [layer for pair in layers for layer in pair][:-1]


def neighbours(labels):
    """Site i holds half of label i and half of label i + 1."""
    halves = np.argsort(labels, kind="stable").reshape(20, -1)
    return list(np.roll(halves, -1, axis=0).reshape(10, -1))


def case(name, folder, seed, rate):
    """The problem, its rounds, and the fraction of sites in each."""
    training, test = data.load(folder, "train"), data.load(folder, "test")
    labels = training[1].numpy()
    if name == "lenet":
        setup = {"network": lenet, "batch_size": 64, "steps": 94, "sgd": {"momentum": 0.9}}
        shares, rate, rounds, fraction = neighbours(labels), rate or 0.01, 50, 1.0
    else:
        training, test = ((nn.AvgPool2d(2)(x), y) for x, y in (training, test))
        setup = {"network": small, "batch_size": 32, "replacement": True, "adam": name == "adam"}
        setup["steps"], rounds, fraction = (20, 216, 0.1) if name == "device" else (100, 36, 1.0)
        shares = data.shards(labels, 100, seed) if name == "device" else neighbours(labels)
        rate = rate or (2e-3 if name == "adam" else 0.2)
    problem = Images(training=training, test=test, shares=shares, rate=rate, run_seed=seed, **setup)
    return problem, rounds, fraction


def collapsed(curve):
    """Five checks in a row of a network that gives every image the same answer."""
    return len(curve) > 5 and curve[-5:] == [0.1] * 5 and max(curve) > 0.15


def main():
    arguments = parser(__doc__)
    arguments.add_argument("case", choices=["silo", "device", "lenet", "adam"])
    arguments.add_argument("--rate", type=float, help="the local step size")
    arguments.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    arguments.add_argument("--keep", type=Path, help="a folder for the runs' state folders")
    given = arguments.parse_args()
    for seed in given.seeds:
        for method in given.methods:
            problem, rounds, fraction = case(given.case, given.data, seed, given.rate)
            name, options = f"{given.case}-{problem.rate}-{method}-{seed}", METHODS[method]
            if options and given.keep:
                options = {**options, "state_dir": given.keep / name}
            every = max(rounds // 36, 1)
            curve = problem.curve(rounds, fraction, options, every, collapsed)
            curve += curve[-1:] * (rounds // every - len(curve))
            half = statistics.mean(curve[: len(curve) // 2][-3:])
            late = statistics.mean(curve[-5:])
            print(f"{name}: {half:.1%} at half the rounds, {late:.1%} at the end", flush=True)


if __name__ == "__main__":
    main()
