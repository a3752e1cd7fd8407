"""One round of training: the instructions that go out, and the replies folded as they come."""

import math
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .._core.algorithm import Arrays, Average, NDArray, blocks, next_control, sgd_move
from .._core.messages import Instruction, Layout, Reply
from .checks import NotFiniteError, RejectedError, check_control, check_update, weight_of
from .exchange import Answers, Tally, logger
from .ledger import Ledger, Member
from .roster import Roster
from .settings import Settings

_REPAIRS = {
    "ledger": "Site %r was out of step, and took its control from the ledger.",
    "global": "Site %r had lost its control. It trained uncorrected, and has a new one.",
}


@dataclass
class TrainingRound:
    number: int
    model: Arrays
    layout: Layout
    fingerprints: dict[str, str]
    settings: Settings
    ledger: Ledger
    roster: Roster
    tally: Tally

    reports: list[tuple[Any, dict[str, Any]]] = field(default_factory=list)  # examples, metrics
    _readings: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    _asked: dict[int, str] = field(default_factory=dict)  # node → site
    _ticket: str = ""

    def __post_init__(self) -> None:
        self._trained = self.layout.select(self.model, "trained")
        self._global_control = self.ledger.snapshot(self._trained)
        self._average = Average(self.model)

    def ask(self, sites: list[str]) -> Iterator[tuple[int, Instruction]]:
        """The instructions, made one at a time since each may carry a control."""
        self._asked = {self.roster.seats[site].node: site for site in sites}
        self._ticket = uuid.uuid4().hex
        return ((node, self._instruction(site)) for node, site in self._asked.items())

    def receive(self, answers: Answers) -> None:
        waiting = dict(self._asked)
        for node, reply in self.tally.replies(answers, self._asked):
            site = self._asked.get(node, reply.site)
            try:
                if node not in waiting or reply.ticket != self._ticket:
                    raise RejectedError("It is late or repeated.")
                if reply.site != site:
                    del self.roster.seats[waiting.pop(node)]
                    raise RejectedError(
                        f"Its node now calls itself {reply.site!r}, and must enrol."
                    )
                self._accept(site, reply)
                del waiting[node]
            except RejectedError as reason:
                self.tally.reject(f"site {site!r}", reason)
                self.tally.overflowed |= isinstance(reason, NotFiniteError)
            del reply  # or it would stay in memory while the next one arrives
        for site in waiting.values():
            # It may have trained and moved on, so its next instruction carries the ledger's c_i.
            self.roster.seats[site].in_step = False
            self.tally.missed.append(site)
            logger.warning("No usable reply from site %r: it counts as not selected.", site)

    def next_model(self) -> Arrays:
        model = self._average.apply(self.settings.server_learning_rate)
        return {name: model[self.layout.ties.get(name, name)] for name in model}

    def readings(self) -> dict[str, float]:
        """The cohort's weighted means of drift, lag and gate."""
        return {
            name: math.fsum(weight * value for weight, value in pairs)
            / math.fsum(weight for weight, _ in pairs)
            for name, pairs in self._readings.items()
        }

    def _instruction(self, site: str) -> Instruction:
        seat, version = self.roster.seats[site], self.ledger.members[site].version
        return Instruction(
            ticket=self._ticket,
            task="train",
            round=self.number,
            guard=self.settings.guard,
            version=version,
            fingerprints=self.fingerprints,
            model=self.layout.select(self.model, "trained", "buffer"),
            frozen=self.layout.select(self.model, "frozen") if seat.needs_frozen else {},
            global_control=self._global_control,
            control={} if seat.in_step else self.ledger.read(version),
        )

    def _accept(self, site: str, reply: Reply) -> None:
        weight = weight_of(reply, self.settings.weighting)
        check_update(reply, self._trained, self.layout.select(self.model, "buffer"))
        old, seat = self.ledger.members[site], self.roster.seats[site]
        if lost := reply.source == "global":
            self.ledger.read(old.version)  # verified here, as the reply's version cannot do it
        control = next_control(
            self._global_control if lost else self.ledger.view(old.version), reply.delta
        )
        size = check_control(reply, control)

        # Nothing has changed so far, and nothing is rejected from here on.
        member = Member(
            weight=weight,
            version=reply.version,
            squared_norm=size,
            last_heard=self.number,
            node=seat.node,
        )
        self.ledger.store(member.version, control)
        self.ledger.enter(site, member, control)
        moves = {name: self._move(name, reply, control) for name in self._trained}
        self._note("client-drift", weight, self._average.add(weight, moves, reply.buffers))

        # A site that was out of step is sent its control until it shows that it can keep one.
        seat.in_step = reply.kept and reply.source == "own"
        if reply.source != "own":
            logger.warning(_REPAIRS[reply.source], site)
            self.tally.repaired.append(site)
        self.tally.accepted.append(site)
        self.reports.append((reply.num_examples, reply.metrics))
        self._note("control-lag", weight, reply.lag)
        self._note("correction-kept", weight, reply.gate if self.settings.guard else None)

    def _move(self, name: str, reply: Reply, control: Arrays) -> Iterator[NDArray]:
        """The blocks of y − x, as sent or as the controls give them."""
        if name in reply.moves:
            yield from blocks(reply.moves[name])
            return
        controls = reply.delta[name], control[name], self._global_control[name]
        for delta, own, mean in zip(*map(blocks, controls), strict=True):
            yield sgd_move(delta, own, mean, reply.spans[name], reply.gate)

    def _note(self, name: str, weight: float, value: float | None) -> None:
        if value is not None:
            self._readings.setdefault(name, []).append((weight, value))
