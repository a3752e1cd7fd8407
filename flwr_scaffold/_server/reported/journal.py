"""A run's metrics as they come: the last round's for `on_round`, and all for the history."""

import math
from collections.abc import Mapping
from typing import Any

from ..._core.errors import ScaffoldError, listed
from ..members import Members
from ..stored.folder import StateFolder
from . import history
from .history import Kind, Metrics
from .report import Report


class Journal:
    """Where each round's training and evaluations are recorded."""

    def __init__(self, folder: StateFolder | None) -> None:
        self.latest: dict[str, float] = {}  # flat, since the last training
        self._folder = folder
        self._names: dict[str, None] = {}  # of all metrics so far, in order
        self._by_site: dict[str, Metrics] = {}  # of the last federated evaluation

    def record(self, number: int, kind: Kind, metrics: Metrics, **extra: Any) -> None:
        self.latest = ({} if kind == "train" else self.latest) | history.flat(kind, metrics)
        self._names |= dict.fromkeys(self.latest)
        if self._folder and (metrics or extra.get("sites")):
            with self._folder.locked():
                history.append(self._folder.path, number, kind, metrics, **extra)

    def record_training(
        self, number: int, metrics: Metrics, report: Report, members: Members
    ) -> None:
        """Record a round's training, with each site's own metrics and what became of its reply."""
        left_out = [site for site, score in report.scores.items() if not score.trust]
        outcomes = report.outcomes() | {"left_out": left_out, "dormant": sorted(members.dormant())}
        self.record(number, "train", metrics, sites=report.of_sites(), **outcomes)

    def record_evaluation(
        self, number: int, metrics: Metrics, by_node: Mapping[int, Metrics], members: Members
    ) -> None:
        """Record a federated evaluation, with each site's own metrics."""
        known = members.sites.items()
        sites = {site: by_node[member.node] for site, member in known if member.node in by_node}
        self.record(number, "federated", metrics, sites=sites)
        self._by_site = sites

    def sites_behind(self, name: str) -> set[str]:
        """The sites whose evaluation has gone into one of the latest metrics."""
        if not name.startswith("federated/"):
            return set()
        own = {site: history.flat("federated", metrics) for site, metrics in self._by_site.items()}
        # No site has a metric that the user's function makes out of others.
        return {site for site in own if math.isfinite(own[site].get(name, math.nan))} or set(own)

    def require(self, monitor: str) -> None:
        """Raise if there have been metrics of the monitored one's kind, and never that one."""
        kind = monitor.partition("/")[0]
        others = [name for name in self._names if name.startswith(f"{kind}/")]
        if others and monitor not in others:
            raise ScaffoldError(
                f"monitor={monitor!r} names none of {listed(others)}. Name one of those, or report "
                "it in the first evaluation. With a state_dir, the rounds so far are kept."
            )
