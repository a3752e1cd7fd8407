"""The batches of a local round, and those of one exact pass over a site's data."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from typing import Any, cast

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SubsetRandomSampler

from .._core.errors import ScaffoldError

Loader = Iterable[Any]


def for_round(loader: Loader, epochs: int, steps: int | None) -> Iterator[Any]:
    """`steps` batches, going round the loader as often as that takes, or else `epochs` passes."""

    def passes() -> Iterator[Any]:
        done = 0
        while steps or done < epochs:
            empty = True
            for batch in loader:
                empty = False
                yield batch
            if empty:
                raise ScaffoldError("train_loader gave no batch. Check its data and drop_last.")
            done += 1

    return islice(passes(), steps)


def every_example_once(loader: Loader) -> Loader:
    """The loader without its shuffling, replacement or drop_last, where those can be undone."""
    if not isinstance(loader, DataLoader) or (indices := _indices(loader)) is None:
        return loader
    size = cast(BatchSampler, loader.batch_sampler).batch_size
    batches = [list(indices[start : start + size]) for start in range(0, len(indices), size)]
    if len(batches) > 1 and len(batches[-1]) == 1 < size:  # BatchNorm refuses a batch of one
        batches[-2:] = [batches[-2] + batches[-1]]
    return DataLoader(
        loader.dataset,
        batch_sampler=batches,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        generator=torch.Generator(),  # a DataLoader draws a seed even when it does not shuffle
    )


def count_examples(loader: Loader) -> int:
    """The sampler's examples, which may be few of a dataset that sites share."""
    if isinstance(loader, DataLoader) and (indices := _indices(loader)) is not None:
        return len(indices)
    return sum(map(size_of, loader))


def size_of(batch: Any) -> int:
    """The length of the batch's first tensor."""
    while not isinstance(batch, torch.Tensor):
        if isinstance(batch, str) or not isinstance(batch, Mapping | Sequence):
            raise ScaffoldError(f"A batch must start with a tensor, not a {type(batch).__name__}.")
        batch = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
    return len(batch) if batch.ndim else 1


def _indices(loader: DataLoader[Any]) -> Sequence[int] | None:
    if type(loader.batch_sampler) is not BatchSampler:
        return None
    sampler = loader.batch_sampler.sampler
    if isinstance(sampler, RandomSampler):
        return range(len(sampler.data_source))
    if isinstance(sampler, SubsetRandomSampler):
        return [int(index) for index in sampler.indices]
    return list(sampler) if isinstance(sampler, Sized) else None
