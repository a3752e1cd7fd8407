"""The messages that have been pushed to a ``Grid``, until their replies are taken or time out."""

import math
from collections.abc import Iterable, Iterator
from itertools import takewhile

from flwr.app import Message
from flwr.serverapp import Grid

from ..._server.rounds.link import Errand, Task, Wait
from ..wire import packets
from .clock import clock_of

_BYTES_IN_ONE_PULL = 32e6

Outcome = tuple[str, Message | None]  # a message's id, and its reply unless it has timed out


class Mailbox:
    """The one record of who is busy. Under a quorum, some errands outlive their round."""

    def __init__(self, grid: Grid, timeout: float | None) -> None:
        self.grid, self.clock = grid, clock_of(grid)
        self.errands: dict[str, Errand] = {}  # by message id, in the order of sending
        self._timeout = math.inf if timeout is None else timeout
        self._largest = 1  # message, in bytes

    def push(self, messages: Iterable[Message], task: Task, server_round: int) -> None:
        """Send the messages one by one."""
        pushed = {}
        for message in messages:
            self._largest = max(self._largest, packets.size(message.content))
            for message_id in filter(None, self.grid.push_messages([message])):
                pushed[message_id] = Errand(message.metadata.dst_node_id, task, server_round)
        deadline = self.clock.now() + self._timeout
        for errand in pushed.values():
            errand.deadline = deadline
        self.errands |= pushed

    def collect(self, task: Task, server_round: int, wait: Wait | None) -> Iterator[Message]:
        """Yield the replies to a task as they come, until the `wait` ends, or else all of them.

        The SuperLink drops a reply when its node goes offline, so none may wait for another.
        """

        def take(outcomes: Iterable[Outcome]) -> Iterator[Message]:
            for key, reply in outcomes:
                errand = self.errands.pop(key, None)
                awaited.pop(key, None)
                if errand and wait:
                    wait.finished(errand)
                is_stale = errand and errand.task == "evaluate" and errand.round < server_round
                if reply and not is_stale:
                    yield reply
                del reply  # or it would stay in memory while the next one arrives

        tasks = (task, "evaluate") if wait else (task,)  # a late evaluation only frees its node
        awaited = {key: each for key, each in self.errands.items() if each.task in tasks}
        start, ids = self.clock.now(), list(awaited)
        if wait:
            wait.start(list(self.errands.values()))
        while awaited:
            now, before = self.clock.now(), len(awaited)
            overdue = list(takewhile(lambda key: awaited[key].deadline <= now, awaited))  # noqa: B023
            yield from take(self._poll(list(dict.fromkeys([*ids, *overdue]))))
            yield from take((key, None) for key in overdue)
            if (end := wait.ends_at(now) if wait else math.inf) <= now:
                return
            if len(awaited) == before:
                self.clock.wait(start, min(end, next(iter(awaited.values())).deadline))
            ids = self.clock.due(awaited)

    def drop_late_evaluations(self) -> None:
        """Free the nodes that have finished an evaluation which nobody waits for any more."""
        late = [key for key, each in self.errands.items() if each.task == "evaluate"]
        overdue = [key for key in late if self.errands[key].deadline <= self.clock.now()]
        for key in [*(key for key, _ in self._poll(late)), *overdue]:
            self.errands.pop(key, None)

    def _poll(self, ids: list[str]) -> Iterator[Outcome]:
        """Ask once for each reply, a few at a time."""
        at_once = int(_BYTES_IN_ONE_PULL // self._largest) or 1
        for start in range(0, len(ids), at_once):
            places = {each: place for place, each in enumerate(ids[start : start + at_once])}
            replies = list(self.grid.pull_messages(list(places)))
            replies.sort(key=lambda reply: -places.get(reply.metadata.reply_to_message_id, -1))
            while replies:  # each is let go of before the next is folded
                yield replies[-1].metadata.reply_to_message_id, replies.pop()
