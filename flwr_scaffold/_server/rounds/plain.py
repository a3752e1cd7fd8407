"""A round in which the server may see each site's reply. Read it from top to bottom.

Flower does not commit a site's state together with its reply. So the ledger has every c_i, each
instruction names the one that its site must hold, and a reply counts whole or not at all.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache

from ..._core.algorithm import next_ages, too_old, weighted_mean
from ..._core.errors import RejectedError
from ..._core.layout import TieVotes
from ..._core.messages import TrainReply
from ..._core.storage import digest
from ..reported.report import Report
from ..silence import last_round_to_wait
from ..state import State
from ..stored.ledger import Entry, Ledger, Sizes
from ..stored.spill import SpillFile
from . import outliers
from .cached_buffers import CachedBuffers
from .checks import check_reply, check_shapes, weight_of
from .common import CohortSize, Round
from .link import Answers, Failure, Instructions, Link, in_order
from .own_state import check_own_state
from .quorum import Quorum
from .requests import Broadcast, TrainRequest, busy_sites
from .update import Update
from .weigh import NO_SIZES, Candidate, Score, balance

_NO_REPLY = "It counts as not selected. Check the node's log, and the timeout."
_EXPLODED = (
    "Its training has exploded: its gradient is far larger than any site's has been. If that "
    "happens often, lower the learning rate."
)
_NEW_NODE = (
    "It cannot show that it held the site's control, so it is not sent that, and trains once "
    "without correction. A site with a state_dir can show it."
)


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
        *,
        file: SpillFile,
        cached_buffers: CachedBuffers,
        quorum: Quorum | None,
    ) -> None:
        super().__init__(state, link, report, size)
        self._file, self._cached_buffers, self._quorum = file, cached_buffers, quorum
        self._cancel_forgotten()
        self._requests = _pending_training(link)  # by node; this round's are added
        self._was_busy = busy_sites(link.pending())  # when the round began
        self._chance = 1.0  # of an idle site to be sampled
        self._answering: set[int | None] = set()  # the nodes that have answered, if only in error
        self._chosen: list[str] | None = None  # by a subclass, if it has left some sites out
        self._largest_sound_control = outliers.largest_sound_control(state)
        self._tie_votes = TieVotes()
        self._guard_factors: list[tuple[float, float]] = []  # each after its reply's weight
        self._shapes: dict[str, tuple[int, ...]] = {}  # in which the replies have sent buffers

    def instruct(self) -> Instructions:
        """Sample the cohort. The sites that are still training keep their places in it."""
        members = self._state.members
        members.fall_behind(self._was_busy)
        due = set(members.due(self.number))
        # No quorum waits for a dormant site, so it is tried beside the cohort.
        beside = members.dormant() if self._quorum and members.able() else set()
        idle = due - self._was_busy
        cohort = self._choose(
            idle - beside, busy_sites(self._requests.values()) - beside, due - beside
        )
        return self._ask(cohort + sorted(idle & beside))

    def keep_only(self, nodes: Collection[int | None]) -> None:
        """Withdraw the instructions that a subclass does not send. Their sites are not missed."""
        new = [request for request in self._requests.values() if request.round == self.number]
        if withdrawn := [request for request in new if request.node not in nodes]:
            for request in withdrawn:
                del self._requests[request.node]
                self._state.members.sites[request.site].backoff = None  # or it could not be chosen
                self._pass_over(request.site)
            self._chosen = [request.site for request in new if request.node in nodes]
            self.is_idle = not self._requests

    def gather(self, answers: Answers[TrainReply]) -> None:
        """Check, weigh and fold each reply. A site without a good one counts as not selected."""
        if not self._quorum:  # otherwise timing decides the result anyway
            answers = in_order(answers, self._requests, self._file)
        self._take(self._checked(answers))

    def offer_again(self) -> None:
        self._silent, self.report.untrained, self.report.rejected = {}, [], 0
        present = self._state.members.present()
        sites = [site for site in present if self._chosen is None or site in self._chosen]
        self.gather(self.link.exchange(self._ask(sites), TrainReply))

    def check(self, node: int | None, reply: TrainReply | Failure) -> Update | None:
        """The update in a reply, unless there is a reason to refuse it, which is reported."""
        state = self._state
        request = None if node is None else self._requests.get(node)
        if not isinstance(reply, Failure) or reply.kind != "lost":
            self._answering.add(node)
        if isinstance(reply, Failure):
            self.report.failure(request.site if request else node, reply)
            return None
        if request and request.site not in state.members.sites:  # it has been retired since
            return None
        try:
            request = self._answered_request(request, reply)
            check_own_state(state, request.site, reply.own_state, request.round, self.report)
            if not reply.steps:
                self._take_untrained(request, reply)
                return None
            update = check_reply(reply, request, state)
            check_shapes(reply.buffers, self._shapes)
            if math.sqrt(update.squared_control) > self._largest_sound_control:
                raise RejectedError(_EXPLODED)
        except RejectedError as reason:
            self.report.reject(request.site if request else reply.site, reason)
            return None
        request.is_answered = True
        self._shapes |= {name: buffer.shape for name, buffer in reply.buffers.items()}
        if self._quorum:
            is_new = reply.site not in state.controls.entries
            self._quorum.count(request.node, changes_shares=is_new)
        return update

    def spill(self, update: Update) -> Update:
        update.spill(self._file)
        return update

    def take_chosen(self, updates: list[Update]) -> None:
        """Fold the updates that a subclass has chosen. It may have changed their weights."""
        usable, places = [], {node: place for place, node in enumerate(self._requests)}
        for update in sorted(updates, key=lambda update: places[update.request.node]):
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
            candidates = {
                site: self._candidate(update, update.drift(), update.starting_norms())
                for site, update in held.items()
            }
            for site, score in self._score(candidates).items():
                self._fold(held[site], score)
        else:  # the scores are only for the log
            candidates = {}
            for update in updates:
                candidates[update.reply.site] = self._fold(update, Score())
                del update  # or it would stay in memory while the next one arrives
            self._score(candidates)
        self._balance()
        self._busy = busy_sites(self.link.pending())
        requests, self._requests = self._requests.values(), _pending_training(self.link)
        answered = {*self.accepted, *self.report.untrained}
        for request in requests:
            if request.node not in self._requests and request.site not in answered:
                self._give_up(request)
        ledger.resum_if_imprecise()
        # Other sites can train in later rounds. Only the first round must not pass without any.
        if self.report.untrained and not (self.accepted or self._silent) and state.members.able():
            self.is_idle = self.number > 1 or self._chosen is not None

    def _score(self, candidates: dict[str, Candidate]) -> dict[str, Score]:
        scores, usual = outliers.score(candidates, self._state, self.report)
        for request in self._requests.values():
            if request.round == self.number:
                request.broadcast.usual = usual
        return scores

    def _fold(self, update: Update, score: Score) -> Candidate:
        """Take in a reply that has passed its checks. Nothing here can refuse it."""
        reply, state, ledger = update.reply, self._state, self._state.controls
        ledger.put(reply.version, control := update.read("control"))  # it is written meanwhile
        is_late = update.request.round < self.number
        # A dormant site's lateness has no bound, so its update may be far too old.
        share = 0.0 if is_late and state.members.sites[reply.site].dormant else score.trust
        weight = weight_of(reply, state.settings.weighting) * share
        drift = self._add_move(update, weight, score.scale) if weight else update.drift()
        # c += w_i·Δc_i / Σ w_i, where the sum is over all N sites. Even with no trust the control
        # is stored, so that a site which has been mended is corrected, and earns its way back.
        candidate = self._candidate(update, drift)
        ledger.enter(reply.site, replace(candidate.entry, trust=score.trust), control)
        ledger.last_trained |= dict.fromkeys(update.read("delta"), self.number)
        state.layout.learn(update.moves().keys())
        if self._quorum:
            self._cached_buffers.keep(reply.site, weight, update.read("buffers"))

        self.accepted.append(reply.site)
        self.report.accept(reply, weight, share, late=is_late)
        connection = state.members.connections[reply.site]
        connection.is_behind &= is_late
        # A site that was out of step is sent its control until it shows that it can keep one.
        in_step = reply.stored and not reply.repaired and connection.node == update.request.node
        state.members.heard(reply.site, self.number, in_step=in_step)
        return candidate

    def _add_move(self, update: Update, weight: float, scale: float) -> float:
        """y − x joins the mean over the cohort, for the x that the site was sent."""
        reply, moves, buffers = update.reply, update.moves(), update.read("buffers")
        if update.request.round < self.number:
            moves, buffers = update.rebased(self._state.model.x, self._state.layout)
        drift = self._cohort_mean.add(weight, moves, buffers, reply.ties, scale)
        self._drifts.append((weight, scale**2 * drift))
        self._state.is_adaptive |= reply.adaptive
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
        # What it takes to decode the late replies waits on disk, not in memory.
        for broadcast in {request.broadcast for request in self._requests.values()}:
            broadcast.spill(state.model.x, self._file)

    def _cancel_forgotten(self) -> None:
        """Give up on the requests that dormant sites have long left unanswered."""
        members = self._state.members
        for request in self.link.pending():
            if request.site and (member := members.sites.get(request.site)) and member.dormant:
                request.last_round = request.last_round or last_round_to_wait(member, self.number)
                if self.number > request.last_round:
                    self.link.cancel(request)
                    members.missed(request.site)
                    member.unanswered = request.round

    def _choose(self, idle: set[str], training: set[str], due: set[str]) -> list[str]:
        """Fill the cohort's open places with idle sites."""
        fewest = min(outliers.fewest_replies(self._state), outliers.LARGEST_FIRST_COHORT)
        places = max(self._size(len(due | training)), fewest) - len(training)
        if places <= 0:
            self._chance = 0.0 if idle else 1.0
            return []
        # A site that had nothing to train is asked as often as any, but takes no other's place.
        able = [site for site in idle if not self._state.members.sites[site].is_untrained]
        cohort = self._sample(able, places)
        self._chance = len(cohort) / len(able) if able else 1.0
        return sorted({*cohort, *self._sample(list(idle), places)})

    def _ask(self, sites: list[str]) -> Instructions:
        """Each site gets x and c, and the version of the c_i that the server has counted."""
        members, broadcast = self._state.members.sites, Broadcast(self.instruction)
        requests = [
            TrainRequest(node=members[site].node, round=self.number, site=site, broadcast=broadcast)
            for site in sites
        ]
        self._requests |= {request.node: request for request in requests}
        return self._instructions(requests)

    def _instructions(self, requests: list[TrainRequest]) -> Instructions:
        """Each request's instruction. They are made one at a time, as each may hold a control."""
        whole, layout, ledger = self.instruction.model, self._state.layout, self._state.controls
        part = layout.select(whole, "trained", "buffer") if layout.declared else whole
        digest_of = cache(lambda is_whole: digest(whole if is_whole else part))
        for request in requests:
            connection = self._state.members.connections[request.site]
            version = self._version_for(request)
            own = {
                "request_id": request.id,
                "version": version,
                "forget": too_old(ledger.ages_of(request.site)),
                "model": whole if connection.whole_model else part,
                "model_digest": digest_of(connection.whole_model),
                "control": ledger.read(version) if version and not connection.in_step else {},
            }
            yield request, self.instruction.model_copy(update=own)

    def _version_for(self, request: TrainRequest) -> str:
        """The version of the site's control, unless the node has no right to that control.

        Any node can claim an absent site's id. It must not get the version either, which is how a
        node shows that it held the control.
        """
        if not (entry := self._state.controls.entries.get(request.site)):
            return ""
        if entry.node == request.node or self.link.is_simulation:
            return entry.version
        if self._state.settings.controls:
            self.report.warn("A new node speaks for {}", request.site, _NEW_NODE)
        return ""

    def _checked(self, answers: Answers[TrainReply]) -> Iterator[Update]:
        for node, reply in answers:
            if update := self.check(node, reply):
                yield update
            del reply, update

    def _answered_request(self, request: TrainRequest | None, reply: TrainReply) -> TrainRequest:
        """The node's request, if this reply is the answer to it."""
        members = self._state.members
        if not request or request.is_answered or request.id != reply.request_id:
            raise RejectedError("It is late or repeated.")
        if reply.site != request.site:
            members.disconnect(request.site)
            raise RejectedError(f"Its node now calls itself {reply.site!r}, and must enrol.")
        if request.site not in members.connections:
            raise RejectedError("Its node must enrol again.")
        return request

    def _candidate(self, update: Update, drift: float, changed: Sizes = NO_SIZES) -> Candidate:
        """The site's new line in the ledger, with the trust that it had, ready to be scored."""
        reply, state, ledger = update.reply, self._state, self._state.controls
        untrained = update.read("control").keys() - update.read("delta").keys()
        others = ledger.trained_since(state.members.sites[reply.site].last_heard)
        entry = Entry(
            weight=weight_of(reply, state.settings.weighting),
            version=reply.version,
            squared_norm=update.squared_control,
            node=update.request.node,
            steps=reply.steps,
            examples=float(reply.num_examples),
            move=math.sqrt(drift),
            buffers=update.buffer_change(),
            ages=next_ages(ledger.ages_of(reply.site), sorted(untrained), others),
        )
        old = ledger.entries.get(reply.site, entry)
        # After a warm start, a site's first control is older than its first update.
        first_sizes = old.first_sizes or entry.sizes._replace(control=old.sizes.control)
        if not first_sizes.move:  # a learning rate may warm up from 0
            first_sizes = first_sizes._replace(move=entry.move)
        is_first = not old.first_sizes or reply.source in ("new", "lost")
        entry = replace(entry, trust=old.trust, first_sizes=first_sizes)
        return Candidate(entry, is_first, update.request.broadcast.usual, changed)

    def _take_untrained(self, request: TrainRequest, reply: TrainReply) -> None:
        """Take in the reply of a site that had nothing to train."""
        members, request.is_answered = self._state.members, True
        members.had_nothing_to_train(reply.site)
        members.connections[reply.site].in_step = reply.stored
        self._pass_over(reply.site)
        self.report.nothing_to_train(reply.site)
        if self._quorum:
            self._quorum.excuse(request.node)

    def _pass_over(self, site: str) -> None:
        if (entry := self._state.controls.entries.get(site)) and entry.counted:
            self._passed_over.add(site)

    def _give_up(self, request: TrainRequest) -> None:
        members, site = self._state.members, request.site
        if site in members.sites:
            self.report.warn_unless_explained("No usable reply from {}", site, _NO_REPLY)
            members.missed(site)
            if request.node in self._answering:
                self._silent[site] = "failing"
            else:
                self._silent[site], members.sites[site].unanswered = "absent", request.round


def _pending_training(link: Link) -> dict[int, TrainRequest]:
    return {
        request.node: request for request in link.pending() if isinstance(request, TrainRequest)
    }
