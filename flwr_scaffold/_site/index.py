"""Finding the arrays whose values a parameter holds, in any library."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._core.algorithm import Arrays, NDArray, as_held, sample
from .._core.storage import fingerprint
from .noise import SAMPLES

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
        self._shelves: dict[tuple[tuple[int, ...], str], _Shelf] = {}

    def equal_to(self, values: NDArray, dtype: str) -> Equals | None:
        """The arrays that a parameter of this dtype holds, if it has these values."""
        shelf = self._shelf(values.shape, dtype)
        return shelf.by_fingerprint.get(fingerprint(values)) if shelf else None

    def close_to(self, values: NDArray, dtype: str) -> Equals | None:
        """As `equal_to`, but the parameter may be off by rounding or by one step of decay.

        SAM leaves the first where it undoes its perturbation, and a schedule-free wrapper the
        second.
        """
        shelf = self._shelf(values.shape, dtype)
        return (self.equal_to(values, dtype) or shelf.nearest(values)) if shelf else None

    def sampled_as(self, values: NDArray, shape: tuple[int, ...], dtype: str) -> list[str]:
        """As `equal_to`, where only the parameter's `sampled` weights are known."""
        shelf = self._shelf(shape, dtype)
        return shelf.by_sample.get(_key(values), []) if shelf else []

    def _shelf(self, shape: tuple[int, ...], dtype: str) -> "_Shelf | None":
        if (shape, dtype) not in self._shelves and self._by_shape[shape]:
            self._shelves[shape, dtype] = _Shelf(self._by_shape[shape], dtype)
        return self._shelves.get((shape, dtype))


class _Shelf:
    """The arrays of one shape, as a parameter of one dtype would hold them."""

    def __init__(self, arrays: Arrays, dtype: str) -> None:
        self._arrays, self._dtype = arrays, dtype

    @cached_property
    def by_fingerprint(self) -> dict[str, Equals]:
        found: dict[str, Equals] = {}
        for name, array in self._arrays.items():
            found.setdefault(fingerprint(as_held(array, self._dtype)), Equals({})).names[name] = (
                None
            )
        return found

    @cached_property
    def by_sample(self) -> dict[bytes, list[str]]:
        found = defaultdict(list)
        for name, array in self._arrays.items():
            found[_key(as_held(sample(array, SAMPLES), self._dtype))].append(name)
        return found

    def nearest(self, values: NDArray) -> Equals | None:
        """The arrays that the values are close to, if any are."""
        best = list(self.by_fingerprint.values())[
            int(_misfits(self._samples, sample(values)).argmin())
        ]
        array = self._arrays[best.first].reshape(1, -1)
        # A perturbation may be of size 1, however small the weights. 16 bits cannot allow that.
        size = max(np.abs(array).max(), 0.0 if self._dtype.endswith("16") else 1.0)
        rounding = 2 * size * (2.0**-7 if self._dtype == "bfloat16" else np.finfo(self._dtype).eps)
        return best if _misfits(array, values.reshape(-1))[0] <= rounding else None

    @cached_property
    def _samples(self) -> NDArray:
        return np.stack([sample(self._arrays[each.first]) for each in self.by_fingerprint.values()])


def _key(values: NDArray) -> bytes:
    return (values.astype(np.float32) + 0).tobytes()  # the sum turns −0 into 0


def _misfits(rows: NDArray, values: NDArray) -> NDArray:
    """For each row, its largest distance from the values, after the decay that fits best."""
    rows, most = rows.astype(float), _MOST_DECAY if values.size > 1 else _MOST_DECAY_OF_A_SCALAR
    with np.errstate(invalid="ignore", over="ignore"):
        sizes = np.square(rows).sum(1)
        scales = (rows @ values / np.where(sizes, sizes, 1)).clip(1 - most, 1)
        misfits: NDArray = np.abs(scales[:, None] * rows - values).max(1)
    return np.nan_to_num(misfits, nan=np.inf)
