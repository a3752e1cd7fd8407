"""A round in which the server may see each site's reply. Read it from top to bottom.

Flower does not commit a site's state together with its reply. So the ledger has every c_i, each
instruction names the one that its site must hold, and a reply counts whole or not at all.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from ..._core.algorithm import Arrays, CohortMean, cast_like
from ..._core.errors import RejectedError, logger
from ..._core.layout import TieVotes
from ..._core.messages import TrainInstruction, TrainReply
from ..._core.storage import digest
from ..reported.report import Report
from ..state import State
from ..stored.ledger import Ledger
from . import common
from .checks import Update, check_reply, check_shapes
from .in_flight import Broadcast, InFlight, Sent
from .link import Answers, Failure, Link, Requests, in_order


class PlainRound:
    """Sample, instruct, check and fold each reply, step."""

    def __init__(
        self, state: State, ledger: Ledger, in_flight: InFlight, link: Link, report: Report
    ) -> None:
        self.number, self.link, self.report = state.round + 1, link, report
        self.instruction = common.shared_instruction(state)
        self._state, self._ledger, self._in_flight = state, ledger, in_flight
        self._cohort_mean, self._tie_votes = CohortMean(state.model.x), TieVotes()

    def sample(self, size: common.CohortSize) -> list[str]:
        """S of the N sites."""
        return common.sample_cohort(self._state, self._state.members.due(self.number), size)

    def instruct(self, cohort: list[str]) -> Requests:
        """Each site gets x and c, and the version of the c_i that the server has counted."""
        members, broadcast = self._state.members, Broadcast(self.instruction)
        sent = [self._in_flight.add(site, members.sites[site].node, broadcast) for site in cohort]
        return self._instructions(sent)

    def gather(self, answers: Answers[TrainReply]) -> None:
        """Check and fold each reply. A site without a good one counts as not selected."""
        asked = {sent.node: sent.site for sent in self._in_flight}
        for node, reply in self.report.replies(in_order(answers, asked), asked):
            try:
                sent = self._instruction_for(node, reply)
                update = check_reply(reply, sent.broadcast, self._state, self._ledger)
                check_shapes(reply.buffers, self._cohort_mean)
            except RejectedError as reason:
                self.report.reject(f"site {asked.get(node, reply.site)!r}", reason)
            else:
                self._in_flight.remove(sent)
                self._fold(update)
                del update
            del reply  # or it would stay in memory while the next one arrives
        for sent in self._in_flight:
            logger.warning("No usable reply from site %r: it counts as not selected.", sent.site)
            self._in_flight.remove(sent)
            self._state.members.missed(sent.site)
            self.report.missed.append(sent.site)
        self._ledger.resum_if_imprecise()

    def _fold(self, update: Update) -> None:
        """Take in a reply that has passed its checks. Nothing here can refuse it."""
        reply, state = update.reply, self._state
        # c += w_i·Δc_i / Σ w_i, where the sum is over all N sites.
        self._ledger.put(reply.version, update.control)
        self._ledger.enter(reply.site, update.entry, update.control, update.old_control)
        # y − x joins the mean over the cohort.
        drift = self._cohort_mean.add(update.entry.weight, update.moves, reply.buffers, reply.ties)
        state.layout.learn(update.moves.keys())
        self._ledger.last_trained |= dict.fromkeys(reply.delta, self.number)
        self._tie_votes.add([*update.moves, *reply.buffers], reply.ties)

        self.report.accept(reply, update.entry.weight, drift)
        # A site that was out of step is sent its control until it shows that it can keep one.
        state.members.heard(reply.site, self.number, in_step=reply.kept and not reply.repaired)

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
        x = sent.broadcast.model
        y = x | reply.buffers
        for name, pieces in update.moves.items():
            move = np.concatenate([np.zeros(0, x[name].dtype), *pieces]).reshape(x[name].shape)
            y[name] = cast_like(np.asarray(x[name] + move), x[name])
        return {name: y[reply.ties.get(name, name)] for name in y}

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
