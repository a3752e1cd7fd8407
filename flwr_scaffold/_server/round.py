"""The server's round. Flower's two callbacks call its two halves, and the sites train between."""

import math
import uuid
from collections.abc import Callable

import numpy as np
import xxhash

from .._core import codec
from .._core.algorithm import CohortMean, control_dtype, squared_norm
from .._core.messages import Train, Trained
from . import optimizer
from .exchange import Answers, Link, Requests
from .members import sample
from .metrics import Report
from .state import Round, State


def begin(
    state: State, link: Link, cohort_size: Callable[[int], int], report: Report
) -> tuple[Round, Requests]:
    number = state.round + 1
    # Sample S of the N sites.
    cohort = sample(state.members.due(number), cohort_size, f"{state.seed}/{state.round}/train")
    # Instruct them: each gets x and c.
    round = Round(number, cohort, _instruction(state), link, CohortMean(state.model.x), report)
    return round, state.controls.instruct(state, round)


def fold(state: State, round: Round, answers: Answers[Trained]) -> None:
    # c += Σ w_i Δc_i / Σ w_i, where the last sum is over all N sites.
    state.controls.fold(state, round, answers)


def step(state: State, round: Round) -> dict[str, float]:
    # x += η_g · mean over S of (y − x)
    if round.report.accepted:
        state.model = optimizer.step(state.model, round.mean, state.layout, state.settings)
    # A control that is never renewed would push x for ever, so silent sites leave c.
    for site in state.members.count_silence(round.number, round.report.missed):
        state.controls.suspend(site)
    if limit := state.settings.retire_after:
        for site in state.members.drop_silent(limit):
            state.controls.remove(site)
    state.round = round.number
    return _readings(state, round)


def rounding_seed(state: State) -> int:
    """The run's own seed would tell a site the cohorts."""
    return xxhash.xxh3_64_intdigest(f"{state.seed}/{state.round}/rounding".encode())


def _instruction(state: State) -> Train:
    settings, x, seed = state.settings, state.model.x, rounding_seed(state)
    weight = state.controls.weight or 1.0
    mean = {
        name: np.divide(total, weight, out=np.empty(total.shape, control_dtype(x[name])))
        for name, total in state.controls.total.items()
    }
    packed, decays = codec.encode_control(mean, settings.bits, str(seed), x)
    return Train(
        ticket=uuid.uuid4().hex,
        round=state.round + 1,
        model=x,
        global_control=packed,
        decays=decays,
        controls=settings.controls,
        guard=_guard(state),
        bits=settings.bits,
        seed=seed,
        fingerprints=state.fingerprints,
    )


def _guard(state: State) -> bool:
    """Unguarded, a network may collapse, whatever the local optimiser."""
    settings = state.settings
    if settings.guard != "auto":
        return settings.guard and settings.controls
    trained = state.layout.select(state.model.x, "trained")
    return settings.controls and sum(array.ndim > 1 for array in trained.values()) > 1


def _readings(state: State, round: Round) -> dict[str, float]:
    controls, members = state.controls, state.members.sites.values()
    readings = round.report.means()
    if state.settings.controls:
        weight = controls.weight or 1.0
        of_mean = squared_norm(controls.total.values()) / weight**2
        readings["control-norm"] = math.sqrt(of_mean)
        readings["control-spread"] = math.sqrt(max(controls.squared_norms / weight - of_mean, 0))
    return readings | {
        "longest-silence": max((round.number - each.last_heard for each in members), default=0),
        **round.report.counts(),
        "dormant": sum(member.dormant for member in members),
        "bytes-sent": round.link.traffic.sent,
        "bytes-received": round.link.traffic.received,
    }
