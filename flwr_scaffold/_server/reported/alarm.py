"""The warning that training has begun to diverge."""

from collections import deque
from statistics import median
from typing import Any

from ..._core.errors import logger
from .. import choices
from ..state import State

_MEMORY = 100  # rounds
_DRIFT_GROWTH = 8.0
_SPREAD_GROWTH = 1.5


class DivergenceAlarm:
    """A warning, given once, when an update is NaN or when drift and controls surge together.

    Drift alone also grows with the step size and with K. Controls are gradients, and do not.
    """

    def __init__(self, state: State[Any]) -> None:
        self._state = state
        self._past: deque[tuple[float, float]] = deque(maxlen=_MEMORY)
        self._has_warned = False

    def observe(self, number: int, readings: dict[str, float], overflowed: bool) -> None:
        if overflowed:
            self._warn(number, readings, "a site's update is no longer finite")
        if not readings.keys() >= {"client-drift", "control-spread"}:
            return
        drift, spread = readings["client-drift"], readings["control-spread"]
        if len(self._past) >= 2:
            drifts, spreads = zip(*self._past, strict=True)
            surge = drift > max(_DRIFT_GROWTH * median(drifts), *drifts)
            if surge and spread >= _SPREAD_GROWTH * median(spreads):
                self._warn(
                    number, readings, f"client drift is {drift:.3g}, from {median(drifts):.3g}"
                )
        self._past.append((drift, spread))

    def forget(self) -> None:
        """Drop the past readings, which are no measure once a new member has joined."""
        self._past.clear()

    def _warn(self, number: int, readings: dict[str, float], sign: str) -> None:
        if self._has_warned:
            return
        settings, rule = self._state.settings, choices.rule_of(self._state)
        remedies = ["a smaller learning rate at the sites"]
        if rule.momentum not in (0, "auto"):
            remedies.append('a smaller server_momentum, or "auto"')
        if settings.quorum < 1:
            remedies.append("a higher quorum")
        if rule.optimizer == "adam" or rule.learning_rate > 1:
            remedies.append("a smaller server_learning_rate")
        if settings.controls and settings.guard is not True and "correction-kept" not in readings:
            remedies.append("guard=True in the strategy")
        logger.warning(
            "Training is diverging: in round %d, %s. Try %s.", number, sign, ", or ".join(remedies)
        )
        self._has_warned = True
