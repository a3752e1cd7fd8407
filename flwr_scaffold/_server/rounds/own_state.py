"""The warning that a site has lost some of its own state: what its app keeps in Context.state.

That state may be a privacy accountant, so a gap in it must never pass in silence. Each change adds
one to a counter, and a reply says what that was `before` the handler ran, and `after`.
"""

from typing import Any

from ..._core.messages import OwnStateReport
from ..reported.report import Report
from ..state import State

_NO_STATE = OwnStateReport(before=0, after=0, round=0, has_copy=False)
_EVENT = "The own state of {}"
_WHAT = "what the handlers keep there, such as a privacy accountant or a personal head,"
_EMPTIED = (
    f"Context.state was emptied in the middle of the run, so {_WHAT} has started afresh. Give the "
    "site a state_dir that lasts."
)
_SET_BACK = (
    f"Context.state has gone back to an older version, so {_WHAT} lacks some rounds. Give the site "
    "a state_dir that lasts, and a timeout that is long enough for its handler."
)
_UNSEEN = (
    "The site may have trained in a round that its Context.state does not show. If it did, "
    f"{_WHAT} lacks that round. Give the site a state_dir that lasts, and a timeout that is "
    "long enough for its handler."
)
_AHEAD = (
    "Context.state is from a later round than the server's, as after a backup was restored. So "
    f"{_WHAT} includes rounds that the model has lost. An accountant should count those."
)


def check_own_state(
    state: State[Any], site: str, own: OwnStateReport | None, request_round: int, report: Report
) -> None:
    """Compare what a reply says of the site's own state with what the server last heard."""
    member, own = state.members.sites[site], own or _NO_STATE
    has_changed = own.after > own.before
    # The server may have forgotten the site, or been killed before it could store its counter.
    may_have_trained = site in state.members.expired or (state.is_resumed and not own.has_copy)
    if own.before < member.own_counter:
        report.warn(_EVENT, site, _SET_BACK if own.before else _EMPTIED)
    elif 0 < member.own_first_round < own.first_round:  # lost replies have refilled the counter
        report.warn(_EVENT, site, _EMPTIED)
    elif own.round > request_round:
        report.warn(_EVENT, site, _AHEAD)
    # The site has left a request unanswered that its state does not show, or starts from nothing.
    elif has_changed and (own.round < member.unanswered or (may_have_trained and not own.before)):
        report.warn(_EVENT, site, _UNSEEN)
    if own.problem:
        report.warn(_EVENT, site, own.problem)
    member.own_counter, member.own_first_round = own.after, own.first_round
