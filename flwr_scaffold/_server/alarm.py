"""The warning that training has begun to diverge."""

from collections import deque
from statistics import median

from .exchange import logger

_MEMORY = 100  # rounds
_DRIFT_GROWTH = 8.0
_SPREAD_GROWTH = 1.5


class DivergenceAlarm:
    """Rings once, at NaN or when drift and controls surge together.

    Drift alone also grows with the step size and with K. Controls are gradients, and do not.
    """

    def __init__(self, *, guarded: bool) -> None:
        self._remedy = "a smaller learning rate"
        if not guarded:
            self._remedy = f"guard=True in the strategy, or {self._remedy}"
        self._past: deque[tuple[float, float]] = deque(maxlen=_MEMORY)
        self._rung = False

    def observe(self, number: int, readings: dict[str, float], overflowed: bool) -> None:
        if overflowed:
            self._ring(number, "a site's update is no longer finite")
        if "client-drift" not in readings:
            return
        drift, spread = readings["client-drift"], readings["control-spread"]
        if len(self._past) >= 2:
            drifts, spreads = zip(*self._past, strict=True)
            surge = drift > max(_DRIFT_GROWTH * median(drifts), *drifts)
            if surge and spread >= _SPREAD_GROWTH * median(spreads):
                self._ring(number, f"client drift is {drift:.3g}, from {median(drifts):.3g}")
        self._past.append((drift, spread))

    def forget(self) -> None:
        """A new member changes the problem, so the past is no measure."""
        self._past.clear()

    def _ring(self, number: int, sign: str) -> None:
        if not self._rung:
            logger.warning(
                "Training is diverging: in round %d, %s. Try %s.", number, sign, self._remedy
            )
        self._rung = True
