"""One round's traffic, over a ``Grid`` or over the client proxies of the NumPyClient API."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from flwr.app import ConfigRecord, Message, MessageType
from flwr.common import Code, FitIns, FitRes, Parameters, Scalar
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy

from ..._core.errors import ScaffoldError, shorten
from ..._server.rounds.link import Answers, Failure, R, Requests, Traffic
from ..._server.rounds.quorum import needed
from ..wire import packets
from ..wire.compatibility import cause_of, grid_behind
from .clock import clock_of
from .mailbox import Mailbox


def failure(error: str | None, *, message_api: bool = True) -> Failure:
    """The `Failure` for the text of an error that Flower has passed on."""
    cause = cause_of(shorten(error or ""), message_api=message_api)
    return Failure(cause or "It gave no reason. Check the node's log.")


class GridLink:
    """A round's link over a ``Grid`` of the Message API."""

    def __init__(
        self,
        mailbox: Mailbox,
        number: int,
        configs: dict[str, ConfigRecord],
        *,
        model_key: str,
        weight_key: str,
    ) -> None:
        self.grid, self.weight_key, self.traffic = mailbox.grid, weight_key, Traffic()
        self._mailbox, self._number = mailbox, number
        self._configs, self._model_key = configs, model_key
        self._order: dict[int, int] = {}
        self._recipients: dict[str, int] = {}  # by message id

    def nodes(self) -> Iterable[int]:
        return self.grid.get_node_ids()

    def now(self) -> float:
        return self._mailbox.clock.now()

    def busy(self) -> dict[int, int]:
        return {each.node: each.round for each in self._mailbox.pending.values()}

    def exchange(self, requests: Requests, kind: type[R]) -> Answers[R]:
        return self.decode(self.send(self.encode(requests)), kind)

    def encode(self, requests: Requests) -> Iterator[Message]:
        encoder, self._order = packets.Encoder(self._model_key), {}
        for node, instruction in requests:
            self._order[node] = len(self._order)
            content = encoder.content(instruction)
            content.update(self._configs)
            self.traffic.sent += packets.size(content)
            yield Message(content, node, MessageType.TRAIN, group_id=str(instruction.round))

    def send(self, messages: Iterable[Message]) -> Iterator[Message]:
        """Push the messages, and yield all their replies as they come."""
        yield from self._mailbox.collect(self._push(messages), lambda: False)

    def train(self, messages: Iterable[Message], enough: Callable[[], bool]) -> Iterator[Message]:
        """Push a round's instructions. Yield replies, late ones too, until there are `enough`."""
        too_late = self._evaluations()
        self._push(messages)
        for reply in self._mailbox.collect(list(self._mailbox.pending), enough):
            if reply.metadata.reply_to_message_id not in too_late:
                yield reply
            del reply  # or it would stay in memory while the next one arrives

    def evaluate(self, messages: Iterable[Message], quorum: float) -> list[Message]:
        """Push the messages of idle nodes, and return the replies once a quorum of them is good."""
        busy, good, replies = self.busy(), 0, []
        ids = self._push(each for each in messages if each.metadata.dst_node_id not in busy)
        for reply in self._mailbox.collect(ids, lambda: good >= needed(quorum, len(ids))):  # noqa: B023
            replies.append(reply)
            good += not reply.has_error()
        return replies

    def drop_late_evaluations(self) -> None:
        """Free the nodes that have finished an evaluation which nobody waits for any more."""
        list(self._mailbox.collect(list(self._evaluations()), lambda: True))

    def decode(self, replies: Iterable[Message], kind: type[R]) -> Answers[R]:
        if isinstance(replies, Sequence):  # they are all here, so none need wait on disk
            replies = self._ordered(replies)
        return map(lambda message: (self.sender(message), self._read(message, kind)), replies)  # noqa: C417

    def sender(self, reply: Message) -> int:
        # The SuperLink's own errors do not come from the node that they are about.
        return self._recipients.get(reply.metadata.reply_to_message_id, reply.metadata.src_node_id)

    def remember(self, messages: Iterable[Message]) -> None:
        """Note the ids of messages that someone else has pushed."""
        for message in messages:
            if message_id := message.metadata.message_id:  # a test may call the app directly
                self._recipients[message_id] = message.metadata.dst_node_id

    def _push(self, messages: Iterable[Message]) -> list[str]:
        ids = self._mailbox.push(messages, self._number)
        self._recipients = {key: each.node for key, each in self._mailbox.pending.items()}
        return ids

    def _evaluations(self) -> set[str]:
        """The ids of the pending messages that are not for training."""
        pending = self._mailbox.pending.items()
        return {key for key, each in pending if not each.message_type.startswith(MessageType.TRAIN)}

    def _ordered(self, replies: Iterable[Message]) -> list[Message]:
        return sorted(replies, key=lambda reply: self._order.get(self.sender(reply), -1))

    def _read(self, message: Message, kind: type[R]) -> R | Failure:
        self.traffic.received += 0 if message.has_error() else packets.size(message.content)
        return self.parse(message, kind)

    def parse(self, message: Message, kind: type[R]) -> R | Failure:
        if message.has_error():
            return failure(message.error.reason)
        try:
            reply = packets.from_content(kind.model_validate, message.content)
        except ScaffoldError as error:
            return Failure(str(error), answered=True)
        reply.metrics = packets.metrics_in(message.content)
        reply.records = packets.handlers_records(message.content)
        reply.num_examples = reply.metrics.get(self.weight_key)
        return reply


