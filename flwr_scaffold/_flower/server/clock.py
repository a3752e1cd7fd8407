"""The time by which the server waits: real time, unless its grid has a clock of its own."""

import heapq
import itertools
import math
import time
from collections.abc import Collection


class Clock:
    """Real time, in seconds."""

    resolution = 1.0  # a shorter time says more about the machine's load than about a site

    def now(self) -> float:
        return time.monotonic()

    def wait(self, since: float, deadline: float) -> None:
        """Pause between two polls: briefly at first, and longer as a wait goes on."""
        time.sleep(min(0.01 + (self.now() - since) / 20, 3))

    def due(self, ids: Collection[str]) -> list[str]:
        """Those of the messages whose replies may have come."""
        return list(ids)


class SimulatedClock(Clock):
    """A clock that jumps to the next reply instead of waiting for it."""

    resolution = 0.0

    def __init__(self) -> None:
        self._now, self._order = 0.0, itertools.count()
        self._coming: list[tuple[float, int, str]] = []  # a heap
        self._due: list[str] = []

    def expect(self, message_id: str, when: float) -> None:
        heapq.heappush(self._coming, (when, next(self._order), message_id))

    def now(self) -> float:
        return self._now

    def wait(self, since: float, deadline: float) -> None:
        self._collect()
        self.advance(min(self._coming[0][0] if self._coming else math.inf, deadline))

    def due(self, ids: Collection[str]) -> list[str]:
        self._collect()
        self._due = [key for key in self._due if key in ids]
        return self._due

    def advance(self, until: float) -> None:
        self._now = max(self._now, until)

    def _collect(self) -> None:
        while self._coming and self._coming[0][0] <= self._now:
            self._due.append(heapq.heappop(self._coming)[-1])


def clock_of(grid: object) -> Clock:
    """The clock of an `InProcessGrid`, or else the real one."""
    return clock if isinstance(clock := getattr(grid, "clock", None), Clock) else Clock()
