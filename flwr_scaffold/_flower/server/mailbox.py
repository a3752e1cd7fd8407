"""The messages that have been pushed to a ``Grid``, until their replies are taken or time out."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from itertools import takewhile
from numbers import Real

import numpy as np
from flwr.app import DEFAULT_TTL, Array, ArrayRecord, Message
from flwr.serverapp import Grid

from ..._core.algorithm import NDArray
from ..._server.rounds.link import Wait
from ..._server.rounds.requests import Request, Task
from ..._server.stored.spill import Spilled, SpillFile
from ..wire import compatibility, packets
from .clock import clock_of
from .pulls import RemotePulls, pulls_from

_LONGEST_TTL = 365 * 86400  # seconds
_LOOK_FOR_NODES_EVERY = 1  # seconds

Outcome = tuple[str, Message | None]  # a message's id, and its reply unless it has timed out


class Mailbox:
    """The pending requests. Under a quorum, some of them outlive their round.

    The SuperLink drops a reply when its node goes offline. So every pending reply is polled for,
    and one that is not wanted yet is held here.
    """

    def __init__(self, grid: Grid, timeout: float | None, *, has_quorum: bool = False) -> None:
        self._timeout = _seconds(timeout)
        # Two pulls at once cost memory, so only a quorum is quick to start a second one.
        self._patience = 0.1 if has_quorum else min(0.1 + self._timeout / 10, 10)
        self.grid, self.clock, self._pulls = grid, clock_of(grid), pulls_from(grid, self._patience)
        self.pending: dict[str, Request] = {}  # by message id, in the order of sending
        self._held: dict[str, _HeldReply] = {}
        # The seconds of the longest reply to each task, for each node and over all nodes.
        self._longest_by_node: defaultdict[int, dict[Task, float]] = defaultdict(dict)
        self._longest_of_all: dict[Task, float] = {}
        self._largest_message = 1  # in bytes

    def push(self, messages: Iterable[tuple[Request, Message]]) -> None:
        """Send the messages one by one. Their timeout starts when the last is out."""
        pushed = []
        with self.watching():
            for request, message in messages:
                self._largest_message = max(self._largest_message, packets.size(message.content))
                self._limit_life(message)
                request.longest_reply = self._longest_reply(request)
                for key in filter(None, self.grid.push_messages([message])):
                    request.sent, self.pending[key] = self.clock.now(), request
                    pushed.append(request)
        deadline = self.clock.now() + self._timeout
        for request in pushed:
            request.deadline = deadline

    def collect(self, task: Task, server_round: int, wait: Wait | None) -> Iterator[Message]:
        """Yield the replies to a task as they come, until the `wait` ends, or else all of them."""

        def take(outcomes: Iterable[Outcome]) -> Iterator[Message]:
            for key, reply in outcomes:
                if request := awaited.pop(key, None):
                    self._close(key)
                    if wait:
                        wait.finished(request)
                    if reply and not (request.task == "evaluate" and request.round < server_round):
                        yield reply
                elif reply and key in self.pending:
                    self._held[key] = _HeldReply(reply, self._file)
                elif reply:
                    yield reply  # nobody asked for it, which the round will say
                del reply  # or it would stay in memory while the next one arrives

        tasks = (task, "evaluate") if wait else (task,)  # a late evaluation only frees its node
        awaited = {key: request for key, request in self.pending.items() if request.task in tasks}
        start, keys = self.clock.now(), list(self.pending)
        if wait:
            wait.start(list(self.pending.values()))
        yield from take((key, self._held[key].release()) for key in [*self._held] if key in awaited)
        orphaned, next_look = [], start
        while awaited:
            now, before = self.clock.now(), len(awaited)
            if now >= next_look:
                orphaned, next_look = self._without_a_node(awaited), now + _LOOK_FOR_NODES_EVERY
            overdue = list(takewhile(lambda key: awaited[key].deadline <= now, awaited))  # noqa: B023
            yield from take(self._poll(dict.fromkeys([*keys, *overdue, *orphaned])))
            yield from take((key, None) for key in orphaned if not self._pulls.is_running(key))
            end = wait.ends_at(now) if wait else math.inf
            yield from take((key, None) for key in overdue)
            if end <= now:
                return
            if len(awaited) == before:
                self.clock.wait(start, min(end, next(iter(awaited.values())).deadline))
            keys = self.clock.due(self.pending)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A block in which the server does something else, while a thread holds what arrives."""
        if not isinstance(self._pulls, RemotePulls):
            yield
            return
        done = threading.Event()

        def watch() -> None:
            while not done.wait(min(2 * self._patience, 2)):
                for key in takewhile(lambda _: not done.is_set(), list(self.pending)):
                    self._hold(key)

        with ThreadPoolExecutor(1) as pool:
            watcher = pool.submit(watch)
            try:
                yield
            finally:
                done.set()
        watcher.result()

    def drop_late_evaluations(self) -> None:
        """Free the nodes that have finished an evaluation which nobody waits for any more."""
        for key, request in list(self.pending.items()):
            if request.task == "evaluate":
                is_answered = key in self._held or list(self._poll([key]))
                if is_answered or request.deadline <= self.clock.now():
                    self._close(key)

    def cancel(self, request: Request) -> None:
        self._close(next(key for key, pending in self.pending.items() if pending is request))

    @cached_property
    def _file(self) -> SpillFile:
        return SpillFile()

    def _without_a_node(self, requests: dict[str, Request]) -> list[str]:
        """The requests whose node has gone. A SuperLink need not report that."""
        connected = set(self.grid.get_node_ids())
        return [key for key, request in requests.items() if request.node not in connected]

    def _longest_reply(self, request: Request) -> float:
        """How long the node may need. Nothing is known of one that has never trained."""
        own = self._longest_by_node[request.node]
        if "train" not in own:
            return math.inf
        for_task = own.get(request.task, self._longest_of_all.get(request.task, math.inf))
        return max(for_task, *own.values())

    def _limit_life(self, message: Message) -> None:
        """Let a SuperNode skip what we have given up on. A reply expires too, hence the slack."""
        if (metadata := message.metadata).ttl == DEFAULT_TTL:
            age = time.time() - metadata.created_at
            metadata.ttl = min(age + 1.1 * self._timeout + 5, _LONGEST_TTL)

    def _poll(self, keys: Iterable[str]) -> Iterator[Outcome]:
        unanswered = [key for key in keys if key in self.pending and key not in self._held]
        for reply in self._pulls.poll(unanswered, self._largest_message):
            request = self.pending.get(key := reply.metadata.reply_to_message_id)
            if request and not reply.has_error():
                request.took = max(self.clock.now() - request.sent, self.clock.resolution)
                for longest in self._longest_by_node[request.node], self._longest_of_all:
                    longest[request.task] = max(longest.get(request.task, 0), request.took)
            yield key, reply
            del reply

    def _hold(self, message_id: str) -> None:
        for key, reply in self._poll([message_id]):
            if reply and key in self.pending:
                self._held[key] = _HeldReply(reply, self._file)

    def _close(self, key: str) -> None:
        del self.pending[key]
        self._held.pop(key, None)
        self._pulls.forget(key)


