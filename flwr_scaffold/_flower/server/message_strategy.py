"""The methods through which a loop of Flower's Message API drives a run."""

from collections.abc import Iterable, Mapping, MutableMapping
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
from ..._core.errors import ScaffoldError, logger, naming, printable
from ..._server.reported.report import Report
from ..._server.rounds.quorum import needed
from ..._server.run import Run
from ..._server.settings import check_sampling
from ..wire import packets
from ..wire.compatibility import cause_of, refuse_rewriters, rounds_planned
from .grid_link import GridLink
from .mailbox import Mailbox
from .secagg import SecureGridLink
from .strategy import NO_EXAMPLES, OnRound, StrategyBase, cohort_size, sampling

_TIMEOUT = 3600  # seconds. Flower's own loop does not tell a strategy its timeout.


class MessageStrategy(StrategyBase[ArrayRecord], FedAvg):
    """All of `Scaffold` but its own loop."""

    _CONFIGURE, _AGGREGATE = "configure_train", "aggregate_train"

    def __init__(self, options: dict[str, Any], on_round: OnRound | None) -> None:
        if options.get("secure_aggregation") and options.setdefault("fraction_evaluate", 0.0):
            logger.warning("Evaluation is not secure: the server sees each site's metrics for it.")
        super().__init__(options, on_round)
        check_sampling(self, "train", "nodes")
        self._flowers_mean = not options.get("train_metrics_aggr_fn") and self.train_metrics_aggr_fn
        self._weighs_evaluations = not options.get("evaluate_metrics_aggr_fn")
        self._mailbox: Mailbox | None = None  # while our own loop runs
        self._keys: list[str] = []  # the user's names for the arrays
        self._reader: GridLink | None = None

    def summary(self) -> None:
        logger.info("\t├──> SCAFFOLD: %s", self._describe())
        if (quorum := self._settings.quorum) < 1:
            connected = len(list(self._mailbox.grid.get_node_ids())) if self._mailbox else 0
            sites = max(connected, self.min_available_nodes, self.min_train_nodes)
            cohort = cohort_size(sites, self.fraction_train, self.min_train_nodes)
            waits = needed(quorum, cohort)
            logger.info("\t├──> Quorum: a round of %d sites waits for %d", cohort, waits)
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
            messages = list(messages)
        if self._reader:
            self._reader.expect(messages)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if not (run := self._run).round:
            return self._result(), None
        ours = self._aggregate(replies)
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

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        replies = list(replies)
        for reply in filter(Message.has_error, replies):  # Flower names no site, and only informs
            site = self._run.state.members.site_at(reply.metadata.src_node_id)
            cause = printable(cause_of(reply.error.reason))
            self._run.log.warn_once(f"Evaluation failed at {naming([site])}: {cause}", key=cause)
        if replies and not any(map(self._says_something, replies)):
            self._run.log.warn_once(NO_EXAMPLES)
        return super().aggregate_evaluate(server_round, filter(self._says_something, replies))

    def _has_examples(self, reply: Message) -> bool:
        return packets.metrics_in(reply.content).get(self.weighted_by_key) != 0

    def _says_something(self, reply: Message) -> bool:
        """In Flower's mean, replies without examples give NaN or divide by zero."""
        return reply.has_error() or self._has_examples(reply) or not self._weighs_evaluations

    def _evaluations_in(self, replies: list[Message]) -> dict[int, dict[str, Any]]:
        good = (each for each in replies if not each.has_error() and self._says_something(each))
        by_node = {reply.metadata.src_node_id: packets.metrics_in(reply.content) for reply in good}
        for metrics in by_node.values():
            metrics.pop(self.weighted_by_key, None)
        return by_node

    def _metrics_in(self, aggregated: MetricRecord | None) -> MutableMapping[str, Any]:
        return aggregated or {}

    def _after_evaluation(self, number: int) -> None:
        if not self._mailbox:  # another loop does not show us its central evaluation
            self._end_round(number, self._result)

    def _metrics_of_sites(self, report: Report) -> Mapping[str, Any]:
        """What `train_metrics_aggr_fn` makes of the replies. A secure sum has only a mean."""
        key = self.weighted_by_key
        records = [site.records for site in report.site_metrics]
        if not any(records) or self.train_metrics_aggr_fn is self._flowers_mean:
            reported = self._comparable([site.metrics for site in report.site_metrics])
            records = [{"metrics": MetricRecord({**each, key: 0})} for each in reported]
        contents = [
            RecordDict(
                {name: _weighted(record, key, site.examples) for name, record in each.items()}
            )
            for each, site in zip(records, report.site_metrics, strict=True)
        ]
        return self.train_metrics_aggr_fn(contents, key) if contents else {}

    def _comparable(self, reports: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The metrics that all sites report alike. Flower's mean counts a missing one as 0."""
        shapes = [{(name, np.shape(value)) for name, value in each.items()} for each in reports]
        common = set.intersection(*shapes) if shapes else set()
        uneven = {name for each in shapes for name, _ in each - common}
        for name in sorted(uneven):
            text = f"The metric {name!r} is left out: not every site reports it alike."
            self._run.log.warn_once(text)
        return [{name: each[name] for name in each if name not in uneven} for each in reports]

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
        link = self._reader = self._link(grid, number, {self.configrecord_key: config})
        instructions = run.begin(
            number,
            self._unpack(arrays),
            link,
            lambda sites: cohort_size(sites, self.fraction_train, self.min_train_nodes),
            max(self.min_available_nodes, self.min_train_nodes),
        )
        return link.encode(instructions)

    def _open_on(self, arrays: ArrayRecord) -> Run[Any]:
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
            site_at=self._run.state.members.site_at,
        )

    def _unpack(self, record: ArrayRecord) -> list[NDArray]:
        keys = self._keys if record.keys() == set(self._keys) else list(record)
        return [packets.view(record[key].data) for key in keys]

    def _pack(self, arrays: list[Array]) -> ArrayRecord:
        return ArrayRecord(dict(zip(self._keys, arrays, strict=True)))


def _weighted(record: Any, key: str, examples: float) -> Any:
    """A reply's record, with the examples that the reply has counted for."""
    has_weight = isinstance(record, MetricRecord) and key in record
    return MetricRecord({**record, key: examples}) if has_weight else record
