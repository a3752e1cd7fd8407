"""Finding out who an unknown node is, and making its site a member."""

import uuid
from collections import Counter, defaultdict
from typing import Any

from ..._core.errors import RejectedError, ScaffoldError, logger, naming
from ..._core.layout import Layout
from ..._core.messages import EnrolInstruction, EnrolReply, Init
from ..._core.storage import fingerprint
from ..members import Connection
from ..reported.report import Report, explain
from ..state import State
from ..stored.ledger import Ledger
from .checks import check_enrolment, weight_of
from .common import rounding_seed
from .link import Failure, Link
from .optimizer import Model
from .outliers import judge
from .own_state import check_own_state
from .quorum import Arrivals

ATTEMPTS = 3  # before a federation in which nobody answers is given up
_WAVES = 20  # of nodes that connect during one enrolment
_LONGEST_WAIT_FOR_NEWCOMERS = 8  # rounds

Replies = dict[int, EnrolReply]  # by node


class Enrolment:
    """The way into a run. In the first round, this is the warm start."""

    def __init__(self, state: State[Any], ledger: Ledger | None) -> None:
        """The sites' first controls go into the `ledger`. Without one they give none."""
        self._state, self._ledger = state, ledger
        self._init = state.settings.init if ledger and state.settings.controls else None
        self.asked: dict[
            int, EnrolInstruction
        ] = {}  # under a quorum, a reply may come rounds later

    def run(self, link: Link, report: Report) -> None:
        """Enrol the nodes that are due."""
        members = self._state.members
        self._attempt(link, report, self._state.round + 1)
        for _ in range(ATTEMPTS - 1):
            if not members.present():
                self._attempt(link, report, None)
        if not members.connections and not members.lapsed:
            raise ScaffoldError(f"No site could enrol.{explain(report.causes)}")

    def _attempt(self, link: Link, report: Report, due_in: int | None) -> None:
        members, number = self._state.members, self._state.round + 1
        # A node may be an absent member, whose gradient would be released only to be thrown away.
        cautious = len(members.present()) < len(members.sites) or bool(members.lapsed)
        asked: set[int] = set()
        replies: Replies = {}
        for _ in range(_WAVES):  # a simulation registers its nodes one by one
            if not (nodes := (members.unenrolled(due_in) | self.asked.keys()) - asked):
                break
            asked |= nodes
            replies |= self._ask(link, report, nodes, None if cautious else self._init)
            members.refresh(link.nodes())
            if not nodes & members.online & replies.keys():
                break
        known = members.sites.keys() | members.lapsed | members.retired
        new = {node for node, each in replies.items() if each.layout and each.site not in known}
        if new := {node for node in new if self.asked[node].init != self._init}:
            replies = {node: reply for node, reply in replies.items() if node not in new}
            replies |= self._ask(link, report, new, self._init)

        self._admit(
            report, {node: each for node, each in replies.items() if node in members.online}
        )
        self.asked = {node: self.asked[node] for node in _enrolling(link)}
        failed = asked - self.asked.keys() - {each.node for each in members.connections.values()}
        for node in sorted(failed):
            report.tell("{} did not enrol", node, "A site takes no part until it has.")
            members.postpone(node, number)
        report.not_enrolled = len(failed)
        if failed - members.online:  # it may crash each time, and return under a new id
            members.newcomers.postpone(number, _LONGEST_WAIT_FOR_NEWCOMERS)

    def _ask(self, link: Link, report: Report, nodes: set[int], init: Init | None) -> Replies:
        """The replies that pass their checks. Their controls go to disk as they come."""
        state = self._state
        instruction = EnrolInstruction(
            request_id=uuid.uuid4().hex,
            run_id=state.run_id,
            round=state.round + 1,
            model=state.model.x if self._ledger else {},
            init=init,
            names_open=self._layout_is_open(),
            secure=state.settings.secure_aggregation,
            bits=state.settings.bits,
            seed=rounding_seed(state) + 1,
        )
        fresh = sorted(nodes - _enrolling(link))
        self.asked |= dict.fromkeys(fresh, instruction.without_arrays())
        # Under a quorum, only a run that has nobody else to go on with waits for them.
        quorum, awaited = state.settings.quorum, set() if state.members.awake() else nodes
        wait = Arrivals(quorum, awaited) if quorum < 1 else None
        replies: Replies = {}
        layouts: dict[str, Layout] = {}  # one object for all the sites that agree
        for node, reply in link.exchange(((k, instruction) for k in fresh), EnrolReply, wait):
            if isinstance(reply, Failure):
                report.failure(node, reply)
                continue
            try:
                sent = None if node is None or node in replies else self.asked.get(node)
                if node is None or not sent or reply.request_id != sent.request_id:
                    raise RejectedError("It is late or repeated.")
                control = check_enrolment(reply, sent.model_copy(update=instruction.groups()))
                if reply.init and self._ledger:
                    weight_of(reply, state.settings.weighting)
                    self._ledger.put(reply.version, control)
                layout = reply.layout
                layout = layout and layouts.setdefault(layout.model_dump_json(), layout)
                replies[node] = reply.model_copy(update={"delta": {}, "layout": layout})
            except RejectedError as reason:
                report.reject(reply.site, reason)
            del reply  # or it would stay in memory while the next one arrives
        return replies

    def _admit(self, report: Report, replies: Replies) -> None:
        state, members = self._state, self._state.members
        # In the order of site ids, since node ids differ from run to run and sums round.
        ordered = sorted(replies.items(), key=lambda pair: pair[1].site)
        votes = Counter(reply.layout.model_dump_json() for _, reply in ordered if reply.layout)
        if votes and self._layout_is_open():
            _declare(state, Layout.model_validate_json(votes.most_common(1)[0][0]))
        claimants = defaultdict(set)
        for node, reply in ordered:
            claimants[reply.site].add(node)
        known, bind = set(members.sites), state.settings.bind_nodes
        admitted, with_control = [], set(state.controls.entries)
        for node, reply in ordered:
            refusal = members.refuse(reply.site, node, claimants[reply.site], bind)
            if refusal := refusal or _difference(state.layout, reply.layout):
                report.reject(reply.site, refusal)
                continue
            connection = Connection(node, self._enter_first_control(reply), reply.whole_model)
            members.admit(reply.site, connection, state.round + 1)
            if state.was_cut_short and not state.round:
                members.sites[reply.site].unanswered = 1
            check_own_state(members, reply.site, reply.own_state, state.round + 1, report)
            admitted.append(reply.site)
        self._weigh_first_controls(report, with_control)
        if back := [site for site in admitted if site in known]:
            logger.info("Back again: %s.", naming(back))
        if new := [site for site in admitted if site not in known]:
            logger.info("%s: %s.", "Joined" if state.round else "Enrolled", naming(new))

    def _enter_first_control(self, reply: EnrolReply) -> bool:
        """Count the control that the site gave, if any. Return whether it holds the one counted."""
        if not (ledger := self._ledger):
            return True
        # A known site's control stands: a restart or a resume must not change the result.
        if reply.init and reply.site not in ledger.entries:
            weight = weight_of(reply, self._state.settings.weighting)
            ledger.enter_first(reply.site, weight, reply.version)
        return reply.stored and ledger.version_of(reply.site) == reply.version

    def _weigh_first_controls(self, report: Report, known: set[str]) -> None:
        """A broken site's first control must not reach the others either."""
        if ledger := self._ledger:
            new = {site: entry for site, entry in ledger.entries.items() if site not in known}
            for site, verdict in judge(new, self._state, report, {})[0].items() if new else []:
                ledger.reweigh(site, trust=verdict.trust, balance=1.0)
            ledger.resum_if_imprecise()

    def _layout_is_open(self) -> bool:
        return not self._state.round and not self._state.members.sites


def _enrolling(link: Link) -> set[int]:
    return {errand.node for errand in link.errands() if errand.task == "enrol"}


def _declare(state: State[Any], layout: Layout) -> None:
    """Take the majority's layout, and with it the arrays' names."""
    x = dict(zip(layout.roles, state.model.x.values(), strict=True))
    state.layout, state.model = layout, Model(x, x)
    state.fingerprints = {k: fingerprint(each) for k, each in layout.select(x, "frozen").items()}


def _difference(ours: Layout, theirs: Layout | None) -> str | None:
    if not theirs or not ours.declared:
        return None
    for expected, found in zip(_describe(ours), _describe(theirs), strict=True):
        if found != expected:
            return (
                f"It has {found} where the federation has {expected}. "
                "Give every site the same model, with the same parameters frozen."
            )
    return None


def _describe(layout: Layout) -> list[str]:
    return [
        f"{name!r} ({role}{f' to {layout.ties[name]!r}' if role == 'tied' else ''})"
        for name, role in layout.roles.items()
    ]
