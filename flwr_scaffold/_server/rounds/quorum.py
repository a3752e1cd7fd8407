"""When an exchange may end although some sites are still working.

A slow site's control stays in c, so the others go on descending its loss too. That holds only
while the control is fairly fresh, so a round waits if the sites would be too late, by weight.
A site that hangs goes dormant, and no training waits for a dormant site.
"""

import math
from collections import deque
from typing import Any

from .. import silence
from ..state import State
from .outliers import fewest_replies
from .requests import Request, Task, busy_sites

_ROUNDING = 1e-9
_HUNG = 3  # times a site's longest reply
_PATIENCE = 10  # times a usual reply, where nothing better tells a slow site from a hung one


def needed(quorum: float, cohort: int) -> int:
    """How many usable replies make a quorum."""
    return max(math.ceil(quorum * cohort - _ROUNDING), 1)


class Quorum:
    """A `Wait` for a share of the sites that have one task."""

    def __init__(self, state: State[Any], task: Task, *, is_last: bool) -> None:
        """The last round waits for everyone, so that the final model leaves no site out."""
        self._state, self._task, self._is_last = state, task, is_last
        self._awaited: set[Request] = set()  # the pending requests that may hold the exchange up
        self._cohort: set[Request] = set()  # those of them whose replies count for the quorum
        self._asked: set[int] = set()  # the cohort's nodes, also once they have answered
        self.usable = 0  # replies
        self._fewest = fewest_replies(state) if task == "train" else 1
        self._lateness: dict[Request, float] | None = None  # computed once it matters
        self._total_lateness = 0.0
        self._on_time: deque[Request] = deque()  # in the order in which they will be overdue
        self._overdue: set[Request] = set()
        # Rounds can get longer for everyone, so wait three times as long as this round's first
        # reply before calling a site hung.
        self._newest: dict[int, Request] = {}  # this round's by node, until one has a usable reply
        self._nobody_hangs_before = -math.inf

    def start(self, pending: list[Request]) -> None:
        members = self._state.members
        if self._task == "train":
            has_others = members.able() & busy_sites(pending)
            sites = members.sites.keys() - members.dormant() if has_others else members.sites
            self._awaited = {request for request in pending if request.site in sites}
        else:
            self._awaited = set(filter(self._counts, pending))
        self._cohort = set(filter(self._counts, self._awaited))
        self._asked = {request.node for request in self._cohort}
        self._on_time = deque(sorted(self._awaited, key=_overdue_at))
        number = max((request.round for request in self._cohort), default=0)
        newest = [request for request in self._cohort if request.round == number]
        self._newest = {request.node: request for request in newest}
        times = (request.sent + _PATIENCE * request.longest_reply for request in newest)
        self._nobody_hangs_before = max(filter(math.isfinite, times), default=-math.inf)

    def count(self, node: int, *, changes_shares: bool = False) -> None:
        """Count a usable reply. A site's first one gives its weight, which `changes_shares`."""
        if node in self._asked:
            self.usable += 1
        if (request := self._newest.get(node)) and request.took is not None:
            self._newest, self._nobody_hangs_before = {}, request.sent + _HUNG * request.took
        if changes_shares:
            self._lateness = None

    def excuse(self, node: int) -> None:
        """Take a node that had nothing to train out of the cohort."""
        self._asked.discard(node)

    def finished(self, request: Request) -> None:
        self._drop(request)

    def ends_at(self, now: float) -> float:
        """Now, if a quorum has answered, or all that will, and no busy site is too late."""
        while self._on_time and _overdue_at(self._on_time[0]) <= now:
            self._overdue |= {self._on_time.popleft()} & self._awaited
        may_hang = self._overdue and now >= self._nobody_hangs_before
        if may_hang and self._must_wait() and self._is_held_up():
            self._give_up()
        if not self._must_wait():
            return now
        times = self._nobody_hangs_before, _overdue_at(self._on_time[0]) if self._on_time else now
        return min((time for time in times if time > now), default=math.inf)

    def _counts(self, request: Request) -> bool:
        """Whether its reply counts here. A late training does, and a late evaluation does not."""
        is_current = request.task == "train" or request.round == self._state.round
        return request.task == self._task and is_current

    def _missing_replies(self) -> int:
        wanted = max(needed(self._state.settings.quorum, len(self._asked)), self._fewest)
        return wanted - self.usable

    def _must_wait(self) -> bool:
        if self._is_last:
            return bool(self._awaited)
        if self._cohort and self._missing_replies() > 0:
            return True
        return self._task == "train" and bool(self._awaited) and self._is_too_late()

    def _is_too_late(self) -> bool:
        """Whether Σ (w_i / Σ w) × (rounds late) would pass 1 if the next round began.

        So a site with a tenth of the weight may be ten rounds late, and one with most of it, one.
        """
        if self._lateness is None:
            shares, next_round = self._state.shares(), self._state.round + 2
            self._lateness = {
                request: shares.get(request.site or "", 0.0) * (next_round - request.round)
                for request in self._awaited
            }
            self._total_lateness = math.fsum(self._lateness.values())
        return self._total_lateness > 1 + _ROUNDING

    def _is_held_up(self) -> bool:
        """Whether the wait is for the overdue sites, and the run has others to go on with."""
        may_come = len(self._cohort) - len(self._cohort & self._overdue)
        if 0 < self._missing_replies() <= may_come and not self._is_last:
            return False
        return not busy_sites(self._overdue) >= self._state.members.able()

    def _give_up(self) -> None:
        """Let the overdue sites go dormant, and wait for them no longer."""
        hung = busy_sites(self._overdue)
        for site in silence.hang(self._state.members, hung):
            self._state.controls.suspend(site)
        for request in [request for request in self._awaited if request.site in hung]:
            self._drop(request)
            self._asked.discard(request.node)
        self._lateness = None

    def _drop(self, request: Request) -> None:
        for requests in self._awaited, self._cohort, self._overdue:
            requests.discard(request)
        if self._lateness:
            self._total_lateness -= self._lateness.pop(request, 0.0)


class EnrolmentQuorum:
    """A `Wait` for a quorum of the nodes that enrol, and then a while for the slow ones."""

    def __init__(self, quorum: float, nodes: set[int]) -> None:
        self._quorum, self._nodes = quorum, nodes
        self._pending: set[Request] = set()
        self._answered, self._slowest, self._end = 0, 0.0, math.inf

    def start(self, pending: list[Request]) -> None:
        self._pending = {request for request in pending if request.node in self._nodes}

    def finished(self, request: Request) -> None:
        if request not in self._pending:
            return
        self._pending.remove(request)
        if request.took is not None:
            self._answered, self._slowest = self._answered + 1, max(self._slowest, request.took)
        if self._answered >= needed(self._quorum, self._answered + len(self._pending)):
            self._end = min(self._end, request.sent + _PATIENCE * self._slowest)

    def ends_at(self, now: float) -> float:
        return self._end if self._pending else now


def _overdue_at(request: Request) -> float:
    return min(request.sent + _HUNG * request.longest_reply, request.deadline)
