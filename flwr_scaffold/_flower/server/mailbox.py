"""The messages that have been pushed to a ``Grid``, until their replies come or time out."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from flwr.app import Message
from flwr.serverapp import Grid

from ..wire import packets
from .clock import clock_of

_BYTES_IN_ONE_PULL = 32e6


@dataclass(slots=True)
class Pending:
    """A message whose reply has not come."""

    node: int
    round: int
    message_type: str
    size: int
    deadline: float = math.inf


class Mailbox:
    """The pending messages of a run. Under a quorum, some outlive their round."""

    def __init__(self, grid: Grid, timeout: float | None) -> None:
        self.grid, self.clock = grid, clock_of(grid)
        self.pending: dict[str, Pending] = {}  # by message id, in the order of sending
        self._timeout = math.inf if timeout is None else timeout

    def push(self, messages: Iterable[Message], server_round: int) -> list[str]:
        """Send the messages one by one, and return their ids."""
        pushed = {}
        for message in messages:
            about, size = message.metadata, packets.size(message.content)
            for message_id in filter(None, self.grid.push_messages([message])):
                pushed[message_id] = Pending(
                    about.dst_node_id, server_round, about.message_type, size
                )
        deadline = self.clock.now() + self._timeout
        for each in pushed.values():
            each.deadline = deadline
        self.pending |= pushed
        return list(pushed)

    def collect(self, ids: list[str], enough: Callable[[], bool]) -> Iterator[Message]:
        """Yield the replies as they come, until none is pending or there are `enough`.

        The SuperLink drops a reply when its node goes offline, so none may wait for another.
        """
        start = self.clock.now()
        while ids:
            yield from self._poll(ids)
            polled, ids = ids, [each for each in ids if each in self.pending]
            if enough():
                return
            if ids == polled:
                self.clock.wait(start, min(self.pending[each].deadline for each in ids))

    def _poll(self, ids: list[str]) -> Iterator[Message]:
        """Ask once for each reply, a few at a time. Give up on those that are overdue."""
        now = self.clock.now()
        at_once = int(_BYTES_IN_ONE_PULL // max(1, *(self.pending[each].size for each in ids))) or 1
        for start in range(0, len(ids), at_once):
            places = {each: place for place, each in enumerate(ids[start : start + at_once])}
            replies = list(self.grid.pull_messages(list(places)))
            replies.sort(key=lambda reply: -places.get(reply.metadata.reply_to_message_id, -1))
            while replies:  # each is let go of before the next is folded
                self.pending.pop(replies[-1].metadata.reply_to_message_id, None)
                yield replies.pop()
        for each in ids:
            if each in self.pending and self.pending[each].deadline <= now:
                del self.pending[each]
