"""One round's traffic over a Flower ``Grid``."""

import time
from collections.abc import Iterable, Iterator, Sequence

from flwr.app import ConfigRecord, Message, MessageType
from flwr.serverapp import Grid

from .._core.errors import ScaffoldError
from .._core.messages import Reply
from .._server.exchange import Answers, Failure, Requests
from . import wire


class GridLink:
    def __init__(
        self, grid: Grid, configs: dict[str, ConfigRecord], weight_key: str, timeout: float | None
    ) -> None:
        self._grid, self._configs, self._weight_key = grid, configs, weight_key
        self._timeout = float("inf") if timeout is None else timeout
        self._order: dict[int, int] = {}
        self._recipients: dict[str, int] = {}  # by message id

    def nodes(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def exchange(self, requests: Requests) -> Answers:
        return self.decode(self.send(self.encode(requests)))

    def encode(self, requests: Requests) -> Iterator[Message]:
        encoder, self._order = wire.Encoder(), {}
        for node, instruction in requests:
            self._order[node] = len(self._order)
            content = encoder.content(instruction)
            content.update(self._configs)
            yield Message(content, node, MessageType.TRAIN, group_id=str(instruction.round))

    def send(self, messages: Iterable[Message]) -> Iterator[Message]:
        """Push the messages, then pull the replies one at a time and in the same order.

        The replies wait in the SuperLink, so memory does not grow with the cohort, and the order
        in which they arrive cannot change a sum.
        """
        self._recipients = {
            message_id: message.metadata.dst_node_id
            for message in messages
            for message_id in self._grid.push_messages([message])
            if message_id
        }
        deadline = time.monotonic() + self._timeout
        for message_id in self._recipients:
            yield from self._pull(message_id, deadline)

    def decode(self, replies: Iterable[Message]) -> Answers:
        if isinstance(replies, Sequence):  # from a caller's own send_and_receive
            replies = sorted(replies, key=lambda each: self._order.get(self._sender(each), -1))
        return map(self._read, replies)

    def _pull(self, message_id: str, deadline: float) -> Iterable[Message]:
        start = time.monotonic()
        while not (replies := list(self._grid.pull_messages([message_id]))):
            if (now := time.monotonic()) >= deadline:
                break
            time.sleep(min(0.01 + (now - start) / 20, 3))  # prompt at first, light on a long wait
        return replies

    def _sender(self, reply: Message) -> int:
        # The SuperLink's own errors do not come from the node that they are about.
        return self._recipients.get(reply.metadata.reply_to_message_id, reply.metadata.src_node_id)

    def _read(self, message: Message) -> tuple[int, Reply | Failure]:
        node = self._sender(message)
        if message.has_error():
            return node, Failure.from_error(message.error.reason or "Flower gave no reason.")
        try:
            reply = wire.from_content(Reply, message.content)
        except ScaffoldError as error:
            return node, Failure(str(error), answered=True)
        reply.metrics = dict(message.content.metric_records.get("metrics", {}))
        reply.num_examples = reply.metrics.get(self._weight_key)
        return node, reply
