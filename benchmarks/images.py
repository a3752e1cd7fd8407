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
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--data", default=DEBIAN, help="a folder of IDX files")
    return arguments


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
