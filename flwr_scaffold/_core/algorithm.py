"""SCAFFOLD's equations on named arrays.

    site i    y ← y − η(g_i(y) − c_i + c), K times from y = x;   c_i ← mean of the K gradients
    server    x ← x + η_g · mean of (y − x);                     c ← mean of all c_i

An *anchor* α_k is a point at which a site took a gradient the last time it trained, and a *draw*
γ_k is the stochastic gradient that it got there. The package cites the parts of one lemma:

    L1  c_i is the mean of the site's K draws.
    L2  c_i minus the mean of the true gradients at the anchors has expectation zero.
    L3  Its expected squared norm is at most σ²/K, where σ² bounds the variance of one draw.
    L4  A site that is not selected keeps its control, its anchors and its draws.
    L5  c is the weighted mean of all members' controls, whoever has taken part.

`_site.round` and `_server.rounds.plain` put the equations in order.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

NDArray = np.ndarray[Any, np.dtype[Any]]
Arrays = dict[str, NDArray]

BLOCK = 1 << 16  # values that are worked on at a time
_OLDEST = 10  # rounds for which a site keeps the control of an array that only other sites train


def control_dtype(array: NDArray) -> np.dtype[Any]:
    """The dtype of an array's control: the array's own, but at least float32."""
    return np.promote_types(array.dtype, np.float32)


def widen(array: NDArray) -> NDArray:
    """The array in its control's dtype."""
    return array.astype(control_dtype(array), copy=False)


def cast_like(values: NDArray, like: NDArray) -> NDArray:
    """The values in the other array's dtype, rounded if that holds whole numbers."""
    if values.dtype.kind == "f" and like.dtype.kind in "biu":
        values = np.rint(values)
    return np.asarray(values).astype(like.dtype, copy=False)


