"""Finding the optimisers that step inside one, and keeping our variables out of saved files."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from .corrector import PREFIX, Corrector, Variable

_SAVED_BY_EARLY_RELEASES = 10  # variables that we added, after the optimiser's own


def correct(optimizer: Any) -> None:
    """Attach a `Corrector` to each optimiser in this one that updates variables itself."""
    if "save_own_variables" in vars(optimizer):
        return
    if hasattr(optimizer, "inner_optimizer"):  # it gets the true gradients, and only finite ones
        correct(optimizer.inner_optimizer)
    elif hasattr(optimizer, "optimizers"):
        _correct_several(optimizer)
    else:
        Corrector(optimizer)
    optimizer.save_own_variables = partial(_save, optimizer)
    optimizer.load_own_variables = partial(_load, optimizer, optimizer.load_own_variables)


def _correct_several(several: Any) -> None:
    """A `MultiOptimizer` may learn of its optimisers only as it is built."""
    build = several.build

    def build_and_correct(variables: Sequence[Variable]) -> None:
        build(variables)
        for inner in several.optimizers:
            correct(inner)

    several.build = build_and_correct
    for inner in several.optimizers:
        correct(inner)


def _keras_variables(optimizer: Any) -> list[Variable]:
    return [variable for variable in optimizer.variables if not variable.name.startswith(PREFIX)]


def _save(optimizer: Any, store: Any) -> None:
    """Save what a plain optimiser would, so that one can load it."""
    for index, variable in enumerate(_keras_variables(optimizer)):
        store[str(index)] = variable.numpy()


def _load(optimizer: Any, load_all: Any, store: Any) -> None:
    variables = _keras_variables(optimizer)
    if len(store.keys()) - len(variables) not in (0, _SAVED_BY_EARLY_RELEASES):
        load_all(store)  # Keras warns that the file does not fit
        return
    for index, variable in enumerate(variables):
        variable.assign(store[str(index)])
