"""Finding out who an unknown node is, and making its site a member."""

import uuid
from collections import Counter, defaultdict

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
from .link import Link
from .optimizer import Model

ATTEMPTS = 3  # before a federation in which nobody answers is given up
_WAVES = 20  # of nodes that connect during one enrolment
_LONGEST_WAIT_FOR_NEWCOMERS = 8  # rounds


def enrol(state: State, link: Link, report: Report) -> None:
    """Enrol the nodes that are due. In the first round, this is the warm start."""
    members = state.members
    _enrol(state, link, report, state.round + 1)
    for _ in range(ATTEMPTS - 1):
        if not members.present():
            _enrol(state, link, report, None)
    if not members.connections and not members.lapsed:
        raise ScaffoldError(f"No site could enrol.{explain(report.causes)}")


def _enrol(state: State, link: Link, report: Report, due_in: int | None) -> None:
    members, settings, number = state.members, state.settings, state.round + 1
    init = settings.init if settings.controls and not settings.secure_aggregation else None
    # A node may be an absent member, whose gradient would be released only to be thrown away.
    cautious = len(members.present()) < len(members.sites) or bool(members.lapsed)
    asked: set[int] = set()
    replies: dict[int, EnrolReply] = {}
    for _ in range(_WAVES):  # a simulation registers its nodes one by one
        if not (nodes := members.unenrolled(due_in) - asked):
            break
        asked |= nodes
        replies |= _ask(state, link, report, nodes, None if cautious else init)
        members.refresh(link.nodes())
        if not nodes & members.online & replies.keys():
            break
    if cautious and init:
        known = members.sites.keys() | members.lapsed | members.retired
        new = {node for node, reply in replies.items() if reply.layout and reply.site not in known}
        replies = {node: reply for node, reply in replies.items() if node not in new}
        replies |= _ask(state, link, report, new, init)

    _admit(state, report, {node: each for node, each in replies.items() if node in members.online})
    failed = asked - {connection.node for connection in members.connections.values()}
    for node in sorted(failed):
        report.tell("{} did not enrol", node, "A site takes no part until it has.")
        members.postpone(node, number)
    report.not_enrolled = len(failed)
    if failed - members.online:  # it may crash each time, and return under a new id
        members.newcomers.postpone(number, _LONGEST_WAIT_FOR_NEWCOMERS)


def _ask(
    state: State, link: Link, report: Report, nodes: set[int], init: Init | None
) -> dict[int, EnrolReply]:
    """The replies that pass their checks. Their controls go to disk as they come."""
    secure = state.settings.secure_aggregation
    instruction = EnrolInstruction(
        ticket=uuid.uuid4().hex,
        round=state.round + 1,
        model={} if secure else state.model.x,
        init=init,
        names_open=_layout_is_open(state),
        secure=secure,
        bits=state.settings.bits,
        seed=rounding_seed(state) + 1,
    )
    replies: dict[int, EnrolReply] = {}
    layouts: dict[str, Layout] = {}  # one object for all the sites that agree
    answers = link.exchange(((node, instruction) for node in sorted(nodes)), EnrolReply)
    for node, reply in report.replies(answers, {}):
        try:
            if reply.ticket != instruction.ticket or node in replies:
                raise RejectedError("It is late or repeated.")
            control = check_enrolment(reply, instruction)
            if reply.init and isinstance(state.controls, Ledger):
                weight_of(reply, state.settings.weighting)
                state.controls.put(reply.version, control)
            layout = reply.layout and layouts.setdefault(
                reply.layout.model_dump_json(), reply.layout
            )
            replies[node] = reply.model_copy(update={"delta": {}, "layout": layout})
        except RejectedError as reason:
            report.reject(reply.site, reason)
        del reply
    return replies


def _admit(state: State, report: Report, replies: dict[int, EnrolReply]) -> None:
    members, settings = state.members, state.settings
    # In the order of site ids, since node ids differ from run to run and sums round.
    ordered = sorted(replies.items(), key=lambda pair: pair[1].site)
    votes = Counter(reply.layout.model_dump_json() for _, reply in ordered if reply.layout)
    if votes and _layout_is_open(state):
        _declare(state, Layout.model_validate_json(votes.most_common(1)[0][0]))
    claimants = defaultdict(set)
    for node, reply in ordered:
        claimants[reply.site].add(node)
    known = set(members.sites)
    admitted = []
    for node, reply in ordered:
        refusal = members.refuse(reply.site, node, claimants[reply.site], settings.bind_nodes)
        if refusal := refusal or _difference(state.layout, reply.layout):
            report.reject(reply.site, refusal)
            continue
        connection = Connection(node, _enter_first_control(state, reply), reply.whole_model)
        members.admit(reply.site, connection, state.round + 1)
        admitted.append(reply.site)
    if back := [site for site in admitted if site in known]:
        logger.info("Back again: %s.", naming(back))
    if new := [site for site in admitted if site not in known]:
        logger.info("%s: %s.", "Joined" if state.round else "Enrolled", naming(new))


def _enter_first_control(state: State, reply: EnrolReply) -> bool:
    """Count the control that the site gave, if any. Return whether it holds the one counted."""
    if not isinstance(ledger := state.controls, Ledger):
        return True
    # A known site's control stands: a restart or a resume must not change the result.
    if reply.init and reply.site not in ledger.entries:
        ledger.enter_first(reply.site, weight_of(reply, state.settings.weighting), reply.version)
    return reply.kept and ledger.version_of(reply.site) == reply.version


def _layout_is_open(state: State) -> bool:
    return not state.round and not state.members.sites


def _declare(state: State, layout: Layout) -> None:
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
