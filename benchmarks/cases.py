"""The federations of `neural`: a network, its data, and how the data is dealt to the sites."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import nn

from examples.fashion.fashion import data

from . import intents, networks
from .images import Data, classification, halved, neighbours
from .sites import Task

COHORT = 10  # the sites in a round
TEST_IMAGES = 2500  # all 10,000 would take as long as some of the runs
MOMENTUM = partial(torch.optim.SGD, momentum=0.9)
ADAM = partial(torch.optim.Adam, fused=True)
ADAMW = partial(torch.optim.AdamW, fused=True)
SGD_RATES = 0.003, 0.006, 0.0125, 0.025, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6
ADAM_RATES = 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3


@dataclass(frozen=True)
class Folders:
    images: str
    intents: Path | None


@dataclass(frozen=True)
class Case:
    network: Callable[[], nn.Module]
    split: Literal["two labels", "shards", "dirichlet", "alike", "domains"]
    rounds: int
    steps: int
    first_rate: float  # where the search for a learning rate starts
    rates: tuple[float, ...] = SGD_RATES
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.SGD
    sites: int = 10
    batch_size: int = 32
    inputs: Literal["small images", "images", "intents"] = "small images"
    freeze_after: int | None = None  # the last round in which BatchNorm takes statistics

    def at(self, rate: float) -> "Case":
        """The same case, with no search for a learning rate."""
        return replace(self, first_rate=rate, rates=(rate,))


SMALL_LENET = partial(networks.lenet, kernel=3, features=64)
LENET = partial(networks.lenet, kernel=5, features=256)
HEAD = Case(networks.head, "domains", 12, 30, 0.03, ADAM_RATES, ADAMW, inputs="intents")
BATCHNORM = Case(networks.with_batchnorm, "shards", 36, 20, 0.2, sites=60)

CASES = {
    "lenet": Case(SMALL_LENET, "two labels", 24, 25, 0.025, optimizer=MOMENTUM),
    "silo": Case(networks.small, "two labels", 24, 20, 0.2),
    "device": Case(networks.small, "shards", 48, 10, 0.2, sites=100),
    "adam": Case(networks.small, "two labels", 24, 15, 0.003, ADAM_RATES, ADAM),
    "resnet": Case(networks.resnet, "dirichlet", 12, 15, 0.05, optimizer=MOMENTUM, batch_size=16),
    "batchnorm": BATCHNORM,
    "head-1": HEAD,
    "head-2": replace(HEAD, network=partial(networks.head, 128), first_rate=0.01),
    "alike": Case(networks.small, "alike", 12, 20, 0.2),
    # Flower's PyTorch quickstart, at its own learning rate.
    "flower": Case(LENET, "alike", 4, 30, 0.1, (0.1,), MOMENTUM, inputs="images"),
}
# These are run only on request, each at one learning rate.
VARIANTS = {
    "frozen": replace(BATCHNORM, freeze_after=BATCHNORM.rounds // 4).at(0.4),
    "groupnorm": replace(BATCHNORM, network=networks.with_groupnorm).at(0.4),
    "head-1-usual": HEAD.at(0.003),
}


@cache
def load(inputs: str, folders: Folders) -> tuple[Data, Data]:
    """The training set and the test set."""
    if inputs == "intents":
        assert folders.intents, "`neural` leaves these cases out when it has no folder for them"
        return intents.load(folders.intents)
    training, test = data.load(folders.images, "train"), data.load(folders.images, "test")
    if inputs == "small images":
        training, test = halved(training), halved(test)
    test = test[0][:TEST_IMAGES], test[1][:TEST_IMAGES]
    # Pixels in [−1, 1], as Flower's quickstart has them.
    return (2 * training[0] - 1, training[1]), (2 * test[0] - 1, test[1])


def deal(case: Case, labels: np.ndarray, seed: int) -> list[np.ndarray]:
    """Each site's rows."""
    match case.split:
        case "two labels":
            return neighbours(labels)
        case "shards":
            return data.shards(labels, case.sites, seed)
        case "dirichlet":
            return data.dirichlet(labels, case.sites, seed, alpha=0.1)
        case "alike":
            return np.array_split(np.random.default_rng(seed).permutation(len(labels)), case.sites)
        case "domains":
            return intents.by_domain(labels)


def make_task(case: Case, rate: float, seed: int, folders: Folders) -> tuple[Task, Data]:
    """The task, and its test set."""
    training, test = load(case.inputs, folders)
    task = classification(
        case.network,
        training,
        deal(case, training[1].numpy(), seed),
        partial(case.optimizer, lr=rate),
        steps=case.steps,
        batch_size=case.batch_size,
        replacement=True,
        seed=seed,
    )
    return replace(task, freeze_after=case.freeze_after), test
