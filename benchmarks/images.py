"""Image classification as a task, and its test accuracy."""

import argparse
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord

from .sites import Task, quiet

DEBIAN = "/usr/share/datasets/fashion-mnist"
Data = tuple[torch.Tensor, torch.Tensor]


def parser(description: str | None) -> argparse.ArgumentParser:
    quiet()
    # For convolutions this small, torch's plain kernels take a third less time.
    torch.backends.mkldnn.enabled = False
    torch.backends.nnpack.set_flags(False)
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--data", default=DEBIAN, help="a folder of IDX files")
    return arguments


def halved(split: Data) -> Data:
    """The images at half their width and height."""
    return torch.nn.functional.avg_pool2d(split[0], 2), split[1]


def neighbours(labels: np.ndarray) -> list[np.ndarray]:
    """The rows of ten sites. Site i holds half of label i and half of label i + 1."""
    halves = np.argsort(labels, kind="stable").reshape(20, -1)
    return list(np.roll(halves, -1, axis=0).reshape(10, -1))


def classification(
    network: Callable[[], torch.nn.Module],
    training: Data,
    shares: list[np.ndarray],
    optimizer: Callable[[Iterable[torch.nn.Parameter]], torch.optim.Optimizer],
    *,
    steps: int,
    batch_size: int,
    replacement: bool,
    seed: int,
) -> Task:
    torch.manual_seed(seed)
    model, (images, labels) = network(), training

    def epoch(rows: torch.Tensor) -> Iterable[torch.Tensor]:
        """A DataLoader would cost more than the step of a small model."""
        if replacement:
            return rows[torch.randint(len(rows), (steps, batch_size))]
        return rows[torch.randperm(len(rows))].split(batch_size)

    def losses(site: int) -> Iterator[torch.Tensor]:
        batches = chain.from_iterable(map(epoch, repeat(torch.as_tensor(shares[site]))))
        for rows in islice(batches, steps):
            yield torch.nn.functional.cross_entropy(model(images[rows]), labels[rows])

    sizes = list(map(len, shares))
    return Task(model=model, sizes=sizes, losses=losses, optimizer=optimizer, seed=seed)


@torch.no_grad()
def accuracy(model: Any, arrays: ArrayRecord | None, test: Data) -> float:
    if arrays:
        model.load_state_dict(arrays.to_torch_state_dict())
    guesses = torch.cat([model.eval()(batch).argmax(1) for batch in test[0].split(500)])
    return float((guesses == test[1]).double().mean())
