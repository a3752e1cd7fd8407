"""A round in which the server may see each site's reply. Read it from top to bottom.

Flower does not commit a site's state together with its reply. So the ledger has every c_i, each
instruction names the one that its site must hold, and a reply counts whole or not at all.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from ..._core.algorithm import Arrays, CohortMean, cast_like, widen
from ..._core.errors import RejectedError
from ..._core.layout import TieVotes
from ..._core.messages import TrainInstruction, TrainReply
from ..._core.storage import digest
from ..reported.report import Report
from ..state import State
from ..stored.ledger import Ledger
from . import common, quorum
from .checks import Update, check_reply, check_shapes
from .in_flight import Broadcast, InFlight, Sent
from .link import Answers, Failure, Link, Requests, in_order

_NO_REPLY = "It counts as not selected. Check the node's log, and the timeout."


class PlainRound:
    """Sample, instruct, check and fold each reply, step.

    Under a quorum it may end while sites are still working. A later round counts them in full.
    """

    def __init__(
        self,
        state: State,
        ledger: Ledger,
        in_flight: InFlight,
        link: Link,
        report: Report,
        *,
        is_last: bool,
    ) -> None:
        self.number, self.link, self.report = state.round + 1, link, report
        self.instruction = common.shared_instruction(state)
        self._state, self._ledger, self._in_flight = state, ledger, in_flight
        self._cohort_mean, self._tie_votes = CohortMean(state.model.x), TieVotes()
        self._is_last = is_last
        self._cohort: set[str] = set()
        self._usable: set[str] = set()  # the sites whose replies have passed their checks

    def sample(self, size: common.CohortSize) -> list[str]:
        """S of the N sites. Those that are still training keep their places."""
        members, busy = self._state.members, self._busy()
        training = {sent.site for sent in self._in_flight} & busy.keys()
        members.behind = set() if self._is_last else members.behind | busy.keys()
        due = members.due(self.number)
        places = max(size(len({*due, *training})), 1) - len(training)
        idle = [site for site in due if site not in busy] if places > 0 else []
        return common.sample_cohort(self._state, idle, lambda _: places)

    def instruct(self, sites: list[str]) -> Requests:
        """Each site gets x and c, and the version of the c_i that the server has counted."""
        members, broadcast = self._state.members, Broadcast(self.instruction)
        sent = [self._in_flight.add(site, members.sites[site].node, broadcast) for site in sites]
        self._cohort = {each.site for each in self._in_flight} & members.sites.keys()
        return self._instructions(sent)

    def may_end(self) -> bool:
        """Whether a quorum has answered, or all that will, and no busy site is too late.

        The last round waits for everyone, so that the final model leaves no site out.
        """
        if (share := self._state.settings.quorum) == 1:
            return False
        busy = self._busy()
        if self._is_last:
            return not busy
        has_quorum = len(self._usable) >= quorum.needed(share, len(self._cohort))
        if not has_quorum and self._cohort & busy.keys():
            return False
        return not quorum.is_too_late(busy, self._state.shares(), self.number + 1)

    def gather(self, answers: Answers[TrainReply]) -> None:
        """Check and fold each reply. A site without a good one counts as not selected."""
        members, asked = self._state.members, {sent.node: sent.site for sent in self._in_flight}
        if self._state.settings.quorum == 1:  # otherwise timing decides the result anyway
            answers = in_order(answers, asked)
        for node, reply in self.report.replies(answers, asked):
            if node not in asked or asked[node] in members.sites:  # or it has been retired since
                self._take(node, reply, asked.get(node, reply.site))
            del reply  # or it would stay in memory while the next one arrives
        members.busy, pending = set(self._busy()), self.link.busy()
        for sent in self._in_flight:
            if sent.node not in pending:
                self._give_up(sent)
        self._in_flight.carry_over()
        self._ledger.resum_if_imprecise()

    def _take(self, node: int, reply: TrainReply, site: str) -> None:
        try:
            sent = self._instruction_for(node, reply)
            update = check_reply(reply, sent.broadcast, self._state, self._ledger)
            check_shapes(reply.buffers, self._cohort_mean)
        except RejectedError as reason:
            self.report.reject(site, reason)
        else:
            self._in_flight.remove(sent)
            self._fold(update, sent)

    def _fold(self, update: Update, sent: Sent) -> None:
        """Take in a reply that has passed its checks. Nothing here can refuse it."""
        reply, state, is_late = update.reply, self._state, sent.broadcast.round < self.number
        # c += w_i·Δc_i / Σ w_i, where the sum is over all N sites.
        self._ledger.put(reply.version, update.control)
        self._ledger.enter(reply.site, update.entry, update.control, update.old_control)
        # y − x joins the mean over the cohort, for the x that the site was sent.
        buffers = self._rebased(update) if is_late else reply.buffers
        drift = self._cohort_mean.add(update.entry.weight, update.moves, buffers, reply.ties)
        state.layout.learn(update.moves.keys())
        self._ledger.last_trained |= dict.fromkeys(reply.delta, self.number)
        self._tie_votes.add([*update.moves, *reply.buffers], reply.ties)

        self._usable.add(reply.site)
        if not is_late:
            state.members.behind.discard(reply.site)
        self.report.accept(reply, update.entry.weight, drift, late=is_late)
        # A site that was out of step is sent its control until it shows that it can keep one.
        same_node = state.members.connections[reply.site].node == sent.node
        in_step = reply.kept and not reply.repaired and same_node
        state.members.heard(reply.site, self.number, in_step=in_step)

    def step(self) -> None:
        """Move x by the cohort's mean."""
        self._state.layout.retie(self._tie_votes, self._state.model.x)
        common.close(self._state, self._cohort_mean, self.report)

    def model_in(self, node: int, reply: TrainReply | Failure) -> Arrays | None:
        """The model y that a good reply stands for. Nothing is folded."""
        if isinstance(reply, Failure) or not (sent := self._in_flight.find(reply.ticket, node)):
            return None
        try:
            update = check_reply(reply, sent.broadcast, self._state, self._ledger)
        except RejectedError:
            return None
        self._usable.add(sent.site)
        x = update.start
        y = x | reply.buffers
        for name, pieces in update.moves.items():
            move = np.concatenate([np.zeros(0, x[name].dtype), *pieces]).reshape(x[name].shape)
            y[name] = cast_like(np.asarray(x[name] + move), x[name])
        return {name: y[reply.ties.get(name, name)] for name in y}

    def _busy(self) -> dict[str, int]:
        """The members that are still training or evaluating, each with the round that asked it."""
        members = self._state.members.sites
        if not (nodes := self.link.busy()) or self._state.settings.quorum == 1:
            return {}
        sites = {member.node: site for site, member in members.items()}
        sites |= {sent.node: sent.site for sent in self._in_flight if sent.site in members}
        return {sites[node]: asked for node, asked in nodes.items() if node in sites}

    def _give_up(self, sent: Sent) -> None:
        self._in_flight.remove(sent)
        if sent.site in self._state.members.sites:
            self.report.unless_explained("No usable reply from {}", sent.site, _NO_REPLY)
            self._state.members.missed(sent.site)
            self.report.missed.append(sent.site)

    def _rebased(self, update: Update) -> Arrays:
        """A late reply's buffers. One that others train moves by y − x, like a parameter."""
        buffers, x = update.reply.buffers, self._state.model.x
        trained = self._state.layout.select(x, "trained").keys() & buffers.keys()
        return buffers | {k: widen(buffers[k]) - update.start[k] + x[k] for k in trained}

    def _instructions(self, cohort: list[Sent]) -> Iterator[tuple[int, TrainInstruction]]:
        """Made one at a time, since each may carry a control."""
        whole, layout, ledger = self.instruction.model, self._state.layout, self._ledger
        part = layout.select(whole, "trained", "buffer") if layout.declared else whole
        digest_of = cache(lambda is_whole: digest(whole if is_whole else part))
        for sent in cohort:
            connection = self._state.members.connections[sent.site]
            version = ledger.version_of(sent.site)
            own = {
                "ticket": sent.ticket,
                "version": version,
                "forget": ledger.too_old(sent.site),
                "model": whole if connection.whole_model else part,
                "model_digest": digest_of(connection.whole_model),
                "control": ledger.read(version) if version and not connection.in_step else {},
            }
            yield sent.node, self.instruction.model_copy(update=own)

    def _instruction_for(self, node: int, reply: TrainReply) -> Sent:
        """The instruction that a reply answers."""
        members = self._state.members
        if not (sent := self._in_flight.find(reply.ticket, node)):
            raise RejectedError("It is late or repeated.")
        if reply.site != sent.site:
            members.disconnect(sent.site)
            raise RejectedError(f"Its node now calls itself {reply.site!r}, and must enrol.")
        if sent.site not in members.connections:
            raise RejectedError("Its node must enrol again.")
        return sent
