"""Finding out who an unknown node is, and making its site a member."""

from collections import Counter, defaultdict
from typing import Any

from ..._core.algorithm import Arrays
from ..._core.errors import RejectedError, ScaffoldError, logger, naming
from ..._core.layout import Layout
from ..._core.messages import EnrolInstruction, EnrolReply, Init
from ..._core.storage import fingerprint
from ..members import Connection
from ..model import Model
from ..reported.report import Report, explain
from ..state import State
from ..stored.ledger import Ledger
from . import outliers
from .checks import check_enrolment, weight_of
from .common import rounding_seed
from .link import Failure, Link
from .own_state import check_own_state
from .quorum import EnrolmentQuorum
from .requests import EnrolRequest
from .weigh import Candidate

ATTEMPTS = 3  # before a federation in which nobody answers is given up
_WAVES = 20  # of nodes that connect during one enrolment
_LONGEST_WAIT_FOR_NEWCOMERS = 8  # rounds

Replies = dict[int, EnrolReply]  # by node


class Enrolment:
    """The exchange in which new nodes say which site they are, and may give a first control."""

    def __init__(self, state: State[Any], ledger: Ledger | None) -> None:
        """The sites' first controls go into the `ledger`. Without one they give none."""
        self._state, self._ledger = state, ledger
        self._init: Init | None = None

    def run(self, link: Link, report: Report, *, will_train: bool) -> None:
        """Enrol the nodes that are due. For a round that only evaluates, none gives a control."""
        members, settings = self._state.members, self._state.settings
        self._init = settings.init if will_train and self._ledger and settings.controls else None
        self._attempt(link, report, self._state.round + 1)
        for _ in range(ATTEMPTS - 1):
            if not members.present():
                self._attempt(link, report, None)
        if will_train and not members.connections and not members.expired:
            raise ScaffoldError(f"No site could enrol.{explain(report.causes)}")

    def _attempt(self, link: Link, report: Report, due_in: int | None) -> None:
        """Ask the nodes that are due in a round, or else all that have not enrolled."""
        members, number = self._state.members, self._state.round + 1
        # A new node may be an absent member, whose gradient is not needed. Then ask first who it
        # is, and only in a second exchange for a control.
        may_be_known = len(members.present()) < len(members.sites) or bool(members.expired)
        requests = pending_enrolments(link)  # under a quorum, a reply may come rounds later
        asked: set[int] = set()
        replies: Replies = {}
        for _ in range(_WAVES):  # a simulation registers its nodes one by one
            if not (nodes := (members.unenrolled(due_in) | requests.keys()) - asked):
                break
            asked |= nodes
            replies |= self._ask(
                link, report, requests, nodes, None if may_be_known else self._init
            )
            members.refresh(link.nodes())
            if not nodes & members.online & replies.keys():
                break
        known = members.sites.keys() | members.expired | members.retired
        without_control = {
            node
            for node, reply in replies.items()
            if reply.layout and reply.site not in known
            if requests[node].instruction.init != self._init
        }
        if without_control:
            replies = {node: replies[node] for node in replies.keys() - without_control}
            replies |= self._ask(link, report, requests, without_control, self._init)

        self._admit(report, {node: replies[node] for node in replies.keys() & members.online})
        failed = asked - pending_enrolments(link).keys() - members.enrolled_nodes()
        for node in sorted(failed):
            report.warn("{} did not enrol", node, "A site does not train until it has.")
            members.postpone(node, number)
        report.not_enrolled = len(failed)
        if failed - members.online:  # it may crash each time, and return under a new id
            members.newcomers.postpone(number, _LONGEST_WAIT_FOR_NEWCOMERS)

    def _ask(
        self,
        link: Link,
        report: Report,
        requests: dict[int, EnrolRequest],
        nodes: set[int],
        init: Init | None,
    ) -> Replies:
        """Add to the `requests`, and return the replies that pass their checks."""
        state, instruction = self._state, self._instruction(init)
        bare = instruction.without_arrays()
        new = [
            EnrolRequest(node=node, round=instruction.round, instruction=bare)
            for node in sorted(nodes - pending_enrolments(link).keys())
        ]
        requests |= {request.node: request for request in new}
        instructions = (
            (request, instruction.model_copy(update={"request_id": request.id})) for request in new
        )
        # Under a quorum, wait for the new nodes only if no member could train without them.
        quorum, awaited = state.settings.quorum, set() if state.members.awake() else nodes
        wait = EnrolmentQuorum(quorum, awaited) if quorum < 1 else None
        replies: Replies = {}
        layouts: dict[str, Layout] = {}  # one object for all the sites that agree
        for node, reply in link.exchange(instructions, EnrolReply, wait):
            request = None if node is None or node in replies else requests.get(node)
            if isinstance(reply, Failure):
                report.failure(node, reply)
                if node and reply.kind == "error":
                    state.members.failed_to_enrol.add(node)
            elif not request or request.id != reply.request_id:
                report.reject(reply.site, "It is late or repeated.")
            elif self._accept(reply, request, instruction.model, report):
                layout = reply.layout
                layout = layout and layouts.setdefault(layout.model_dump_json(), layout)
                replies[request.node] = reply.model_copy(update={"delta": {}, "layout": layout})
            del reply  # or it would stay in memory while the next one arrives
        return replies

    def _instruction(self, init: Init | None) -> EnrolInstruction:
        state = self._state
        return EnrolInstruction(
            request_id="",
            run_id=state.run_id,
            round=state.round + 1,
            model=state.model.x if self._ledger else {},
            init=init,
            names_open=self._layout_is_open(),
            secure=state.settings.secure_aggregation,
            bits=state.settings.bits,
            seed=rounding_seed(state) + 1,
        )

    def _accept(self, reply: EnrolReply, request: EnrolRequest, x: Arrays, report: Report) -> bool:
        """Check a reply, and put its control on disk. Return whether it has passed."""
        try:
            control = check_enrolment(reply, request.instruction.model_copy(update={"model": x}))
            if reply.init and self._ledger:
                weight_of(reply, self._state.settings.weighting)
                self._ledger.put(reply.version, control)
        except RejectedError as reason:
            report.reject(reply.site, reason)
            return False
        return True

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
            members.failed_to_enrol.discard(node)
        known, bind = set(members.sites), state.settings.bind_nodes
        admitted, with_control = [], set(state.controls.entries)
        for node, reply in ordered:
            refusal = members.refuse(reply.site, node, claimants[reply.site], bind)
            if refusal := refusal or _difference(state.layout, reply.layout):
                report.reject(reply.site, refusal)
                continue
            connection = Connection(node, self._enter_control(node, reply), reply.whole_model)
            members.admit(reply.site, connection, state.round + 1)
            check_own_state(state, reply.site, reply.own_state, state.round + 1, report)
            state.is_adaptive |= reply.adaptive
            admitted.append(reply.site)
        self._weigh_first_controls(report, with_control)
        if back := [site for site in admitted if site in known]:
            logger.info("Back again: %s.", naming(back))
        if new := [site for site in admitted if site not in known]:
            logger.info("%s: %s.", "Joined" if state.round else "Enrolled", naming(new))

    def _enter_control(self, node: int, reply: EnrolReply) -> bool:
        """Count a new site's control, if it gave one. Return whether it holds the one counted."""
        if not (ledger := self._ledger):
            return True
        # A known site's control stands: a restart or a resume must not change the result.
        if reply.init and reply.site not in ledger.entries:
            weight = weight_of(reply, self._state.settings.weighting)
            ledger.enter_first(reply.site, node, weight, reply.version)
        version = ledger.entries[reply.site].version if reply.site in ledger.entries else ""
        if version and version in (reply.version, *reply.held_versions):
            ledger.hand_over(reply.site, node)
        return reply.stored and version == reply.version

    def _weigh_first_controls(self, report: Report, known: set[str]) -> None:
        """Apply the outlier limit to the new sites' first controls, before any site gets c."""
        if not (ledger := self._ledger):
            return
        new = {
            site: Candidate(entry, is_first=True)
            for site, entry in ledger.entries.items()
            if site not in known
        }
        if new:
            for site, score in outliers.score(new, self._state, report)[0].items():
                ledger.reweigh(site, trust=score.trust, balance=1.0)
        ledger.resum_if_imprecise()

    def _layout_is_open(self) -> bool:
        return not self._state.round and not self._state.members.sites


def pending_enrolments(link: Link) -> dict[int, EnrolRequest]:
    return {
        request.node: request for request in link.pending() if isinstance(request, EnrolRequest)
    }


def _declare(state: State[Any], layout: Layout) -> None:
    """Take the majority's layout, and with it the arrays' names."""
    x = dict(zip(layout.roles, state.model.x.values(), strict=True))
    state.layout, state.model = layout, Model(x, x)
    state.fingerprints = {name: fingerprint(x[name]) for name in layout.select(x, "frozen")}


def _difference(agreed: Layout, own: Layout | None) -> str | None:
    if not own or not agreed.declared:
        return None
    for expected, found in zip(_describe(agreed), _describe(own), strict=True):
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
