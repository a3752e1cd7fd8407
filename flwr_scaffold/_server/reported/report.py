"""The account of one round, for the log and the metrics. A round writes it, and never reads it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..._core.algorithm import Arrays, weighted_mean
from ..._core.errors import NotFiniteError, naming, printable
from ..._core.messages import TrainReply
from ..rounds.link import Failure
from ..rounds.weigh import Verdict

OUTCOMES = "accepted", "late", "repaired", "missed"
RATIO = "scaffold/ratio"

NOTICE = "At {}"  # about the app's code, so that it is no news at a further site
_LOST = "The round was trained uncorrected, and gave a new one. Give each site a state_dir."

Who = str | int | None  # a site, a node, or one of which Flower does not say


@dataclass(frozen=True)
class Fault:
    """Something that went wrong, in the same way for any number of sites."""

    event: str  # with {} for the sites
    reason: str

    def line(self, everyone: Sequence[Who]) -> str:
        event = self.event.format(naming(everyone))
        return f"{event[0].upper()}{event[1:]}: {self.reason}"


@dataclass
class Report:
    """One round's account: which sites were heard, which were not and why, and what they sent."""

    accepted: list[str] = field(default_factory=list)
    repaired: list[str] = field(default_factory=list)
    late: list[str] = field(default_factory=list)  # accepted, and asked in an earlier round
    missed: list[str] = field(default_factory=list)
    busy: set[str] = field(default_factory=set)  # still working when the round ended
    rejected: int = 0
    not_enrolled: int = 0  # nodes that were asked to enrol in vain
    has_newcomer: bool = False  # some reply was its site's first
    overflowed: bool = False  # some reply held NaN
    site_metrics: list[tuple[Any, dict[str, Any]]] = field(default_factory=list)  # examples first
    site_records: list[dict[str, Any]] = field(default_factory=list)  # under the Message API
    by_site: dict[str, dict[str, Any]] = field(default_factory=dict)  # each one's own metrics
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    faults: dict[Fault, list[Who]] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)  # each with a site that made it
    averaged: set[str] = field(default_factory=set)  # the arrays that changed with no control
    matrices: set[str] = field(default_factory=set)  # those of them that look like weights
    readings: dict[str, float] = field(default_factory=dict)  # once the round has closed
    causes: Counter[str] = field(default_factory=Counter)
    _explained: set[Who] = field(default_factory=set)
    _examples: dict[str, str] = field(default_factory=dict)  # cause → its first event
    _values: defaultdict[str, list[tuple[float, float]]] = field(
        default_factory=lambda: defaultdict(list)
    )

    def accept(self, reply: TrainReply, weight: float, trust: float, *, late: bool) -> None:
        """Note what a reply that was folded says of itself."""
        if late:
            self.late.append(reply.site)
        self.has_newcomer |= reply.source == "new"
        self.by_site[reply.site] = reply.metrics
        if trust:
            self.measure("control-lag", weight, reply.lag)
            self.measure("correction-kept", weight, reply.guard_factor)
            examples = reply.num_examples if trust == 1 else reply.num_examples * trust
            self.site_metrics.append((examples, reply.metrics))
            self.site_records.append(reply.records)
        for notice in reply.warnings:
            self.tell(NOTICE, reply.site, notice)
        self.remarks |= dict.fromkeys(map(printable, reply.infos), reply.site)
        if reply.repaired:
            self.repaired.append(reply.site)
        if reply.source == "lost":  # one that took its control from the ledger has lost nothing
            self.tell("Lost control at {}", reply.site, _LOST)

    def uncontrolled(self, buffers: Arrays, notices: Sequence[str] = ()) -> None:
        """Note arrays that a reply has changed and not trained. Statistics and masks do that."""
        self.averaged.update(buffers)
        for name, array in buffers.items():
            is_matrix = array.ndim > 1 and array.dtype.kind == "f" and name not in self.matrices
            is_explained = any(repr(name) in notice for notice in notices)
            if is_matrix and not is_explained and ((array != 0) & (array != 1)).any():
                self.matrices.add(name)

    def measure(self, name: str, weight: float, value: float | None) -> None:
        """Add a site's value to one of the round's weighted means."""
        if value is not None:
            self._values[name].append((weight, value))

    def means(self) -> dict[str, float]:
        """The cohort's weighted means of drift, lag and guard_factor."""
        return {name: weighted_mean(pairs) for name, pairs in self._values.items()}

    def outcomes(self) -> dict[str, list[str]]:
        """The sites, by what became of their instructions."""
        return {name: getattr(self, name) for name in OUTCOMES}

    def of_sites(self) -> dict[str, dict[str, Any]]:
        """Each site's own metrics with its ratio, for the history."""
        ratios = {site: {RATIO: float(f"{v.ratio:.3g}")} for site, v in self.verdicts.items()}
        found = {site: each | ratios.get(site, {}) for site, each in self.by_site.items()}
        return {site: each for site, each in found.items() if each}

    def counts(self) -> dict[str, int]:
        counts = {name: len(sites) for name, sites in self.outcomes().items()}
        counts["outliers"] = sum(each.trust < 1 for each in self.verdicts.values())
        return counts | {"rejected": self.rejected, "not-enrolled": self.not_enrolled}

    def failure(self, who: Who, failure: Failure) -> None:
        """Note what came in a reply's place."""
        if failure.answered:
            self.reject(who, failure.reason)
        else:
            self.warn("Error from {}", who, failure.reason)

    def reject(self, who: Who, reason: object) -> None:
        self.rejected += 1
        self.overflowed |= isinstance(reason, NotFiniteError)
        self.warn("Rejected the reply of {}", who, str(reason))

    def warn(self, event: str, who: Who, reason: str) -> None:
        """Note why a reply is missing, for the log and for `explain`."""
        fault = self.tell(event, who, reason)
        self._explained.add(who)
        self.causes[self._examples.setdefault(fault.reason, fault.line([who]))] += 1

    def tell(self, event: str, who: Who, reason: str) -> Fault:
        """Note a warning for the log. `event` has {} in the place of the sites."""
        self.faults.setdefault(fault := Fault(event, printable(reason)), []).append(who)
        return fault

    def unless_explained(self, event: str, who: Who, reason: str) -> None:
        """As `tell`, unless a cause is known for this site already."""
        if who not in self._explained:
            self.tell(event, who, reason)


def explain(causes: Counter[str]) -> str:
    """The commonest reasons for having no usable reply."""
    lines = [f"\n- {cause}" for cause, _ in causes.most_common(3)]
    return "".join(lines) or "\n- No reply came in time. Check the nodes' logs, and the timeout."