class ProxyLink:
    """A round's link over the client proxies of the NumPyClient API."""

    def __init__(
        self, manager: ClientManager, config: dict[str, Scalar], number: int, timeout: float
    ) -> None:
        self.proxies: dict[int, ClientProxy] = {}
        self.traffic = Traffic()
        self._manager, self._config, self._number, self._timeout = manager, config, number, timeout
        self._order: dict[int, int] = {}

    def nodes(self) -> list[int]:
        connected = {proxy.node_id: proxy for proxy in list(self._manager.all().values())}
        self.proxies |= connected
        return list(connected)

    def now(self) -> float:
        return clock_of(grid_behind(self.proxies.values())).now()

    def busy(self) -> dict[int, int]:
        return {}  # Flower's loop waits for every node

    def exchange(self, requests: Requests, kind: type[R]) -> Answers[R]:
        with ThreadPoolExecutor() as pool:
            calls = {
                pool.submit(proxy.fit, ins, self._timeout, self._number): proxy.node_id
                for proxy, ins in self.encode(requests)
            }
            for call in as_completed(calls):
                node, error = calls.pop(call), call.exception()
                yield node, _fit_failure(error) if error else self._read(call.result(), kind)

    def encode(self, requests: Requests) -> Iterator[tuple[ClientProxy, FitIns]]:
        encoder, self._order = packets.Encoder(), {}
        for node, instruction in requests:
            self._order[node] = len(self._order)
            parameters = Parameters(encoder.tensors(instruction), packets.NPY)
            config = {**self._config, packets.HEADER: packets.header(instruction)}
            self.traffic.sent += _size(parameters, config)
            yield self.proxies[node], FitIns(parameters, config)

    def decode(
        self,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
        kind: type[R],
    ) -> Answers[R]:
        for each in failures:
            if isinstance(each, BaseException):
                yield None, _fit_failure(each)
            else:
                yield each[0].node_id, self._read(each[1], kind)
        for proxy, result in sorted(results, key=lambda pair: self._order.get(pair[0].node_id, -1)):
            yield proxy.node_id, self._read(result, kind)

    def _read(self, result: FitRes, kind: type[R]) -> R | Failure:
        self.traffic.received += _size(result.parameters, result.metrics)
        return self.parse(result, kind)

    def parse(self, result: FitRes, kind: type[R]) -> R | Failure:
        if result.status.code != Code.OK:
            return _fit_failure(result.status.message)
        try:
            arrays = map(packets.view, result.parameters.tensors)
            reply = packets.from_list(kind.model_validate, result.metrics, arrays)
        except ScaffoldError as error:
            return Failure(str(error), answered=True)
        reply.num_examples = result.num_examples
        reply.metrics = {
            key: value for key, value in result.metrics.items() if key != packets.HEADER
        }
        return reply


def _fit_failure(error: object) -> Failure:
    return failure(str(error), message_api=False)


def _size(parameters: Parameters, scalars: dict[str, Scalar]) -> int:
    return sum(map(len, parameters.tensors)) + len(ConfigRecord(dict(scalars)).deflate())
