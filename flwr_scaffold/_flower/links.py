"""One round's traffic, over a ``Grid`` or over the client proxies of the NumPyClient API."""

import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from flwr.app import ConfigRecord, Message, MessageType
from flwr.common import Code, FitIns, FitRes, Parameters, Scalar
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp import Grid

from .._core.errors import ScaffoldError, shorten
from .._server.rounds.link import Answers, Failure, R, Requests, Traffic
from . import wire
from .compatibility import cause_of

_BYTES_IN_ONE_PULL = 32e6


def failure(error: str | None, *, message_api: bool = True) -> Failure:
    """The `Failure` for the text of an error that Flower has passed on."""
    cause = cause_of(shorten(error or ""), message_api=message_api)
    return Failure(cause or "It gave no reason. Check the node's log.")


class GridLink:
    """A round's link over a ``Grid`` of the Message API."""

    def __init__(
        self,
        grid: Grid,
        configs: dict[str, ConfigRecord],
        *,
        model_key: str,
        weight_key: str,
        timeout: float | None,
    ) -> None:
        self.grid, self.weight_key, self.traffic = grid, weight_key, Traffic()
        self._configs, self._model_key = configs, model_key
        self._timeout = float("inf") if timeout is None else timeout
        self._order: dict[int, int] = {}
        self._recipients: dict[str, int] = {}  # by message id

    def nodes(self) -> Iterable[int]:
        return self.grid.get_node_ids()

    def exchange(self, requests: Requests, kind: type[R]) -> Answers[R]:
        return self.decode(self.send(self.encode(requests)), kind)

    def encode(self, requests: Requests) -> Iterator[Message]:
        encoder, self._order = wire.Encoder(self._model_key), {}
        for node, instruction in requests:
            self._order[node] = len(self._order)
            content = encoder.content(instruction)
            content.update(self._configs)
            self.traffic.sent += wire.size(content)
            yield Message(content, node, MessageType.TRAIN, group_id=str(instruction.round))

    def send(self, messages: Iterable[Message]) -> Iterator[Message]:
        """Push the messages, then take the replies as they come, a few at a time.

        The SuperLink drops a reply when its node goes offline, so none may wait for another.
        """
        at_once = int(_BYTES_IN_ONE_PULL // self._push(messages)) or 1
        pending = dict(self._recipients)
        start = time.monotonic()
        while pending:
            waited, ids = time.monotonic() - start, list(pending)
            for index in range(0, len(ids), at_once):
                replies = self._ordered(self.grid.pull_messages(ids[index : index + at_once]))
                while replies:
                    pending.pop(replies[0].metadata.reply_to_message_id, None)
                    yield replies.pop(0)
            if waited >= self._timeout:
                return
            if len(pending) == len(ids):
                time.sleep(min(0.01 + waited / 20, 3))  # prompt at first, light on a long wait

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

    def _push(self, messages: Iterable[Message]) -> int:
        """Return the size of the largest."""
        self._recipients, largest = {}, 1
        for message in messages:
            largest = max(largest, wire.size(message.content))
            for message_id in filter(None, self.grid.push_messages([message])):
                self._recipients[message_id] = message.metadata.dst_node_id
        return largest

    def _ordered(self, replies: Iterable[Message]) -> list[Message]:
        return sorted(replies, key=lambda reply: self._order.get(self.sender(reply), -1))

    def _read(self, message: Message, kind: type[R]) -> R | Failure:
        self.traffic.received += 0 if message.has_error() else wire.size(message.content)
        return self.parse(message, kind)

    def parse(self, message: Message, kind: type[R]) -> R | Failure:
        if message.has_error():
            return failure(message.error.reason)
        try:
            reply = wire.from_content(kind.model_validate, message.content)
        except ScaffoldError as error:
            return Failure(str(error), answered=True)
        reply.metrics = wire.metrics_in(message.content)
        reply.records = wire.handlers_records(message.content)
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
        encoder, self._order = wire.Encoder(), {}
        for node, instruction in requests:
            self._order[node] = len(self._order)
            parameters = Parameters(encoder.tensors(instruction), wire.NPY)
            config = {**self._config, wire.HEADER: wire.header(instruction)}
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
            arrays = map(wire.view, result.parameters.tensors)
            reply = wire.from_list(kind.model_validate, result.metrics, arrays)
        except ScaffoldError as error:
            return Failure(str(error), answered=True)
        reply.num_examples = result.num_examples
        reply.metrics = {key: value for key, value in result.metrics.items() if key != wire.HEADER}
        return reply


def _fit_failure(error: object) -> Failure:
    return failure(str(error), message_api=False)


def _size(parameters: Parameters, scalars: dict[str, Scalar]) -> int:
    return sum(map(len, parameters.tensors)) + len(ConfigRecord(dict(scalars)).deflate())
