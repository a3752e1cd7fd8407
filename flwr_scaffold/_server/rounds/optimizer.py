"""The server's step, from the cohort's mean update Δ. It never touches the controls.

`docs/algorithm.md` has its equations, in the letters that are used here.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from ..._core.algorithm import Arrays, CohortMean, NDArray, cast_like, is_same, norm, widen
from ..._core.errors import ScaffoldError
from ..._core.layout import Layout
from ..settings import Settings

Moments = dict[str, Arrays]

_MOST_MOMENTUM = 0.9  # under "auto"


@dataclass(frozen=True)
class Model:
    """The global model, with what the server's optimiser remembers of its steps."""

    x: Arrays  # what the sites train from
    result: Arrays  # what users evaluate and get back; under the plain step, the same arrays
    moments: Moments = field(default_factory=dict)
    averaged: int = 0  # how many models `result` is the average of
    momentum: float = 0.0  # the β that the last step used, for the metrics

    def stored_in(self, copies: Arrays) -> "Model":
        """The same model, with the arrays of its result replaced by equal ones."""
        shared = {name: each for name, each in copies.items() if self.x[name] is self.result[name]}
        return replace(self, x=self.x | shared, result=copies)


def step(
    model: Model, mean: CohortMean, drift: float, brake: float, layout: Layout, settings: Settings
) -> Model:
    """The model after one round, in which the sites' mean ‖y − x‖² was `drift`.

    Buffers are only averaged: a long step could spoil a variance.
    """
    trained, rate = layout.select(model.x, "trained"), settings.step_size
    ahead: Arrays = {}
    moments: Moments = {}
    beta = 0.0
    if settings.server_optimizer == "sgd" and not settings.server_momentum:
        moves = mean.take_update(trained, rate * brake)
    elif settings.server_optimizer == "adam":
        moves, moments = _adam(mean.take_update(trained, 1.0), model.moments, rate * brake)
    else:
        update = mean.take_update(trained, 1.0)
        if settings.server_momentum == "auto":
            # Momentum is needed only as far as the sites' updates cancel each other.
            beta, limit = _MOST_MOMENTUM, max(math.sqrt(drift) - norm(update.values()), 0.0) / 2
        else:
            beta, limit = settings.server_momentum, math.inf
        for each in update.values():
            each *= brake
        beta *= brake
        velocity, kept = _velocity(update, model.moments.get("velocity", {}), beta, limit)
        ahead = {name: rate * beta * each for name, each in velocity.items()}
        moves = {name: np.asarray(rate * each + ahead[name]) for name, each in update.items()}
        moments, beta = {"velocity": velocity}, kept * beta

    moved = {name: np.add(move, trained[name], out=move) for name, move in moves.items()}
    x = _with(model.x, moved | mean.buffers(), layout)
    result = _with(x, {name: moved[name] - each for name, each in ahead.items()}, layout)
    if not settings.average:
        return Model(x, result, moments, momentum=beta)
    share = 9 / (model.averaged + 9)
    averages = {
        name: widen(old) + share * (widen(result[name]) - old)
        for name, old in model.result.items()
        if model.averaged and _can_be_averaged(old, result[name])
    }
    return Model(x, _with(result, averages, layout), moments, model.averaged + 1, beta)


def adopt(model: Model, edited: Arrays, layout: Layout) -> Model:
    """Take over what a subclass has done to the result. x moves by as much as the result did."""
    new_x, new_result = {}, {}
    for name, old in model.result.items():
        if edited[name].shape != old.shape:
            raise ScaffoldError(f"The strategy changed the shape of {name!r}. Keep the model's.")
        if is_same(new := cast_like(edited[name], old), old):
            continue
        if layout.roles[name] == "frozen":
            raise ScaffoldError(f"The strategy changed {name!r}, which is frozen. Leave it out.")
        new_x[name] = new if is_same(model.x[name], old) else widen(model.x[name]) - old + new
        new_result[name] = new
    x, result = _with(model.x, new_x, layout), _with(model.result, new_result, layout)
    return replace(model, x=x, result=result)


def has_undone(ours: Model, theirs: Model, before: Arrays, layout: Layout) -> bool:
    """Whether a subclass has kept under half of a step that the optimiser still remembers."""

    def length(model: Model) -> float:
        trained = layout.select(model.result, "trained")
        return norm(widen(array) - old for array, old in zip(trained.values(), start, strict=True))

    start = layout.select(before, "trained").values()
    is_edited = any(theirs.result[name] is not array for name, array in ours.result.items())
    return is_edited and bool(ours.moments or ours.averaged) and length(theirs) < length(ours) / 2


def _velocity(update: Arrays, before: Arrays, beta: float, limit: float) -> tuple[Arrays, float]:
    """v = βv + Δ, scaled down until ‖βv‖ is within the limit, and the factor that this took."""
    velocity = {
        name: np.asarray(beta * before.get(name, 0.0) + each) for name, each in update.items()
    }
    if limit == math.inf or (size := beta * norm(velocity.values())) <= limit:
        return velocity, 1.0
    for each in velocity.values():
        each *= limit / size
    return velocity, limit / size


def _adam(update: Arrays, moments: Moments, rate: float) -> tuple[Arrays, Moments]:
    means, squares, moves = {}, {}, {}
    for name, each in update.items():
        means[name] = np.asarray(0.9 * moments.get("mean", {}).get(name, 0.0) + 0.1 * each)
        squares[name] = np.asarray(0.99 * moments.get("square", {}).get(name, 0.0) + 0.01 * each**2)
        moves[name] = np.asarray(rate * means[name] / (np.sqrt(squares[name]) + 1e-3))
    return moves, {"mean": means, "square": squares}


def _with(model: Arrays, changes: Arrays, layout: Layout) -> Arrays:
    """The model with some arrays replaced. Every change passes here, so none can hold NaN."""
    with np.errstate(over="ignore"):
        changes = {name: cast_like(np.asarray(each), model[name]) for name, each in changes.items()}
    for name, array in changes.items():
        if not np.isfinite(array).all():
            raise ScaffoldError(
                f"This round would leave {name!r} not finite, so it was not committed. Lower the "
                "learning rates, and check what a subclass does to the arrays."
            )
    return layout.tie(model | changes)


def _can_be_averaged(old: NDArray, new: NDArray) -> bool:
    """Counters and flags take their latest values: a small share of a change rounds to none."""
    return new.dtype.kind == "f" and old.shape == new.shape and not is_same(old, new)
