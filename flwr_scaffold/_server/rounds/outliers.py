"""Scoring replies against a run's ledger, in a round or in the warm start."""

import math
from collections.abc import Mapping
from typing import Any

from .. import choices
from ..reported.report import Report
from ..state import State
from ..stored.ledger import Ledger, Sizes
from .weigh import FEWEST_SITES, Candidate, Score, weigh

LARGEST_FIRST_COHORT = 21  # sites, which stand for a majority of any more
_TRIES = 10  # rounds that ask for a majority, which may have nothing to train
_EXPLODED = 100  # times the largest control of any site, now or in its first round
_TOO_FEW = f"It takes {FEWEST_SITES} sites that have answered to tell what is usual."


def fewest_replies(state: State[Any]) -> int:
    """How many replies a round needs. Under a limit, a majority must first say what is usual."""
    members = len(state.members.sites)
    if not state.settings.outlier_limit or members < FEWEST_SITES or state.round >= _TRIES:
        return 1
    majority = max(members // 2 + 1, FEWEST_SITES)
    trained = sum(entry.steps > 0 for entry in state.controls.entries.values())
    return majority if trained < min(majority, LARGEST_FIRST_COHORT) else 1


def largest_sound_control(state: State[Ledger]) -> float:
    """The norm above which a control shows that its site's training has exploded.

    On a network that can happen to any site, and one such reply would wreck the model for good.
    """
    entries = [entry for entry in state.controls.entries.values() if entry.steps]
    # If the last round was empty, the gradients may have grown at every site, by intent.
    was_heard = any(member.last_heard == state.round for member in state.members.sites.values())
    if state.settings.outlier_limit or not (was_heard and choices.is_guarded(state)):
        return math.inf
    sizes = (size for entry in entries for size in (entry.sizes, entry.first_sizes) if size)
    return _EXPLODED * max((size.control for size in sizes), default=0.0) or math.inf


def score(
    replies: Mapping[str, Candidate], state: State[Ledger], report: Report
) -> tuple[dict[str, Score], Sizes]:
    """A score for each reply, and the usual sizes. A site that cannot be judged keeps its trust."""
    limit = state.settings.outlier_limit
    members = state.controls.entries | {site: reply.entry for site, reply in replies.items()}
    if any(reply.entry.steps for reply in replies.values()):
        # A first control comes with no update, so it says nothing about the usual update.
        members = {site: entry for site, entry in members.items() if entry.steps}
    scores, usual = weigh(replies, members, limit)
    report.scores |= scores
    for site, reply in replies.items():
        if site not in scores:
            scores[site] = Score(trust=reply.entry.trust)
            if limit and reply.is_first:
                report.warn("The outlier_limit could not weigh the reply of {}", site, _TOO_FEW)
    return {site: scores[site] for site in replies}, usual
