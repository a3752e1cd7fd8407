"""A run on the server: lock, resume, retries and commit. Both strategies drive one."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic

from .._core.algorithm import Arrays, NDArray
from .._core.errors import ScaffoldError, listed, logger, printable
from .._core.layout import Layout
from .._core.storage import digest
from . import evaluation
from .best import Best, better_of
from .members import Members
from .model import Model, adopt, has_undone
from .reported.alarm import DivergenceAlarm
from .reported.journal import Journal
from .reported.log import Log
from .reported.readings import readings
from .reported.report import Report, explain
from .reported.scales import warn_of_scales
from .rounds.common import CohortSize, IdleRound, Round
from .rounds.enrolment import ATTEMPTS, Enrolment, pending_enrolments
from .rounds.link import Instructions, Link
from .rounds.quorum import Quorum
from .rounds.requests import Task
from .settings import Settings
from .state import C, State
from .stored import checkpoint
from .stored.folder import StateFolder

_MOST_EMPTY_ROUNDS = 10  # in a row. A round is empty if it has no usable reply.


class Run(ABC, Generic[C]):
    """The rounds of one federation. Each is `begin`, `aggregate`, `commit` and `end_round`.

    The module `kinds` has what differs between a plain run and one with secure aggregation.
    """

    _enrolment: Enrolment

    def __init__(self, settings: Settings, model: Arrays, sampling: dict[str, Any]) -> None:
        """Start from `model`, or from the checkpoint if `state_dir` has one."""
        self.sampling = sampling  # FedAvg's arguments, for the record
        self._folder = StateFolder(settings.state_dir) if settings.state_dir else None
        self._round_lock = ExitStack()
        with self.locked():
            self.state: State[C] = State(
                settings=settings,
                seed=secrets.randbits(63) if settings.seed is None else settings.seed,
                run_id=secrets.token_hex(16),
                round=0,
                layout=Layout.unknown(model),
                fingerprints={},
                model=Model(model, model),
                members=Members({}),
                controls=self._no_controls(self._folder.path if self._folder else None),
            )
            if self._folder:
                self.state = self._folder.resume(self.state, sampling)
        self.resumed = self.state.round  # the rounds that the checkpoint held
        self._last_complete = self.state.round  # the last round that was not empty
        self.round: Round[C] | None = None  # from `begin` until `commit`
        self.last: int | None = None  # the final round, if it is known
        self.stopped = False  # by `stop()`, or by `patience`
        self.quorum: Quorum | None = None  # which ends the wait for this round's training
        self._last_step = 0.0  # the time of the last step, or of the first round's start
        self._leaving: list[str] = []  # sites that are retired at the next checkpoint
        self._causes: Counter[str] = Counter()  # of the empty rounds since the last reply
        self._alarm = DivergenceAlarm(self.state)
        self.log, self.journal = Log(), Journal(self._folder)

    @abstractmethod
    def check_control(self) -> float:
        """The relative distance between c and the mean of the sites' controls."""

    @abstractmethod
    def _no_controls(self, folder: Path | None) -> C:
        """The empty store of controls that a new run starts with."""

    @abstractmethod
    def _new_round(self, link: Link, report: Report, size: CohortSize) -> Round[C]: ...

    def locked(self) -> AbstractContextManager[None]:
        """A block in which no other run can use the folder."""
        return self._folder.locked() if self._folder else nullcontext()

    def unlock_round(self) -> None:
        """Give up the lock that `begin` took, which is held while the sites train."""
        self._round_lock.close()

    @contextmanager
    def unlocking_on_error(self) -> Iterator[None]:
        """A block between `begin` and `commit`, whose failure ends the round."""
        try:
            yield
        except BaseException:
            self.unlock_round()
            raise

    def should_skip(self, number: int) -> bool:
        """Whether this round is already in the checkpoint, or comes after `stop()`.

        Flower's own loops always count from 1 to the end, so they ask for such rounds too.
        """
        return number <= self.resumed or (self.stopped and number > self.state.round)

    def begin(
        self,
        number: int,
        model: Sequence[NDArray],
        link: Link,
        cohort_size: CohortSize,
        available: int,
    ) -> Instructions:
        """Enrol any new nodes, sample the cohort and return its instructions."""
        state, report = self.state, Report()
        if number != state.round + 1:
            raise ScaffoldError(
                f"Round {number} cannot follow round {state.round}. Run the strategy "
                "without a wrapper around it, and make a new one for each run."
            )
        self._round_lock.enter_context(self.locked())
        with self.unlocking_on_error(), self._logging(report):
            self._adopt(model)
            self._wait_for_nodes(link, available)
            if number == self.resumed + 1:
                self._last_step = link.now()
            known = len(state.members.sites)
            will_train = any(self.sampling.values())
            self._enrolment.run(link, report, will_train=will_train)
            if not will_train:
                self.round, self.quorum = IdleRound(state, link, report, cohort_size), None
                return self.round.instruct()
            if len(state.members.sites) > known:
                self._alarm.forget()
            if (found := len(state.members.due(number))) < (wanted := cohort_size(0)):
                self.log.warn_once(f"Only {found} sites can train, not the {wanted} asked for.")
            if number == self.resumed + 1:
                self.log.quorum(state.settings, min(cohort_size(found), found))
            if number == self.last:
                for node in pending_enrolments(link):
                    report.warn(
                        "Still enrolling in the last round: {}", node, "The model is without it."
                    )
            self.quorum = self._quorum_of("train", number)
            self.round = self._new_round(link, report, cohort_size)
            return self.round.instruct()

    def aggregate(self, round: Round[C], gather: Callable[[], None]) -> dict[str, float]:
        """Let the round `gather` its replies, and take the step. Return SCAFFOLD's metrics."""
        state, report = self.state, round.report
        with self._logging(report):
            gather()
            if round.number == self.resumed + 1 and not round.is_idle:
                self._ask_until_answered(round)
        round.step()
        # Busy sites work during an evaluation too, so its time counts, in the next round.
        before, self._last_step = self._last_step, round.link.now()
        found = readings(state, report, round.link.traffic, self._last_step - before)
        report.readings = found
        if report.has_newcomer and state.settings.quorum < 1:  # as if it had just joined
            self._alarm.forget()
        self._alarm.observe(round.number, found, report.overflowed)
        if report.accepted and state.settings.controls:
            self.log.choices(state)
            self.log.coverage(state, report)
            warn_of_scales(state)
        return {f"scaffold/{name}": value for name, value in found.items()}

    def commit(self, model: Sequence[NDArray], before: Arrays, metrics: Mapping[str, Any]) -> bool:
        """End the round with the model and the metrics that the strategy has returned.

        `before` is the last round's model. Return whether the new one counts. It does not if no
        site has trained.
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
            stepped = self.state.model
            self._adopt(model)
            if has_undone(stepped, self.state.model, before, self.state.layout):
                self.state.model = Model(self.state.model.result, self.state.model.result)
                self.log.warn_once(
                    "The subclass took back most of the server's step, so the momentum and the "
                    "average start afresh from its model. Against broken sites, use outlier_limit."
                )
        self.round = None
        self.journal.record_training(round.number, metrics, report, self.state.members)
        self.log.round(round.number, self.last, report, metrics)
        if is_complete := bool(report.accepted) or round.is_idle:
            self._last_complete, self._causes = round.number, Counter()
        # With a metric to monitor, the checkpoint waits for the round's evaluations.
        if self._leaving or (is_complete and not self.state.settings.monitor):
            self._save()
        if not is_complete:
            logger.warning("No site trained in round %d, so the model is unchanged.", round.number)
            self._causes += report.causes
            if round.number - self._last_complete >= _MOST_EMPTY_ROUNDS:
                raise ScaffoldError(
                    f"No site has given a usable reply since round {self._last_complete}. Mend the "
                    f"cause: with a state_dir, a rerun goes on from there.{explain(self._causes)}"
                )
        return bool(report.accepted)

    def end_round(self, *, is_evaluation_sampled: bool) -> None:
        """Once a round's evaluations are in: keep its model if it is the best, and perhaps stop."""
        state = self.state
        if not (monitor := state.settings.monitor) or self._last_complete != state.round:
            return
        if monitor in self.journal.latest:
            sites = set() if is_evaluation_sampled else self.journal.sites_behind(monitor)
            self._compare_with_best(monitor, sites)
        with self.locked():
            self._save()
        if not state.best:
            self.journal.require(monitor)
        self._stop_if_out_of_patience()

    def rounds_since_heard(self) -> dict[str, int]:
        members = sorted(self.state.members.sites.items())
        return {site: self.state.round - member.last_heard for site, member in members}

    def evaluators(self, link: Link, size: CohortSize) -> list[int]:
        """The nodes to evaluate on."""
        is_last = self.state.round == self.last
        return evaluation.choose_nodes(self.state, link, size, self.log, is_last=is_last)

    def evaluation_quorum(self) -> Quorum | None:
        return self._quorum_of("evaluate", self.state.round)

    def note_config(self, number: int, config: Mapping[str, Any]) -> None:
        """Keep digests of a round's config. If the checkpoint has that round, say what differs."""
        given = {key: digest({}, repr(config[key])) for key in config if key != "server-round"}
        stored, self.state.train_config = self.state.train_config, given
        if stored is not None and number == self.resumed and stored != given:
            keys = sorted(key for key in stored | given if stored.get(key) != given.get(key))
            logger.info("The training config differs from the stored run's in %s.", listed(keys))

    def plan(self, last: int | None) -> None:
        """Take note of the final round."""
        self.last = last
        self._stop_if_out_of_patience()
        if last and self.resumed >= last:
            logger.warning(
                "Nothing was trained: state_dir %s already holds %d rounds, and its model is "
                "returned. Name another folder for a new run, or ask for more rounds.",
                printable(str(self.state.settings.state_dir)),
                self.resumed,
            )

    def retire(self, site: str) -> None:
        """Take a site out of the run: at once, or when the round under way ends."""
        if site in self.state.members.retired or site in self._leaving:
            return
        self._leaving.append(site)
        if not self.round:
            with self.locked():
                self._save()

    def _compare_with_best(self, monitor: str, sites: set[str]) -> None:
        state = self.state
        if state.best and state.best.sites != sites:
            self.log.warn_once(
                f"The sites behind {monitor!r} have changed. A round that lacks some cannot be "
                "the best, and new ones start the search afresh. A central metric avoids that."
            )
        new = Best(
            monitor=monitor,
            mode=str(state.settings.better),
            round=state.round,
            value=self.journal.latest[monitor],
            sites=sites,
            last_compared=state.round,
            arrays=state.layout.select(state.model.result, "trained", "buffer", "tied"),
        )
        state.stored_best = better_of(state.best, new) or state.stored_best

    def _stop_if_out_of_patience(self) -> None:
        best, settings = self.state.best, self.state.settings
        if best and best.is_out_of_patience(settings):
            self.stopped = True
            logger.info(
                "The run has stopped after round %d, as patience=%d rounds brought no better "
                "model. To train on, raise patience.",
                self.state.round,
                settings.patience,
            )

    def _quorum_of(self, task: Task, number: int) -> Quorum | None:
        if self.state.settings.quorum == 1:
            return None
        return Quorum(self.state, task, is_last=number == self.last)

    @contextmanager
    def _logging(self, report: Report) -> Iterator[None]:
        """A block after which the report's faults are logged, even if one of them ends the run."""
        try:
            yield
        finally:
            self.log.faults(report)
            self.log.outliers(report)

    def _ask_until_answered(self, round: Round[C]) -> None:
        """Offer a run's first round to every site, until one replies.

        A strategy is not told which round is the last, and no run may end with its initial model.
        """
        for _ in range(ATTEMPTS - 1):
            if not round.accepted:
                round.offer_again()
        if not round.accepted:
            raise ScaffoldError(f"No site gave a usable reply.{explain(round.report.causes)}")

    def _adopt(self, arrays: Sequence[NDArray]) -> None:
        """Take over any change that a subclass has made to the model."""
        state = self.state
        if len(arrays) != len(state.model.x):
            raise ScaffoldError(
                f"The strategy made {len(arrays)} arrays of {len(state.model.x)}. Keep the model's."
            )
        edited = dict(zip(state.model.x, arrays, strict=True))
        model = adopt(state.model, edited, state.layout)
        # As under FedAvg, the sites get what the subclass returns, which may obey a constraint.
        if model is not state.model and state.settings.asks_for_no_smoothing:
            model, state.is_edited = replace(model, x=model.result), True
        state.model = model

    def _wait_for_nodes(self, link: Link, available: int) -> None:
        members = self.state.members
        members.refresh(link.nodes())
        said = None
        while (connected := len(members.online)) < max(available, 1):
            if connected != said:
                logger.info("Waiting for nodes: %d connected, %d needed.", connected, available)
            said = connected
            time.sleep(1)
            members.refresh(link.nodes())

    def _save(self) -> None:
        state = self.state
        while self._leaving:
            site = self._leaving.pop(0)
            state.members.retire(site)
            state.controls.remove(site)
        # Empty rounds are not counted, so that a rerun trains them.
        if self._folder and self._last_complete:
            checkpoint.save(self._folder.path, state, self._last_complete, self.sampling)
