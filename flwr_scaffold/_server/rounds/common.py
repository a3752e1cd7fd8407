"""What all kinds of round share: the instruction to train, and the server's step."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic

import xxhash

from ..._core import codec
from ..._core.algorithm import CohortMean, weighted_mean
from ..._core.messages import TrainInstruction, TrainReply
from .. import choices, silence
from ..members import sample
from ..reported.report import Report
from ..state import C, State
from . import optimizer
from .link import Answers, Instructions, Link

CohortSize = Callable[[int], int]  # how many sites train, given how many could


class Round(ABC, Generic[C]):
    """One round of training: `instruct`, `gather`, `step`."""

    def __init__(self, state: State[C], link: Link, report: Report, size: CohortSize) -> None:
        self.number, self.link, self.report = state.round + 1, link, report
        self.instruction = _shared_instruction(state)
        self.accepted: list[str] = []  # the sites whose replies were folded
        self.is_idle = False  # no site was meant to train, so it is no fault if none has
        self._state: State[C] = state
        self._size, self._cohort_mean = size, CohortMean(state.model.x)
        self._drifts: list[tuple[float, float]] = []  # each reply's weight, and its ‖y − x‖²
        self._silent: dict[str, silence.Silence] = {}  # the sites that were asked in vain
        # The sites with a control in c that had nothing to train, or that a subclass left out.
        self._passed_over: set[str] = set()
        self._busy: set[str] = set()  # still working when the round ends

    @abstractmethod
    def instruct(self) -> Instructions:
        """The instructions that the strategy is to send."""

    @abstractmethod
    def gather(self, answers: Answers[TrainReply]) -> None:
        """Take in what the sites have trained."""

    @abstractmethod
    def offer_again(self) -> None:
        """After a `gather` that gave nothing, ask every site."""

    def step(self) -> None:
        """Take the server's step, and count the round."""
        state, report = self._state, self.report
        dormant = silence.count(state.members, self.number, self._silent, self._busy)
        dormant += silence.with_stale_controls(state.members, self.number, self._passed_over)
        # x += η_g · mean over the cohort of (y − x)
        if self._drifts:
            drift = weighted_mean(self._drifts)
            brake = self._brake() if state.settings.controls else 1.0
            state.model = optimizer.take_step(state, self._cohort_mean, drift, brake)
            report.measure("client-drift", 1.0, drift)
        for site in dormant:
            state.controls.suspend(site)
        if limit := state.settings.retire_after:
            for site in silence.expire(state.members, limit):
                state.controls.remove(site)
        state.round = self.number
        report.accepted, report.missed, report.busy = self.accepted, list(self._silent), self._busy

    def _brake(self) -> float:
        """The factor on the server's step, for the worst of the large sites that are silent."""
        counted, members = self._state.controls.counted(), self._state.members.sites
        total = self._state.controls.weight or 1.0
        brakes = (
            silence.brake(entry.share / total, members[site].silent, len(counted))
            for site, entry in counted.items()
        )
        return min(brakes, default=1.0)

    def _sample(self, sites: list[str], count: int) -> list[str]:
        return sample(sites, count, f"{self._state.seed}/{self._state.round}/train")


class IdleRound(Round[C]):
    """A round that only evaluates, as under FedAvg's `fraction_train=0`."""

    def instruct(self) -> Instructions:
        self.is_idle = True
        return []

    def gather(self, answers: Answers[TrainReply]) -> None:
        """No site was asked."""

    def offer_again(self) -> None:
        """No site is to be asked."""


def rounding_seed(state: State[Any]) -> int:
    """The seed of this round's rounding to `bits`. The run's seed would reveal the cohorts."""
    return xxhash.xxh3_64_intdigest(f"{state.seed}/{state.round}/rounding".encode())


def _shared_instruction(state: State[Any]) -> TrainInstruction:
    """x, c and the settings, which every site gets. Each site's copy gets its own request id."""
    settings, x, seed = state.settings, state.model.x, rounding_seed(state)
    packed, decays = codec.encode_control(
        state.global_control(exact=False), settings.bits, str(seed), x
    )
    return TrainInstruction(
        request_id="",
        run_id=state.run_id,
        round=state.round + 1,
        model=x,
        global_control=packed,
        decays=decays,
        controls=settings.controls,
        guard=choices.is_guarded(state),
        bits=settings.bits,
        seed=seed,
        fingerprints=state.fingerprints,
    )
