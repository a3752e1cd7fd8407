"""A Flower federation in one process, for tests. Real work belongs on Flower's engines."""

import copy
import math
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid

from ._core.errors import listed
from ._flower.server.clock import Clock, SimulatedClock
from ._flower.site.store import LARGEST_CONTEXT
from ._flower.wire import compatibility, packets

__all__ = ["InProcessGrid"]

Site = int | str
Config = Mapping[str, bool | float | int | str]
Seconds = float | Sequence[float] | Mapping[Any, float] | Callable[[Any], float]


@dataclass(frozen=True)
class _Answer:
    """A reply, with its node and the time from which it can be pulled."""

    node: int
    reply: Message
    ready: float


class InProcessGrid(Grid):
    """A ``Grid`` whose nodes run a ``ClientApp`` of either API here, one message at a time::

        grid = InProcessGrid(client_app, sites=4)
        result = Scaffold().start(grid, arrays)  # or: grid.serve(server_app)

    It is as strict as Flower's engines. Messages are serialised, and must be pushed as a list.
    Node ids are random, and replies come out of order. A reply that is not pulled before its node
    disconnects is lost, and so is a message whose TTL passes while its node is busy. Changes to
    ``Context.state`` are dropped if the handler raises, or if they take it above 100 MB.

    Parameters
    ----------
    sites
        How many there are, or their ids. A number is a ``partition-id``, and text a ``site-id``.
    run_config, node_config
        What every node finds in its context.
    seconds
        How long a site takes to train or to evaluate: a list in the order of ``sites``, a dict by
        site (one that is left out takes 1), or a function of the site. Nothing really waits: the
        grid then has a simulated ``clock``, which timeouts and ``scaffold/seconds`` follow.
    """

    def __init__(
        self,
        app: Callable[[Message, Context], Message],
        sites: int | Iterable[Site],
        run_config: Config | None = None,
        node_config: Config | None = None,
        seconds: Seconds | None = None,
    ) -> None:
        ids = list(range(sites) if isinstance(sites, int) else sites)
        self.app = app
        self._run = compatibility.start_run(_random_id())
        self._run_config = dict(run_config or {})
        self._node_config = {"num-partitions": len(ids), **(node_config or {})}
        self._contexts: dict[int, Context] = {}  # by node, for those that are connected
        self._sites: dict[int, Site] = {}
        self._answers: dict[str, _Answer] = {}  # by message id
        self._seconds_of = None if seconds is None else _by_site(seconds, ids)
        self.clock = Clock() if seconds is None else SimulatedClock()
        self._free_at: dict[int, float] = {}  # by node, as each takes one message at a time
        self._phases: dict[tuple[str, str], float] = {}  # when each round's phase began
        self._to_lose: Counter[Site] = Counter()
        self._lock = threading.RLock()  # the NumPyClient API sends from several threads
        for site in ids:
            self.connect(site)

    def serve(self, app: Callable[[Grid, Context], None]) -> None:
        """Run a ``ServerApp`` of either API on these nodes."""
        node = compatibility.SUPERLINK_NODE_ID
        app(self, Context(self._run.run_id, node, {}, RecordDict(), self._run_config))

    def connect(self, site: Site) -> None:
        """Start a new node for the site."""
        node, key = _random_id(), "partition-id" if isinstance(site, int) else "site-id"
        config = {**self._node_config, key: site}
        self._sites[node] = site
        self.reconnect(Context(self._run.run_id, node, config, RecordDict(), self._run_config))

    def disconnect(self, site: Site) -> Context:
        """Take the site's node offline. ``reconnect`` brings it back from what this returns."""
        return self._contexts.pop(self.context(site).node_id)

    def reconnect(self, context: Context) -> None:
        self._contexts[context.node_id] = context

    def restart(self, site: Site, *, same_node_id: bool = False) -> None:
        """Empty the site's ``Context.state``. Only an authenticated SuperNode keeps its id."""
        if same_node_id:
            self.context(site).state = RecordDict()
        else:
            self.disconnect(site)
            self.connect(site)

    def lose_reply(self, site: Site) -> None:
        """The site will handle its next message, and the reply will expire in the SuperLink."""
        self._to_lose[self._sites[self.context(site).node_id]] += 1

    def context(self, site: Site) -> Context:
        for node, context in self._contexts.items():
            if self._sites[node] == site:
                return context
        raise ValueError(f"Site {site!r} is not connected. Call connect({site!r}) first.")

    def deliver(self, site: Site, message: Message, context: Context) -> Message | None:
        """Run the app. Override this for other faults: ``None`` leaves the server waiting."""
        before = copy.deepcopy(context.state)
        try:
            reply = self.app(compatibility.over_the_wire(message), context)
        except Exception as error:
            context.state = before
            return compatibility.node_error(error, message)
        if packets.size(context.state) > LARGEST_CONTEXT:
            context.state = before
        return reply

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = self._push(messages, self.clock.now())
        for key in ids:
            if key in self._answers and isinstance(self.clock, SimulatedClock):
                self.clock.expect(key, self._answers[key].ready)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        replies = []
        with self._lock:
            for key in message_ids:
                if not (answer := self._answers.get(key)):
                    continue
                if answer.node not in self._contexts:
                    replies.append(compatibility.lost(answer.reply, "The node is offline."))
                elif answer.ready <= self.clock.now():
                    replies.append(answer.reply)
                else:
                    continue
                del self._answers[key]
        return replies[::-1]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        if not (isinstance(self.clock, SimulatedClock) and (messages := list(messages))):
            return self.pull_messages(self.push_messages(messages))
        with self._lock:
            # The NumPyClient API sends a round's messages one by one, yet they start together.
            about, start = messages[0].metadata, self.clock.now()
            if about.group_id:
                start = self._phases.setdefault((about.group_id, about.message_type), start)
            ids = self._push(messages, start)
            ends = [self._answers[key].ready if key in self._answers else math.inf for key in ids]
            deadline = math.inf if timeout is None else start + timeout
            self.clock.advance(min(max(ends), deadline))
            in_time = [key for key, end in zip(ids, ends, strict=True) if end <= deadline]
            return self.pull_messages(in_time)

    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    @property
    def run(self) -> "compatibility.Run":
        return self._run

    def set_run(self, run: "compatibility.Run") -> None:
        self._run = run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def _push(self, messages: Iterable[Message], now: float) -> list[str]:
        if not messages:
            return []
        for message in messages:
            compatibility.assign_id(message)
        # A generator is now used up. It fails here as it does in a deployment.
        if not (pushed := list(messages)):
            raise ValueError("`messages_list` must not be empty. Push a list, not a generator.")
        with self._lock:
            for message in pushed:
                node = message.metadata.dst_node_id
                if (start := max(now, self._free_at.get(node, now))) > now + message.metadata.ttl:
                    continue
                reply = self._answer(message)
                ready = self._free_at[node] = start + self._duration(message, reply)
                if reply:
                    self._answers[message.metadata.message_id] = _Answer(node, reply, ready)
        return [message.metadata.message_id for message in pushed]

    def _duration(self, message: Message, reply: Message | None) -> float:
        """The seconds that a message takes: 0 to exchange keys, or to enrol without a gradient."""
        site = self._sites.get(message.metadata.dst_node_id)
        if not self._seconds_of or site is None:
            return 0.0
        task = packets.header_in(message.content).get("task")
        init = reply and reply.has_content() and packets.header_in(reply.content).get("init")
        is_for_keys = compatibility.is_stage(message.content) and not task
        if is_for_keys or (task == "enrol" and init != "gradient"):
            return 0.0
        seconds: object = self._seconds_of(site)
        if not (isinstance(seconds, Real) and 0 <= float(seconds) < math.inf):
            raise ValueError(
                f"seconds must be finite and 0 or more, and site {site!r} has {seconds!r}."
            )
        return float(seconds)

    def _answer(self, message: Message) -> Message | None:
        node = message.metadata.dst_node_id
        if node not in self._contexts:
            return Message(RecordDict(), reply_to=message)  # the pull reports the node as offline
        site = self._sites[node]
        reply = self.deliver(site, message, self._contexts[node])
        if reply and self._to_lose[site]:
            self._to_lose[site] -= 1
            return compatibility.lost(reply, "The reply message has expired.")
        return reply and compatibility.over_the_wire(reply)


def _by_site(seconds: Seconds, sites: list[Site]) -> Callable[[Site], float]:
    if callable(seconds):
        return seconds
    if isinstance(seconds, int | float):
        return lambda _: seconds
    if not isinstance(seconds, Mapping) and len(seconds) != len(sites):
        raise ValueError(
            f"seconds has {len(seconds)} values for {len(sites)} sites. Give one each."
        )
    by_site = seconds if isinstance(seconds, Mapping) else dict(zip(sites, seconds, strict=True))
    if unknown := [site for site in by_site if site not in sites]:
        raise ValueError(
            f"seconds names site {unknown[0]!r}, and the sites are {listed(sites)}. For a site "
            "that connects later, give a function of the site."
        )
    return lambda site: by_site.get(site, 1.0)


def _random_id() -> int:
    return 2 + secrets.randbits(62)  # the SuperLink is node 1
