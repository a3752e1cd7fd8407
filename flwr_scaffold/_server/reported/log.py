"""The server's log: one line for each round, and each fault once, for all its sites together."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ..._core.algorithm import Arrays
from ..._core.errors import listed, logger, naming, printable
from .. import choices
from ..rounds.quorum import needed
from ..settings import Settings
from ..state import State
from . import history
from .report import ABOUT_THE_APP, Fault, Report

# Without a limit, a site looks broken if two of its replies are this many times the usual size, or
# if one is twice as large again.
_SUSPECT = 10
# How much trust a site may lose over all its replies before the log warns. A sound site's first
# reply may well lose some.
_MOST_LOST = 0.9
_MEND = "Check its learning rate, its loss and its data's units."
_LEAVE_OUT = "It may have spoilt the model already. A new run with outlier_limit=5 leaves it out."
_RAISE = "If it is sound, raise outlier_limit."


class Log:
    """The lines of a run's log, with a memory of which have been written."""

    def __init__(self) -> None:
        self._said: set[int] = set()  # hashes
        self._left_out: set[str] = set()
        self._lost: defaultdict[str, float] = defaultdict(float)  # the trust that a site has lost

    def warn_once(self, text: str, key: str | None = None) -> None:
        if self.is_new(key or text):
            logger.warning("%s", text)

    def faults(self, report: Report) -> None:
        """Log the report's faults, leaving out the sites for which a fault is old news."""
        for fault, everyone in report.faults.items():
            new = [who for who in everyone if self.is_new((fault, who))]
            if new and (fault.event != ABOUT_THE_APP or self.is_new(fault.reason)):
                logger.warning("%s", fault.line(new))
        if new_sites := [site for site in report.untrained if self.is_new(f"untrained {site}")]:
            logger.info("Nothing to train at %s. Such a site still evaluates.", naming(new_sites))
        for info, site in report.infos.items():
            if self.is_new(info):
                logger.info("At site %r: %s", site, info)

    def outliers(self, report: Report) -> None:
        """Say which site looks broken, when it is left out, and when it is back."""
        for site, score in report.scores.items():
            size = f"its reply is {score.ratio:,.1f} times the usual size"
            is_suspect = score.excess > _SUSPECT and (
                score.excess > 2 * _SUSPECT or not self.is_new(f"large {site}")
            )
            if is_suspect and self.is_new(f"suspect {site}"):
                logger.warning("Site %r looks broken: %s. %s %s", site, size, _MEND, _LEAVE_OUT)
            elif not score.trust and site not in self._left_out:
                self._left_out.add(site)
                logger.warning("Site %r is left out: %s. %s %s", site, size, _MEND, _RAISE)
            elif score.trust == 1 and site in self._left_out:
                self._left_out.remove(site)
                logger.info("Site %r is back, and counts in full.", site)
            elif 0 < score.trust < 1:
                self._lost[site] += 1 - score.trust
                if self._lost[site] > _MOST_LOST and self.is_new(f"in part {site}"):
                    logger.warning("Site %r counts in part: %s. %s %s", site, size, _MEND, _RAISE)

    def coverage(self, state: State[Any], report: Report) -> None:
        """Say once how much of the model is corrected, and name each matrix that is not."""
        x = state.model.x
        if self.is_new("coverage"):
            trained = state.layout.select(x, "trained")
            averaged = {name: x[name] for name in report.averaged - trained.keys()}
            logger.info("Corrected: %s. Only averaged: %s.", _count(trained), _count(averaged))
        if new := [name for name in sorted(report.matrices) if self.is_new(f"matrix {name}")]:
            logger.warning(
                "These matrices changed and have no control, so they are averaged as under FedAvg: "
                "%s. That is right for statistics. If they are trained, train the received arrays "
                "themselves, and correct every optimiser.",
                listed(new),
            )

    def round(
        self, number: int, last: int | None, report: Report, metrics: Mapping[str, Any]
    ) -> None:
        """The round's sites, drift, bytes and seconds, and then the sites' own metrics."""
        found, accepted = report.readings, len(report.accepted)
        notes = [f"{found[k]} {k}" for k in ("late", "busy", "repaired", "dormant") if found[k]]
        notes += [f"missed {naming(report.missed)}"] if report.missed else []
        outliers = [site for site, score in report.scores.items() if score.trust < 1]
        notes += [f"distrusted {naming(outliers)}"] if outliers else []
        parts = [f"{accepted} site{'s' * (accepted != 1)}" + f" ({', '.join(notes)})" * bool(notes)]
        parts += [f"drift {found['client-drift']:.3g}"] if "client-drift" in found else []
        parts += [f"{_size(found['bytes-sent'])} down", f"{_size(found['bytes-received'])} up"]
        parts += [f"{found['seconds']:.1f} s"]
        own = {name: value for name, value in metrics.items() if not name.startswith("scaffold/")}
        line = "; ".join(filter(None, [", ".join(parts), in_words(own)]))
        logger.info("Round %d%s: %s", number, f"/{last}" if last else "", line)

    def best(self, state: State[Any]) -> None:
        """At the end of a run that monitors a metric, say once which round is the best."""
        if not (monitor := state.settings.monitor) or not self.is_new("best"):
            return
        if best := state.best:
            logger.info(
                "The best round is %d: %s. Its model is the result.",
                best.round,
                in_words({monitor: best.value}),
            )
        else:
            logger.warning("No round gave monitor=%r a finite value. The last one stands.", monitor)

    def quorum(self, settings: Settings, cohort: int) -> None:
        """Warn of a quorum that does nothing, or that may do harm."""
        if settings.quorum < 1 and needed(settings.quorum, cohort) >= cohort:
            logger.warning(
                "quorum=%g waits for all of a round's %d sites. Lower it, or sample more sites.",
                settings.quorum,
                cohort,
            )
        if settings.quorum < 1 and settings.server_momentum not in (None, 0, "auto"):
            logger.warning(
                "A fixed server_momentum can diverge under a quorum, since late replies act as "
                'momentum too. Use server_momentum="auto".'
            )

    def choices(self, state: State[Any]) -> None:
        """Say which step the server takes and whether the guard is on, when that is news."""
        reason = choices.why_network(state) or "the model trains one matrix at most"
        if state.settings.guard != "auto":
            reason = f"the run has guard={state.settings.guard}"
        guard = "on" if choices.is_guarded(state) else "off"
        rule = choices.rule_of(state)
        text = f"The server's step is {rule}. The guard is {guard}: {reason}."
        if self.is_new(text):
            average = " Evaluation and the result use a running average of the global models."
            logger.info("%s", text + average * rule.average)

    def is_new(self, thing: str | tuple[Fault, object]) -> bool:
        """Whether this is the first time that the run asks about a thing."""
        is_new = hash(thing) not in self._said
        self._said.add(hash(thing))
        return is_new


def in_words(metrics: Mapping[str, Any]) -> str:
    """The metrics that are single numbers, for one line."""
    numbers = history.numbers(metrics).items()
    return printable(", ".join(f"{name} {value:.5g}" for name, value in numbers))


def _count(arrays: Arrays) -> str:
    values = sum(array.size for array in arrays.values())
    return f"{len(arrays):,} array{'s' * (len(arrays) != 1)}, {values:,} value{'s' * (values != 1)}"


def _size(count: float) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
