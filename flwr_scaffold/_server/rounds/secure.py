"""A round in which the server may see only sums. Read it from top to bottom.

Each site adds the change of its w_i·c_i to one masked sum, beside its w_i·(y − x). A sum that
fails changes nothing, and is tried again. Nobody's part can be taken out of the totals, so when a
site joins, leaves or loses its state, all the controls are summed afresh.
"""

import json
import math
import uuid
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._core import contribution
from ..._core.algorithm import Arrays, blocks, cast_like
from ..._core.contribution import FEWEST_SITES, MOST_SITES, Contribution
from ..._core.errors import ScaffoldError, logger
from ..._core.messages import SecureInstruction, TrainReply
from ..members import Backoff
from ..reported.report import Report, SiteMetrics
from ..silence import Silence, brake
from ..state import State
from ..stored.totals import Totals
from .common import CohortSize, Round
from .link import Answers, Failure, Instructions, SecureLink
from .own_state import check_own_state
from .requests import Request

_TRIES = 3  # of a round's sum
_TRIES_AFRESH = 8
_MOST_DROP_OUTS = 4  # of one site, before a fresh total goes without it

Summed = tuple[Contribution, dict[str, str]]  # a sum, and its id under each site that is in it


def check_size(model: Arrays, controls: bool) -> None:
    """Refuse a model whose first sum would not fit into a message."""
    if (size := contribution.most_bytes(model, controls)) > contribution.LONGEST_VECTOR:
        values = sum(array.size for array in model.values())
        raise ScaffoldError(
            f"The model has {values / 1e6:.1f} M values, and secure_aggregation has room for "
            f"{values * contribution.LONGEST_VECTOR / size / 1e6:.1f} M, as gRPC carries 2 GB at "
            "most. Send fewer arrays, such as adapters alone."
        )


