"""Weighing replies against a run's ledger, in a round or in the warm start."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from ..reported.report import Report
from ..state import State
from ..stored.ledger import Entry, Ledger
from .weigh import FEWEST_SITES, Score, Sizes, weigh


def fewest_replies(state: State[Any]) -> int:
    """That a round needs. Under a limit, the first must have enough to tell what is usual."""
    if not state.settings.outlier_limit or len(state.members.sites) < FEWEST_SITES:
        return 1
    trained = (each for each in state.controls.entries.values() if each.steps)
    return FEWEST_SITES if len(list(islice(trained, FEWEST_SITES))) < FEWEST_SITES else 1


def judge(
    replies: Mapping[str, Entry],
    state: State[Ledger],
    report: Report,
    when_asked: Mapping[str, Sizes],
) -> tuple[dict[str, Score], Sizes]:
    """A score for each of these new entries, and the sizes that are usual among them."""
    ledger, members, limit = state.controls, state.members.sites, state.settings.outlier_limit
    others = [site for site, each in ledger.counted().items() if site not in replies]
    others.sort(key=lambda site: (-members[site].last_heard, site))
    # A first control comes with no update, so it is no measure for one.
    has_trained = any(each.steps for each in replies.values())
    earlier = [
        ledger.entries[site] for site in others if ledger.entries[site].steps or not has_trained
    ]
    scores, usual, ledger.largest = weigh(replies, earlier, ledger.largest, limit, when_asked)
    report.scores |= scores
    for site in replies if limit and not scores else []:
        why = f"It takes {FEWEST_SITES} sites that have answered to tell what is usual."
        report.warn("The outlier_limit could not weigh the reply of {}", site, why)
    return {site: scores.get(site, Score()) for site in replies}, usual
