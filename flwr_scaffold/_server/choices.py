"""What the server chooses where the user has not: the guard, and its own step."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from .settings import Settings
from .state import State


@dataclass(frozen=True)
class StepRule:
    """How the server turns the cohort's mean update into its next model."""

    optimizer: Literal["sgd", "spectral", "adam"]
    learning_rate: float
    momentum: float | Literal["auto"]
    average: bool

    def __str__(self) -> str:
        name = {"sgd": "plain", "spectral": "spectral", "adam": "Adam's"}[self.optimizer]
        extras = [f"momentum {self.momentum!r}"] if self.momentum else []
        extras += ["averaging"] if self.average else []
        return f"{name} with {' and '.join(extras)}" if extras else name


def step_rule(settings: Settings, *, on_network: bool) -> StepRule:
    """A network gets the spectral step, unless the user has named another step or algorithm."""
    is_left_to_us = settings.controls and settings.guard == "auto" and not settings.names_a_step
    optimizer = settings.server_optimizer or ("spectral" if is_left_to_us and on_network else "sgd")
    momentum, average = settings.server_momentum, settings.average
    if momentum is None:
        momentum = "auto" if optimizer == "spectral" else 0.0
    if average is None:
        average = optimizer == "spectral"
    # Adam moves every weight by about its learning rate, so it cannot share the others' default.
    learning_rate = settings.server_learning_rate or (0.01 if optimizer == "adam" else 1.0)
    return StepRule(optimizer, learning_rate, momentum, average)


def why_network(state: State[Any]) -> str | None:
    """Why the model counts as a network. Otherwise it counts as a linear model."""
    trained = state.layout.select(state.model.x, "trained")
    matrices = sum(array.ndim > 1 for array in trained.values())
    if matrices > 1:
        return "the model trains more than one matrix"
    if matrices and state.is_adaptive and not state.has_old_step:
        return "the sites train a matrix with Adam or its kin"
    return None


def rule_of(state: State[Any]) -> StepRule:
    """The run's step. It takes no average of its own accord if a subclass edits the model."""
    rule = step_rule(state.settings, on_network=bool(why_network(state)))
    return replace(rule, average=False) if state.is_edited else rule


def is_guarded(state: State[Any]) -> bool:
    """Whether the sites use the guard. Without it a network may collapse."""
    guard = state.settings.guard
    return state.settings.controls and bool(why_network(state) if guard == "auto" else guard)


def restarts_momentum(state: State[Any]) -> bool:
    """Whether "auto" is momentum with a restart, which needs exact and timely corrections."""
    settings = state.settings
    is_exact = settings.controls and settings.guard is not True and settings.quorum == 1
    return is_exact and not why_network(state) and not state.has_old_step
