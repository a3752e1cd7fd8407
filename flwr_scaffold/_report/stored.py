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
from .._server.reported.report import OUTCOMES, RATIO
from .._server.state import State
from .._server.stored import checkpoint

_TRIES = 3  # to check a live run between two of its commits

Series = dict[int, float]  # by round


@dataclass(frozen=True)
class StoredRun:
    """A run's checkpoint and history, and whether its controls add up."""

    folder: Path
    state: State[Any]
    lines: list[history.Line]
    sound: bool
    verdict: str

    @classmethod
    def read(cls, folder: Path) -> "StoredRun":
        state, sound, verdict = _load_and_check(folder)
        return cls(folder, state, list(history.read(folder, state.round)), sound, verdict)

    @property
    def name(self) -> str:
        return printable(str(self.folder))

    def series(self, kind: str, metric: str) -> Series:
        """One metric's values. Where the strategy did not aggregate it, the sites' plain mean."""
        found = {}
        for line in (each for each in self.lines if each.kind == kind):
            if metric in line.metrics:
                found[line.round] = line.metrics[metric]
            elif values := [each[metric] for each in line.sites.values() if metric in each]:
                found[line.round] = sum(values) / len(values)
        return found

    def partial_evaluations(self, kind: str) -> set[int]:
        """The rounds that left slow or dormant sites out. Only federated evaluations have any."""
        shares = self.series(kind, "scaffold/evaluated-share")
        dormant = self.series("train", "scaffold/dormant") if kind == "federated" else {}
        evaluated = {line.round for line in self.lines if line.kind == kind}
        return {k for k in evaluated if shares.get(k, 1) < 1 - 1e-9 or dormant.get(k)}

    def by_site(self, kind: str, metric: str) -> dict[str, float]:
        """Each site's latest value."""
        return {site: values[-1] for site, values in self._values(kind, metric).items()}

    def ratios(self) -> dict[str, list[float]]:
        """For each site, the size of each of its replies over the usual one."""
        return self._values("train", RATIO)

    def own_metrics(self) -> list[tuple[str, str]]:
        """The user's metrics by kind and name, evaluations before training."""
        found = {
            (kind, name): None
            for kind in ("central", "federated", "train")
            for line in self.lines
            if line.kind == kind
            for name in chain(line.metrics, *line.sites.values())
            if not name.startswith("scaffold/")
        }
        return list(found)

    def total(self, last_round: int, *readings: str) -> float | None:
        """The sum of some of our metrics to the end of a round. Earlier formats lack some."""
        series = [self.series("train", f"scaffold/{name}") for name in readings]
        rounds = range(1, last_round + 1)
        if not all(each.keys() >= set(rounds) for each in series):
            return None
        return sum(each[number] for each in series for number in rounds)

    def events(self, outcome: str) -> list[tuple[int, str]]:
        """Each round and site with this outcome."""
        return [(line.round, site) for line in self.lines for site in getattr(line, outcome)]

    def sites(self) -> list[str]:
        """All that ever took part."""
        sites = {site for outcome in OUTCOMES for _, site in self.events(outcome)}
        return in_natural_order(sites | self.state.members.sites.keys())

    def _values(self, kind: str, metric: str) -> dict[str, list[float]]:
        found = defaultdict(list)
        for line in (each for each in self.lines if each.kind == kind):
            for site, metrics in line.sites.items():
                if metric in metrics:
                    found[site].append(metrics[metric])
        return dict(found)


def in_natural_order(sites: Iterable[str]) -> list[str]:
    """Site ids, with numbers in the order of their values."""
    return sorted(sites, key=lambda site: (len(site) if site.isdigit() else math.inf, site))


def _load_and_check(folder: Path) -> tuple[State[Any], bool, str]:
    state, _ = checkpoint.load(folder)
    if not state.settings.controls:
        return state, True, "there is none, as the run has controls=False."
    if state.settings.secure_aggregation:
        hidden = "secure aggregation hides each site's weight and control"
        return state, True, f"not checked, as {hidden}."
    for _ in range(_TRIES):
        try:
            return state, True, f"holds, with a relative error of {state.controls.check():.1e}"
        except ScaffoldError as error:
            latest, _ = checkpoint.load(folder)
            if latest.controls.metadata() == state.controls.metadata():
                return state, False, f"FAILS. {error}"
            state = latest
    return state, True, "not checked, as the run is live and kept moving on. Try when it has ended."
