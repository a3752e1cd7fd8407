"""A run on the server: what surrounds each round. Both strategies are thin adapters over this."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from .._core.algorithm import Arrays, NDArray
from .._core.errors import ScaffoldError, logger
from .._core.layout import Layout
from .._core.messages import Trained
from . import checkpoint, history, optimizer
from . import round as rounds
from .alarm import DivergenceAlarm
from .enrolment import ATTEMPTS, enrol
from .exchange import Answers, Link, Requests
from .folder import StateFolder
from .members import Members, sample
from .metrics import Report, explain
from .settings import Settings
from .state import Round, State

_MOST_EMPTY_ROUNDS = 10  # in a row


class Run:
    def __init__(self, settings: Settings, model: Arrays, sampling: dict[str, Any]) -> None:
        """Start from `model`, or from the checkpoint if `state_dir` has one."""
        self.sampling = sampling  # FedAvg's arguments, for the record
        self._folder = settings.state_dir and StateFolder(settings.state_dir)
        self._round_lock = ExitStack()
        with self.locked():
            self.state = State(
                settings=settings,
                seed=secrets.randbits(63) if settings.seed is None else settings.seed,
                round=0,
                layout=Layout.unknown(model),
                fingerprints={},
                model=optimizer.Model(model, model),
                members=Members({}),
                controls=checkpoint.make_controls(
                    settings, self._folder.path if self._folder else None, {}, {}
                ),
            )
            if self._folder:
                self.state = self._folder.resume(self.state, sampling)
        self.resumed = self._last_reply = self.state.round
        self.round: Round | None = None  # from `begin` until `commit`
        self.stopped = False
        self._leaving: list[str] = []
        self._causes: Counter[str] = Counter()  # of the empty rounds since the last reply
        self._alarm = DivergenceAlarm(self.state.settings)
        self._guarded: bool | None = None

    def locked(self) -> AbstractContextManager[None]:
        return self._folder.locked() if self._folder else nullcontext()

    def passes_over(self, number: int) -> bool:
        """Flower's loops count from 1 on a resume too, and cannot be stopped."""
        return number <= self.resumed or (self.stopped and number > self.state.round)

    def begin(
        self,
        number: int,
        model: Sequence[NDArray],
        link: Link,
        cohort_size: Callable[[int], int],
        available: int,
    ) -> Requests:
        """Enrol any new nodes, sample the cohort and return its instructions."""
        state, report = self.state, Report()
        if number != state.round + 1:
            raise ScaffoldError(
                f"Round {number} cannot follow round {state.round}. Run the strategy "
                "without a wrapper around it, and make a new one for each run."
            )
        with ExitStack() as stack:
            stack.enter_context(self.locked())
            self._adopt(model)
            self._wait(link, available)
            known = len(state.members.sites)
            enrol(state, link, report)
            if len(state.members.sites) > known:
                self._alarm.forget()
            self.round, requests = rounds.begin(state, link, cohort_size, report)
            if (found := len(self.round.cohort)) < (wanted := cohort_size(0)):
                logger.warning("Only %d sites can train, not the %d asked for.", found, wanted)
            self._round_lock = stack.pop_all()  # the sites train between Flower's two callbacks
        return requests

    def ending(self) -> AbstractContextManager[object]:
        """The rest of the block that `begin` entered."""
        return self._round_lock

    @contextmanager
    def ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._round_lock.close()
            raise

    def aggregate(self, round: Round, answers: Answers[Trained]) -> dict[str, float]:
        """Fold the replies and take the step. Return SCAFFOLD's metrics."""
        state, report = self.state, round.report
        rounds.fold(state, round, answers)
        # A strategy is not told which round is the last. To be sure that no run ends with its
        # initial model, its first round is offered to every site, and may not stay empty.
        attempts = 1
        while round.number == self.resumed + 1 and not report.accepted:
            if attempts == ATTEMPTS:
                raise ScaffoldError(f"No site gave a usable reply.{explain(report.causes)}")
            round.cohort = state.members.present()
            requests = state.controls.instruct(state, round)
            rounds.fold(state, round, round.link.exchange(requests, Trained))
            attempts += 1
        readings = rounds.step(state, round)
        self._alarm.observe(round.number, readings, report.overflowed)
        if report.accepted and state.settings.controls:
            self._announce_guard(round)
        return {f"scaffold/{name}": value for name, value in readings.items()}

    def commit(self, model: Sequence[NDArray], metrics: Mapping[str, Any]) -> bool:
        """End the round with the model and the metrics that the strategy has returned.

        Return whether that model counts. A round without a reply changes nothing.
        """
        if not (round := self.round):
            return False
        if self.state.round != round.number:
            raise ScaffoldError(
                "The subclass aggregates by itself, which loses the controls. Call the same "
                "method of super(), and change what that returns."
            )
        report = round.report
        if report.accepted:
            self._adopt(model)
        self.round = None
        sites = {"accepted": report.accepted, "repaired": report.repaired, "missed": report.missed}
        self.record(round.number, "train", metrics, **sites)
        if report.accepted:
            self._last_reply, self._causes = round.number, Counter()
        if report.accepted or self._leaving:
            self._save()
        if not report.accepted:
            logger.warning("No site answered round %d, so the model is unchanged.", round.number)
            self._causes += report.causes
            if round.number - self._last_reply >= _MOST_EMPTY_ROUNDS:
                raise ScaffoldError(
                    f"No site has given a usable reply since round {self._last_reply}. Mend the "
                    f"cause: with a state_dir, a rerun goes on from there.{explain(self._causes)}"
                )
        return bool(report.accepted)

    def silence(self) -> dict[str, int]:
        """The rounds since each member was heard."""
        members = sorted(self.state.members.sites.items())
        return {site: self.state.round - member.last_heard for site, member in members}

    def evaluators(self, link: Link, size: Callable[[int], int]) -> list[int]:
        """The nodes to evaluate on."""
        state, members = self.state, self.state.members
        members.refresh(link.nodes())
        sites = sample(members.awake(), size, f"{state.seed}/{state.round}/evaluate")
        return [members.sites[site].node for site in sites]

    def record(self, number: int, kind: str, metrics: Mapping[str, Any], **facts: Any) -> None:
        if self._folder and metrics:
            with self.locked():
                history.append(self._folder.path, number, kind, metrics, **facts)

    def retire(self, site: str) -> None:
        """At once, or when the round under way ends."""
        if site in self.state.members.retired or site in self._leaving:
            return
        self._leaving.append(site)
        if not self.round:
            with self.locked():
                self._save()

    def _adopt(self, arrays: Sequence[NDArray]) -> None:
        state = self.state
        if len(arrays) != len(state.model.x):
            raise ScaffoldError(
                f"The strategy made {len(arrays)} arrays of {len(state.model.x)}. Keep the model's."
            )
        edited = dict(zip(state.model.x, arrays, strict=True))
        state.model = optimizer.adopt(state.model, edited, state.layout)

    def _wait(self, link: Link, available: int) -> None:
        members = self.state.members
        members.refresh(link.nodes())
        while (connected := len(members.online)) < max(available, 1):
            logger.info("Waiting for nodes: %d connected, %d needed.", connected, available)
            time.sleep(1)
            members.refresh(link.nodes())

    def _announce_guard(self, round: Round) -> None:
        settings, layout, guarded = self.state.settings, self.state.layout, round.instruction.guard
        decided = layout.declared or round.number > 1  # under the mod, round 1 has no correction
        if guarded == self._guarded or not decided:
            return
        self._guarded = guarded
        if settings.guard != "auto":
            reason = f"the run has guard={settings.guard}"
        elif guarded:
            reason = "the model trains more than one matrix"
        else:
            reason = "the model trains one matrix at most"
        logger.info("The guard is %s: %s.", "on" if guarded else "off", reason)

    def _save(self) -> None:
        state = self.state
        while self._leaving:
            site = self._leaving.pop(0)
            state.members.retire(site)
            state.controls.remove(site)
        # Empty rounds are not counted, so that a rerun trains them.
        if self._folder and self._last_reply:
            checkpoint.save(self._folder.path, state, self._last_reply, self.sampling)
        state.controls.committed()
