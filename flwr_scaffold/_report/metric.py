"""One of the user's metrics across the runs of a report, and which way is better."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from .._core.direction import direction
from .._core.errors import ScaffoldError, listed, printable
from .stored import StoredRun

_KINDS = {"central": "central", "federated": "federated", "train": "training"}


@dataclass(frozen=True)
class Metric:
    """A metric, by the kind of history line that holds it and by its name."""

    kind: str
    name: str
    mode: str | None  # "min", "max", or None if nothing tells
    is_monitored: bool

    @property
    def title(self) -> str:
        return f"{printable(self.name)} ({_KINDS[self.kind]})"

    @property
    def which_is_better(self) -> str:
        if not self.mode:
            return "say which way is better with --higher or --lower"
        return f"{'higher' if self.mode == 'max' else 'lower'} is better"

    def merit(self, value: float) -> float:
        """A number that is larger for a better value. NaN is the worst of all."""
        if math.isnan(value):
            return -math.inf
        return value if self.mode == "max" else -value

    def by_site(self, run: StoredRun) -> dict[str, float]:
        """Each site's latest value, up to the round whose model the run returns."""
        by_site = run.by_site(self.kind, self.name, run.result_round)
        return {site: values[-1] for site, values in by_site.items()}

    def worst_site(self, values: Mapping[str, float]) -> str | None:
        if not (values and self.mode):
            return None
        return min(values, key=lambda site: self.merit(values[site]))

    def result(self, run: StoredRun) -> tuple[int, float] | None:
        """The round and the value for the model that the run returns, if it has this metric."""
        series = run.series(self.kind, self.name)
        rounds = [number for number in series if number <= run.result_round]
        return (rounds[-1], series[rounds[-1]]) if rounds else None

    def first_round_with(self, run: StoredRun, target: float) -> int | None:
        """When the run first did as well as the target, in an evaluation of all its sites."""
        partial = run.partial_evaluations(self.kind)
        for number, value in run.series(self.kind, self.name).items():
            if number not in partial and self.merit(value) >= self.merit(target):
                return number
        return None


def metrics_of(runs: list[StoredRun], flags: Mapping[str, str]) -> list[Metric]:
    """The runs' metrics, monitored ones first. `flags` has the command line's modes, by name."""
    found = dict.fromkeys(key for run in runs for key in run.own_metrics())
    names = {name for _, name in found}
    if unknown := sorted(flags.keys() - names):
        raise ScaffoldError(
            f"No run has the metric {unknown[0]!r}. Name one of: {listed(sorted(names))}."
        )
    monitored = {best.monitor: best.mode for run in runs if (best := run.state.best)}
    metrics = []
    for kind, name in found:
        mode = monitored.get(f"{kind}/{name}")
        metrics.append(Metric(kind, name, flags.get(name) or mode or direction(name), bool(mode)))
    return sorted(metrics, key=lambda metric: not metric.is_monitored)


def spread(by_site: Mapping[str, float]) -> float:
    """The distance from the highest value to the lowest."""
    values = by_site.values()
    return math.nan if any(map(math.isnan, values)) else max(values) - min(values)
