"""The server's step: a chain of small transformations of the cohort's mean update Δ.

After the chain, users get x + η_g·Δ, and the sites get that plus η_g·β·v, where v is the
momentum's velocity. Nothing here touches the controls.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ..._core.algorithm import Arrays, CohortMean, NDArray, is_same, norm, widen
from .. import choices
from ..model import Model, with_changes
from ..state import State
from . import spectral

_PRUNED = 1e-4  # of a weight: what rounding may leave of it in the mean of the sites' zeros


@dataclass
class _Step:
    """One round's step on its way along the chain."""

    model: Model  # before the step
    update: Arrays  # Δ, for the trained arrays
    drift: float  # the mean of the sites' ‖y − x‖²
    length: float  # ‖Δ‖ before the chain
    brake: float  # below 1 while a large site is silent
    moments: dict[str, Arrays] = field(default_factory=dict)  # to remember for the next step
    beta: float = 0.0
    shortened: float = 1.0  # the factor by which a limit has scaled v down
    since_restart: int = 0

    @property
    def old_velocity(self) -> Arrays:
        return self.model.moments.get("velocity", {})


def take_step(state: State[Any], mean: CohortMean, drift: float, brake: float) -> Model:
    """The model after a round. Buffers are only averaged, as a long step could spoil a variance."""
    rule, layout = choices.rule_of(state), state.layout
    update = mean.take_update(layout.select(state.model.x, "trained"))
    length = norm(update.values()) if rule.momentum or rule.optimizer == "spectral" else math.nan
    step = _Step(state.model, update, drift, length, brake)
    for transform in _chain(rule, state):
        transform(step)

    old = step.model
    _scale(step.update, rule.learning_rate)
    moved = {name: np.add(move, old.x[name], out=move) for name, move in step.update.items()}
    x = result = with_changes(old.x, moved | mean.buffers(), layout)
    if step.beta:
        factor, velocity = rule.learning_rate * step.beta, step.moments["velocity"]
        x = with_changes(x, {name: moved[name] + factor * velocity[name] for name in moved}, layout)
    if state.is_edited:
        result = x
    if rule.average:
        result = with_changes(result, _averages(old, result, moved), layout)
    averaged = old.averaged + 1 if rule.average else 0
    return Model(x, result, step.moments, averaged, step.since_restart, step.beta * step.shortened)


def _chain(rule: choices.StepRule, state: State[Any]) -> list[Callable[[_Step], None]]:
    chain: list[Callable[[_Step], None]] = []
    if rule.optimizer == "spectral":
        chain += [_prune, _even_out]
    elif rule.optimizer == "adam":
        chain += [_adam]
    chain += [_brake]
    if rule.momentum == "auto" and choices.restarts_momentum(state):
        chain += [_restarted_momentum]
    elif rule.momentum == "auto":
        chain += [partial(_momentum, beta=0.9), _limit_to_what_cancels]
        if rule.optimizer == "spectral" and choices.why_network(state):
            chain += [_limit_to_model]
    elif rule.momentum:
        chain += [partial(_momentum, beta=rule.momentum)]
    return chain


def _prune(step: _Step) -> None:
    """x = v = Δ = 0 wherever x + Δ = 0, so that a weight which all sites return as 0 stays 0."""
    model = step.model
    x, result, velocity = dict(model.x), dict(model.result), dict(step.old_velocity)
    for name, update in step.update.items():
        is_pruned = np.abs(x[name] + update) <= _PRUNED * np.abs(widen(x[name]))
        if is_pruned.any():
            np.copyto(update, 0, where=is_pruned)
            for arrays in x, result, velocity:
                if name in arrays:
                    arrays[name] = np.where(is_pruned, 0, arrays[name]).astype(arrays[name].dtype)
    step.model = replace(model, x=x, result=result, moments={"velocity": velocity})


def _even_out(step: _Step) -> None:
    """Δ += share · (F − Δ) for each matrix, with share = min(1, 2·(1 − ‖Δ‖² / mean ‖y − x‖²)).

    The share is 0 when all sites agree, whose update is best left as it is.
    """
    if step.length**2 < step.drift:
        share = min(1.0, 2 * (1 - step.length**2 / step.drift))
        for update in step.update.values():
            spectral.even_out(update, share)


def _adam(step: _Step) -> None:
    """m = 0.9·m + 0.1·Δ;  s = 0.99·s + 0.01·Δ²;  Δ = m / (√s + 0.001)."""
    old_means, old_squares = (step.model.moments.get(name, {}) for name in ("mean", "square"))
    means, squares = {}, {}
    for name, update in step.update.items():
        means[name] = np.asarray(0.9 * old_means.get(name, 0.0) + 0.1 * update)
        squares[name] = np.asarray(0.99 * old_squares.get(name, 0.0) + 0.01 * update**2)
        np.divide(means[name], np.sqrt(squares[name]) + 1e-3, out=update)
    step.moments = {"mean": means, "square": squares}


def _brake(step: _Step) -> None:
    """Δ *= brake."""
    _scale(step.update, step.brake)


def _momentum(step: _Step, beta: float) -> None:
    """v = β·v + Δ, where the brake shortens β too."""
    step.beta, old = beta * step.brake, step.old_velocity
    step.moments["velocity"] = {
        name: np.asarray(step.beta * old.get(name, 0.0) + update)
        for name, update in step.update.items()
    }


def _restarted_momentum(step: _Step) -> None:
    """Momentum with β = min(0.95, (k − 1) / (k + 2)), in the k-th round since ⟨Δ, v⟩ < 0."""
    old = step.old_velocity
    agreement = sum(
        np.vdot(update, old[name]) for name, update in step.update.items() if name in old
    )
    k = step.since_restart = 1 if agreement < 0 else step.model.since_restart + 1
    _momentum(step, min(0.95, (k - 1) / (k + 2)))


def _limit_to_what_cancels(step: _Step) -> None:
    """‖β·v‖ ≤ (√(mean ‖y − x‖²) − ‖Δ‖) / 2. Sites that move alike need no momentum."""
    _limit(step, max(math.sqrt(step.drift) - step.length, 0.0) / 2)


def _limit_to_model(step: _Step) -> None:
    """‖β·v‖ ≤ 0.04·‖x‖, which saves a network whose sites' learning rate is high."""
    _limit(step, 0.04 * norm(widen(step.model.x[name]) for name in step.update))


def _limit(step: _Step, limit: float) -> None:
    velocity = step.moments["velocity"]
    if (size := step.beta * norm(velocity.values())) > limit:
        _scale(velocity, limit / size)
        step.shortened *= limit / size


def _averages(old: Model, result: Arrays, trained: Collection[str]) -> Arrays:
    """x̄ += 9 / (r + 8) · (result − x̄) in the r-th round, for each array that it changes."""
    share, averages = 9 / (old.averaged + 9), {}
    for name, average in old.result.items():
        if old.averaged and _can_be_averaged(average, new := result[name]):
            if name not in trained:  # a mask stays a mask, and a statistic may start at infinity
                average = np.where((new == 0) | (new == 1) | ~np.isfinite(average), new, average)
            averages[name] = widen(average) + share * (widen(new) - average)
    return averages


def _can_be_averaged(old: NDArray, new: NDArray) -> bool:
    """Counters and flags take their latest values, as a small share of a change rounds to none."""
    return new.dtype.kind == "f" and old.shape == new.shape and not is_same(old, new)


def _scale(arrays: Arrays, factor: float) -> None:
    if factor != 1:
        for array in arrays.values():
            array *= factor
