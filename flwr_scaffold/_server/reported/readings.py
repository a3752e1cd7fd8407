"""A round's ``scaffold/`` metrics."""

import math
from typing import Any

from ..._core.algorithm import squared_norm
from .. import choices
from ..rounds.link import Traffic
from ..state import State
from .report import Report


def readings(
    state: State[Any], report: Report, traffic: Traffic, seconds: float
) -> dict[str, float]:
    """The metrics of the round that has just closed, without their prefix."""
    controls, members = state.controls, state.members
    found = report.means()
    if state.settings.controls:
        weight = controls.weight or 1.0
        of_mean = squared_norm(controls.total.values()) / weight**2
        found["control-norm"] = math.sqrt(of_mean)
        found["control-spread"] = math.sqrt(max(controls.squared_norms / weight - of_mean, 0))
    if choices.rule_of(state).momentum and report.accepted:
        found["momentum"] = state.model.momentum
    idle = [members.sites[site] for site in members.sites.keys() - report.busy]
    heard = [member.last_heard for member in idle if not member.is_untrained]
    return found | {
        "longest-silence": state.round - min(heard, default=state.round),
        **report.counts(),
        "busy": len(report.busy),
        "dormant": len(members.dormant()),
        "seconds": seconds,
        "bytes-sent": traffic.sent,
        "bytes-received": traffic.received,
    }
