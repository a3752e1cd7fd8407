"""Weighing replies against a run's ledger, in a round or in the warm start."""

from collections.abc import Mapping
from dataclasses import replace

from ..reported.report import Report
from ..state import State
from ..stored.ledger import Entry, Ledger
from .weigh import ENOUGH, FEWEST_SITES, Verdict, weigh


def judge(replies: Mapping[str, Entry], state: State[Ledger], report: Report) -> dict[str, Verdict]:
    """A verdict for each of these new entries."""
    ledger, members, limit = state.controls, state.members.sites, state.settings.outlier_limit
    others = [site for site, each in ledger.counted().items() if site not in replies]
    others.sort(key=lambda site: (-members[site].last_heard, site))
    # A first control comes with no update, so it is no measure for one.
    has_trained = any(each.steps for each in replies.values())
    earlier = [
        ledger.entries[site] for site in others if ledger.entries[site].steps or not has_trained
    ]
    verdicts, ledger.largest = weigh(replies, earlier, ledger.largest, limit)
    if len(replies) + len(earlier) < min(ENOUGH, len(members)):  # too few to accuse one
        verdicts = {site: replace(each, is_suspect=False) for site, each in verdicts.items()}
    report.verdicts |= verdicts
    if limit and replies and not verdicts:
        why = f"It takes {FEWEST_SITES} sites that have answered to tell what is usual."
        report.tell("The outlier_limit could not weigh the reply of {}", min(replies), why)
    return {site: verdicts.get(site, Verdict()) for site in replies}
