"""The controls when the server may see each one: a ledger, from which it repairs the sites.

Flower does not commit a site's state together with its reply. So each instruction names the
control that the site must hold, and a reply counts only if it leads to the control that it names.
"""

import math
import uuid
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np

from .._core import codec
from .._core.algorithm import (
    Arrays,
    NDArray,
    blocks,
    in_blocks,
    next_control,
    norm,
    sgd_move,
    squared_norm,
    starting_control,
)
from .._core.errors import logger
from .._core.messages import Enrolled, Train, Trained
from .._core.storage import digest
from . import checks
from .checks import NotFiniteError, RejectedError
from .exchange import Answers, Requests, in_order
from .ledger import Entry, Ledger
from .state import Round, State

_REPAIRS = {
    "ledger": "Site %r was out of step, and took its control from the ledger.",
    "lost": "Site %r had lost its control. It trained uncorrected, and has a new one.",
}


class LedgerControls(Ledger):
    def weight_of(self, site: str) -> float:
        return self.entries[site].weight if site in self.entries else 0.0

    def receive(self, reply: Enrolled, control: Arrays) -> None:
        self.put(reply.version, control)

    def admit(self, reply: Enrolled, weight: float) -> bool:
        # A known site's control stands: a restart or a resume must not change the result.
        if reply.init and reply.site not in self.entries:
            control = self.read(reply.version)
            size = squared_norm(array for _, array in sorted(control.items()))
            entry = Entry(weight=weight, version=reply.version, squared_norm=size)
            self.enter(reply.site, entry, control, {})
        return reply.kept and self._version(reply.site) == reply.version

    def instruct(self, state: State, round: Round) -> Requests:
        """Made one at a time, since each may carry a control."""
        round.instruction.ticket = uuid.uuid4().hex
        whole, layout = round.instruction.model, state.layout
        part = layout.select(whole, "trained", "buffer") if layout.declared else whole
        digest_of = cache(lambda is_whole: digest(whole if is_whole else part))

        def instruction(site: str) -> Train:
            connection, version = state.members.connections[site], self._version(site)
            own = {
                "version": version,
                "model": whole if connection.whole_model else part,
                "model_digest": digest_of(connection.whole_model),
                "control": self.read(version) if version and not connection.in_step else {},
            }
            return round.instruction.model_copy(update=own)

        return ((state.members.sites[site].node, instruction(site)) for site in round.cohort)

    def fold(self, state: State, round: Round, answers: Answers[Trained]) -> None:
        members, report, instruction = state.members, round.report, round.instruction
        asked = {members.sites[site].node: site for site in round.cohort}
        waiting = dict(asked)
        mean = instruction.decoded_control()
        mean_norm = norm(mean.values())
        for node, reply in report.replies(in_order(answers, asked), asked):
            site = asked.get(node, reply.site)
            try:
                if node not in waiting or reply.ticket != instruction.ticket:
                    raise RejectedError("It is late or repeated.")
                if reply.site != site:
                    members.disconnect(site)
                    raise RejectedError(
                        f"Its node now calls itself {reply.site!r}, and must enrol."
                    )
                self._accept(state, round, reply, mean, mean_norm)
                del waiting[node]
            except RejectedError as reason:
                report.reject(f"site {site!r}", reason)
                report.overflowed |= isinstance(reason, NotFiniteError)
            del reply  # or it would stay in memory while the next one arrives
        for site in waiting.values():
            logger.warning("No usable reply from site %r: it counts as not selected.", site)
            members.missed(site)
            report.missed.append(site)
        self.drop_old_rounding()

    def _accept(
        self, state: State, round: Round, reply: Trained, mean: Arrays, mean_norm: float
    ) -> None:
        site, settings, x, report = reply.site, state.settings, state.model.x, round.report
        weight = checks.weight_of(reply, settings.weighting)
        if site not in state.members.connections:
            raise RejectedError("Its node must enrol again.")
        trained = checks.check_update(reply, x, state.layout, settings.bits, settings.controls)
        delta = codec.decode(reply.delta, settings.bits, x)
        moves = codec.decode(reply.moves, settings.bits, x)

        # c_i += Δc_i. A match with the reply's version vouches for the old control too.
        old, holds = self.entries.get(site), reply.source in ("own", "ledger")
        before = self.view(old.version) if old else {}
        if old and not (holds and before.keys() == delta.keys()):
            before = self.read(old.version)
        start = starting_control(before if holds else {}, mean, {name: x[name] for name in delta})
        with np.errstate(over="ignore", invalid="ignore"):
            control = next_control(start, delta)
        size = checks.check_control(reply, control)
        norms = math.sqrt(size) + math.sqrt(old.squared_norm if old else 0) + 2 * mean_norm
        checks.check_values(reply, moves, x, norms)

        # Nothing has changed so far, and nothing is rejected from here on.
        self.put(reply.version, control)
        self.enter(
            site, Entry(weight=weight, version=reply.version, squared_norm=size), control, before
        )
        state.layout.learn(trained, reply.buffers, reply.ties)
        pieces: dict[str, Iterable[NDArray]] = {
            name: blocks(moves[name])
            if name in moves
            else _derived(name, reply, delta, control, mean)
            for name in trained
        }
        report.measure("client-drift", weight, round.mean.add(weight, pieces, reply.buffers))
        report.measure("control-lag", weight, reply.lag)
        report.measure("correction-kept", weight, reply.gate)
        report.site_metrics.append((reply.num_examples, reply.metrics))
        report.accepted.append(site)
        if repair := _REPAIRS.get(reply.source):
            logger.warning(repair, site)
            report.repaired.append(site)
        # A site that was out of step is sent its control until it shows that it can keep one.
        state.members.heard(site, round.number, in_step=reply.kept and not repair)

    def _version(self, site: str) -> str:
        return self.entries[site].version if site in self.entries else ""


def _derived(
    name: str, reply: Trained, delta: Arrays, control: Arrays, mean: Arrays
) -> Iterator[NDArray]:
    """The blocks of a y − x that was not sent, as the controls give it."""
    global_control = mean[name] if name in mean else np.zeros_like(delta[name])
    for pieces in in_blocks(delta[name], control[name], global_control):
        yield sgd_move(pieces[0], pieces[1], pieces[2], reply.step_sums[name], reply.gate)
