"""A run on the server: enrol, train, commit. Both strategies are thin adapters over this."""

import secrets
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._core.algorithm import Arrays
from .._core.errors import PAIRING, ScaffoldError
from .._core.storage import fingerprint
from .._flower.compatibility import refuse_rewriters
from . import history
from .alarm import DivergenceAlarm
from .checkpoint import CONTROLS, Progress, StateFolder
from .enrolment import Enrolment
from .exchange import Answers, Link, Requests, Tally, logger
from .ledger import Ledger
from .roster import Roster
from .settings import Settings
from .training import TrainingRound

_ATTEMPTS = 3  # before a federation in which nobody answers is given up


class Coordinator:
    def __init__(self, settings: Settings, model: Arrays, fraction: float, minimum: int) -> None:
        """Start from `model`, or from the checkpoint if `state_dir` has one."""
        self.settings = settings
        self._cohort = fraction, minimum
        self._roster = Roster()
        self._alarm = DivergenceAlarm(guarded=settings.guard)
        self._fingerprints: dict[str, str] | None = None
        self._round: TrainingRound | None = None
        self._leaving: list[str] = []
        self._first_round = 1

        fixed = settings.model_dump(exclude={"state_dir", "retire_after"})
        fixed |= {"fraction of sites per round": fraction, "fewest sites per round": minimum}
        seed = secrets.randbits(63) if settings.seed is None else settings.seed
        self.progress, self.model = Progress(seed=seed, settings=fixed), model
        self._folder = settings.state_dir and StateFolder(
            settings.state_dir.expanduser().absolute()
        )
        if not self._folder:
            self._scratch = tempfile.TemporaryDirectory(prefix="flwr-scaffold-")
            self.ledger = Ledger(Path(self._scratch.name), durable=False)
            return
        with self.working():
            self.ledger = Ledger(self._folder.path / CONTROLS, durable=True)
            self.progress, self.model = self._folder.resume(self.ledger, self.progress, model)
            history.rewind(self._folder.path, self.progress.round)
            self.ledger.prune()
        if self.progress.round:
            self._first_round += self.progress.round
            logger.info("Resuming after round %d from %s", self.progress.round, self._folder.path)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Take the state folder, and keep it until `rest` or an error."""
        try:
            if self._folder:
                self._folder.hold()
            yield
        except BaseException:
            self.rest()
            raise

    def rest(self) -> None:
        if self._folder:
            self._folder.release()

    def begin(self, number: int, model: Arrays, link: Link, available: int) -> Requests:
        """Enrol any new nodes, sample the cohort and return its instructions."""
        refuse_rewriters()
        if number != self.progress.round + 1:
            raise ScaffoldError(
                f"Round {number} cannot follow round {self.progress.round}. Run the strategy "
                "without a wrapper around it, and make a new one for each run."
            )
        self.model = dict(zip(self.model, model.values(), strict=True))
        self._wait(link, available)
        tally = self._enrol(link)
        self._retire_leavers()
        layout = self.progress.layout
        assert layout
        if self._fingerprints is None:
            frozen = layout.select(self.model, "frozen")
            self._fingerprints = {name: fingerprint(array) for name, array in frozen.items()}
        self._round = TrainingRound(
            number,
            self.model,
            layout,
            self._fingerprints,
            self.settings,
            self.ledger,
            self._roster,
            tally,
        )
        cohort = self._roster.sample(*self._cohort, self._draw("train"))
        if len(cohort) < self._cohort[1]:
            logger.warning(
                "Only %d sites can train, not the %d asked for.", len(cohort), self._cohort[1]
            )
        return self._round.ask(cohort)

    def collect(self, answers: Answers, link: Link) -> list[tuple[Any, dict[str, Any]]]:
        """Fold the replies. Return the example count and metrics of each accepted one."""
        training = self._round
        assert training
        training.receive(answers)
        # A strategy is not told which round is the last. To be sure that no run ends with its
        # initial model, its first round is offered to every site, and may not stay empty.
        attempts = 1
        while training.number == self._first_round and not training.tally.accepted:
            if attempts == _ATTEMPTS:
                raise ScaffoldError(f"No site gave a usable reply.{training.tally.explain()}")
            training.receive(link.exchange(training.ask(self._roster.present())))
            attempts += 1
        return training.reports

    def commit(self, site_metrics: Mapping[str, Any]) -> tuple[dict[str, float], dict[str, int]]:
        """End the round. Return SCAFFOLD's metrics, and the rounds since each site was heard."""
        training, self._round = self._round, None
        assert training
        number, tally = training.number, training.tally
        self.model = training.next_model()
        self._count_silence(tally)
        self._retire_leavers()

        members = sorted(self.ledger.members.items())
        silence = {site: number - member.last_heard for site, member in members}
        readings = training.readings()
        readings["control-norm"], readings["control-spread"] = self.ledger.norm_and_spread()
        readings |= {
            "longest-silence": max(silence.values(), default=0),
            "accepted": len(tally.accepted),
            "rejected": tally.rejected,
            "repaired": len(tally.repaired),
            "missed": len(tally.missed),
        }
        self._alarm.observe(number, readings, tally.overflowed)
        metrics = {f"scaffold/{name}": value for name, value in readings.items()}

        sites = {"accepted": tally.accepted, "repaired": tally.repaired, "missed": tally.missed}
        self.record(number, "train", {**site_metrics, **metrics}, **sites, silence=silence)
        self.progress.round = number
        self._save()
        return metrics, silence

    def evaluators(self, link: Link, fraction: float, minimum: int) -> list[int]:
        """The nodes to evaluate on."""
        if fraction == 0:
            return []
        self._roster.refresh(link.nodes())
        sites = self._roster.sample(fraction, minimum, self._draw("evaluate"))
        return [self._roster.seats[site].node for site in sites]

    def record(self, number: int, kind: str, metrics: Mapping[str, Any], **facts: Any) -> None:
        if self._folder and metrics:
            history.append(self._folder.path, number, kind, metrics, **facts)

    def retire(self, site: str) -> None:
        if site in self.progress.retired or site in self._leaving:
            return
        if site not in self.ledger.members:
            raise ValueError(f"Cannot retire {site!r}: it is not one of the strategy's members.")
        self._leaving.append(site)
        if not self._round:  # otherwise it leaves when the round ends
            resting = self._folder and not self._folder.held
            with self.working():
                self._retire_leavers()
                self._save()
            if resting:
                self.rest()

    def _wait(self, link: Link, available: int) -> None:
        self._roster.refresh(link.nodes())
        while (connected := len(self._roster.online)) < max(available, 1):
            logger.info("Waiting for nodes: %d connected, %d needed.", connected, available)
            time.sleep(1)
            self._roster.refresh(link.nodes())

    def _enrol(self, link: Link) -> Tally:
        tally, members = Tally(), len(self.ledger.members)
        enrolment = Enrolment(self.settings, self.progress, self.ledger, self._roster, tally)
        enrolment.run(self.model, link, insist=False)
        for _ in range(_ATTEMPTS - 1):
            if not self._roster.present():
                enrolment.run(self.model, link, insist=True)
        if not (self._roster.seats and self.progress.layout):
            raise ScaffoldError(f"No site could enrol.{tally.explain()}\n{PAIRING}")
        if len(self.ledger.members) > members:
            self._alarm.forget()
        self.model = dict(zip(self.progress.layout.roles, self.model.values(), strict=True))
        return tally

    def _count_silence(self, tally: Tally) -> None:
        absent = self.ledger.members.keys() - self._roster.present()
        for site in sorted(absent.union(tally.missed).difference(tally.accepted)):
            missed = self.ledger.members[site].missed + 1
            self.ledger.amend(site, missed=missed)
            if self.settings.retire_after and missed >= self.settings.retire_after:
                logger.warning("Retired site %r after %d silent rounds.", site, missed)
                self.ledger.remove(site)
                self._roster.seats.pop(site, None)

    def _retire_leavers(self) -> None:
        for site in self._leaving:
            logger.info("Retired site %r.", site)
            self.progress.retired.append(site)
            if site in self.ledger.members:
                self.ledger.remove(site)
            if seat := self._roster.seats.pop(site, None):
                self._roster.dismiss(seat.node)
        self._leaving.clear()

    def _save(self) -> None:
        if self._folder:
            self._folder.save(self.progress, self.model, self.ledger)
        self.ledger.prune()

    def _draw(self, purpose: str) -> str:
        return f"{self.progress.seed}/{self.progress.round}/{purpose}"
