"""What a subclass of a strategy is shown of a round, and what it may not do with it.

A subclass that overrides aggregation expects each site's model in its reply, as under FedAvg. So it
gets such replies, and we put ours back in their place when it calls `super()`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from flwr.app import ArrayRecord, Message
from flwr.common import FitRes, Parameters
from flwr.server.client_proxy import ClientProxy

from ..._core.errors import ScaffoldError
from ..._core.messages import TrainReply
from ..._server.rounds.plain import PlainRound
from ..wire import compatibility, packets
from .links import GridLink, ProxyLink

Results = list[tuple[ClientProxy, FitRes]]


def own_instructions() -> ScaffoldError:
    return ScaffoldError(
        "The subclass makes its own training instructions, which lack the controls. Call the same "
        "method of super(), and change the config of what that returns in place."
    )


def refuse_other_strategies(kind: type, ours: type, fedavg: type, methods: tuple[str, str]) -> None:
    """Raise if a class also inherits training from a strategy that cannot work with ours."""
    (_, aggregate), order = methods, kind.__mro__
    for other in order:
        if other in ours.__mro__ or other in fedavg.__mro__:
            continue
        ignored = order.index(other) > order.index(ours) and vars(other).keys() & set(methods)
        if ignored or (other.__module__.startswith("flwr.") and aggregate in vars(other)):
            raise TypeError(
                f"{kind.__name__} cannot inherit from both {ours.__name__} and {other.__name__}. "
                f"Inherit from {ours.__name__} alone, which takes server_momentum and "
                'server_optimizer="adam".'
            )


class ShownMessages:
    """Replies of the Message API, with each site's model in place of our records."""

    def __init__(self, round: PlainRound, link: GridLink, keys: list[str], model_key: str) -> None:
        self._round, self._link, self._keys, self._model_key = round, link, keys, model_key
        self._ours: dict[int, tuple[dict[str, Any], list[bytes]]] = {}  # with the model's bytes
        self._unusable: list[Message] = []  # which only `super()` gets, to say what is wrong

    def show(self, replies: Iterable[Message]) -> Iterator[Message]:
        for message in replies:
            node, reply = self._link.sender(message), self._link.parse(message, TrainReply)
            if message.has_error():
                yield message
            elif node in self._ours or not (model := self._round.model_in(node, reply)):
                self._unusable.append(message)
            else:
                arrays = list(map(packets.encode, model.values()))
                ours = {key: each for key, each in message.content.items() if packets.is_ours(key)}
                self._ours[node] = ours, [array.data for array in arrays]
                record = ArrayRecord(dict(zip(self._keys, arrays, strict=True)))
                theirs = packets.handlers_records(message.content)
                yield compatibility.with_records(message, {self._model_key: record, **theirs})

    def restore(self, replies: Iterable[Message]) -> Iterator[Message]:
        for message in replies:
            if message.has_error() or (node := self._link.sender(message)) not in self._ours:
                yield message
                continue
            ours, shown = self._ours[node]
            records = message.content.array_records.values()
            _check_unchanged([array.data for each in records for array in each.values()], shown)
            theirs = packets.handlers_records(message.content)
            yield compatibility.with_records(message, theirs | ours)
        yield from self._unusable


class ShownResults:
    """The same, for the results of the NumPyClient API."""

    def __init__(self, round: PlainRound, link: ProxyLink) -> None:
        self._round, self._link = round, link
        self._ours: dict[int, tuple[FitRes, list[bytes]]] = {}
        self._unusable: Results = []

    def show(self, results: Results) -> Iterator[tuple[ClientProxy, FitRes]]:
        for proxy, result in results:
            node, reply = proxy.node_id, self._link.parse(result, TrainReply)
            if node in self._ours or not (model := self._round.model_in(node, reply)):
                self._unusable.append((proxy, result))
                continue
            self._ours[node] = result, (tensors := [packets.encode(y).data for y in model.values()])
            theirs = {key: each for key, each in result.metrics.items() if key != packets.HEADER}
            yield (
                proxy,
                replace(result, parameters=Parameters([*tensors], packets.NPY), metrics=theirs),
            )

    def restore(self, results: Results) -> Iterator[tuple[ClientProxy, FitRes]]:
        for proxy, result in results:
            if proxy.node_id in self._ours:
                ours, shown = self._ours[proxy.node_id]
                _check_unchanged(result.parameters.tensors, shown)
                metrics = {**result.metrics, packets.HEADER: ours.metrics[packets.HEADER]}
                result = replace(result, parameters=ours.parameters, metrics=metrics)
            yield proxy, result
        yield from self._unusable


def _check_unchanged(arrays: list[bytes], shown: list[bytes]) -> None:
    if arrays != shown:
        raise ScaffoldError(
            "The subclass changed a site's model before it called super(), which the site's "
            "control would not follow. Leave the reply out, or change what super() returns."
        )
