"""Neural networks under label skew. Each run adds a line to a file that `curves` summarises."""

import json
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord
from torch import nn

from examples.fashion.fashion import data

from .images import accuracy, classification, parser
from .sites import traffic

RECIPE = {"server_momentum": "auto", "average": True}
METHODS: dict[str, dict[str, Any]] = {
    "fedavg": {"controls": False},
    "fedavg-recipe": {"controls": False, **RECIPE},
    "default": {},
    "recipe": RECIPE,
    "fixed-momentum": {**RECIPE, "server_momentum": 0.7},
    "recipe-4-bits": {**RECIPE, "bits": 4},
    "unguarded": {"guard": False},
}
CHECKS = 18
RESULTS = Path("results/neural.jsonl")


def dense(*sizes: int) -> list[nn.Module]:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return layers[:-1]


def small() -> nn.Module:
    return nn.Sequential(nn.Conv2d(1, 8, 3, 2), nn.ReLU(), nn.Flatten(), *dense(288, 64, 32, 10))


def normalised() -> nn.Module:
    layers = list(small().children())
    return nn.Sequential(
        layers[0], nn.BatchNorm2d(8), *layers[1:4], nn.BatchNorm1d(64), *layers[4:]
    )


def lenet() -> nn.Module:
    first, second = (
        [nn.Conv2d(*sizes, 5), nn.ReLU(), nn.MaxPool2d(2)] for sizes in ((1, 6), (6, 16))
    )
    return nn.Sequential(*first, *second, nn.Flatten(), *dense(256, 120, 84, 10))


@dataclass(frozen=True)
class Case:
    network: Any
    sites: int  # ten of them train in each round
    steps: int
    rounds: int
    optimizer: Any = torch.optim.SGD
    alike: bool = False  # the images are dealt at random


CASES = {
    "device": Case(small, sites=100, steps=20, rounds=216),
    "silo": Case(small, sites=10, steps=100, rounds=36),
    "adam": Case(small, sites=10, steps=100, rounds=36, optimizer=torch.optim.Adam),
    "batchnorm": Case(normalised, sites=60, steps=20, rounds=54),
    "alike": Case(small, sites=10, steps=100, rounds=18, alike=True),
    "lenet": Case(lenet, 10, 94, 50, partial(torch.optim.SGD, momentum=0.9)),
}


def neighbours(labels: np.ndarray) -> list[np.ndarray]:
    """Site i holds half of label i and half of label i + 1."""
    halves = np.argsort(labels, kind="stable").reshape(20, -1)
    return list(np.roll(halves, -1, axis=0).reshape(10, -1))


def deal(case: Case, labels: np.ndarray, seed: int) -> list[np.ndarray]:
    """Each site's rows."""
    if case.alike:
        return np.array_split(np.random.default_rng(seed).permutation(len(labels)), case.sites)
    return neighbours(labels) if case.sites == 10 else data.shards(labels, case.sites, seed)


def run(
    name: str, method: str, rate: float, seed: int, folder: str, rounds: int | None
) -> dict[str, Any]:
    case, training, test = CASES[name], data.load(folder, "train"), data.load(folder, "test")
    labels, full_size = training[1].numpy(), name == "lenet"
    if not full_size:
        training, test = ((nn.AvgPool2d(2)(images), y) for images, y in (training, test))
    task = classification(
        case.network,
        training,
        deal(case, labels, seed),
        partial(case.optimizer, lr=rate),
        steps=case.steps,
        batch_size=64 if full_size else 32,
        replacement=not full_size,
        seed=seed,
    )
    rounds, curve = rounds or case.rounds, {}

    def check(number: int, arrays: ArrayRecord) -> None:
        if number and number % max(rounds // CHECKS, 1) == 0:
            curve[number] = accuracy(task.model, arrays, test)

    result = task.run(rounds, check, fraction_train=10 / case.sites, **METHODS[method])
    sent = list(accumulate(traffic(result)))
    line = {"case": name, "method": method, "rate": rate, "seed": seed, "rounds": list(curve)}
    line |= {"accuracy": list(curve.values()), "bytes": [sent[number - 1] for number in curve]}
    if name == "batchnorm":  # statistics of the pooled data, which no server has
        task.model.load_state_dict(result.arrays.to_torch_state_dict())
        torch.optim.swa_utils.update_bn(training[0].split(1000), task.model)
        line["recalibrated"] = accuracy(task.model, None, test)
    return line


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("case", choices=CASES)
    arguments.add_argument("--methods", nargs="+", choices=METHODS, required=True)
    arguments.add_argument("--rates", nargs="+", type=float, required=True, help="local steps")
    arguments.add_argument(
        "--seeds", nargs="+", type=int, default=[1, 2, 3], help="0 is for tuning"
    )
    arguments.add_argument("--rounds", type=int, help="fewer than the case's own")
    arguments.add_argument("--results", type=Path, default=RESULTS)
    given = arguments.parse_args()
    given.results.parent.mkdir(parents=True, exist_ok=True)
    for method, rate, seed in product(given.methods, given.rates, given.seeds):
        line = run(given.case, method, rate, seed, given.data, given.rounds)
        with given.results.open("a") as file:
            file.write(json.dumps(line) + "\n")
        half, late = line["accuracy"][len(line["rounds"]) // 2 - 1], np.mean(line["accuracy"][-3:])
        print(
            f"{given.case} {method} {rate} seed {seed}: {half:.1%} half-way, {late:.1%} at the end"
        )


if __name__ == "__main__":
    main()