def as_held(array: NDArray, dtype: str) -> NDArray:
    """The array as it would be after loading it into a model of this floating-point dtype."""
    if dtype == "bfloat16":  # which NumPy lacks: the upper half of a float32, rounded to even
        bits = array.astype(np.float32).view(np.uint32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
        return np.asarray(rounded, np.uint32).view(np.float32)
    with np.errstate(over="ignore"):
        return array if np.dtype(dtype).itemsize >= array.itemsize else array.astype(dtype)


def is_same(one: NDArray, other: NDArray) -> bool:
    """Whether two arrays are equal. Two views of one message's bytes need no comparing."""
    shares_bytes = isinstance(one.base, bytes) and one.base is other.base
    return one is other or shares_bytes or np.array_equal(one, other, equal_nan=True)


def blocks(array: NDArray) -> list[NDArray]:
    """An array as flat pieces that fit the CPU's cache. They are views if it is contiguous."""
    flat = array.reshape(-1)
    return [flat[start : start + BLOCK] for start in range(0, flat.size, BLOCK)]


def in_blocks(*arrays: NDArray) -> Iterator[tuple[NDArray, ...]]:
    """The `blocks` of several arrays of one size, side by side."""
    return zip(*map(blocks, arrays), strict=True)


def sample(array: NDArray, count: int = 16) -> NDArray:
    """A few of an array's values, always from the same places."""
    return np.asarray(np.take(array, sample_places(array.size, count)))


def sample_places(size: int, count: int = 16) -> NDArray:
    """The indices for `sample`. Spacing them by the golden ratio keeps them out of one column."""
    if size <= count:
        return np.arange(size)
    return np.asarray(np.arange(count) * (math.sqrt(5) - 1) / 2 % 1 * size, np.int64)


def squared_norm(arrays: Iterable[NDArray]) -> float:
    return sum(float(np.vdot(array, array)) for array in arrays)


def norm(arrays: Iterable[NDArray]) -> float:
    return math.sqrt(squared_norm(arrays))


def zero_control(parameters: Arrays) -> Arrays:
    return {name: np.zeros(x.shape, control_dtype(x)) for name, x in parameters.items()}


def starting_control(own: Arrays, global_control: Arrays, parameters: Arrays) -> Arrays:
    """The c_i that a round starts from. Where a site has none it takes c, so that c − c_i is 0."""
    known = global_control | own
    unknown = zero_control({name: x for name, x in parameters.items() if name not in known})
    return {name: known[name] if name in known else unknown[name] for name in parameters}


def next_control(control: Arrays, delta: Arrays) -> Arrays:
    """c_i + Δc_i. Site and server both compute it here, so their copies agree bit for bit."""
    return {name: np.asarray(array + delta[name]) for name, array in control.items()}


def untrained_part(control: Arrays, trained: Collection[str], forget: Collection[str]) -> Arrays:
    """The part of c_i that stays as it was, for arrays that the site did not train this time."""
    dropped = {*trained, *forget}
    return {name: array for name, array in control.items() if name not in dropped}


def next_ages(
    ages: Mapping[str, int], untrained: Iterable[str], trained_by_others: Collection[str]
) -> dict[str, int]:
    """The age of the control of each array that the site did not train this time.

    It starts at 0, and grows by one if other sites have trained the array since its last round.
    """
    return {
        name: ages[name] + (name in trained_by_others) if name in ages else 0 for name in untrained
    }


def too_old(ages: Mapping[str, int]) -> list[str]:
    """The arrays whose old control a site must drop, or it would bias their training for ever."""
    return [name for name, age in ages.items() if age >= _OLDEST]


def sgd_move(
    delta: NDArray,
    control: NDArray,
    global_control: NDArray,
    step_sum: float,
    guard_factor: float | None,
) -> NDArray:
    """y − x after plain SGD, from the controls alone: −Kη(Δc_i + c), where `step_sum` is Kη.

    `control` is the new c_i, and `guard_factor` is the guard's mean factor over the steps.
    """
    direction = np.asarray(delta + global_control)
    if guard_factor is not None and guard_factor != 1:
        direction *= guard_factor
        direction += (1 - guard_factor) * control
    direction *= -step_sum
    return direction


def weighted_mean(pairs: Collection[tuple[float, float]]) -> float:
    """The weighted mean of (weight, value) pairs. Their order cannot change the result."""
    total = math.fsum(weight * value for weight, value in pairs)
    return total / math.fsum(weight for weight, _ in pairs)


class CohortMean:
    """The weighted mean of the sites' models, taken one reply at a time."""

    def __init__(self, model: Arrays) -> None:
        self._model, self._weight = model, 0.0
        self._moves: Arrays = {}  # Σ w_i (y_i − x)
        self._buffers: dict[str, tuple[NDArray, float]] = {}  # Σ w_i y_i, and Σ w_i
        self._cached: dict[str, tuple[NDArray, float]] = {}  # the same, for cached buffers

    def add(
        self,
        weight: float,
        moves: Mapping[str, Iterable[NDArray]],
        buffers: Arrays,
        ties: dict[str, str],
        scale: float = 1.0,
    ) -> float:
        """Take in a site's y − x, as `blocks`, and its changed buffers. Return ‖y − x‖².

        The mean gets y − x times `scale`. `ties` maps an array to the one whose weights it shares
        at this site. It gets that array's move too, since other sites may train the two apart.
        """
        self._weight += weight
        followers = defaultdict(list)
        for name, first in ties.items():
            followers[first].append(name)
        drift = 0.0
        for name, pieces in moves.items():
            sums = in_blocks(*map(self._total, [name, *followers[name]]))
            for totals, move in zip(sums, pieces, strict=True):
                drift += squared_norm([move])
                for total in totals:
                    total += move if weight * scale == 1 else weight * scale * move
        _add_weighted(self._buffers, weight, buffers)
        return drift

    def add_cached(self, weight: float, buffers: Arrays) -> None:
        """Take in the last known buffers of a site that has not replied in this round."""
        alike = {name: y for name, y in buffers.items() if y.shape == self._model[name].shape}
        _add_weighted(self._cached, weight, alike)

    def take_update(self, trained: Iterable[str]) -> Arrays:
        """The mean of (y − x). It reuses the memory of the sums, so call it only once."""
        update = {name: self._total(name) for name in trained}
        for name, total in update.items():
            del self._moves[name]
            if name in self._buffers:  # a site changed it by other means than its optimiser
                values, share = self._buffers.pop(name)
                total += values - share * widen(self._model[name])
            total *= 1 / self._weight
        return update

    def buffers(self) -> Arrays:
        """The mean of each array that changed and is not in the update."""
        means = {}
        for name in {**self._buffers, **self._moves}:
            x, (total, share) = self._model[name], self._buffers.get(name, (np.zeros(()), 0.0))
            if share and total.shape != x.shape:  # training has changed its shape
                means[name] = np.asarray(total / share)
                continue
            if share < self._weight:  # the other sites left it as it was, or moved it by a tie
                total = total + (self._weight - share) * x.astype(np.float64)
            means[name] = np.asarray((total + self._moves.get(name, 0)) / self._weight)
        for name, (total, share) in self._cached.items():
            if (mean := means.get(name, self._model[name])).shape == total.shape:
                means[name] = np.asarray(mean + (total - share * mean) / (self._weight + share))
        return means

    def _total(self, name: str) -> NDArray:
        if name not in self._moves:
            self._moves |= zero_control({name: self._model[name]})
        return self._moves[name]


def _add_weighted(sums: dict[str, tuple[NDArray, float]], weight: float, arrays: Arrays) -> None:
    for name, array in arrays.items():
        total, share = sums.get(name, (np.zeros(()), 0.0))
        sums[name] = total + weight * array.astype(np.float64), share + weight
