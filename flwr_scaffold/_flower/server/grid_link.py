"""One round's traffic over a ``Grid`` of the Message API."""

from collections.abc import Callable, Iterable, Iterator

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, Metadata

from ..._core.errors import ScaffoldError
from ..._core.messages import EnrolReply, Reply
from ..._server.rounds.link import Answers, Failure, Instructions, R, Traffic, Wait
from ..._server.rounds.requests import Request, Task
from ..wire import compatibility, packets
from .mailbox import Mailbox


class GridLink:
    """A round's link over a ``Grid``."""

    def __init__(
        self,
        mailbox: Mailbox,
        number: int,
        configs: dict[str, ConfigRecord],
        *,
        model_key: str,
        weight_key: str,
        site_at: Callable[[int], str | None],
    ) -> None:
        self.grid, self.weight_key, self.traffic = mailbox.grid, weight_key, Traffic()
        self._mailbox, self._number = mailbox, number
        self._configs, self._model_key = configs, model_key
        self._site_at = site_at
        self._unsent: dict[int, Request] = {}  # by node: encoded, but a subclass may not send it
        self._recipients: dict[str, int] = {}  # by message id
        self._handed_out: list[Metadata] = []

    @property
    def is_simulation(self) -> bool:
        return compatibility.is_simulation(self.grid)

    def nodes(self) -> Iterable[int]:
        return self.grid.get_node_ids()

    def now(self) -> float:
        return self._mailbox.clock.now()

    def pending(self) -> list[Request]:
        return list(self._mailbox.pending.values())

    def cancel(self, request: Request) -> None:
        self._mailbox.cancel(request)

    def exchange(
        self, instructions: Instructions, kind: type[R], wait: Wait | None = None
    ) -> Answers[R]:
        task: Task = "enrol" if kind is EnrolReply else "train"
        replies = self.send(self.encode(instructions), task, wait)
        return map(lambda reply: (self.sender(reply), self.read(reply, kind)), replies)  # noqa: C417

    def encode(self, instructions: Instructions) -> Iterator[Message]:
        encoder = packets.Encoder(self._model_key)
        for request, instruction in instructions:
            self._unsent[request.node] = request
            content = encoder.content(
                instruction.model_copy(update={"weight_key": self.weight_key})
            )
            content.update(self._configs)
            self.traffic.sent += packets.size(content)
            yield Message(content, request.node, MessageType.TRAIN, group_id=str(instruction.round))

    def send(
        self, messages: Iterable[Message], task: Task, wait: Wait | None = None
    ) -> Iterator[Message]:
        """Push the messages, and yield the replies to that task as they come, late ones too."""
        self._mailbox.push((self._request_for(message, task), message) for message in messages)
        self._recipients = {key: request.node for key, request in self._mailbox.pending.items()}
        yield from self._mailbox.collect(task, self._number, wait)

    def expect(self, messages: list[Message]) -> None:
        """Note messages that someone else may push, and so give their ids."""
        self._handed_out = [message.metadata for message in messages]

    def sender(self, message: Message) -> int:
        while self._handed_out:
            if message_id := (sent := self._handed_out.pop()).message_id:
                self._recipients[message_id] = sent.dst_node_id
        # The SuperLink's own errors do not come from the node that they are about.
        about = message.metadata
        return self._recipients.get(about.reply_to_message_id, about.src_node_id)

    def read(self, message: Message, kind: type[R]) -> R | Failure:
        if message.has_error():
            return failure_in(message)
        self.traffic.received += packets.size(message.content)
        try:
            reply = packets.from_content(kind.model_validate, message.content)
        except ScaffoldError as error:
            return Failure(str(error), "malformed")
        self.read_metrics(message, reply)
        return reply

    def read_metrics(self, message: Message, reply: Reply) -> None:
        reply.metrics = packets.metrics_in(message.content)
        reply.records = packets.handlers_records(message.content)
        reply.num_examples = reply.metrics.pop(self.weight_key, None)

    def with_model(self, message: Message, model: ArrayRecord) -> Message:
        records = packets.handlers_records(message.content)
        return compatibility.with_records(message, {self._model_key: model, **records})

    def model_in(self, message: Message) -> list[bytes]:
        records = message.content.array_records.values()
        return [array.data for record in records for array in record.values()]

    def _request_for(self, message: Message, task: Task) -> Request:
        """The request that a message was encoded for. An evaluation has none yet."""
        node = message.metadata.dst_node_id
        request = self._unsent.pop(node, None)
        return request or Request(
            node=node, task=task, round=self._number, site=self._site_at(node)
        )


def failure_in(error: Message) -> Failure:
    is_lost = error.metadata.src_node_id == compatibility.SUPERLINK_NODE_ID
    return Failure(compatibility.cause_of(error.error.reason), "lost" if is_lost else "error")
