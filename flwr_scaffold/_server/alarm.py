"""The warning that training has begun to diverge."""

from collections import deque

from .exchange import logger

_WINDOW = 3  # rounds, of which the median counts: one odd cohort is no trend
_GROWTH = 4.0


class DivergenceAlarm:
    """Healthy corrections shrink the client drift. Stale ones feed on it."""

    def __init__(self, *, guarded: bool) -> None:
        self._remedy = "a smaller learning rate"
        if not guarded:
            self._remedy = f"guard=True in the strategy, or {self._remedy}"
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self._rung = False

    def observe(self, number: int, metrics: dict[str, float], overflowed: bool) -> None:
        if overflowed and not self._rung:
            self._rung = True
            logger.warning("Training may be diverging (round %d). Try %s.", number, self._remedy)
