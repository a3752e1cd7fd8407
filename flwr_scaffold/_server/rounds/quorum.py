"""When an exchange may end although some sites are still working.

A slow site's control stays in c, so the others go on descending its loss too. That holds only
while the control is fairly fresh, and so the sites' lateness, by weight, has a bound.
"""

import math
from collections.abc import Iterable
from typing import Any

from ..members import Members
from ..state import State
from .link import Errand, Task

_ROUNDING = 1e-9


def needed(quorum: float, cohort: int) -> int:
    """How many usable replies make a quorum."""
    return max(math.ceil(quorum * cohort - _ROUNDING), 1)


def busy_sites(members: Members, errands: Iterable[Errand]) -> dict[str, Errand]:
    """The members that are still training or evaluating."""
    return {site: each for each in errands if (site := members.site_at(each.node)) is not None}


class Quorum:
    """A `Wait` for a share of the sites that have one task."""

    def __init__(self, state: State[Any], task: Task, *, is_last: bool) -> None:
        """The last round waits for everyone, so that the final model leaves no site out."""
        self._state, self._task, self._is_last = state, task, is_last
        self._busy: dict[str, Errand] = {}
        self._cohort: set[str] = set()  # those of them that have this task
        self._lacking = 1  # usable replies
        self._lateness: dict[str, float] | None = None  # by site, once it matters
        self._total_lateness = 0.0

    def start(self, errands: list[Errand]) -> None:
        self._busy = busy_sites(self._state.members, errands)
        self._cohort = {site for site, each in self._busy.items() if self._is_asked(each)}
        self._lacking = needed(self._state.settings.quorum, len(self._cohort))

    def count(self, *, changes_shares: bool = False) -> None:
        """Note a usable reply."""
        self._lacking -= 1
        if changes_shares:
            self._lateness = None

    def finished(self, errand: Errand) -> None:
        site = self._state.members.site_at(errand.node)
        if site is not None and self._busy.get(site) is errand:
            del self._busy[site]
            self._cohort.discard(site)
            self._total_lateness -= self._lateness.pop(site) if self._lateness else 0.0

    def ends_at(self, now: float) -> float:
        """Now, if a quorum has answered, or all that will, and no busy site is too late."""
        if self._cohort and (self._lacking > 0 or self._is_last):
            return math.inf
        if self._task != "train":
            return now
        return math.inf if self._busy and (self._is_last or self._is_too_late()) else now

    def _is_asked(self, errand: Errand) -> bool:
        """Whether it is awaited here. A late training counts in full, and a late evaluation not."""
        is_current = errand.task == "train" or errand.round == self._state.round
        return errand.task == self._task and is_current

    def _is_too_late(self) -> bool:
        """Whether Σ (w_i / Σ w) × (rounds late) would pass 1 if the next round began.

        So a site with a tenth of the weight may be ten rounds late, and one with most of it, one.
        """
        if self._lateness is None:
            shares, next_round = self._state.shares(), self._state.round + 2
            busy = self._busy.items()
            self._lateness = {site: shares[site] * (next_round - each.round) for site, each in busy}
            self._total_lateness = math.fsum(self._lateness.values())
        return self._total_lateness > 1 + _ROUNDING
