"""Noticing that a site has lost part of the state that its own handlers keep.

That state may be a privacy accountant, so a gap in it must never pass in silence.
"""

from ..._core.messages import OwnStateReport
from ..members import Members
from ..reported.report import Report

_NO_STATE = OwnStateReport(before=0, after=0, round=0)
_EVENT = "The own state of {}"
_WHAT = "what the handlers keep there, such as a privacy accountant or a personal head,"
_EMPTIED = (
    f"Context.state was emptied in the middle of the run, so {_WHAT} has started afresh. Give the "
    "site a state_dir that lasts."
)
_SET_BACK = (
    f"Context.state has gone back to an older version, so {_WHAT} lacks some rounds. Give the site "
    "a state_dir that lasts, and a timeout that its handler keeps to."
)
_UNSEEN = (
    "Context.state does not show a round for which the site was asked and gave no reply. If the "
    f"handler ran, {_WHAT} lacks that round. In a simulation, give a timeout that it keeps to."
)
_AHEAD = (
    "Context.state is from a later round than the server's, as after a backup was restored. So "
    f"{_WHAT} includes rounds that the model has lost. That is right for an accountant."
)


def check_own_state(
    members: Members, site: str, own: OwnStateReport | None, asked_in: int, report: Report
) -> None:
    """Compare what a reply says of the site's own state with what the server last heard."""
    member, own = members.sites[site], own or _NO_STATE
    has_changed = own.after > own.before
    if own.before < member.own_counter:
        report.warn(_EVENT, site, _SET_BACK if own.before else _EMPTIED)
    elif own.round > asked_in:
        report.warn(_EVENT, site, _AHEAD)
    elif has_changed and own.round < member.unanswered:
        report.warn(_EVENT, site, _UNSEEN)
    if own.problem:
        report.warn(_EVENT, site, own.problem)
    member.own_counter = own.after