class _HeldReply:
    """A reply that came before it was wanted, with its arrays' bytes on disk.

    In a simulation the reply may share its arrays with the site's context, so it is never changed.
    """

    def __init__(self, reply: Message, file: SpillFile) -> None:
        data: list[NDArray] = []

        def take(array: Array) -> bytes:
            data.append(np.frombuffer(array.data, np.uint8))
            return b""

        self._hollow = _with_data(reply, take)
        self._spilled = Spilled(
            {"data": {str(place): array for place, array in enumerate(data)}}, file
        )

    def release(self) -> Message:
        data = iter(self._spilled.read()["data"].values())
        return _with_data(self._hollow, lambda _: next(data).tobytes())


def _with_data(message: Message, data_of: Callable[[Array], bytes]) -> Message:
    """A copy of a message, with other bytes in its arrays."""
    if message.has_error():
        return message
    records = dict(message.content)
    for key, record in records.items():
        if isinstance(record, ArrayRecord):
            records[key] = ArrayRecord(
                {
                    name: Array(array.dtype, array.shape, array.stype, data_of(array))
                    for name, array in record.items()
                }
            )
    return compatibility.with_records(message, records)


def _seconds(timeout: object) -> float:
    if timeout is None:
        return math.inf
    if isinstance(timeout, bool) or not (isinstance(timeout, Real) and float(timeout) >= 0):
        raise ValueError(f"timeout must be a number of seconds, 0 or more, not {timeout!r}.")
    return float(timeout)
