"""The controls when the server may see only sums: T = Σ w_i c_i, W = Σ w_i, and an id a site.

The id is that of the last sum that counted the site. A sum that fails changes nothing. Nobody's
part can be taken out of T, so when a site leaves or loses its state, all are summed afresh.
"""

import json
import math
import uuid
from collections import Counter
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from .._core import summand
from .._core.algorithm import Arrays, blocks
from .._core.errors import ScaffoldError, logger
from .._core.messages import Enrolled, SecureTrain, Trained
from .._core.summand import FEWEST_SITES, MOST_SITES, Summand
from .exchange import Answers, Requests, SecureLink
from .members import sample
from .state import Round, State

_TRIES = 3  # of a round's sum
_TRIES_AFRESH = 8
_MOST_DROP_OUTS = 4  # of one site, before a fresh total goes without it


class SumControls:
    def __init__(self, total: Arrays, facts: dict[str, Any]) -> None:
        self.total = total
        self.weight: float = facts.get("weight", 0.0)
        self.squared_norms: float = facts.get("squared_norms", 0.0)
        self._series: str = facts.get("series", uuid.uuid4().hex)
        self._ids: dict[str, str] = facts.get("ids", {})
        self._admitted: set[str] = set(facts.get("admitted", []))  # the others are joiners
        self._stale: bool = facts.get("stale", False)  # T holds a part that no site has
        self._ranges: summand.Ranges = facts.get("ranges")
        self._kept_waiting: set[str] = set()

    def facts(self) -> dict[str, Any]:
        return {
            "weight": self.weight,
            "squared_norms": self.squared_norms,
            "series": self._series,
            "ids": self._ids,
            "admitted": sorted(self._admitted),
            "stale": self._stale,
            "ranges": self._ranges,
        }

    def weight_of(self, site: str) -> None:
        return None

    def receive(self, reply: Enrolled, control: Arrays) -> None:
        """No site gives a control on enrolment."""

    def admit(self, reply: Enrolled, weight: float) -> bool:
        return True

    def suspend(self, site: str) -> None:
        self._stale |= self._ids.pop(site, None) is not None

    remove = suspend

    def committed(self) -> None:
        """All is in the checkpoint."""

    def check(self) -> float:
        raise ScaffoldError(
            "check_control needs each site's control, which secure aggregation hides. "
            "Check a trial run without secure_aggregation."
        )

    def instruct(self, state: State, round: Round) -> Requests:
        """A sum takes four exchanges, so `fold` sends the instructions."""
        if not FEWEST_SITES <= (sites := len(state.members.sites)) <= MOST_SITES:
            raise ScaffoldError(
                f"secure_aggregation needs {FEWEST_SITES} to {MOST_SITES:,} sites, and {sites:,} "
                "have enrolled. Change their number, or set min_available_nodes to wait for all."
            )
        return []

    def fold(self, state: State, round: Round, answers: Answers[Trained]) -> None:
        due, drop_outs = set(state.members.due(round.number)), Counter[str]()
        self._admitted = self._admitted or set(state.members.sites)
        live = due & self._admitted | self._joiners(due - self._admitted)
        if not self._stale and live <= self._ids.keys():
            draw, size = f"{state.seed}/{state.round}/train", max(len(round.cohort), FEWEST_SITES)
            self._add_changes(state, round, sample(sorted(live), lambda _: size, draw), drop_outs)
        if (self._stale or not live <= self._ids.keys()) and not round.report.accepted:
            self._sum_afresh(state, round, live, drop_outs)
        round.report.missed += sorted(drop_outs.keys() - set(round.report.accepted))

    def _joiners(self, waiting: set[str]) -> set[str]:
        """A lone joiner's control would be the difference of two totals."""
        if len(waiting) >= FEWEST_SITES:
            return waiting
        for site in sorted(waiting - self._kept_waiting):
            logger.warning(
                "Site %r is kept waiting: under secure aggregation, sites join %d at a time.",
                site,
                FEWEST_SITES,
            )
        self._kept_waiting = waiting
        return set()

    def _add_changes(
        self, state: State, round: Round, cohort: list[str], drop_outs: Counter[str]
    ) -> None:
        for _ in range(_TRIES):
            if found := self._sum(
                state, round, set(cohort), drop_outs, lambda _: True, afresh=False
            ):
                self._count(*found)
            if found or self._stale:
                return

    def _sum_afresh(
        self, state: State, round: Round, live: set[str], drop_outs: Counter[str]
    ) -> None:
        """In disjoint groups until all are covered, none so small as to give a site away."""
        waiting, groups = set(live), []

        def hides_all(group: set[str]) -> bool:
            parts = waiting - group, group - self._admitted
            return not any(0 < len(part) < FEWEST_SITES for part in parts)

        for _ in range(_TRIES_AFRESH):
            if found := self._sum(state, round, waiting, drop_outs, hides_all, afresh=True):
                groups.append(found)
                waiting -= found[1].keys()
            waiting -= {site for site, count in drop_outs.items() if count >= self._patience(site)}
            if len(waiting - self._admitted) < FEWEST_SITES:
                waiting &= self._admitted
            if len(waiting) < FEWEST_SITES:
                break
        if waiting or not groups:
            logger.warning("The controls could not be summed afresh. The next round tries again.")
            return
        for site in sorted(self._ids.keys() - set(round.report.accepted)):
            logger.warning(
                "Site %r missed a fresh sum: the model fits the others until it answers.", site
            )
        self.total, self.weight, self.squared_norms = {}, 0.0, 0.0
        self._ids, self._stale = {}, False
        for found in groups:
            self._count(*found)
        self._admitted |= self._ids.keys()
        logger.info("Summed the controls of %d sites afresh.", len(self._ids))

    def _patience(self, site: str) -> int:
        """Each try makes all sites train again, which one that is out of T is not worth."""
        return _MOST_DROP_OUTS if site in self._ids or not self._ids else 1

    def _sum(
        self,
        state: State,
        round: Round,
        sites: set[str],
        drop_outs: Counter[str],
        may_unmask: Callable[[set[str]], bool],
        *,
        afresh: bool,
    ) -> tuple[Summand, dict[str, str]] | None:
        """One secure sum, which enters the round's mean. Return it with its sites' new ids."""
        if len(sites) < FEWEST_SITES:
            round.report.warn("No secure sum", f"It needs {FEWEST_SITES} sites that answer.")
            return None
        link, settings = cast(SecureLink, round.link), state.settings
        ticket, ranges = uuid.uuid4().hex, None if afresh else self._ranges
        instruction = SecureTrain(
            **round.instruction.model_dump(exclude={"task", "ticket"}),
            model=round.instruction.model,
            global_control=round.instruction.global_control,
            ticket=ticket,
            series=self._series,
            afresh=afresh,
            ranges=ranges,
            uniform=settings.weighting == "uniform",
            weight_key=link.weight_key,
        )
        at = {state.members.sites[site].node: site for site in sorted(sites)}
        result = link.secure_sum(
            [(k, instruction.model_copy(update={"version": self._ids.get(at[k], "")})) for k in at],
            threshold=max(FEWEST_SITES, len(at) // 2 + 1),
            may_unmask=lambda nodes: may_unmask({at[node] for node in nodes}),
        )
        for node, reason in sorted(result.drop_outs.items(), key=lambda pair: at[pair[0]]):
            round.report.warn(f"Site {at[node]!r} dropped out", reason)
            drop_outs[at[node]] += 1
            self._stale |= reason == summand.LOST_CONTROL
        if result.total is None:
            round.report.warn("A secure sum was given up", result.why_not)
        else:
            total = summand.decode(result.total, state.model.x, settings.controls, ranges)
            self._ranges = summand.next_ranges(total.peaks, ranges)
            _take_in(state, round, total, [at[node] for node in result.metric_names])
            _report_metrics(round, total, list(result.metric_names.values()), link.weight_key)
        if summand.OUT_OF_RANGE in result.drop_outs.values():
            self._ranges = None
        if result.total is None:
            return None
        return total, {at[node]: ticket for node in result.metric_names}

    def _count(self, total: Summand, ids: dict[str, str]) -> None:
        for name, trainers in total.trained.items():
            if (key := f"control/{name}") in total.arrays and (trainers or name in self.total):
                self.total[name] = np.asarray(self.total.get(name, 0) + total.arrays[key])
        self.weight += total.figures["weight change"]
        self.squared_norms += total.figures["norm change"]
        self._ids |= ids


def _take_in(state: State, round: Round, total: Summand, sites: list[str]) -> None:
    """The sum enters the mean as one reply."""
    x, figures, report = state.model.x, total.figures, round.report
    weight, trained = figures["weight"], [name for name, count in total.trained.items() if count]
    moves = {
        name: total.arrays[f"move/{name}"] / weight for name in x if total.peaks[f"move/{name}"]
    }
    state.layout.learn(trained, [], {})
    round.mean.add(
        weight,
        {name: blocks(np.asarray(moves[name])) for name in trained if name in moves},
        {name: np.asarray(x[name] + move) for name, move in moves.items() if name not in trained},
    )
    report.measure("client-drift", weight, figures["drift"] / weight)
    if guarded := figures["guarded"]:
        report.measure("correction-kept", guarded, figures["gate"] / guarded)
    for site in sorted(sites):
        report.accepted.append(site)
        state.members.heard(site, round.number, in_step=True)


def _report_metrics(round: Round, total: Summand, names: list[str], weight_key: str) -> None:
    examples, values = total.figures["examples"], np.array(total.metrics)
    metrics: dict[str, Any] = {weight_key: examples}
    if len(set(names)) > 1:
        logger.warning("The metrics are left out: not every site reports the same, finite ones.")
    for name, shape in json.loads(names[0]) if len(set(names)) == 1 else []:
        sums, values = np.split(values, [math.prod(shape)])
        metrics[name] = (sums / examples).reshape(shape).tolist()
    round.report.site_metrics.append((examples, metrics))
