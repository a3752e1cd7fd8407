"""SCAFFOLD as a strategy of Flower's Message API."""

from collections.abc import Callable, Iterable
from os import PathLike
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result

from ._core.errors import ScaffoldError
from ._flower import wire
from ._flower.links import GridLink
from ._server.base import StrategyBase
from ._server.coordinator import Coordinator
from ._server.exchange import logger
from ._server.settings import Init, Settings, Weighting, check_sampling

__all__ = ["Scaffold"]


class Scaffold(StrategyBase, FedAvg):
    """SCAFFOLD (Karimireddy et al., 2020), for sites that train under ``correct_drift``.

    Each site adds c − c_i to its gradients, where its control c_i is the mean gradient of its
    last round and c is the mean of all sites' controls::

        result = Scaffold(fraction_train=0.25).start(grid, ArrayRecord(model.state_dict()), 50)

    Besides the arguments below it takes those of ``flwr.serverapp.strategy.FedAvg``, such as
    ``fraction_train`` and ``min_available_nodes``.

    Parameters
    ----------
    server_learning_rate
        The global step: x += server_learning_rate · mean of (y − x).
    weighting
        "examples" minimises the same loss as FedAvg. "uniform" counts every site alike.
    init
        A site's first control: its "gradient" at the model it first sees, or "zeros".
    guard
        Scale the correction down where a site's gradient no longer bears its control out.
        Neural networks under label skew need this with SGD.
    seed
        Fixes which sites are sampled in each round.
    state_dir
        A folder for the checkpoint and the history. A run resumes from what it finds there.
    retire_after
        Drop a site from c after this many rounds in which it was offline or asked in vain.
    bind_nodes
        Tie each site to the node that first enrolled it. Set it under SuperNode authentication,
        where a node keeps its id: no other node is then sent that site's control.
    """

    def __init__(
        self,
        *,
        server_learning_rate: float = 1.0,
        weighting: Weighting = "examples",
        init: Init = "gradient",
        guard: bool = False,
        seed: int | None = None,
        state_dir: str | PathLike[str] | None = None,
        retire_after: int | None = None,
        bind_nodes: bool = False,
        **fedavg: Any,
    ) -> None:
        self._settings = Settings.model_validate(locals())
        super().__init__(**fedavg)
        check_sampling(self, "train", "nodes")
        self._timeout: float | None = 3600
        self._averages_metrics = not fedavg.get("train_metrics_aggr_fn")

    def summary(self) -> None:
        logger.info("\t├──> SCAFFOLD: %s", self._settings)
        super().summary()

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Train until ``num_rounds`` rounds are done, counting those in ``state_dir``.

        The arguments and the result are FedAvg's. Unlike Flower's loop, this one can resume, and
        it holds one reply at a time.
        """
        if num_rounds < 1:
            raise ValueError(f"num_rounds must be 1 or more, not {num_rounds!r}.")
        train_config = ConfigRecord() if train_config is None else train_config
        evaluate_config = ConfigRecord() if evaluate_config is None else evaluate_config
        self.summary()
        self._timeout = timeout
        run = self._open_on(initial_arrays)
        result = Result(self._arrays() if run.progress.round else initial_arrays)

        def keep(number: int, kind: str, metrics: MetricRecord | None) -> dict[int, MetricRecord]:
            if metrics is None:
                return {}
            logger.info("Round %d, %s evaluation: %s", number, kind, metrics)
            run.record(number, kind, metrics)
            return {number: metrics}

        def evaluate_centrally(number: int) -> None:
            metrics = evaluate_fn(number, result.arrays) if evaluate_fn else None
            result.evaluate_metrics_serverapp |= keep(number, "central", metrics)

        with run.working():
            if run.progress.round > num_rounds:
                raise ScaffoldError(
                    f"state_dir {self._settings.state_dir} already holds {run.progress.round} "
                    f"rounds. num_rounds is the total, so it cannot be {num_rounds}."
                )
            evaluate_centrally(run.progress.round)
            for number in range(run.progress.round + 1, num_rounds + 1):
                logger.info("[ROUND %d/%d]", number, num_rounds)
                messages = self.configure_train(number, result.arrays, train_config, grid)
                result.arrays, metrics = self.aggregate_train(number, self._link.send(messages))
                result.train_metrics_clientapp[number] = metrics

                messages = self.configure_evaluate(number, result.arrays, evaluate_config, grid)
                evaluated = self.aggregate_evaluate(number, list(self._link.send(messages)))
                result.evaluate_metrics_clientapp |= keep(number, "federated", evaluated)
                evaluate_centrally(number)
        run.rest()
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        run = self._opened or self._open_on(arrays)
        config["server-round"] = server_round
        configs = {self.configrecord_key: config}
        self._link = GridLink(grid, configs, self.weighted_by_key, self._timeout)
        available = max(self.min_available_nodes, self.min_train_nodes)
        with run.working():
            model = wire.from_record(arrays)
            return list(self._link.encode(run.begin(server_round, model, self._link, available)))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        with self._run.working():
            reports = self._run.collect(self._link.decode(replies), self._link)
            reported = [each for _, each in reports]
            if self._averages_metrics:
                reported = _comparable(reported)
            contents = [RecordDict({"metrics": MetricRecord(each)}) for each in reported]
            of_sites = self.train_metrics_aggr_fn(contents, self.weighted_by_key) if reports else {}
            ours, silence = self._run.commit(of_sites)
        if of_sites:
            logger.info("Round %d, training: %s", server_round, of_sites)
        metrics = {**of_sites, **ours, "scaffold/rounds-since-heard": list(silence.values())}
        return self._arrays(), MetricRecord(metrics)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config["server-round"] = server_round
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        nodes = self._run.evaluators(self._link, self.fraction_evaluate, self.min_evaluate_nodes)
        return [Message(content, node, MessageType.EVALUATE) for node in nodes]

    def _open_on(self, arrays: ArrayRecord) -> Coordinator:
        if not (isinstance(arrays, ArrayRecord) and arrays):
            raise ValueError("initial_arrays must be the model: ArrayRecord(model.state_dict()).")
        self._keys = list(arrays)
        return self._open(wire.from_record(arrays), self.fraction_train, self.min_train_nodes)

    def _arrays(self) -> ArrayRecord:
        return wire.to_record(dict(zip(self._keys, self._run.model.values(), strict=True)))


def _comparable(reports: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Flower's mean counts a missing metric as 0, and raises on lists of different lengths."""
    shapes = [{(name, np.shape(value)) for name, value in each.items()} for each in reports]
    uneven = {name for each in shapes for name, _ in each.difference(set.intersection(*shapes))}
    for name in sorted(uneven):
        logger.warning("The metric %r is left out: not every site reports it alike.", name)
    return [{name: each[name] for name in each if name not in uneven} for each in reports]
