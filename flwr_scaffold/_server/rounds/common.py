"""The pieces that the plain and the secure round share: how one opens, and how it closes."""

from collections.abc import Callable

import xxhash

from ..._core import codec
from ..._core.algorithm import CohortMean
from ..._core.messages import TrainInstruction
from ..members import sample
from ..reported.report import Report
from ..state import State
from . import optimizer

CohortSize = Callable[[int], int]  # how many sites train, given how many could


def sample_cohort(state: State, sites: list[str], size: CohortSize) -> list[str]:
    return sample(sites, size, f"{state.seed}/{state.round}/train")


def rounding_seed(state: State) -> int:
    """The seed of this round's rounding to `bits`. The run's own would give the cohorts away."""
    return xxhash.xxh3_64_intdigest(f"{state.seed}/{state.round}/rounding".encode())


def shared_instruction(state: State) -> TrainInstruction:
    """x, c and the settings, which every site gets. Each site's copy gets a ticket of its own."""
    settings, x, seed = state.settings, state.model.x, rounding_seed(state)
    packed, decays = codec.encode_control(
        state.global_control(exact=False), settings.bits, str(seed), x
    )
    return TrainInstruction(
        ticket="",
        round=state.round + 1,
        model=x,
        global_control=packed,
        decays=decays,
        controls=settings.controls,
        guard=_is_guarded(state),
        bits=settings.bits,
        seed=seed,
        fingerprints=state.fingerprints,
    )


def close(state: State, cohort_mean: CohortMean, report: Report) -> None:
    """Take the server's step, and count the round."""
    number = state.round + 1
    # x += η_g · mean over the cohort of (y − x)
    if report.accepted:
        drift = report.means()["client-drift"]
        state.model = optimizer.step(state.model, cohort_mean, drift, state.layout, state.settings)
    # A control that is never renewed would push x for ever, so silent sites leave c.
    for site in state.members.count_silence(number, report.missed):
        state.controls.suspend(site)
    if limit := state.settings.retire_after:
        for site in state.members.drop_silent(limit):
            state.controls.remove(site)
    state.round = number


def _is_guarded(state: State) -> bool:
    """Whether the sites use the guard. Without it a network may collapse."""
    settings = state.settings
    if settings.guard != "auto":
        return settings.guard and settings.controls
    trained = state.layout.select(state.model.x, "trained")
    return settings.controls and sum(array.ndim > 1 for array in trained.values()) > 1
