"""A run's metrics as they come: the last round's for `on_round`, and all for the history."""

from collections.abc import Mapping
from typing import Any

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

    def record(self, number: int, kind: Kind, metrics: Metrics, **extra: Any) -> None:
        self.latest = ({} if kind == "train" else self.latest) | history.flat(kind, metrics)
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
