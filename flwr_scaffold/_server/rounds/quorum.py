"""When an exchange may end although some sites are still working.

A slow site's control stays in c, so the others go on descending its loss too. That holds only
while the control is fairly fresh, and so the sites' lateness, by weight, has a bound.
Only members that are awake hold an exchange up, and one that hangs goes dormant.
"""

import math
from collections import deque
from collections.abc import Iterable
from typing import Any

from ..members import Members
from ..state import State
from .link import Errand, Task
from .outliers import fewest_replies

_ROUNDING = 1e-9
_HUNG = 3  # times a site's longest reply
_PATIENCE = 10  # times a usual reply, where nothing better tells a slow one from a hung one


def needed(quorum: float, cohort: int) -> int:
    """How many usable replies make a quorum."""
    return max(math.ceil(quorum * cohort - _ROUNDING), 1)


def site_of(members: Members, errand: Errand) -> str | None:
    """The member that is training or evaluating on this errand, if one is."""
    return None if errand.task == "enrol" else members.site_at(errand.node)


def busy_sites(members: Members, errands: Iterable[Errand]) -> set[str]:
    return {site for each in errands if (site := site_of(members, each)) is not None}


class Quorum:
    """A `Wait` for a share of the sites that have one task."""

    def __init__(self, state: State[Any], task: Task, *, is_last: bool) -> None:
        """The last round waits for everyone, so that the final model leaves no site out."""
        self._state, self._task, self._is_last = state, task, is_last
        self._busy: dict[Errand, str] = {}  # the errands that may hold it up, with their sites
        self._cohort: set[Errand] = set()  # those of them whose replies count here
        self._asked: set[int] = set()  # the cohort's nodes, also once they have answered
        self.usable = 0  # replies
        self._fewest = fewest_replies(state) if task == "train" else 1
        self._lateness: dict[Errand, float] | None = None  # once it matters
        self._total_lateness = 0.0
        self._in_time: deque[Errand] = deque()  # the first to be overdue comes first
        self._overdue: set[Errand] = set()
        # All sites may have more to do than before. So nobody is hung before the `grace` is over,
        # which the first of the `fresh` errands to be answered sets anew.
        self._fresh: set[Errand] = set()
        self._grace = -math.inf

    def start(self, errands: list[Errand]) -> None:
        members = self._state.members
        awaited = set(members.sites) - members.dormant() if members.awake() else members.sites
        for errand in errands:
            site = site_of(members, errand)
            if site and site in awaited and (self._task == "train" or self._is_asked(errand)):
                self._busy[errand] = site
        self._cohort = set(filter(self._is_asked, self._busy))
        self._asked = {errand.node for errand in self._cohort}
        self._in_time = deque(sorted(self._busy, key=_overdue_at))
        number = max((errand.round for errand in self._cohort), default=0)
        self._fresh = {errand for errand in self._cohort if errand.round == number}
        times = (errand.sent + _PATIENCE * errand.longest for errand in self._fresh)
        self._grace = max(filter(math.isfinite, times), default=-math.inf)

    def count(self, node: int, *, changes_shares: bool = False) -> None:
        """Note a usable reply."""
        if node in self._asked:
            self.usable += 1
        if changes_shares:
            self._lateness = None

    def finished(self, errand: Errand) -> None:
        if errand in self._fresh and errand.took is not None:
            self._fresh, self._grace = set(), errand.sent + _HUNG * errand.took
        self._drop(errand)

    def ends_at(self, now: float) -> float:
        """Now, if a quorum has answered, or all that will, and no busy site is too late."""
        while self._in_time and _overdue_at(self._in_time[0]) <= now:
            self._overdue |= {self._in_time.popleft()} & self._busy.keys()
        if self._overdue and now >= self._grace and self._must_wait() and self._is_held_up():
            self._give_up()
        if not self._must_wait():
            return now
        times = self._grace, _overdue_at(self._in_time[0]) if self._in_time else now
        return min((time for time in times if time > now), default=math.inf)

    def _is_asked(self, errand: Errand) -> bool:
        """Whether it is awaited here. A late training counts in full, and a late evaluation not."""
        is_current = errand.task == "train" or errand.round == self._state.round
        return errand.task == self._task and is_current

    def _lacking(self) -> int:
        return (
            max(needed(self._state.settings.quorum, len(self._asked)), self._fewest) - self.usable
        )

    def _must_wait(self) -> bool:
        if self._is_last:
            return bool(self._busy)
        if self._cohort and self._lacking() > 0:
            return True
        return self._task == "train" and bool(self._busy) and self._is_too_late()

    def _is_too_late(self) -> bool:
        """Whether Σ (w_i / Σ w) × (rounds late) would pass 1 if the next round began.

        So a site with a tenth of the weight may be ten rounds late, and one with most of it, one.
        """
        if self._lateness is None:
            shares, next_round = self._state.shares(), self._state.round + 2
            self._lateness = {
                errand: shares.get(site, 0.0) * (next_round - errand.round)
                for errand, site in self._busy.items()
            }
            self._total_lateness = math.fsum(self._lateness.values())
        return self._total_lateness > 1 + _ROUNDING

    def _is_held_up(self) -> bool:
        """Whether the wait is for the overdue sites, and the run has others to go on with."""
        may_come = len(self._cohort) - len(self._cohort & self._overdue)
        if 0 < self._lacking() <= may_come and not self._is_last:
            return False
        return not {self._busy[each] for each in self._overdue} >= {*self._state.members.awake()}

    def _give_up(self) -> None:
        hung = {self._busy[errand] for errand in self._overdue}
        for site in self._state.members.hang(hung):
            self._state.controls.suspend(site)
        for errand in [errand for errand, site in self._busy.items() if site in hung]:
            self._drop(errand)
            self._asked.discard(errand.node)
        self._lateness = None

    def _drop(self, errand: Errand) -> None:
        self._busy.pop(errand, None)
        self._cohort.discard(errand)
        self._overdue.discard(errand)
        self._total_lateness -= self._lateness.pop(errand, 0.0) if self._lateness else 0.0


class Arrivals:
    """A `Wait` for nodes that enrol: for a quorum of them, and then for a slow site's gradient."""

    def __init__(self, quorum: float, nodes: set[int]) -> None:
        self._quorum, self._nodes = quorum, nodes
        self._pending: set[Errand] = set()
        self._answered, self._slowest, self._end = 0, 0.0, math.inf

    def start(self, errands: list[Errand]) -> None:
        self._pending = {each for each in errands if each.node in self._nodes}

    def finished(self, errand: Errand) -> None:
        if errand not in self._pending:
            return
        self._pending.remove(errand)
        if errand.took is not None:
            self._answered, self._slowest = self._answered + 1, max(self._slowest, errand.took)
        if self._answered >= needed(self._quorum, self._answered + len(self._pending)):
            self._end = min(self._end, errand.sent + _PATIENCE * self._slowest)

    def ends_at(self, now: float) -> float:
        return self._end if self._pending else now


def _overdue_at(errand: Errand) -> float:
    return min(errand.sent + _HUNG * errand.longest, errand.deadline)
