"""SCAFFOLD's equations on named arrays.

    site i    y ← y − η(g_i(y) − c_i + c), K times from y = x;   c_i ← mean of the K gradients
    server    x ← x + η_g · mean of (y − x);                     c ← mean of all c_i

The site's step is in `_torch.corrector`, and c is kept by `_server.ledger`.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

NDArray = np.ndarray[Any, np.dtype[Any]]
Arrays = dict[str, NDArray]


def control_dtype(array: NDArray) -> np.dtype[Any]:
    """The array's own, but at least float32."""
    return np.promote_types(array.dtype, np.float32)


def widen(array: NDArray) -> NDArray:
    return array.astype(control_dtype(array), copy=False)


def blocks(array: NDArray) -> list[NDArray]:
    """Flat pieces whose temporaries stay in the cache. They are views of a contiguous array."""
    flat, size = array.reshape(-1), 1 << 17
    return [flat[start : start + size] for start in range(0, flat.size, size)]


def squared_norm(arrays: Iterable[NDArray]) -> float:
    return sum(float(np.vdot(array, array)) for array in arrays)


def zero_control(parameters: Arrays) -> Arrays:
    return {name: np.zeros(each.shape, control_dtype(each)) for name, each in parameters.items()}


def next_control(control: Arrays, delta: Arrays) -> Arrays:
    """c_i + Δc_i. Site and server both compute it here, so their copies agree bit for bit."""
    return {name: np.asarray(array + delta[name]) for name, array in control.items()}


def sgd_move(
    delta: NDArray, control: NDArray, global_control: NDArray, span: float, gate: float
) -> NDArray:
    """y − x after plain SGD, from the controls alone: −Kη(Δc_i + c), where `span` is Kη.

    `control` is the new c_i, and `gate` the mean share of the correction that the guard let in.
    """
    direction = np.asarray(delta + global_control)
    if gate != 1:
        direction = np.asarray(gate * direction + (1 - gate) * control)
    direction *= -span
    return direction


def control_lag(mean_anchor: Arrays, spread: float, model: Mapping[str, NDArray]) -> float:
    """(1/K) Σ‖α_k − x‖² = ‖ᾱ − x‖² + spread."""
    return squared_norm(anchor - model[name] for name, anchor in mean_anchor.items()) + spread


class Average:
    """The cohort's weighted mean, taken one reply at a time."""

    def __init__(self, model: Arrays) -> None:
        self._model, self._weight = model, 0.0
        self._moves: Arrays = {}
        self._buffers: dict[str, tuple[NDArray, float]] = {}

    def add(self, weight: float, moves: Mapping[str, Iterable[NDArray]], buffers: Arrays) -> float:
        """Take in a site's y − x, as `blocks`, and its changed buffers. Return ‖y − x‖²."""
        self._weight += weight
        self._moves = self._moves or zero_control({name: self._model[name] for name in moves})
        drift = 0.0
        for name, pieces in moves.items():
            for total, move in zip(blocks(self._moves[name]), pieces, strict=True):
                drift += squared_norm([move])
                total += weight * move
        for name, buffer in buffers.items():
            total, share = self._buffers.get(name, (np.zeros(()), 0.0))
            self._buffers[name] = total + weight * buffer.astype(np.float64), share + weight
        return drift

    def apply(self, step: float) -> Arrays:
        """The next model. Buffers take no global step, which could make a variance negative."""
        model, weight, changed = self._model, self._weight, {}
        for name, move in self._moves.items():
            move *= step / weight
            move += model[name]
            changed[name] = move
        for name, (total, share) in self._buffers.items():
            if share < weight:  # the other sites left this buffer as it was
                total = total + (weight - share) * model[name].astype(np.float64)
            mean = total / weight
            changed[name] = np.asarray(mean if model[name].dtype.kind == "f" else np.rint(mean))
        return {
            name: changed.get(name, array).astype(array.dtype, copy=False)
            for name, array in model.items()
        }