class SecureRound(Round[Totals]):
    """Sample, add up the cohort's masked parts, fold the sum, step."""

    def __init__(
        self,
        state: State[Totals],
        link: SecureLink,
        report: Report,
        size: CohortSize,
        *,
        is_resuming: bool,
        untrained: dict[str, Backoff],
    ) -> None:
        """In the first round after a resume, sites may well have no state.

        `untrained` says when to try again at each site that had nothing to train and is not in the
        totals. Each such try takes a fresh sum.
        """
        if not FEWEST_SITES <= (sites := len(state.members.sites)) <= MOST_SITES:
            raise ScaffoldError(
                f"secure_aggregation needs {FEWEST_SITES} to {MOST_SITES:,} sites, and {sites:,} "
                "have enrolled. Change their number, or set min_available_nodes to wait for all."
            )
        super().__init__(state, link, report, size)
        self._link, self._totals, self._is_resuming = link, state.controls, is_resuming
        self._untrained, self._drop_outs = untrained, Counter[str]()
        self._last_failures: dict[str, Silence] = {}

    def instruct(self) -> Instructions:
        """None: a sum takes four exchanges, so `gather` sends its own."""
        return []

    def gather(self, answers: Answers[TrainReply]) -> None:
        self._train(self._size)

    def offer_again(self) -> None:
        self._train(lambda sites: sites)

    def _train(self, size: CohortSize) -> None:
        """Let a cohort train or, if the totals do not stand for the sites at hand, all of them."""
        state, totals = self._state, self._totals
        self._drop_outs.clear()
        later = {site for site, wait in self._untrained.items() if wait.next_round > self.number}
        due = set(state.members.due(self.number)) - later
        totals.admitted = totals.admitted or set(state.members.sites)
        live = due & totals.admitted | self._joiners(due - totals.admitted)
        if not totals.stale and live <= totals.ids.keys():
            count = max(size(len(due)), FEWEST_SITES)
            self._add_changes(set(self._sample(sorted(live), count)))
        if (totals.stale or not live <= totals.ids.keys()) and not self.accepted:
            self._sum_afresh(live)
        untrained, missed = set(self.report.untrained), self._drop_outs.keys() - set(self.accepted)
        self._silent = {site: self._last_failures[site] for site in sorted(missed - untrained)}
        self._passed_over = missed & untrained & totals.ids.keys()
        for site in (missed & untrained) - self._passed_over:
            self._untrained.setdefault(site, Backoff()).postpone(self.number)

    def _brake(self) -> float:
        """A sum hides each site's weight, but shows the silent ones' if all others trained."""
        members, totals = self._state.members.sites, self._totals
        silences = [members[site].silent for site in totals.ids.keys() - set(self.accepted)]
        if not (silences and all(silences)):
            return 1.0
        share = 1 - sum(weight for weight, _ in self._drifts) / totals.weight
        return brake(share, max(silences), len(totals.ids) / len(silences))

    def _joiners(self, waiting: set[str]) -> set[str]:
        """The new sites that may join now. The totals would reveal a single site's control."""
        if len(waiting) >= FEWEST_SITES:
            return waiting
        for site in sorted(waiting):
            why = f"Under secure aggregation, sites join {FEWEST_SITES} at a time."
            self.report.warn("Keeping {} waiting", site, why)
        return set()

    def _add_changes(self, cohort: set[str]) -> None:
        """The usual round: c += Σ w_i·Δc_i / Σ w_i."""
        for _ in range(_TRIES):
            if summed := self._sum(cohort, lambda _: True, afresh=False):
                self._totals.add(*summed)
            if summed or self._totals.stale:
                return
            cohort -= set(self.report.untrained)

    def _sum_afresh(self, live: set[str]) -> None:
        """Sum every w_i·c_i, in disjoint groups, each large enough to hide its sites."""
        totals, waiting, groups = self._totals, set(live), []

        def hides_every_site(group: set[str]) -> bool:
            parts = waiting - group, group - totals.admitted
            return not any(0 < len(part) < FEWEST_SITES for part in parts)

        for _ in range(_TRIES_AFRESH):
            if summed := self._sum(waiting, hides_every_site, afresh=True):
                groups.append(summed)
                waiting -= summed[1].keys()
            waiting -= {site for site in self._drop_outs if self._is_given_up(site)}
            if len(waiting - totals.admitted) < FEWEST_SITES:
                waiting &= totals.admitted
            if len(waiting) < FEWEST_SITES:
                break
        if waiting or not groups:
            self.report.warn("The controls could not be summed afresh", None, "Each round tries.")
            return
        for site in sorted(totals.ids.keys() - set(self.accepted)):
            self.report.warn("{} missed a fresh sum", site, "The model fits the others for now.")
        totals.clear()
        for summed in groups:
            totals.add(*summed)
        totals.admitted |= totals.ids.keys()
        logger.info("Summed the controls of %d sites afresh.", len(totals.ids))

    def _is_given_up(self, site: str) -> bool:
        """Whether to go on without a site. One that is not in the totals gets a single try."""
        counted = site in self._totals.ids or not self._totals.ids
        return self._drop_outs[site] >= (_MOST_DROP_OUTS if counted else 1)

    def _sum(
        self, sites: set[str], may_unmask: Callable[[set[str]], bool], *, afresh: bool
    ) -> Summed | None:
        """Instruct the sites, take one secure sum, and fold it into the cohort's mean."""
        state, totals, report = self._state, self._totals, self.report
        if len(sites) < FEWEST_SITES:
            report.missing("No secure sum", None, f"It needs {FEWEST_SITES} sites that answer.")
            return None
        instruction = self._instruction(afresh=afresh)
        site_at = {state.members.sites[site].node: site for site in sorted(sites)}
        result = self._link.secure_sum(
            [
                (
                    Request(node=node, task="train", round=self.number, site=site),
                    instruction.model_copy(update={"version": totals.ids.get(site, "")}),
                )
                for node, site in site_at.items()
            ],
            threshold=max(FEWEST_SITES, len(sites) // 2 + 1),
            may_unmask=lambda nodes: may_unmask({site_at[node] for node in nodes}),
        )
        if result.is_out_of_range and instruction.ranges:
            totals.ranges = None  # nothing was unmasked, and the site is not at fault
            return self._sum(sites, may_unmask, afresh=afresh)
        for node, site in site_at.items():
            if node in result.drop_outs:
                self._drop_out(site, result.drop_outs[node])
        if result.total is None:
            if not (self._is_resuming and totals.stale and not afresh):
                report.missing("A secure sum was given up", None, result.why_not)
            return None
        total = contribution.decode(
            result.total, state.model.x, state.settings.controls, instruction.ranges
        )
        totals.ranges = contribution.next_ranges(total.peaks, instruction.ranges)
        summed = sorted(site_at[node] for node in result.replies)
        for node, reply in result.replies.items():
            check_own_state(state, site_at[node], reply.own_state, self.number, report)
        self._fold(total, summed)
        if len(names := {reply.metric_names for reply in result.replies.values()}) > 1:
            why = "Not every site reports the same, finite ones."
            report.warn("The metrics are left out", None, why)
        shared = names.pop() if len(names) == 1 else "[]"
        report.site_metrics.append(_mean_metrics(total, shared))
        return total, dict.fromkeys(summed, instruction.request_id)

    def _drop_out(self, site: str, failure: Failure) -> None:
        if contribution.NOTHING_TO_TRAIN in failure.reason:
            self.report.nothing_to_train(site)
            self._state.members.had_nothing_to_train(site)
            self._drop_outs[site] = _MOST_DROP_OUTS
            return
        has_lost_control = failure.reason == contribution.LOST_CONTROL
        if not (self._is_resuming and has_lost_control):
            self.report.missing("{} dropped out", site, failure.reason)
        self._totals.stale |= has_lost_control
        self._drop_outs[site] += 1
        self._last_failures[site] = "absent" if failure.kind == "lost" else "failing"
        if failure.kind == "lost":
            self._state.members.sites[site].unanswered = self.number

    def _instruction(self, *, afresh: bool) -> SecureInstruction:
        shared = self.instruction
        return SecureInstruction(
            **shared.model_dump(exclude={"task", "request_id"}),
            model=shared.model,
            global_control=shared.global_control,
            request_id=uuid.uuid4().hex,
            afresh=afresh,
            ranges=None if afresh else self._totals.ranges,
            uniform=self._state.settings.weighting == "uniform",
        )

    def _fold(self, total: Contribution, sites: list[str]) -> None:
        """The sum enters the cohort's mean as one reply."""
        state, figures, report = self._state, total.figures, self.report
        x, weight = state.model.x, figures["weight"]
        trained = {name for name, count in total.trained.items() if count}
        moves = {
            name: np.asarray(total.arrays[f"move/{name}"] / weight)
            for name in x
            if total.peaks[f"move/{name}"]
        }
        state.layout.learn(trained)
        state.is_adaptive |= figures["adaptive"] > 0
        buffers = {k: np.asarray(x[k] + move) for k, move in moves.items() if k not in trained}
        pieces = {name: blocks(move) for name, move in moves.items() if name in trained}
        self._cohort_mean.add(weight, pieces, buffers, {})
        report.uncontrolled({name: cast_like(y, x[name]) for name, y in buffers.items()})
        self._drifts.append((weight, figures["drift"] / weight))
        if guarded := figures["guarded"]:
            report.measure("correction-kept", guarded, figures["guard_factor"] / guarded)
        for site in sites:
            self.accepted.append(site)
            self._untrained.pop(site, None)
            state.members.heard(site, self.number, in_step=True)


def _mean_metrics(total: Contribution, names: str) -> SiteMetrics:
    """The mean of the metrics of the sites in a sum. `names` lists them, as JSON."""
    examples, values = total.figures["examples"], np.array(total.metrics)
    metrics: dict[str, Any] = {}
    for name, shape in json.loads(names):
        sums, values = np.split(values, [math.prod(shape)])
        metrics[name] = (sums / examples).reshape(shape).tolist()
    return SiteMetrics(None, examples, metrics)
