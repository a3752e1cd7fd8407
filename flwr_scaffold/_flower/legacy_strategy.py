"""SCAFFOLD as a strategy of Flower's ``Strategy`` / ``NumPyClient`` API."""

import json
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from os import PathLike
from typing import Any

from flwr.common import (
    Code,
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    Parameters,
    Scalar,
    ndarrays_to_parameters,
)
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg

from .._core.algorithm import Arrays
from .._core.errors import ScaffoldError
from .._core.messages import Reply
from .._server.base import StrategyBase
from .._server.exchange import Answers, Failure, Requests
from .._server.settings import Init, Settings, Weighting, check_sampling
from . import wire

Metrics = dict[str, Scalar]


class ScaffoldStrategy(StrategyBase, FedAvg):
    """SCAFFOLD, for sites that run ``ScaffoldClient``.

    Besides the arguments below it takes those of ``flwr.server.strategy.FedAvg``, such as
    ``fraction_fit``, ``evaluate_fn`` and ``on_fit_config_fn``.

    Parameters
    ----------
    initial_parameters
        The model's ``state_dict()`` values in order, or its trainable parameters alone.
    server_learning_rate, weighting, init, guard, seed, state_dir, retire_after, bind_nodes
        As for ``flwr_scaffold.serverapp.Scaffold``.
    enrolment_timeout
        Seconds that a new node has to enrol. Flower does not tell a strategy its round timeout.
    """

    def __init__(
        self,
        *,
        initial_parameters: Parameters,
        server_learning_rate: float = 1.0,
        weighting: Weighting = "examples",
        init: Init = "gradient",
        guard: bool = False,
        seed: int | None = None,
        state_dir: str | PathLike[str] | None = None,
        retire_after: int | None = None,
        bind_nodes: bool = False,
        enrolment_timeout: float = 3600,
        **fedavg: Any,
    ) -> None:
        self._settings = Settings.model_validate(locals())
        super().__init__(initial_parameters=initial_parameters, **fedavg)
        check_sampling(self, "fit", "clients")
        if not (isinstance(initial_parameters, Parameters) and initial_parameters.tensors):
            raise ValueError("initial_parameters must be the model: see ndarrays_to_parameters.")
        if not self.accept_failures:
            raise ValueError("accept_failures must be True: a failed site counts as not selected.")
        if not enrolment_timeout > 0:
            raise ValueError(f"enrolment_timeout must be above 0, not {enrolment_timeout!r}.")
        self._timeout = enrolment_timeout

    def __repr__(self) -> str:
        return f"ScaffoldStrategy({self._settings})"

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        if not (initial := super().initialize_parameters(client_manager)):
            raise ScaffoldError("This ScaffoldStrategy has had its run. Make a new one.")
        run = self._open(_positional(initial), self.fraction_fit, self.min_fit_clients)
        # Flower counts from 1 on a resume too. The rounds up to this one are passed over.
        self._resumed = run.progress.round
        run.rest()
        return ndarrays_to_parameters(list(run.model.values()))

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        if server_round <= self._resumed:
            return []
        with self._run.working():
            config = self.on_fit_config_fn(server_round) if self.on_fit_config_fn else {}
            self._link = _ProxyLink(client_manager, config, server_round, self._timeout)
            requests = self._run.begin(
                server_round, _positional(parameters), self._link, self.min_available_clients
            )
            if not (instructions := list(self._link.encode(requests))):
                self.aggregate_fit(server_round, [], [])  # Flower will not, with nobody to ask
            return instructions

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters, Metrics]:
        with self._run.working():
            reports = self._run.collect(self._link.decode(results, failures), self._link)
            aggregate = self.fit_metrics_aggregation_fn
            of_sites = aggregate(reports) if aggregate and reports else {}
            ours, silence = self._run.commit(of_sites)
        metrics: Metrics = {**of_sites, **ours, "scaffold/rounds-since-heard": json.dumps(silence)}
        return ndarrays_to_parameters(list(self._run.model.values())), metrics

    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, Metrics] | None:
        if server_round < self._resumed:
            return None
        with self._run.working():
            if result := super().evaluate(server_round, parameters):
                self._run.record(server_round, "central", {"loss": result[0], **result[1]})
        return result

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        requests = []
        with self._run.working():
            if server_round > self._resumed and self.fraction_evaluate:
                make_config = self.on_evaluate_config_fn
                ins = EvaluateIns(parameters, make_config(server_round) if make_config else {})
                sampling = self.fraction_evaluate, self.min_evaluate_clients
                nodes = self._run.evaluators(self._link, *sampling)
                requests = [(self._link.proxies[node], ins) for node in nodes]
        if not requests:
            self._run.rest()
        return requests

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, Metrics]:
        with self._run.working():
            loss, metrics = super().aggregate_evaluate(server_round, results, failures)
            if loss is not None:
                self._run.record(server_round, "federated", {"loss": loss, **metrics})
        # Flower never says that a run is over, so the folder is let go as each round ends.
        self._run.rest()
        return loss, metrics


def _positional(parameters: Parameters) -> Arrays:
    return {str(index): wire.view(data) for index, data in enumerate(parameters.tensors)}


class _ProxyLink:
    """One round's traffic over Flower's client proxies."""

    def __init__(
        self, manager: ClientManager, config: Metrics, number: int, timeout: float
    ) -> None:
        self.proxies: dict[int, ClientProxy] = {}
        self._manager, self._config, self._number, self._timeout = manager, config, number, timeout
        self._order: dict[int, int] = {}

    def nodes(self) -> list[int]:
        connected = {proxy.node_id: proxy for proxy in list(self._manager.all().values())}
        self.proxies |= connected
        return list(connected)

    def encode(self, requests: Requests) -> Iterator[tuple[ClientProxy, FitIns]]:
        encoder, self._order = wire.Encoder(), {}
        for node, instruction in requests:
            self._order[node] = len(self._order)
            parameters = Parameters(encoder.tensors(instruction), wire.NPY)
            config = {**self._config, wire.HEADER: wire.header(instruction)}
            yield self.proxies[node], FitIns(parameters, config)

    def decode(
        self,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> Answers:
        for failure in failures:
            if isinstance(failure, BaseException):
                yield None, Failure.from_error(str(failure))
            else:
                yield failure[0].node_id, _read(failure[1])
        for proxy, result in sorted(results, key=lambda pair: self._order.get(pair[0].node_id, -1)):
            yield proxy.node_id, _read(result)

    def exchange(self, requests: Requests) -> Answers:
        with ThreadPoolExecutor() as pool:
            calls: deque[tuple[int, Future[FitRes]]] = deque(
                (proxy.node_id, pool.submit(proxy.fit, ins, self._timeout, self._number))
                for proxy, ins in self.encode(requests)
            )
            while calls:
                node, call = calls.popleft()
                error = call.exception()
                yield node, Failure.from_error(str(error)) if error else _read(call.result())


def _read(result: FitRes) -> Reply | Failure:
    if result.status.code != Code.OK:
        return Failure(result.status.message)
    try:
        reply = wire.from_list(Reply, result.metrics, map(wire.view, result.parameters.tensors))
    except ScaffoldError as error:
        return Failure(str(error), answered=True)
    reply.num_examples = result.num_examples
    reply.metrics = {key: value for key, value in result.metrics.items() if key != wire.HEADER}
    return reply
