"""One round's traffic over the client proxies of the NumPyClient API."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace

from flwr.app import ConfigRecord
from flwr.common import Code, FitIns, FitRes, Parameters, Scalar
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy

from ..._core.errors import ScaffoldError
from ..._core.messages import Reply
from ..._server.rounds.link import Answers, Failure, Instructions, R, Traffic, Wait
from ..._server.rounds.requests import Request
from ..wire import packets
from ..wire.compatibility import cause_of, grid_behind, is_simulation
from .clock import clock_of

Result = tuple[ClientProxy, FitRes]


class ProxyLink:
    """A round's link over the client proxies of the NumPyClient API."""

    def __init__(
        self, manager: ClientManager, config: dict[str, Scalar], number: int, timeout: float
    ) -> None:
        self.proxies: dict[int, ClientProxy] = {}
        self.traffic = Traffic()
        self._manager, self._config, self._number, self._timeout = manager, config, number, timeout

    @property
    def is_simulation(self) -> bool:
        return is_simulation(grid_behind(self.proxies.values()))

    def nodes(self) -> list[int]:
        connected = {proxy.node_id: proxy for proxy in list(self._manager.all().values())}
        self.proxies |= connected
        return list(connected)

    def now(self) -> float:
        return clock_of(grid_behind(self.proxies.values())).now()

    def pending(self) -> list[Request]:
        return []  # Flower's loop waits for every node

    def cancel(self, request: Request) -> None:
        """None is ever pending."""

    def exchange(
        self, instructions: Instructions, kind: type[R], wait: Wait | None = None
    ) -> Answers[R]:
        with ThreadPoolExecutor() as pool:
            calls = {
                pool.submit(proxy.fit, ins, self._timeout, self._number): proxy
                for proxy, ins in self.encode(instructions)
            }
            for call in as_completed(calls):
                proxy, error = calls.pop(call), call.exception()
                answer = failure(error) if error else self.read((proxy, call.result()), kind)
                yield proxy.node_id, answer

    def encode(self, instructions: Instructions) -> Iterator[tuple[ClientProxy, FitIns]]:
        encoder = packets.Encoder()
        for request, instruction in instructions:
            parameters = Parameters(encoder.tensors(instruction), packets.NPY)
            config = {**self._config, packets.HEADER: packets.header(instruction)}
            self.traffic.sent += _size(parameters, config)
            yield self.proxies[request.node], FitIns(parameters, config)

    def sender(self, result: Result) -> int:
        return result[0].node_id

    def read(self, result: Result, kind: type[R]) -> R | Failure:
        _, fit = result
        self.traffic.received += _size(fit.parameters, fit.metrics)
        if fit.status.code != Code.OK:
            return replace(failure(fit.status.message), kind="error")
        try:
            arrays = map(packets.view, fit.parameters.tensors)
            reply = packets.from_list(kind.model_validate, fit.metrics, arrays)
        except ScaffoldError as error:
            return Failure(str(error), "malformed")
        self.read_metrics(result, reply)
        return reply

    def read_metrics(self, result: Result, reply: Reply) -> None:
        reply.num_examples, reply.metrics = result[1].num_examples, _handlers_metrics(result[1])

    def with_model(self, result: Result, model: Parameters) -> Result:
        proxy, fit = result
        return proxy, replace(fit, parameters=model, metrics=_handlers_metrics(fit))

    def model_in(self, result: Result) -> list[bytes]:
        return list(result[1].parameters.tensors)


def failure(error: object) -> Failure:
    return Failure(cause_of(str(error), message_api=False))


def _handlers_metrics(fit: FitRes) -> dict[str, Scalar]:
    return {key: value for key, value in fit.metrics.items() if key != packets.HEADER}


def _size(parameters: Parameters, scalars: dict[str, Scalar]) -> int:
    return sum(map(len, parameters.tensors)) + len(ConfigRecord(dict(scalars)).deflate())
