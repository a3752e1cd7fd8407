"""A round in which the server may see each site's reply. Read it from top to bottom.

Flower does not commit a site's state together with its reply. So the ledger has every c_i, each
instruction names the one that its site must hold, and a reply counts whole or not at all.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache

from ..._core.algorithm import Arrays, aged, too_old, weighted_mean, widen
from ..._core.errors import RejectedError
from ..._core.layout import TieVotes
from ..._core.messages import TrainInstruction, TrainReply
from ..._core.storage import digest
from ..reported.report import Report
from ..state import State
from ..stored.ledger import Entry, Ledger
from .cached_buffers import CachedBuffers
from .checks import check_reply, check_shapes, weight_of
from .common import CohortSize, Round
from .link import Answers, Failure, Link, Requests, in_order
from .outliers import fewest_replies, judge
from .own_state import check_own_state
from .quorum import Quorum, busy_sites
from .tickets import Broadcast, Sent, Tickets
from .update import Update
from .weigh import Verdict, balance

_NO_REPLY = "It counts as not selected. Check the node's log, and the timeout."


class PlainRound(Round[Ledger]):
    """Sample, instruct, check, weigh and fold each reply, step.

    Under a quorum it may end while sites are still working. A later round counts them in full.
    """

    def __init__(
        self,
        state: State[Ledger],
        link: Link,
        report: Report,
        size: CohortSize,
        tickets: Tickets,
        cached_buffers: CachedBuffers,
        quorum: Quorum | None,
    ) -> None:
        super().__init__(state, link, report, size)
        self._tickets, self._quorum, self._tie_votes = tickets, quorum, TieVotes()
        self._cached_buffers = cached_buffers
        self._chance = 1.0  # of a free site to be sampled
        self._was_busy: set[str] = set()  # when the round began
        self._asked: dict[int, Sent] = {}  # by node, in this round or an earlier one
        self._guard_factors: list[
            tuple[float, float]
        ] = []  # each reply's weight, and its guard's mean t
        self._shapes: dict[str, tuple[int, ...]] = {}  # in which the replies have sent buffers

    def instruct(self) -> Requests:
        """S of the N sites. Those that are still training keep their places."""
        members, errands = self._state.members, self.link.errands()
        busy = self._was_busy = busy_sites(members, errands)
        for site in busy & members.connections.keys():
            members.connections[site].is_behind = True
        # No quorum waits for a dormant site, so it is tried beside the cohort.
        beside = members.dormant() if self._quorum and members.awake() else set()
        training = busy_sites(members, (each for each in errands if each.task == "train")) - beside
        due = set(members.due(self.number))
        size = max(self._size(len((due | training) - beside)), fewest_replies(self._state))
        places = size - len(training)
        free = sorted(due - busy - beside)
        cohort = self._sample(free, places) if places > 0 else []
        self._chance = len(cohort) / len(free) if free else 1.0
        return self._ask(cohort + sorted(due & beside - busy))

    def gather(self, answers: Answers[TrainReply]) -> None:
        """Check, weigh and fold each reply. A site without a good one counts as not selected."""
        if not self._quorum:  # otherwise timing decides the result anyway
            answers = in_order(answers, self._asked)
        self._take(self._checked(answers))

    def offer_again(self) -> None:
        self._missed, self.report.rejected = [], 0
        self.gather(self.link.exchange(self._ask(self._state.members.present()), TrainReply))

    def check(self, node: int | None, reply: TrainReply | Failure) -> Update | None:
        """The update in a reply, unless there is a reason to refuse it, which is reported."""
        sent = None if node is None else self._asked.get(node)
        if isinstance(reply, Failure):
            self.report.failure(sent.site if sent else node, reply)
            return None
        if sent and sent.site not in self._state.members.sites:  # it has been retired since
            return None
        try:
            sent = self._instruction_for(node, reply)
            check_own_state(
                self._state.members, sent.site, reply.own_state, sent.broadcast.round, self.report
            )
            update = check_reply(reply, sent, self._state)
            check_shapes(reply.buffers, self._shapes)
        except RejectedError as reason:
            self.report.reject(sent.site if sent else reply.site, reason)
            return None
        self._tickets.remove(update.sent)
        self._shapes |= {name: buffer.shape for name, buffer in reply.buffers.items()}
        if self._quorum:
            is_new = reply.site not in self._state.controls.entries
            self._quorum.count(update.sent.node, changes_shares=is_new)
        return update

    def spill(self, update: Update) -> Update:
        update.spill(self._tickets.disk)
        return update

    def take_chosen(self, updates: list[Update]) -> None:
        """Fold the updates that a subclass has chosen. It may have changed their weights."""
        usable, places = [], {node: place for place, node in enumerate(self._asked)}
        for update in sorted(updates, key=lambda each: places[each.sent.node]):
            try:
                weight_of(update.reply, self._state.settings.weighting)
                usable.append(update)
            except RejectedError as reason:
                self.report.reject(update.reply.site, reason)
        self._take(usable)

    def _take(self, updates: Iterable[Update]) -> None:
        """Weigh and fold the updates. Give up on every other site that is no longer working."""
        state, ledger = self._state, self._state.controls
        if state.settings.outlier_limit:  # all sizes must be known before the first fold
            held = {update.reply.site: update for update in map(self.spill, updates)}
            entries = {site: self._entry(update, update.drift()) for site, update in held.items()}
            for site, verdict in self._judge(entries).items():
                self._fold(held[site], verdict)
        else:
            for update in updates:
                self._fold(update, Verdict())
                del update  # or it would stay in memory while the next one arrives
            self._judge({site: ledger.entries[site] for site in self.accepted})
        self._balance()
        errands, heard = self.link.errands(), set(self.accepted)
        self._busy = busy_sites(state.members, errands)
        working = {errand.node for errand in errands if errand.task == "train"}
        for sent in self._asked.values():
            if sent.node not in working and sent.site not in heard:
                self._give_up(sent)
        self._asked = {}
        ledger.resum_if_imprecise()

    def _judge(self, entries: dict[str, Entry]) -> dict[str, Verdict]:
        asked = {sent.site: sent.broadcast for sent in self._asked.values()}
        when_asked = {site: broadcast.usual for site, broadcast in asked.items()}
        verdicts, usual = judge(entries, self._state, self.report, when_asked)
        for broadcast in asked.values():
            if broadcast.round == self.number:
                broadcast.usual = usual
        return verdicts

    def _fold(self, update: Update, verdict: Verdict) -> None:
        """Take in a reply that has passed its checks. Nothing here can refuse it."""
        reply, state, ledger = update.reply, self._state, self._state.controls
        ledger.put(reply.version, control := update.read("control"))  # it is written meanwhile
        is_late = update.sent.broadcast.round < self.number
        # A dormant site's lateness has no bound, so its update may be far too old.
        share = 0.0 if is_late and state.members.sites[reply.site].dormant else verdict.trust
        weight = weight_of(reply, state.settings.weighting) * share
        drift = self._add_move(update, weight, verdict.scale) if weight else update.drift()
        # c += w_i·Δc_i / Σ w_i, where the sum is over all N sites. Even with no trust the control
        # is stored, so that a site which has been mended is corrected, and earns its way back.
        ledger.enter(reply.site, replace(self._entry(update, drift), trust=verdict.trust), control)
        ledger.last_trained |= dict.fromkeys(update.read("delta"), self.number)
        state.layout.learn(update.moves().keys())
        if self._quorum:
            self._cached_buffers.keep(reply.site, weight, update.read("buffers"))

        self.accepted.append(reply.site)
        self.report.accept(reply, weight, share, late=is_late)
        connection = state.members.connections[reply.site]
        connection.is_behind &= is_late
        # A site that was out of step is sent its control until it shows that it can keep one.
        in_step = reply.stored and not reply.repaired and connection.node == update.sent.node
        state.members.heard(reply.site, self.number, in_step=in_step)

    def _add_move(self, update: Update, weight: float, scale: float) -> float:
        """y − x joins the mean over the cohort, for the x that the site was sent."""
        reply, moves, buffers = update.reply, update.moves(), self._rebased(update)
        drift = self._cohort_mean.add(weight, moves, buffers, reply.ties, scale)
        self._drifts.append((weight, scale**2 * drift))
        self._tie_votes.add([*moves, *buffers], reply.ties)
        if reply.guard_factor is not None:
            self._guard_factors.append((weight, reply.guard_factor))
        self.report.uncontrolled(buffers, reply.warnings)
        return drift

    def _balance(self) -> None:
        """On a network, let no site dominate c because it takes fewer steps."""
        if self._guard_factors and self._state.settings.guard == "auto":
            ledger = self._state.controls
            trained = {site: entry for site, entry in ledger.counted().items() if entry.steps}
            factors = balance(trained, weighted_mean(self._guard_factors))
            for site in self.accepted:
                ledger.reweigh(site, trust=trained[site].trust, balance=factors[site])

    def step(self) -> None:
        """Move x by the cohort's mean."""
        state = self._state
        state.layout.retie(self._tie_votes, state.model.x)
        unheard = (self._was_busy | self._busy) - set(self.accepted) - state.members.dormant()
        self._cached_buffers.add_to(self._cohort_mean, unheard, self._chance, state.layout)
        super().step()
        self._tickets.carry_over(state.model.x)

    def _ask(self, sites: list[str]) -> Requests:
        """Each site gets x and c, and the version of the c_i that the server has counted."""
        members, broadcast = self._state.members, Broadcast(self.instruction)
        cohort = [self._tickets.add(site, members.sites[site].node, broadcast) for site in sites]
        self._asked = {sent.node: sent for sent in self._tickets}
        return self._instructions(cohort)

    def _instructions(self, cohort: list[Sent]) -> Iterator[tuple[int, TrainInstruction]]:
        """Made one at a time, since each may carry a control."""
        whole, layout, ledger = self.instruction.model, self._state.layout, self._state.controls
        part = layout.select(whole, "trained", "buffer") if layout.declared else whole
        digest_of = cache(lambda is_whole: digest(whole if is_whole else part))
        for sent in cohort:
            connection = self._state.members.connections[sent.site]
            version = ledger.version_of(sent.site)
            own = {
                "request_id": sent.ticket,
                "version": version,
                "forget": too_old(ledger.ages_of(sent.site)),
                "model": whole if connection.whole_model else part,
                "model_digest": digest_of(connection.whole_model),
                "control": ledger.read(version) if version and not connection.in_step else {},
            }
            yield sent.node, self.instruction.model_copy(update=own)

    def _checked(self, answers: Answers[TrainReply]) -> Iterator[Update]:
        for node, reply in answers:
            if update := self.check(node, reply):
                yield update
            del reply, update

    def _instruction_for(self, node: int | None, reply: TrainReply) -> Sent:
        """The instruction that a reply answers."""
        members = self._state.members
        if node is None or not (sent := self._tickets.find(reply.request_id, node)):
            raise RejectedError("It is late or repeated.")
        if reply.site != sent.site:
            members.disconnect(sent.site)
            raise RejectedError(f"Its node now calls itself {reply.site!r}, and must enrol.")
        if sent.site not in members.connections:
            raise RejectedError("Its node must enrol again.")
        return sent

    def _entry(self, update: Update, drift: float) -> Entry:
        """The site's new line in the ledger."""
        reply, ledger = update.reply, self._state.controls
        rests = update.read("control").keys() - update.read("delta").keys()
        others = ledger.trained_since(self._state.members.sites[reply.site].last_heard)
        return Entry(
            weight=weight_of(reply, self._state.settings.weighting),
            version=reply.version,
            squared_norm=update.squared_control,
            steps=reply.steps,
            examples=float(reply.num_examples),
            move=math.sqrt(drift),
            buffers=update.buffer_change(),
            ages=aged(ledger.ages_of(reply.site), sorted(rests), others),
        )

    def _rebased(self, update: Update) -> Arrays:
        """The buffers. In a late reply, one that others train moves by y − x, like a parameter."""
        buffers, x = update.read("buffers"), self._state.model.x
        if update.sent.broadcast.round == self.number:
            return buffers
        start, _ = update.sent.broadcast.arrays()
        trained = self._state.layout.select(x, "trained").keys() & buffers.keys()
        return buffers | {name: widen(buffers[name]) - start[name] + x[name] for name in trained}

    def _give_up(self, sent: Sent) -> None:
        self._tickets.remove(sent)
        if sent.site in self._state.members.sites:
            self.report.unless_explained("No usable reply from {}", sent.site, _NO_REPLY)
            self._state.members.missed(sent.site)
            self._missed.append(sent.site)
