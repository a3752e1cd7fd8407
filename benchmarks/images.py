"""Image classification over the in-process Grid, under our strategy or Flower's FedAvg."""

import argparse
import contextlib
import logging
import random
from dataclasses import dataclass
from typing import Any

import torch

from tests.fedavg import fedavg
from tests.federation import train
from tests.problems import Problem

DEBIAN = "/usr/share/datasets/fashion-mnist"


def parser(description):
    logging.getLogger("flwr").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--data", default=DEBIAN, help="a folder of IDX files")
    arguments.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    return arguments


@dataclass
class Batches:
    """A DataLoader would cost more than the step of a small model."""

    images: torch.Tensor
    labels: torch.Tensor
    dataset: torch.Tensor  # the site's rows
    size: int
    replacement: bool

    def __iter__(self):
        count = len(self.dataset)
        order = torch.randint(count, (count,)) if self.replacement else torch.randperm(count)
        batches = self.dataset[order].split(self.size)
        whole = (rows for rows in batches if len(rows) == self.size or not self.replacement)
        return ((self.images[rows], self.labels[rows]) for rows in whole)


@dataclass(kw_only=True)
class Images(Problem):
    network: Any
    training: tuple
    test: tuple
    shares: list
    batch_size: int
    replacement: bool = False
    adam: bool = False
    run_seed: int = 0

    loss = staticmethod(torch.nn.functional.cross_entropy)

    def __post_init__(self):
        torch.manual_seed(self.run_seed)
        self.sites, self._model = len(self.shares), self.network()
        self._initial = super().initial()

    def initial(self):
        return self._initial

    def model(self):
        return self._model  # every message loads its own weights into it

    def optimizer(self, model):
        if self.adam:
            return torch.optim.Adam(model.parameters(), self.rate)
        return super().optimizer(model)

    def loader(self, site):
        rows = torch.as_tensor(self.shares[site])
        return Batches(*self.training, rows, self.batch_size, self.replacement)

    def seed(self, site, number):
        super().seed(f"{self.run_seed}/{site}", number)

    def accuracy(self, arrays):
        self._model.load_state_dict({name: torch.tensor(each) for name, each in arrays.items()})
        with torch.no_grad():
            batches = zip(*(each.split(500) for each in self.test), strict=True)
            hits = sum((self._model(x).argmax(1) == y).sum().item() for x, y in batches)
        return hits / len(self.test[1])

    def curve(self, rounds, fraction, scaffold=None, every=1, stop=lambda curve: False):
        """Test accuracy after every few rounds. `scaffold` holds its arguments; None is FedAvg."""
        curve = []

        def check(number, arrays):
            if number and number % every == 0:
                curve.append(self.accuracy(arrays))
                if stop(curve):
                    raise EnoughError

        def after_fedavg(number, record):
            check(number, {name: array.numpy() for name, array in record.items()})

        def after_scaffold(run, number):
            check(number, run.models.pop(number))

        with contextlib.suppress(EnoughError):
            if scaffold is None:
                random.seed(self.run_seed)
                fedavg(self, rounds, fraction, after_fedavg)
            else:
                options = {"fraction": fraction, "seed": self.run_seed, **scaffold}
                federation = self.federation("message", anchors="off")
                train("message", federation, self.initial(), rounds, after_scaffold, **options)
        return curve


class EnoughError(Exception):
    """Ends a run early."""
