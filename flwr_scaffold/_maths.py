"""SCAFFOLD's equations on named arrays.

    site i    y ← y − η(g_i(y) − c_i + c), K times from y = x;   c_i ← mean of the K gradients
    server    x ← x + η_g · mean of (y − x);                     c ← mean of all c_i

The site's step is in `_torch.corrector`, and c is kept by `_server.ledger`.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tensor = NDArray[Any]
Arrays = dict[str, Tensor]


def widen(array: Tensor) -> Tensor:
    """The array in at least float32, the least precision of a control."""
    return array.astype(np.promote_types(array.dtype, np.float32), copy=False)


def squared_norm(arrays: Iterable[Tensor]) -> float:
    return sum(float(np.vdot(array, array)) for array in arrays)


def zero_control(parameters: Arrays) -> Arrays:
    return {name: np.zeros_like(widen(array)) for name, array in parameters.items()}


def next_control(control: Iterable[tuple[str, Tensor]], delta: Arrays) -> Arrays:
    """c_i + Δc_i. Site and server both compute it here, so their copies agree bit for bit."""
    return {name: np.asarray(array + delta[name]) for name, array in control}


def sgd_move(
    delta: Tensor, control: Tensor, global_control: Tensor, span: float, gate: float
) -> Tensor:
    """y − x after plain SGD, from the controls alone: −Kη(Δc_i + c), where `span` is Kη.

    `control` is the new c_i, and `gate` the mean share of the correction that the guard let in.
    """
    direction = np.asarray(delta + global_control)
    if gate != 1:
        direction = np.asarray(gate * direction + (1 - gate) * control)
    direction *= -span
    return direction


def control_lag(mean_anchor: Arrays, spread: float, model: Mapping[str, Tensor]) -> float:
    """(1/K) Σ‖α_k − x‖² = ‖ᾱ − x‖² + spread."""
    return squared_norm(anchor - model[name] for name, anchor in mean_anchor.items()) + spread


class Average:
    """The cohort's weighted mean, taken one reply at a time."""

    def __init__(self) -> None:
        self.weight = 0.0
        self._moves: Arrays = {}
        self._buffers: dict[str, tuple[Tensor, float]] = {}

    def add(self, weight: float, moves: Iterable[tuple[str, Tensor]], buffers: Arrays) -> None:
        self.weight += weight
        for name, move in moves:
            if name in self._moves:
                self._moves[name] += weight * move
            else:
                self._moves[name] = np.asarray(weight * move)
        for name, buffer in buffers.items():
            total, share = self._buffers.get(name, (np.zeros(()), 0.0))
            self._buffers[name] = total + weight * buffer.astype(np.float64), share + weight

    def apply(self, model: Arrays, step: float) -> Arrays:
        """The next model. Buffers take no global step, which could make a variance negative."""
        changed = {}
        for name, move in self._moves.items():
            move *= step / self.weight
            move += model[name]
            changed[name] = move
        for name, (total, share) in self._buffers.items():
            if share < self.weight:  # the other sites left this buffer as it was
                total = total + (self.weight - share) * model[name].astype(np.float64)
            mean = total / self.weight
            changed[name] = np.asarray(mean if model[name].dtype.kind == "f" else np.rint(mean))
        return {
            name: changed.get(name, array).astype(array.dtype, copy=False)
            for name, array in model.items()
        }
