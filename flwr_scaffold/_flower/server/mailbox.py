"""The messages that have been pushed to a ``Grid``, until their replies are taken or time out."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from itertools import takewhile
from numbers import Real

import numpy as np
from flwr.app import DEFAULT_TTL, ArrayRecord, Message
from flwr.serverapp import Grid

from ..._server.rounds.link import Errand, Task, Wait
from ..._server.stored.spill import Spilled, SpillFile
from ..wire import packets
from .clock import clock_of
from .pulls import RemotePulls, pulls_from

_LONGEST_TTL = 365 * 86400  # seconds

Outcome = tuple[str, Message | None]  # a message's id, and its reply unless it has timed out


class Mailbox:
    """The one record of who is busy. Under a quorum, some errands outlive their round.

    The SuperLink drops a reply when its node goes offline. So every pending reply is polled for,
    and one that is not wanted yet is held here.
    """

    def __init__(self, grid: Grid, timeout: float | None, *, hurries: bool = False) -> None:
        """Unless it `hurries`, as for a quorum, it is slow to run two pulls, which costs memory."""
        self._timeout = _seconds(timeout)
        self._patience = 0.1 if hurries else min(0.1 + self._timeout / 10, 10)
        self.grid, self.clock, self._pulls = grid, clock_of(grid), pulls_from(grid, self._patience)
        self.errands: dict[str, Errand] = {}  # by message id, in the order of sending
        self._held: dict[str, _Held] = {}
        # The seconds of the longest reply to each task: by node, and under None of any node.
        self._longest: defaultdict[int | None, dict[Task, float]] = defaultdict(dict)
        self._largest = 1  # message, in bytes

    def push(self, messages: Iterable[Message], task: Task, server_round: int) -> None:
        """Send the messages one by one."""
        pushed = []
        with self.watching():
            for message in messages:
                self._largest = max(self._largest, packets.size(message.content))
                self._limit_life(message)
                node = message.metadata.dst_node_id
                longest = self._longest_reply(node, task)
                for key in filter(None, self.grid.push_messages([message])):
                    pushed.append(Errand(node, task, server_round, self.clock.now(), longest))
                    self.errands[key] = pushed[-1]
        deadline = self.clock.now() + self._timeout
        for errand in pushed:
            errand.deadline = deadline

    def collect(self, task: Task, server_round: int, wait: Wait | None) -> Iterator[Message]:
        """Yield the replies to a task as they come, until the `wait` ends, or else all of them."""

        def take(outcomes: Iterable[Outcome]) -> Iterator[Message]:
            for key, reply in outcomes:
                if key in awaited:
                    errand = awaited.pop(key)
                    self._close(key)
                    if wait:
                        wait.finished(errand)
                    if reply and not (errand.task == "evaluate" and errand.round < server_round):
                        yield reply
                elif reply and key in self.errands:
                    self._held[key] = _Held(reply, self._disk)
                elif reply:
                    yield reply  # nobody asked for it, which the round will say
                del reply  # or it would stay in memory while the next one arrives

        tasks = (task, "evaluate") if wait else (task,)  # a late evaluation only frees its node
        awaited = {key: each for key, each in self.errands.items() if each.task in tasks}
        start, ids = self.clock.now(), list(self.errands)
        if wait:
            wait.start(list(self.errands.values()))
        yield from take((key, self._held[key].release()) for key in [*self._held] if key in awaited)
        while awaited:
            now, before = self.clock.now(), len(awaited)
            overdue = list(takewhile(lambda key: awaited[key].deadline <= now, awaited))  # noqa: B023
            yield from take(self._poll(dict.fromkeys([*ids, *overdue])))
            end = wait.ends_at(now) if wait else math.inf
            yield from take((key, None) for key in overdue)
            if end <= now:
                return
            if len(awaited) == before:
                self.clock.wait(start, min(end, next(iter(awaited.values())).deadline))
            ids = self.clock.due(self.errands)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A block in which the server does something else, while a thread holds what arrives."""
        if not isinstance(self._pulls, RemotePulls):
            yield
            return
        done = threading.Event()

        def watch() -> None:
            while not done.wait(min(2 * self._patience, 2)):
                self._hold(takewhile(lambda _: not done.is_set(), list(self.errands)))

        with ThreadPoolExecutor(1) as pool:
            watcher = pool.submit(watch)
            try:
                yield
            finally:
                done.set()
        watcher.result()

    def drop_late_evaluations(self) -> None:
        """Free the nodes that have finished an evaluation which nobody waits for any more."""
        late = [key for key, each in self.errands.items() if each.task == "evaluate"]
        self._hold(late)
        for key in late:
            if key in self._held or self.errands[key].deadline <= self.clock.now():
                self._close(key)

    @cached_property
    def _disk(self) -> SpillFile:
        return SpillFile()

    def _longest_reply(self, node: int, task: Task) -> float:
        """Of a node that has trained. Before its first evaluation, any other node's counts too."""
        own = self._longest[node]
        of_task = own.get(task, self._longest[None].get(task, math.inf))
        return max(of_task, *own.values()) if "train" in own else math.inf

    def _limit_life(self, message: Message) -> None:
        """Let a SuperNode skip what we have given up on. A reply expires too, hence the slack."""
        if (about := message.metadata).ttl == DEFAULT_TTL:
            age = time.time() - about.created_at
            about.ttl = min(age + 1.1 * self._timeout + 5, _LONGEST_TTL)

    def _poll(self, ids: Iterable[str]) -> Iterator[Outcome]:
        pending = [key for key in ids if key in self.errands and key not in self._held]
        for reply in self._pulls.poll(pending, self._largest):
            errand = self.errands.get(key := reply.metadata.reply_to_message_id)
            if errand and not reply.has_error():
                errand.took = max(self.clock.now() - errand.sent, self.clock.resolution)
                for longest in self._longest[errand.node], self._longest[None]:
                    longest[errand.task] = max(longest.get(errand.task, 0), errand.took)
            yield key, reply
            del reply

    def _hold(self, ids: Iterable[str]) -> None:
        for each in ids:
            for key, reply in self._poll([each]):
                if reply and key in self.errands:
                    self._held[key] = _Held(reply, self._disk)

    def _close(self, key: str) -> None:
        del self.errands[key]
        self._held.pop(key, None)
        self._pulls.forget(key)


class _Held:
    """A reply that came before it was wanted. Its arrays wait on disk."""

    def __init__(self, reply: Message, disk: SpillFile) -> None:
        records = reply.content.values() if reply.has_content() else []
        of_arrays = (record for record in records if isinstance(record, ArrayRecord))
        self._reply, self._arrays = reply, [each for r in of_arrays for each in r.values()]
        data = (np.frombuffer(array.data, np.uint8) for array in self._arrays)
        self._spilled = Spilled({"data": {str(k): each for k, each in enumerate(data)}}, disk)
        for array in self._arrays:
            array.data = b""

    def release(self) -> Message:
        for array, data in zip(self._arrays, self._spilled.read()["data"].values(), strict=True):
            array.data = data.tobytes()
        return self._reply


def _seconds(timeout: object) -> float:
    if timeout is None:
        return math.inf
    if isinstance(timeout, bool) or not (isinstance(timeout, Real) and float(timeout) >= 0):
        raise ValueError(f"timeout must be a number of seconds, 0 or more, not {timeout!r}.")
    return float(timeout)
