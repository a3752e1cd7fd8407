"""The batches of a local round, those of one exact pass, and how many examples they hold."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from itertools import islice
from typing import Any, cast

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from .._core.errors import ScaffoldError, logger

Loader = Iterable[Any]

_MOST_COUNTED = 10_000  # batches, since a loader with no length may be endless
_REMEDY = "Give ScaffoldClient num_examples."


def length(loader: Loader) -> int | None:
    """The number of batches in a loader, if it tells."""
    with suppress(TypeError):  # a DataLoader has the method even where its dataset has not
        return len(cast(Sized, loader))
    return None


def for_round(loader: Loader, epochs: int, steps: int | None, server_round: int) -> Iterator[Any]:
    """`steps` batches, going round the loader as often as that takes, or else `epochs` passes."""

    def passes() -> Iterator[Any]:
        done = 0
        while steps or done < epochs:
            empty = True
            for batch in loader:
                empty = False
                yield batch
            if empty and done:
                raise ScaffoldError("train_loader is used up after one pass. Give a DataLoader.")
            if empty:  # the site has nothing to train
                return
            done += 1

    if not steps:
        return passes()
    # A round that is shorter than an unshuffled pass starts where the one before would have ended.
    count = None if _shuffles(loader) else _count_batches(loader)
    first = (server_round - 1) * steps % count if count and steps < count else 0
    return islice(passes(), first, first + steps)


def sized(loader: Loader, *, exact: bool = True) -> Iterator[tuple[Any, int]]:
    """One pass, with each batch's size. Shuffling, replacement and drop_last are undone.

    Unless `exact`, a batch whose size cannot be told counts as 1.
    """
    if not isinstance(loader, DataLoader) or (indices := _indices(loader)) is None:
        return ((batch, _size_of(batch, exact)) for batch in loader)
    size = cast(BatchSampler, loader.batch_sampler).batch_size
    rows = [list(indices[start : start + size]) for start in range(0, len(indices), size)]
    if len(rows) > 1 and len(rows[-1]) == 1 < size:  # BatchNorm refuses a batch of one
        rows[-2:] = [rows[-2] + rows[-1]]
    once = DataLoader(
        loader.dataset,
        batch_sampler=rows,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        timeout=loader.timeout,
        generator=torch.Generator(),  # a DataLoader draws a seed even when it does not shuffle
    )
    return zip(once, map(len, rows), strict=True)


def count_examples(loader: Loader, steps: int | None) -> int:
    """The number of examples that a loader's sampler draws from, which may be few of a dataset."""
    if isinstance(loader, DataLoader) and (indices := _indices(loader)) is not None:
        return len(indices)
    if isinstance(loader, DataLoader) and isinstance(loader.batch_sampler, Sequence):
        return sum(map(len, loader.batch_sampler))
    examples, doubtful, may_be_endless = 0, False, steps and length(loader) is None
    for count, batch in enumerate(loader):
        if may_be_endless and count == _MOST_COUNTED:
            raise ScaffoldError(f"train_loader has not ended after {count:,} batches. {_REMEDY}")
        examples += _size_of(batch, exact=True)
        doubtful |= not _is_one_value_per_row(_tensors(batch)[-1])
    if doubtful:
        logger.warning(
            f"Counted {examples} examples, taking each batch's first dimension for them. If "
            f"batches are time-first, that is wrong. {_REMEDY}"
        )
    return examples


def _count_batches(loader: Loader) -> int | None:
    if (count := length(loader)) is not None or isinstance(loader, Iterator):
        return count
    count = sum(1 for _ in islice(loader, _MOST_COUNTED))
    return count if count < _MOST_COUNTED else None


def _size_of(batch: Any, exact: bool) -> int:
    tensors = _tensors(batch)
    sizes = [len(tensor) if tensor.ndim else 1 for tensor in tensors]
    if sizes and sizes[0] == sizes[-1]:  # the inputs and the targets agree
        return sizes[0]
    # Inputs that are time-first, with a target for each sequence.
    if tensors and _is_one_value_per_row(tensors[-1]) and sizes[-1] in tensors[0].shape[:2]:
        return sizes[-1]
    if exact:
        shapes = [list(tensor.shape) for tensor in tensors]
        raise ScaffoldError(f"Cannot tell how many examples a batch of {shapes} holds. {_REMEDY}")
    return 1


def _is_one_value_per_row(targets: torch.Tensor) -> bool:
    return targets.shape[1:].numel() == 1


def _tensors(batch: Any) -> list[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        return [batch]
    if isinstance(batch, str) or not isinstance(batch, Mapping | Sequence):
        return []
    parts = batch.values() if isinstance(batch, Mapping) else batch
    return [tensor for part in parts for tensor in _tensors(part)]


def _shuffles(loader: Loader) -> bool:
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    random = RandomSampler | SubsetRandomSampler | WeightedRandomSampler
    poisson = hasattr(loader, "sample_rate")  # Opacus's
    return poisson or isinstance(sampler or getattr(loader, "sampler", None), random)


def _indices(loader: DataLoader[Any]) -> Sequence[int] | None:
    if type(loader.batch_sampler) is not BatchSampler:
        return None
    sampler = loader.batch_sampler.sampler
    if isinstance(sampler, RandomSampler):
        return range(len(sampler.data_source))
    if isinstance(sampler, SubsetRandomSampler):
        return [int(index) for index in sampler.indices]
    return list(sampler) if isinstance(sampler, Sized) else None
