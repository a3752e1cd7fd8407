"""The methods through which a loop of Flower's Message API drives a run."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from ..._core.algorithm import NDArray
from ..._core.errors import ScaffoldError, logger
from ..._core.messages import TrainReply
from ..._server.reported.report import Report
from ..._server.rounds.plain import PlainRound
from ..._server.run import Run
from ..._server.settings import check_sampling
from ..wire import packets
from ..wire.compatibility import refuse_rewriters, rounds_planned
from .links import GridLink
from .mailbox import Mailbox
from .secagg import SecureGridLink
from .strategy import OnRound, StrategyBase, cohort_size, sampling
from .subclasses import ShownMessages

Aggregate = tuple[ArrayRecord | None, MetricRecord | None]

_TIMEOUT = 3600  # seconds. Flower's own loop does not tell a strategy its timeout.


class MessageStrategy(StrategyBase[ArrayRecord], FedAvg):
    """All of `Scaffold` but its own loop."""

    def __init__(self, options: dict[str, Any], on_round: OnRound | None) -> None:
        if options.get("secure_aggregation") and options.setdefault("fraction_evaluate", 0.0):
            logger.warning("Evaluation is not secure: the server sees each site's metrics for it.")
        super().__init__(options, on_round)
        check_sampling(self, "train", "nodes")
        self._flowers_mean = not options.get("train_metrics_aggr_fn") and self.train_metrics_aggr_fn
        self._mailbox: Mailbox | None = None  # while our own loop runs
        self._keys: list[str] = []  # the user's names for the arrays
        self._train_link: GridLink | None = None
        self._instructions: list[Message] = []  # when a caller sends them
        self._shown: ShownMessages | None = None  # while a subclass aggregates
        self.configure_train = partial(self._then_check, self.configure_train)  # type: ignore[method-assign]
        self.aggregate_train = partial(self._aggregate, self.aggregate_train)  # type: ignore[method-assign]
        self.aggregate_evaluate = partial(self._then_record, self.aggregate_evaluate)  # type: ignore[method-assign]

    def summary(self) -> None:
        logger.info("\t├──> SCAFFOLD: %s", self._describe())
        super().summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self._settings.quorum < 1 and not self._mailbox:
            raise ScaffoldError(
                "quorum needs Scaffold's own start(), since any other loop waits for every site. "
                "Call start() on the strategy itself, or drop quorum."
            )
        if not self._opened or (server_round == 1 and self._opened.state.round):
            self._open_on(arrays).plan(rounds_planned())  # a loop other than ours is starting
        if not self._mailbox and server_round >= self._run.resumed:
            self._run.note_config(server_round, config)
        messages = self._begin(server_round, arrays, config, grid)
        with self._run.unlocking_on_error():
            self._instructions = list(messages)
        return list(self._instructions)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        run, link = self._run, self._train_link
        if not (run.round and link):
            return self._result(), None
        replies = list(self._shown.restore(replies)) if self._shown else replies
        ours = run.aggregate(run.round, link.decode(replies, TrainReply))
        of_sites = self._metrics_of_sites(run.round.report)
        silence = {"scaffold/rounds-since-heard": list(run.rounds_since_heard().values())}
        return self._result(), MetricRecord({**of_sites, **ours, **silence})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self._run.should_skip(server_round) or not self.fraction_evaluate:
            return []
        config["server-round"] = server_round
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        nodes = self._run.evaluators(
            self._link(grid, server_round),
            lambda sites: cohort_size(sites, self.fraction_evaluate, self.min_evaluate_nodes),
        )
        return [Message(content, node, MessageType.EVALUATE) for node in nodes]

    def _aggregate(
        self,
        aggregate: Callable[..., Aggregate],
        server_round: int,
        replies: Iterable[Message],
        *given: Any,
        **named: Any,
    ) -> Aggregate:
        """What stands in place of `aggregate_train`, which a subclass may have overridden."""
        round, link = self._run.round, self._train_link
        if link:
            link.remember(self._instructions)
        self._instructions = []

        def showing_models() -> Aggregate:
            shown = replies
            if link and isinstance(round, PlainRound) and self._overrides("aggregate_train"):
                self._shown = ShownMessages(round, link, self._keys, self.arrayrecord_key)
                shown = list(self._shown.show(replies))
            elif self._overrides("aggregate_train"):
                shown = list(replies)
            try:
                return aggregate(server_round, shown, *given, **named)
            finally:
                self._shown = None

        return self._then_commit(showing_models)

    def _then_record(
        self,
        aggregate: Callable[..., MetricRecord | None],
        server_round: int,
        replies: Iterable[Message],
    ) -> MetricRecord | None:
        """Run `aggregate_evaluate`, which a subclass may have overridden, and keep its metrics."""
        if not (run := self._opened):
            return aggregate(server_round, replies)
        replies = list(replies)
        by_node = {
            each.metadata.src_node_id: packets.metrics_in(each.content)
            for each in replies
            if not each.has_error()
        }
        for metrics_of_site in by_node.values():
            metrics_of_site.pop(self.weighted_by_key, None)
        metrics = aggregate(server_round, replies)
        if metrics is not None and self._settings.quorum < 1:
            metrics["scaffold/evaluated-share"] = run.share_of(by_node)
        run.journal.record_evaluation(server_round, metrics or {}, by_node, run.state.members)
        if not self._mailbox:  # another loop does not show us its central evaluation
            self._end_round(server_round, self._result)
        return metrics

    def _metrics_of_sites(self, report: Report) -> Mapping[str, Any]:
        """What `train_metrics_aggr_fn` makes of the replies. A secure sum has only a mean."""
        if report.site_records and self.train_metrics_aggr_fn is not self._flowers_mean:
            contents = list(map(RecordDict, report.site_records))
        else:
            reported = self._comparable([metrics for _, metrics in report.site_metrics])
            contents = [RecordDict({"metrics": MetricRecord(each)}) for each in reported]
        return self.train_metrics_aggr_fn(contents, self.weighted_by_key) if contents else {}

    def _comparable(self, reports: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The metrics that all sites report alike. Flower's mean counts a missing one as 0."""
        shapes = [{(name, np.shape(value)) for name, value in each.items()} for each in reports]
        common = set.intersection(*shapes) if shapes else set()
        uneven = {name for each in shapes for name, _ in each - common}
        for name in sorted(uneven):
            text = f"The metric {name!r} is left out: not every site reports it alike."
            self._run.log.warn_once(text)
        return [{name: each[name] for name in each if name not in uneven} for each in reports]

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(MessageStrategy, method)

    def _has_header(self, instruction: Message) -> bool:
        return packets.HEADER in instruction.content

    def _begin(
        self, number: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        refuse_rewriters()
        run = self._run
        if run.should_skip(number):
            return []
        check_sampling(self, "train", "nodes")
        run.sampling = sampling(self.fraction_train, self.min_train_nodes)
        config["server-round"] = number
        link = self._train_link = self._link(grid, number, {self.configrecord_key: config})
        requests = run.begin(
            number,
            self._unpack(arrays),
            link,
            lambda sites: cohort_size(sites, self.fraction_train, self.min_train_nodes),
            max(self.min_available_nodes, self.min_train_nodes),
        )
        return link.encode(requests)

    def _open_on(self, arrays: ArrayRecord) -> Run:
        if not (isinstance(arrays, ArrayRecord) and arrays):
            raise ValueError("initial_arrays must be the model: ArrayRecord(model.state_dict()).")
        self._keys = list(arrays)
        return self._open(packets.from_record(arrays), self.fraction_train, self.min_train_nodes)

    def _link(
        self, grid: Grid, number: int, configs: dict[str, ConfigRecord] | None = None
    ) -> GridLink:
        kind = SecureGridLink if self._settings.secure_aggregation else GridLink
        return kind(
            self._mailbox or Mailbox(grid, _TIMEOUT),
            number,
            configs or {},
            model_key=self.arrayrecord_key,
            weight_key=self.weighted_by_key,
        )

    def _unpack(self, record: ArrayRecord) -> list[NDArray]:
        keys = self._keys if record.keys() == set(self._keys) else list(record)
        return [packets.view(record[key].data) for key in keys]

    def _pack(self, arrays: list[Array]) -> ArrayRecord:
        return ArrayRecord(dict(zip(self._keys, arrays, strict=True)))
