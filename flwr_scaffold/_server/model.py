"""The global model, and the changes that a subclass makes to it."""

from dataclasses import dataclass, field, replace

import numpy as np

from .._core.algorithm import Arrays, cast_like, is_same, norm, widen
from .._core.errors import ScaffoldError
from .._core.layout import Layout


@dataclass(frozen=True)
class Model:
    """The global model, with what the server's optimiser remembers of its steps."""

    x: Arrays  # what the sites train from
    result: Arrays  # what users evaluate and get back; under the plain step, the same arrays
    moments: dict[str, Arrays] = field(default_factory=dict)
    averaged: int = 0  # how many models `result` is the average of
    since_restart: int = 0  # rounds since the momentum last started afresh
    momentum: float = 0.0  # the β that the last step used, for the metrics

    def stored_in(self, copies: Arrays) -> "Model":
        """The same model, with the arrays of its result replaced by equal ones."""
        shared = {name: copy for name, copy in copies.items() if self.x[name] is self.result[name]}
        return replace(self, x=self.x | shared, result=copies)


def with_changes(model: Arrays, changes: Arrays, layout: Layout) -> Arrays:
    """The model with some arrays replaced. Every change passes here, so none can hold NaN."""
    with np.errstate(over="ignore"):
        changes = {name: cast_like(np.asarray(new), model[name]) for name, new in changes.items()}
    for name, array in changes.items():
        if not np.isfinite(array).all():
            raise ScaffoldError(
                f"This round would leave {name!r} not finite, so it was not committed. Lower the "
                "learning rates, and check what a subclass does to the arrays."
            )
    return layout.tie(model | changes)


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
        new_x[name] = new_result[name] = new
        if not is_same(model.x[name], old):
            new_x[name] = widen(model.x[name]) - old + new
    if not new_result:
        return model
    x = with_changes(model.x, new_x, layout)
    return replace(model, x=x, result=with_changes(model.result, new_result, layout))


def has_undone(stepped: Model, edited: Model, before: Arrays, layout: Layout) -> bool:
    """Whether a subclass has kept under half of a step that the optimiser still remembers."""
    start = layout.select(before, "trained")

    def length(model: Model) -> float:
        return norm(widen(model.result[name]) - old for name, old in start.items())

    is_remembered = bool(stepped.moments or stepped.averaged)
    return edited is not stepped and is_remembered and length(edited) < length(stepped) / 2
