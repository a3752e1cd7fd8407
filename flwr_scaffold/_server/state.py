"""What the server carries from round to round, and what it gathers within one."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from .._core.algorithm import Arrays, CohortMean
from .._core.layout import Layout
from .._core.messages import Enrolled, Train, Trained
from .exchange import Answers, Link, Requests
from .members import Members
from .metrics import Report
from .optimizer import Model
from .settings import Settings


@dataclass
class State:
    settings: Settings
    seed: int
    round: int  # rounds completed
    layout: Layout
    fingerprints: dict[str, str]  # of the frozen arrays
    model: Model
    members: Members
    controls: "Controls"


@dataclass
class Round:
    number: int
    cohort: list[str]
    instruction: Train  # what all the instructions have in common
    link: Link
    mean: CohortMean
    report: Report


class Controls(Protocol):
    """c, and what it takes to keep c the weighted mean of the sites' controls (L5)."""

    total: Arrays  # Σ w_i c_i, in float64

    @property
    def weight(self) -> float:
        """Σ w_i."""

    @property
    def squared_norms(self) -> float:
        """Σ w_i‖c_i‖²."""

    def weight_of(self, site: str) -> float | None:
        """w_i, if the server may know it."""

    def receive(self, reply: Enrolled, control: Arrays) -> None:
        """Put a first control aside, until its site is admitted."""

    def admit(self, reply: Enrolled, weight: float) -> bool:
        """Count the control that was put aside, if any. Return whether the site is in step."""

    def instruct(self, state: State, round: Round) -> Requests:
        """The cohort's instructions."""

    def fold(self, state: State, round: Round, answers: Answers[Trained]) -> None:
        """Take the cohort's work into c, the round's mean and its report."""

    def suspend(self, site: str) -> None:
        """Leave a dormant site out of c until its next reply."""

    def remove(self, site: str) -> None: ...

    def check(self) -> float:
        """Recompute c, and return the relative error."""

    def facts(self) -> dict[str, Any]:
        """What a checkpoint must hold besides `total`."""

    def committed(self) -> None:
        """Let go of what only the last checkpoint needed."""


def global_control(controls: Controls) -> Arrays:
    """c, in float64."""
    weight = controls.weight or 1.0
    return {name: np.asarray(total / weight) for name, total in controls.total.items()}
