"""The account of one round, for the log and the metrics. A round writes it, and never reads it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..._core.algorithm import Arrays, weighted_mean
from ..._core.errors import NotFiniteError, naming, printable
from ..._core.messages import TrainReply
from ..rounds.link import Failure
from ..rounds.weigh import Score

OUTCOMES = "accepted", "late", "repaired", "missed"
RATIO = "scaffold/ratio"

ABOUT_THE_APP = "At {}"  # a site's warning about the app's code, which is the same at all sites
_LOST = "The round was trained uncorrected, and gave a new one. Give each site a state_dir."

Who = str | int | None  # a site, a node, or None where Flower does not say which


@dataclass(frozen=True)
class Fault:
    """Something that went wrong, in the same way for any number of sites."""

    event: str  # with {} in the place of the sites
    reason: str

    def line(self, everyone: Sequence[Who]) -> str:
        event = self.event.format(naming(everyone))
        return f"{event[0].upper()}{event[1:]}: {self.reason}"


@dataclass(frozen=True, slots=True)
class SiteMetrics:
    """The user's metrics in one reply, or in one secure sum."""

    site: Who
    examples: Any  # that the reply counts for
    metrics: dict[str, Any]
    records: dict[str, Any] = field(default_factory=dict)  # the handler's, under the Message API


@dataclass
class Report:
    """One round's account: which sites were heard, which were not and why, and what they sent."""

    accepted: list[str] = field(default_factory=list)
    repaired: list[str] = field(default_factory=list)
    late: list[str] = field(default_factory=list)  # accepted, and asked in an earlier round
    missed: list[str] = field(default_factory=list)
    untrained: list[str] = field(default_factory=list)  # they had nothing to train
    busy: set[str] = field(default_factory=set)  # still working when the round ended
    rejected: int = 0
    not_enrolled: int = 0  # nodes that were asked to enrol in vain
    has_newcomer: bool = False  # some reply was its site's first
    overflowed: bool = False  # some reply held NaN
    site_metrics: list[SiteMetrics] = field(default_factory=list)  # of the replies that count
    by_site: dict[str, dict[str, Any]] = field(default_factory=dict)  # the metrics of all replies
    scores: dict[str, Score] = field(default_factory=dict)
    faults: dict[Fault, list[Who]] = field(default_factory=dict)
    infos: dict[str, str] = field(default_factory=dict)  # each text, with a site that sent it
    averaged: set[str] = field(default_factory=set)  # the arrays that changed with no control
    matrices: set[str] = field(default_factory=set)  # those of them that look like weights
    readings: dict[str, float] = field(default_factory=dict)  # our metrics, once it has ended
    causes: Counter[str] = field(default_factory=Counter)  # of missing replies, as lines of text
    _explained: set[Who] = field(default_factory=set)
    _first_lines: dict[str, str] = field(default_factory=dict)  # by cause
    _values: defaultdict[str, list[tuple[float, float]]] = field(
        default_factory=lambda: defaultdict(list)
    )

    def accept(self, reply: TrainReply, weight: float, trust: float, *, late: bool) -> None:
        """Record what an accepted reply says of itself."""
        if late:
            self.late.append(reply.site)
        self.has_newcomer |= reply.source == "new"
        self.by_site[reply.site] = reply.metrics
        if trust:
            self.measure("control-lag", weight, reply.lag)
            self.measure("correction-kept", weight, reply.guard_factor)
            examples = reply.num_examples if trust == 1 else reply.num_examples * trust
            self.site_metrics.append(
                SiteMetrics(reply.site, examples, reply.metrics, reply.records)
            )
        for warning in reply.warnings:
            self.warn(ABOUT_THE_APP, reply.site, warning)
        self.infos |= dict.fromkeys(map(printable, reply.infos), reply.site)
        if reply.repaired:
            self.repaired.append(reply.site)
        if reply.source == "lost":  # one that took its control from the ledger has lost nothing
            self.warn("Lost control at {}", reply.site, _LOST)

    def nothing_to_train(self, site: str) -> None:
        """Record a site without a step to take. That is no fault, unless no site has one."""
        self.untrained.append(site)
        self.causes["A site had nothing to train, and returned the arrays as they came."] += 1

    def uncontrolled(self, buffers: Arrays, warnings: Sequence[str] = ()) -> None:
        """Record the arrays that a reply has changed and not trained, as statistics and masks."""
        self.averaged.update(buffers)
        for name, array in buffers.items():
            is_matrix = array.ndim > 1 and array.dtype.kind == "f" and name not in self.matrices
            is_explained = any(repr(name) in warning for warning in warnings)
            if is_matrix and not is_explained and ((array != 0) & (array != 1)).any():
                self.matrices.add(name)

    def measure(self, name: str, weight: float, value: float | None) -> None:
        """Add a site's value to one of the round's weighted means."""
        if value is not None:
            self._values[name].append((weight, value))

    def means(self) -> dict[str, float]:
        """The cohort's weighted means of the drift, the lag and the guard's factor."""
        return {name: weighted_mean(pairs) for name, pairs in self._values.items()}

    def outcomes(self) -> dict[str, list[str]]:
        """The sites, by what became of their instructions."""
        return {name: getattr(self, name) for name in OUTCOMES}

    def of_sites(self) -> dict[str, dict[str, Any]]:
        """Each site's own metrics with its ratio, for the history."""
        by_site = dict(self.by_site)
        for site in by_site.keys() & self.scores.keys():
            by_site[site] = by_site[site] | {RATIO: float(f"{self.scores[site].ratio:.3g}")}
        return {site: metrics for site, metrics in by_site.items() if metrics}

    def counts(self) -> dict[str, int]:
        counts = {name: len(sites) for name, sites in self.outcomes().items()}
        counts["outliers"] = sum(score.trust < 1 for score in self.scores.values())
        return counts | {"rejected": self.rejected, "not-enrolled": self.not_enrolled}

    def failure(self, who: Who, failure: Failure) -> None:
        """Record what came in a reply's place."""
        if failure.kind == "malformed":
            self.reject(who, failure.reason)
        else:
            self.missing("Error from {}", who, failure.reason)

    def reject(self, who: Who, reason: object) -> None:
        self.rejected += 1
        self.overflowed |= isinstance(reason, NotFiniteError)
        self.missing("Rejected the reply of {}", who, str(reason))

    def missing(self, event: str, who: Who, reason: str) -> None:
        """Warn that a reply is missing, and keep the cause in case no reply is usable."""
        fault = self.warn(event, who, reason)
        self._explained.add(who)
        self.causes[self._first_lines.setdefault(fault.reason, fault.line([who]))] += 1

    def warn(self, event: str, who: Who, reason: str) -> Fault:
        """Keep a warning for the log. `event` has {} in the place of the sites."""
        self.faults.setdefault(fault := Fault(event, printable(reason)), []).append(who)
        return fault

    def warn_unless_explained(self, event: str, who: Who, reason: str) -> None:
        """As `warn`, unless it is already known why this site's reply is missing."""
        if who not in self._explained:
            self.warn(event, who, reason)


def explain(causes: Counter[str]) -> str:
    """The commonest reasons for having no usable reply."""
    lines = [f"\n- {cause}" for cause, _ in causes.most_common(3)]
    return "".join(lines) or "\n- No reply came in time. Check the nodes' logs, and the timeout."
