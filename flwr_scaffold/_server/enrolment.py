"""Finding out who an unknown node is, and making its site a member."""

import uuid
from collections import Counter
from dataclasses import dataclass

from .._core.algorithm import Arrays
from .._core.messages import Instruction, Layout, Reply
from .checkpoint import Progress
from .checks import RejectedError, check_control, check_enrolment, weight_of
from .exchange import Link, Tally, logger
from .ledger import Ledger, Member
from .roster import Roster, Seat
from .settings import Settings


@dataclass(frozen=True)
class _Applicant:
    site: str
    layout: Layout
    member: Member
    seat: Seat


@dataclass
class Enrolment:
    """One round's enrolment. For the first round, this is the warm start."""

    settings: Settings
    progress: Progress
    ledger: Ledger
    roster: Roster
    tally: Tally

    def run(self, model: Arrays, link: Link, *, insist: bool) -> None:
        """Ask the unknown nodes. With `insist`, also those whose last try was recent."""
        number = self.progress.round + 1
        instruction = Instruction(
            ticket=uuid.uuid4().hex,
            task="enrol",
            round=number,
            warm_start=self.settings.init == "gradient",
            model=model,
        )
        asked: set[int] = set()
        applicants: dict[int, _Applicant] = {}
        # Nodes that connect meanwhile are asked too: a simulation registers them one by one.
        while nodes := self.roster.strangers(None if insist else number) - asked:
            asked |= nodes
            answers = link.exchange((node, instruction) for node in sorted(nodes))
            for node, reply in self.tally.replies(answers, {}):
                try:
                    if reply.ticket != instruction.ticket or node in applicants:
                        raise RejectedError("It is late or repeated.")
                    applicants[node] = self._read(node, reply, instruction)
                except RejectedError as reason:
                    self.tally.reject(f"site {reply.site!r}", reason)
                del reply
            self.roster.refresh(link.nodes())

        # In the order of site ids, since node ids differ from run to run and sums round.
        self._admit_all(sorted(applicants.values(), key=lambda applicant: applicant.site))
        for node in asked & self.roster.strangers(None):
            self.roster.postpone(node, number)

    def _read(self, node: int, reply: Reply, instruction: Instruction) -> _Applicant:
        weight = weight_of(reply, self.settings.weighting)
        control = check_enrolment(reply, instruction.model, instruction.warm_start)
        size = check_control(reply, control)
        if reply.site not in self.ledger.members:
            self.ledger.store(reply.version, control)
        member = Member(
            weight=weight,
            version=reply.version,
            squared_norm=size,
            last_heard=self.progress.round,
            node=node,
        )
        assert reply.layout
        known = self.progress.layout
        layout = known if known and known == reply.layout else reply.layout
        return _Applicant(reply.site, layout, member, Seat(node, reply.kept, reply.needs_frozen))

    def _admit_all(self, applicants: list[_Applicant]) -> None:
        applicants = [each for each in applicants if each.seat.node in self.roster.online]
        if applicants and not self.progress.layout:  # the majority's
            votes = Counter(each.layout.model_dump_json() for each in applicants)
            self.progress.layout = Layout.model_validate_json(votes.most_common(1)[0][0])
        claims = Counter(each.site for each in applicants) + Counter(self.roster.present())
        for applicant in applicants:
            try:
                self._check(applicant, claims[applicant.site])
            except RejectedError as reason:
                self.tally.reject(f"site {applicant.site!r} (node {applicant.seat.node})", reason)
            else:
                self._admit(applicant)

    def _check(self, applicant: _Applicant, claims: int) -> None:
        node, member = applicant.seat.node, self.ledger.members.get(applicant.site)
        if applicant.site in self.progress.retired:
            self.roster.dismiss(node)
            raise RejectedError("The site was retired. To join again, it needs a new site-id.")
        if member and self.settings.bind_nodes:
            if member.node != node:
                raise RejectedError(
                    f"The site is bound to node {member.node}. Start it with that node's key, "
                    "or retire the site and give this node a new site-id."
                )
        elif claims > 1:
            raise RejectedError("Another live node claims this site. Give each its own site-id.")
        assert self.progress.layout
        ours, theirs = _describe(self.progress.layout), _describe(applicant.layout)
        for expected, found in zip(ours, theirs, strict=True):
            if found != expected:
                raise RejectedError(
                    f"It has {found} where the federation has {expected}. "
                    "Give every site the same model, with the same parameters frozen."
                )

    def _admit(self, applicant: _Applicant) -> None:
        site, member, seat = applicant.site, applicant.member, applicant.seat
        if known := self.ledger.members.get(site):
            # Its control stands: a restart or a resume must not change the result.
            seat.in_step &= known.version == member.version
            self.ledger.amend(site, node=seat.node)
            logger.info("Site %r is back, on node %d.", site, seat.node)
        else:
            self.ledger.enter(site, member, self.ledger.read(member.version))
            if self.progress.round:
                logger.info("Site %r has joined.", site)
        self.roster.seats[site] = seat


def _describe(layout: Layout) -> list[str]:
    return [
        f"{name!r} ({role}{f' to {layout.ties[name]!r}' if role == 'tied' else ''})"
        for name, role in layout.roles.items()
    ]
