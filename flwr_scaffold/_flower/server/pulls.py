"""Asking a ``Grid`` for replies, without waiting for any of them."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait

from flwr.app import Message
from flwr.serverapp import Grid

from ..wire.compatibility import answers_at_once
from .clock import SimulatedClock, clock_of

_BYTES_IN_ONE_PULL = 32e6
_BYTES_A_SECOND = 50e6  # of a pull whose reply is all there


class Pulls:
    """Pulls from a grid in this process, a few replies at a time."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def poll(self, ids: list[str], size: int) -> Iterator[Message]:
        """Ask once for each reply, which may have about `size` bytes."""
        at_once = int(_BYTES_IN_ONE_PULL // size) or 1
        for start in range(0, len(ids), at_once):
            places = {key: place for place, key in enumerate(ids[start : start + at_once])}
            replies = list(self._grid.pull_messages(list(places)))
            replies.sort(key=lambda reply: -places.get(reply.metadata.reply_to_message_id, -1))
            while replies:  # so that a reply is freed before the next is folded
                yield replies.pop()

    def is_running(self, message_id: str) -> bool:
        """Whether a reply may be on its way in."""
        return False

    def forget(self, message_id: str) -> None:
        """Give up on a reply."""


class RemotePulls(Pulls):
    """Pulls from a SuperLink, which lists a reply before its arrays have been uploaded.

    Such a pull blocks for as long as the upload takes. So each has a thread of its own, and is
    left to run once it has taken `patience` seconds longer than a finished upload would.
    """

    def __init__(self, grid: Grid, patience: float) -> None:
        super().__init__(grid)
        self._patience = patience
        self._running: dict[str, Future[list[Message]]] = {}

    def poll(self, ids: list[str], size: int) -> Iterator[Message]:
        for key in ids:
            if key not in self._running:
                pull = self._running[key] = Future()
                threading.Thread(target=self._pull, args=(key, pull), daemon=True).start()
                wait([pull], timeout=self._patience + size / _BYTES_A_SECOND)
                del pull
            if self._running[key].done():
                yield from self._running.pop(key).result()

    def is_running(self, message_id: str) -> bool:
        return message_id in self._running

    def forget(self, message_id: str) -> None:
        self._running.pop(message_id, None)

    def _pull(self, key: str, outcome: Future[list[Message]]) -> None:
        try:
            outcome.set_result(list(self._grid.pull_messages([key])))
        except Exception as error:
            outcome.set_exception(error)


def pulls_from(grid: Grid, patience: float) -> Pulls:
    is_local = isinstance(clock_of(grid), SimulatedClock) or answers_at_once(grid)
    return Pulls(grid) if is_local else RemotePulls(grid, patience)
