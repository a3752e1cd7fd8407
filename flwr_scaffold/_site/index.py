"""Finding the arrays whose values a parameter holds, in any library."""

from collections import defaultdict
from functools import cached_property

import numpy as np

from .._core.algorithm import Arrays, NDArray, as_held, sample
from .._core.storage import fingerprint
from .noise import SAMPLES

Names = tuple[str, ...]  # of arrays that have the same values, in the server's order

_MOST_DECAY = 0.1  # the share of its weights that a wrapper's decay may take before a first step
_MOST_DECAY_OF_A_SCALAR = 0.02  # less, since any two numbers are multiples of each other


class Index:
    """A model's arrays, by their values."""

    def __init__(self, arrays: Arrays) -> None:
        self._by_shape: dict[tuple[int, ...], Arrays] = defaultdict(dict)
        for name, array in arrays.items():
            if array.dtype.kind == "f":
                self._by_shape[array.shape][name] = array
        self._buckets: dict[tuple[tuple[int, ...], str], _Bucket] = {}

    def equal_to(self, values: NDArray, dtype: str) -> Names:
        """The arrays that a parameter of this dtype holds, if it has these values."""
        known = self._bucket(values.shape, dtype).by_fingerprint
        return known.get(fingerprint(values), ()) if known else ()

    def close_to(self, values: NDArray, dtype: str) -> Names:
        """As `equal_to`, but allow for rounding, as in SAM, and for one step of weight decay."""
        return self.equal_to(values, dtype) or self._bucket(values.shape, dtype).nearest(values)

    def sampled_as(self, values: NDArray, shape: tuple[int, ...], dtype: str) -> Names:
        """As `equal_to`, where only the parameter's `noise.sampled` weights are known."""
        return self._bucket(shape, dtype).by_sample.get(_key(values), ())

    def _bucket(self, shape: tuple[int, ...], dtype: str) -> "_Bucket":
        return self._buckets.setdefault((shape, dtype), _Bucket(self._by_shape[shape], dtype))


class _Bucket:
    """The arrays of one shape, as a parameter of one dtype would hold them."""

    def __init__(self, arrays: Arrays, dtype: str) -> None:
        self._arrays, self._dtype = arrays, dtype

    @cached_property
    def by_fingerprint(self) -> dict[str, Names]:
        found: dict[str, Names] = defaultdict(tuple)
        for name, array in self._arrays.items():
            found[fingerprint(as_held(array, self._dtype))] += (name,)
        return found

    @cached_property
    def by_sample(self) -> dict[bytes, Names]:
        found: dict[bytes, Names] = defaultdict(tuple)
        for name, array in self._arrays.items():
            found[_key(as_held(sample(array, SAMPLES), self._dtype))] += (name,)
        return found

    @cached_property
    def _samples(self) -> NDArray:
        return np.stack([sample(self._arrays[names[0]]) for names in self.by_fingerprint.values()])

    def nearest(self, values: NDArray) -> Names:
        """The arrays that the values are close to, if there are any."""
        if not (candidates := list(self.by_fingerprint.values())):
            return ()
        best = candidates[int(_distances(self._samples, sample(values)).argmin())]
        array = self._arrays[best[0]].reshape(1, -1)
        # SAM's perturbation may be of size 1, however small the weights. That would be too
        # coarse a tolerance in 16 bits.
        size = max(np.abs(array).max(), 0.0 if self._dtype.endswith("16") else 1.0)
        rounding = 2 * size * (2.0**-7 if self._dtype == "bfloat16" else np.finfo(self._dtype).eps)
        return best if _distances(array, values.reshape(-1))[0] <= rounding else ()


def _key(values: NDArray) -> bytes:
    return (values.astype(np.float32) + 0).tobytes()  # the sum turns −0 into 0


def _distances(rows: NDArray, values: NDArray) -> NDArray:
    """For each row, its largest distance from the values, after the decay that fits best."""
    rows, most = rows.astype(float), _MOST_DECAY if values.size > 1 else _MOST_DECAY_OF_A_SCALAR
    with np.errstate(invalid="ignore", over="ignore"):
        sizes = np.square(rows).sum(1)
        scales = (rows @ values / np.where(sizes, sizes, 1)).clip(1 - most, 1)
        distances: NDArray = np.abs(scales[:, None] * rows - values).max(1)
    return np.nan_to_num(distances, nan=np.inf)
