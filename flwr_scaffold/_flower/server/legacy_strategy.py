"""SCAFFOLD as a strategy of Flower's ``Strategy`` / ``NumPyClient`` API."""

import json
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

from flwr.app import Array
from flwr.common import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    Parameters,
    Scalar,
    parameters_to_ndarrays,
)
from flwr.server import ClientManager, SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg

from ..._core.algorithm import NDArray
from ..._core.errors import ScaffoldError, logger, printable
from ..._server.reported.means import mean_metrics
from ..._server.reported.report import SiteMetrics
from ..._server.settings import check_sampling
from ..wire import packets
from ..wire.compatibility import refuse_rewriters, rounds_planned
from .proxy_link import ProxyLink, Result, failure
from .strategy import NO_EXAMPLES, OnRound, StrategyBase, cohort_size, sampling, showing_settings
from .subclasses import refuse_other_strategies

Metrics = dict[str, Scalar]
Evaluation = tuple[ClientProxy, EvaluateRes]


class ScaffoldStrategy(StrategyBase[Parameters], FedAvg):
    """SCAFFOLD, for sites that run a ``NumPyClient`` under ``ScaffoldMod``, or ``ScaffoldClient``.

    It takes the arguments of ``flwr.server.strategy.FedAvg``, such as ``fraction_fit`` and
    ``evaluate_fn``, and those of ``flwr_scaffold.serverapp.Scaffold`` but ``quorum`` and
    ``secure_aggregation``.

    Parameters
    ----------
    initial_parameters
        The model's ``state_dict()`` values in order, or its trainable parameters alone.
    enrolment_timeout
        Seconds that a new node has to enrol. Flower does not tell a strategy its round timeout.
    """

    _CONFIGURE, _AGGREGATE = "configure_fit", "aggregate_fit"

    @showing_settings
    def __init__(
        self,
        *,
        initial_parameters: Parameters,
        enrolment_timeout: float = 3600,
        on_round: OnRound | None = None,
        **options: Any,
    ) -> None:
        methods = self._CONFIGURE, self._AGGREGATE
        refuse_other_strategies(type(self), ScaffoldStrategy, FedAvg, methods)
        if options.get("secure_aggregation", False):
            raise ValueError(
                "secure_aggregation needs Flower's Message API: use "
                "flwr_scaffold.serverapp.Scaffold(secure_aggregation=True)."
            )
        if options.get("quorum", 1) != 1:
            raise ValueError(
                "quorum needs Flower's Message API, since the loop around ScaffoldStrategy waits "
                "for every site: use flwr_scaffold.serverapp.Scaffold(quorum=...)."
            )
        super().__init__(options | {"initial_parameters": initial_parameters}, on_round)
        check_sampling(self, "fit", "clients")
        if not (isinstance(initial_parameters, Parameters) and initial_parameters.tensors):
            raise ValueError("initial_parameters must be the model: see ndarrays_to_parameters.")
        if not self.accept_failures:
            raise ValueError("accept_failures must be True: a failed site counts as not selected.")
        if not enrolment_timeout > 0:
            raise ValueError(f"enrolment_timeout must be above 0, not {enrolment_timeout!r}.")
        self._check_monitor(has_evaluate_fn=bool(self.evaluate_fn or self._overrides("evaluate")))
        self._enrolment_timeout = enrolment_timeout
        self.evaluate = partial(self._then_record_central, self.evaluate)  # type: ignore[method-assign]
        self.configure_evaluate = partial(self._unless_nobody, self.configure_evaluate)  # type: ignore[method-assign]

    def __repr__(self) -> str:
        return f"ScaffoldStrategy({self._describe()})"

    def num_fit_clients(self, num_available_clients: int) -> tuple[int, int]:
        size = cohort_size(num_available_clients, self.fraction_fit, self.min_fit_clients)
        return size, self.min_available_clients

    def num_evaluation_clients(self, num_available_clients: int) -> tuple[int, int]:
        size = cohort_size(num_available_clients, self.fraction_evaluate, self.min_evaluate_clients)
        return size, self.min_available_clients

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        if type(client_manager).sample is not SimpleClientManager.sample:
            raise ScaffoldError(
                f"{type(client_manager).__name__}.sample cannot be used, as the strategy samples "
                "sites and not nodes. To choose the sites, filter what configure_fit returns."
            )
        if not (initial := super().initialize_parameters(client_manager)):
            raise ScaffoldError("This ScaffoldStrategy has had its run. Make a new one.")
        model = {str(index): array for index, array in enumerate(self._unpack(initial))}
        run = self._open(model, self.fraction_fit, self.min_fit_clients)
        logger.info("SCAFFOLD: %s", self._describe())
        run.plan(rounds_planned())
        return self._result()

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        refuse_rewriters()
        run = self._run
        if run.should_skip(server_round) and server_round != run.resumed:
            return []
        config = self.on_fit_config_fn(server_round) if self.on_fit_config_fn else {}
        run.note_config(server_round, config)
        if server_round == run.resumed:
            return []
        check_sampling(self, "fit", "clients")
        run.sampling = sampling(self.fraction_fit, self.min_fit_clients)
        link = ProxyLink(client_manager, config, server_round, self._enrolment_timeout)
        self._reader = link
        requests = run.begin(
            server_round,
            self._unpack(parameters),
            link,
            lambda sites: self.num_fit_clients(sites)[0],
            self.min_available_clients,
        )
        with run.unlocking_on_error():
            return list(link.encode(requests))

    def _then_check(
        self, configure: Callable[..., Iterable[Any]], server_round: int, *given: Any, **named: Any
    ) -> list[Any]:
        instructions = super()._then_check(configure, server_round, *given, **named)
        if self._run.round and not instructions:
            self.aggregate_fit(server_round, [], [])  # Flower will not, with nobody to ask
        return instructions

    def aggregate_fit(
        self, server_round: int, results: list[Result], failures: list[Result | BaseException]
    ) -> tuple[Parameters | None, Metrics]:
        run = self._run
        if not run.round:
            return self._result(), {}
        refusals = []
        for failed in failures:
            if isinstance(failed, BaseException):
                run.round.report.failure(None, failure(failed))
            else:
                refusals.append(failed)
        readings = self._aggregate([*refusals, *results])
        aggregate = self.fit_metrics_aggregation_fn
        reports = [(site.examples, site.metrics) for site in run.round.report.site_metrics]
        of_sites = aggregate(reports) if aggregate and reports else {}
        silence = {"scaffold/rounds-since-heard": json.dumps(run.rounds_since_heard())}
        return self._result(), {**of_sites, **readings, **silence}

    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, Metrics] | None:
        run = self._run
        if run.should_skip(server_round) and server_round != run.resumed:
            return None
        with run.locked():
            return super().evaluate(server_round, parameters)

    def _then_record_central(
        self, evaluate: Callable[..., Any], server_round: int, *given: Any, **named: Any
    ) -> Any:
        """Run a subclass's `evaluate`, and keep its metrics."""
        result, run = evaluate(server_round, *given, **named), self._run
        if result and run.resumed <= server_round == run.state.round:
            run.journal.record(server_round, "central", {"loss": result[0], **result[1]})
        return result

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        if self._run.should_skip(server_round) or not self.fraction_evaluate:
            return []
        make_config = self.on_evaluate_config_fn
        ins = EvaluateIns(parameters, make_config(server_round) if make_config else {})
        link = ProxyLink(client_manager, {}, server_round, self._enrolment_timeout)
        nodes = self._run.evaluators(link, lambda sites: self.num_evaluation_clients(sites)[0])
        return [(link.proxies[node], ins) for node in nodes]

    def _unless_nobody(
        self, configure: Callable[..., list[Any]], server_round: int, *given: Any, **named: Any
    ) -> list[Any]:
        """Run `configure_evaluate`. With nobody to ask, Flower ends the round here."""
        if not (instructions := configure(server_round, *given, **named)):
            self._after_evaluation(server_round)
        return instructions

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[Evaluation],
        failures: list[Evaluation | BaseException],
    ) -> tuple[float | None, Metrics]:
        if failures and isinstance(failures[0], BaseException):  # Flower only counts them
            self._run.log.warn_once(f"Evaluation failed: {printable(failure(failures[0]).reason)}")
        state, trusted, losses = self._run.state, [], []
        for proxy, result in results:
            site = state.members.site_at(proxy.node_id)
            if (trust := state.trust(site)) < 1:
                result = replace(result, num_examples=cast(int, trust * result.num_examples))
            trusted.append((proxy, result))
            if result.num_examples:
                loss = {"loss": result.loss}
                losses.append(SiteMetrics(site or proxy.node_id, result.num_examples, loss))
        if results and not losses:
            self._run.log.warn_once(NO_EXAMPLES)
            return None, {}
        _, metrics = super().aggregate_evaluate(server_round, trusted, failures)
        return mean_metrics(losses, self._run.log, "evaluation").get("loss"), metrics

    def _evaluations_in(self, replies: list[Evaluation]) -> dict[int, dict[str, Any]]:
        return {proxy.node_id: {"loss": reply.loss, **reply.metrics} for proxy, reply in replies}

    def _metrics_in(self, aggregated: tuple[float | None, Metrics]) -> MutableMapping[str, Any]:
        loss, metrics = aggregated
        return metrics if loss is None else {"loss": loss, **metrics}

    def _after_evaluation(self, number: int) -> None:
        self._end_round(number, self._arrays)
        if self._run.stopped or number == self._run.last:
            self._run.log.best(self._run.state)

    def _arrays(self) -> list[NDArray]:
        return parameters_to_ndarrays(self._result())

    def _addressee(self, instruction: tuple[ClientProxy, FitIns]) -> int | None:
        proxy, fit = instruction
        return proxy.node_id if packets.HEADER in fit.config else None

    def _unpack(self, model: Parameters) -> list[NDArray]:
        return [packets.view(data) for data in model.tensors]

    def _pack(self, arrays: list[Array]) -> Parameters:
        return Parameters([array.data for array in arrays], packets.NPY)
