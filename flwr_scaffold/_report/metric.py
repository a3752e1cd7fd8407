"""One of the user's metrics across the runs of a report, and which way is better."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from .._core.errors import ScaffoldError, listed, printable
from .stored import Series, StoredRun

_SOURCES = {"central": "central", "federated": "federated", "train": "training"}


@dataclass(frozen=True)
class Metric:
    """A metric by its kind and name."""

    kind: str
    name: str
    sign: int  # 1 if higher is better, −1 if lower is, and 0 if nothing tells
    is_stated: bool  # by a flag

    @property
    def title(self) -> str:
        return f"{printable(self.name)} ({_SOURCES[self.kind]})"

    @property
    def title_by_site(self) -> str:
        return f"{self.title if self.kind == 'train' else printable(self.name)} by site"

    @property
    def direction(self) -> str:
        """Which way is better, and how that is known."""
        if not self.sign:
            return "the curve is flat, so say which way is better with --higher or --lower"
        word = "higher" if self.sign > 0 else "lower"
        return f"{word} is better, " + (
            f"by --{word}" if self.is_stated else "inferred from the curve"
        )

    def of(self, run: StoredRun) -> Series:
        return run.series(self.kind, self.name)

    def worst(self, by_site: Mapping[str, float]) -> str | None:
        """The site that is served worst. NaN is worse than any number."""
        scores = {k: -math.inf if math.isnan(v) else self.sign * v for k, v in by_site.items()}
        return min(scores, key=scores.__getitem__) if scores and self.sign else None


def metrics_of(runs: list[StoredRun], stated: Mapping[str, int]) -> list[Metric]:
    """The metrics that any run has. `stated` gives some of them a sign, by name."""
    found = dict.fromkeys(each for run in runs for each in run.own_metrics())
    if unknown := sorted(stated.keys() - (names := {name for _, name in found})):
        raise ScaffoldError(
            f"No run has the metric {unknown[0]!r}. Name one of: {listed(sorted(names))}."
        )
    return [
        Metric(kind, name, stated.get(name) or _trend(runs, kind, name), name in stated)
        for kind, name in found
    ]


def finite(series: Series) -> list[float]:
    return [value for value in series.values() if math.isfinite(value)]


def spread(by_site: Mapping[str, float]) -> float:
    """The distance from the highest value to the lowest."""
    values = by_site.values()
    return math.nan if any(map(math.isnan, values)) else max(values) - min(values)


def _trend(runs: list[StoredRun], kind: str, name: str) -> int:
    """The way that most runs have moved. One that ends in NaN has a say only if all do."""
    curves = [series for run in runs if (series := run.series(kind, name))]
    whole = [each for each in curves if math.isfinite(each[max(each)])] or curves
    signs = [(each[-1] > each[0]) - (each[-1] < each[0]) for each in map(finite, whole) if each]
    votes = sum(signs) or next(filter(None, signs), 0)
    return (votes > 0) - (votes < 0)
