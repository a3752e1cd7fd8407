"""A Flower federation in one process, for tests. Real work belongs on Flower's engines."""

import copy
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid

from ._flower import compatibility, wire

__all__ = ["InProcessGrid"]

Site = int | str
Config = Mapping[str, bool | float | int | str]

_KEPT_STATE = 100e6  # bytes of Context.state that a SuperNode is known to keep


class InProcessGrid(Grid):
    """Nodes that run a ``ClientApp`` of either API here, one message at a time::

        grid = InProcessGrid(client_app, sites=4)
        result = Scaffold().start(grid, arrays)  # or: grid.serve(server_app)

    It fails where one of Flower's engines does. Messages are serialised, and must be pushed as a
    list. Node ids are random, and replies come out of order. A reply that is not pulled before its
    node disconnects is lost. ``Context.state`` drops what a handler that raised has written, and
    what takes it above 100 MB.

    Parameters
    ----------
    sites
        How many there are, or their ids. A number is a ``partition-id``, and text a ``site-id``.
    run_config, node_config
        What every node finds in its context.
    """

    def __init__(
        self,
        app: Callable[[Message, Context], Message],
        sites: int | Iterable[Site],
        run_config: Config | None = None,
        node_config: Config | None = None,
    ) -> None:
        ids = list(range(sites) if isinstance(sites, int) else sites)
        self.app = app
        self._run = compatibility.start_run(_random_id())
        self._run_config = dict(run_config or {})
        self._node_config = {"num-partitions": len(ids), **(node_config or {})}
        self._contexts: dict[int, Context] = {}  # by node, for those that are connected
        self._sites: dict[int, Site] = {}
        self._replies: dict[str, tuple[int, Message]] = {}  # message id → its node and reply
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
        if wire.size(context.state) > _KEPT_STATE:
            context.state = before
        return reply

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        if not messages:
            return []
        for message in messages:
            compatibility.assign_id(message)
        # A deployment's grid reads its argument a second time, too.
        if not (pushed := list(messages)):
            raise ValueError("`messages_list` must not be empty. Push a list, not a generator.")
        with self._lock:
            for message in pushed:
                if reply := self._answer(message):
                    self._replies[message.metadata.message_id] = message.metadata.dst_node_id, reply
        return [message.metadata.message_id for message in pushed]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        with self._lock:
            ready = [self._replies.pop(each) for each in message_ids if each in self._replies]
        return [
            reply if node in self._contexts else compatibility.lost(reply, "The node is offline.")
            for node, reply in reversed(ready)
        ]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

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


def _random_id() -> int:
    return 2 + secrets.randbits(62)  # the SuperLink is node 1
