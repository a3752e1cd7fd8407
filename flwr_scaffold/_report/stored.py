"""A state folder, read without disturbing it."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from .._core.errors import ScaffoldError, printable
from .._server.reported import history
from .._server.state import State
from .._server.stored import checkpoint

EVENTS = "accepted", "late", "repaired", "missed", "left out", "dormant"
_TRIES = 3  # to check a live run between two of its commits


@dataclass(frozen=True)
class StoredRun:
    """A run's checkpoint and history, and whether its controls add up."""

    name: str
    state: State[Any]
    lines: list[history.Line]
    is_sound: bool
    check: str  # the outcome of the check of its controls, in words

    @classmethod
    def read(cls, folder: Path) -> "StoredRun":
        state, is_sound, check = _load_and_check(folder)
        lines = list(history.read(folder, state.round))
        return cls(printable(str(folder)), state, lines, is_sound, check)

    @property
    def result_round(self) -> int:
        """The round whose model the run returns."""
        return self.state.best.round if self.state.best else self.state.round

    def series(self, kind: str, metric: str) -> dict[int, float]:
        """A metric by round. Where the strategy did not aggregate it, the sites' plain mean."""
        series = {}
        for line in self._lines_of(kind):
            if metric in line.metrics:
                series[line.round] = line.metrics[metric]
            elif values := [own[metric] for own in line.sites.values() if metric in own]:
                series[line.round] = sum(values) / len(values)
        return series

    def partial_evaluations(self, kind: str) -> set[int]:
        """The rounds whose federated evaluation lacks a slow or a dormant site."""
        dormant = {line.round: set(line.dormant) for line in self._lines_of("train")}
        counts = self.series("train", "scaffold/dormant")  # earlier formats have no more than this
        return {
            line.round
            for line in (self._lines_of(kind) if kind == "federated" else [])
            if line.metrics.get("scaffold/evaluated-share", 1) < 1 - 1e-9
            or counts.get(line.round, 0) > len(dormant.get(line.round, set()) & line.sites.keys())
        }

    def by_site(self, kind: str, metric: str, last_round: int) -> dict[str, list[float]]:
        """Each site's own values of a metric, up to a round."""
        values = defaultdict(list)
        for line in self._lines_of(kind):
            for site, own in line.sites.items():
                if metric in own and line.round <= last_round:
                    values[site].append(own[metric])
        return dict(values)

    def own_metrics(self) -> list[tuple[str, str]]:
        """The kind and name of each of the user's metrics, with repeats. Evaluations come first."""
        return [
            (kind, name)
            for kind in ("central", "federated", "train")
            for line in self._lines_of(kind)
            for name in chain(line.metrics, *line.sites.values())
            if not name.startswith("scaffold/")
        ]

    def total(self, last_round: int, *names: str) -> float | None:
        """The sum of some `scaffold/` metrics up to a round, or None if the history lacks one."""
        columns = [self.series("train", f"scaffold/{name}") for name in names]
        values = [series.get(number) for series in columns for number in range(1, last_round + 1)]
        return None if None in values else sum(filter(None, values))

    def events(self, event: str) -> list[tuple[int, str]]:
        """Each round and site with one of the `EVENTS`."""
        field = event.replace(" ", "_")
        return [(line.round, site) for line in self.lines for site in getattr(line, field)]

    def sites(self) -> list[str]:
        """All that ever took part."""
        sites = {site for event in EVENTS for _, site in self.events(event)}
        return in_natural_order(sites | self.state.members.sites.keys())

    def status(self, site: str) -> str:
        """Whether the site is now "active", "untrained", "left out", "dormant" or "retired"."""
        if not (member := self.state.members.sites.get(site)):
            return "retired"
        entry = self.state.controls.entries.get(site)
        if member.is_untrained:
            return "untrained"
        if member.dormant or (entry and not entry.counted):
            return "dormant"
        return "left out" if entry and not entry.trust else "active"

    def _lines_of(self, kind: str) -> list[history.Line]:
        return [line for line in self.lines if line.kind == kind]


def in_natural_order(sites: Iterable[str]) -> list[str]:
    """Site ids, with numbers in the order of their values."""
    return sorted(set(sites), key=lambda site: (len(site) if site.isdigit() else math.inf, site))


def _load_and_check(folder: Path) -> tuple[State[Any], bool, str]:
    state, _ = checkpoint.load(folder)
    if not state.settings.controls:
        return state, True, "there is none, as the run has controls=False."
    if state.settings.secure_aggregation:
        return state, True, "not checked, as secure aggregation hides each site's weight."
    for _ in range(_TRIES):
        try:
            return state, True, f"holds, with a relative error of {state.controls.check():.1e}"
        except ScaffoldError as error:
            latest, _ = checkpoint.load(folder)
            if latest.controls.metadata() == state.controls.metadata():
                return state, False, f"FAILS. {error}"
            state = latest
    return state, True, "not checked, as the run is live and kept moving on. Try when it has ended."
