"""The time by which the server waits: real time, unless its grid has a clock of its own."""

import math
import time
from collections.abc import Callable, Iterable


class Clock:
    """Real time, in seconds."""

    def now(self) -> float:
        return time.monotonic()

    def wait(self, since: float, deadline: float) -> None:
        """Pause between two polls: briefly at first, and longer as a wait goes on."""
        time.sleep(min(0.01 + (self.now() - since) / 20, 3))


class SimulatedClock(Clock):
    """A clock that jumps to the next event instead of waiting for it."""

    def __init__(self, events: Callable[[], Iterable[float]]) -> None:
        self._events, self._now = events, 0.0

    def now(self) -> float:
        return self._now

    def wait(self, since: float, deadline: float) -> None:
        next_event = min((each for each in self._events() if each > self._now), default=math.inf)
        self.advance(min(next_event, deadline))

    def advance(self, until: float) -> None:
        self._now = max(self._now, until)


def clock_of(grid: object) -> Clock:
    """The clock of an `InProcessGrid`, or else the real one."""
    return clock if isinstance(clock := getattr(grid, "clock", None), Clock) else Clock()
