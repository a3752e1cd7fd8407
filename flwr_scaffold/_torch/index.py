"""Finding the arrays whose values a parameter holds."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from .._core.algorithm import Arrays, NDArray, sample
from .._core.storage import fingerprint
from .tensors import as_held, to_array

_MOST_DECAY = 0.1  # the share of its weights that a wrapper's decay may take before a first step
_MOST_DECAY_OF_A_SCALAR = 0.02  # for any two numbers are multiples of each other


@dataclass(frozen=True, eq=False)
class Equals:
    """The names of arrays that have the same values, in the server's order."""

    names: dict[str, None]

    @property
    def first(self) -> str:
        return next(iter(self.names))


class Index:
    """Arrays by their values. Equal ones share one `Equals`, which is quick to hash."""

    def __init__(self, arrays: Arrays) -> None:
        self._by_shape: dict[tuple[int, ...], Arrays] = defaultdict(dict)
        for name, array in arrays.items():
            if array.dtype.kind == "f":
                self._by_shape[array.shape][name] = array
        self._shelves: dict[tuple[tuple[int, ...], torch.dtype], _Shelf] = {}

    def equal_to(self, parameter: torch.Tensor) -> Equals | None:
        if not (shelf := self._shelf(parameter)):
            return None
        return shelf.by_fingerprint.get(fingerprint(to_array(parameter)))

    def close_to(self, parameter: torch.Tensor) -> Equals | None:
        """As `equal_to`, but the parameter may be off by rounding or by one step of decay.

        SAM leaves the first where it undoes its perturbation, and a schedule-free wrapper the
        second.
        """
        if not (shelf := self._shelf(parameter)):
            return None
        return self.equal_to(parameter) or shelf.nearest(to_array(parameter))

    def _shelf(self, parameter: torch.Tensor) -> "_Shelf | None":
        shape, dtype = key = tuple(parameter.shape), parameter.dtype
        if key not in self._shelves and self._by_shape[shape]:
            self._shelves[key] = _Shelf(self._by_shape[shape], dtype)
        return self._shelves.get(key)


class _Shelf:
    """The arrays of one shape, as a parameter of one dtype would hold them."""

    def __init__(self, arrays: Arrays, dtype: torch.dtype) -> None:
        self._arrays, self._dtype = arrays, dtype
        self.by_fingerprint: dict[str, Equals] = {}
        for name, array in arrays.items():
            key = fingerprint(as_held(array, dtype))
            self.by_fingerprint.setdefault(key, Equals({})).names[name] = None
        self._all = list(self.by_fingerprint.values())

    def nearest(self, values: NDArray) -> Equals | None:
        """The arrays that the values are close to, if any are."""
        best = self._all[int(_misfits(self._samples, sample(values)).argmin())]
        array = self._arrays[best.first].reshape(1, -1)
        # A perturbation may be of size 1, however small the weights. 16 bits cannot allow that.
        size = max(np.abs(array).max(), 1.0 if self._dtype.itemsize > 2 else 0.0)
        rounding = 2 * torch.finfo(self._dtype).eps * size
        return best if _misfits(array, values.reshape(-1))[0] <= rounding else None

    @cached_property
    def _samples(self) -> NDArray:
        return np.stack([sample(self._arrays[each.first]) for each in self._all])


def _misfits(rows: NDArray, values: NDArray) -> NDArray:
    """For each row, its largest distance from the values, after the decay that fits best."""
    rows, most = rows.astype(float), _MOST_DECAY if values.size > 1 else _MOST_DECAY_OF_A_SCALAR
    with np.errstate(invalid="ignore", over="ignore"):
        sizes = np.square(rows).sum(1)
        scales = (rows @ values / np.where(sizes, sizes, 1)).clip(1 - most, 1)
        misfits: NDArray = np.abs(scales[:, None] * rows - values).max(1)
    return np.nan_to_num(misfits, nan=np.inf)
