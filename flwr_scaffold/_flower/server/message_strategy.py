"""The methods through which a loop of Flower's Message API drives a run."""

from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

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
from ..._server.reported.means import mean_metrics
from ..._server.reported.report import SiteMetrics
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
    """`Scaffold` without its `start`: what any loop of the Message API needs."""

    _CONFIGURE, _AGGREGATE = "configure_train", "aggregate_train"

    def __init__(self, options: dict[str, Any], on_round: OnRound | None) -> None:
        if options.get("secure_aggregation") and options.setdefault("fraction_evaluate", 0.0):
            logger.warning("Evaluation is not secure: the server sees each site's metrics for it.")
        super().__init__(options, on_round)
        check_sampling(self, "train", "nodes")
        # We take the mean ourselves where the user has left it to Flower's functions.
        names = "train_metrics_aggr_fn", "evaluate_metrics_aggr_fn"
        self._flowers_means = [getattr(self, name) for name in names if not options.get(name)]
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
        if self._settings.monitor and not self._mailbox:
            raise ScaffoldError(
                "monitor needs Scaffold's own start(), since any other loop returns the last "
                "model. Call start() on the strategy itself, or drop monitor."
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
        readings = self._aggregate(replies)
        of_sites = self._mean(run.round.report.site_metrics, self.train_metrics_aggr_fn, "training")
        silence = {"scaffold/rounds-since-heard": list(run.rounds_since_heard().values())}
        return self._result(), MetricRecord({**of_sites, **readings, **silence})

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
        run, reports = self._run, []
        for reply in (replies := list(replies)):
            node = reply.metadata.src_node_id
            site = run.state.members.site_at(node)
            if reply.has_error():
                cause = printable(cause_of(reply.error.reason))
                run.log.warn_once(f"Evaluation failed at {naming([site])}: {cause}", key=cause)
            elif self._says_something(reply):
                metrics = packets.metrics_in(reply.content)
                examples = metrics.pop(self.weighted_by_key, None)
                if (trust := run.state.trust(site)) < 1 and examples:
                    examples *= trust
                reports.append(SiteMetrics(site or node, examples, metrics, dict(reply.content)))
        if not reports and not all(map(Message.has_error, replies)):
            run.log.warn_once(NO_EXAMPLES)
        if not reports:
            return None
        return MetricRecord(dict(self._mean(reports, self.evaluate_metrics_aggr_fn, "evaluation")))

    def _has_examples(self, reply: Message) -> bool:
        return packets.metrics_in(reply.content).get(self.weighted_by_key) != 0

    def _says_something(self, reply: Message) -> bool:
        """A reply without examples has no part in a mean, but a user's function may want it."""
        return self._has_examples(reply) or self.evaluate_metrics_aggr_fn not in self._flowers_means

    def _evaluations_in(self, replies: list[Message]) -> dict[int, dict[str, Any]]:
        good = [reply for reply in replies if not reply.has_error() and self._says_something(reply)]
        by_node = {reply.metadata.src_node_id: packets.metrics_in(reply.content) for reply in good}
        for metrics in by_node.values():
            metrics.pop(self.weighted_by_key, None)
        return by_node

    def _metrics_in(self, aggregated: MetricRecord | None) -> MutableMapping[str, Any]:
        return aggregated or {}

    def _after_evaluation(self, number: int) -> None:
        if not self._mailbox:  # another loop does not show us its central evaluation
            self._end_round(number, self._result)

    def _mean(
        self, reports: list[SiteMetrics], aggregate: Callable[..., MetricRecord], task: str
    ) -> Mapping[str, Any]:
        """The mean of the sites' metrics, or what the user's own function makes of them."""
        key = self.weighted_by_key
        if aggregate not in self._flowers_means:
            return aggregate([_content(report, key) for report in reports], key) if reports else {}
        if lacking := [site.site for site in reports if not isinstance(site.examples, int | float)]:
            raise ScaffoldError(
                f"The {task} metrics of {naming(lacking)} have no {key!r} to weigh them by. "
                "Report the number of examples under that key."
            )
        return mean_metrics(reports, self._run.log, task)

    def _addressee(self, instruction: Message) -> int | None:
        return instruction.metadata.dst_node_id if packets.HEADER in instruction.content else None

    def _begin(
        self, number: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        refuse_rewriters()
        run = self._run
        if run.should_skip(number):
            return []
        check_sampling(self, "train", "nodes")
        minimum = self.min_train_nodes if self.fraction_train else 0
        run.sampling = sampling(self.fraction_train, minimum)
        config["server-round"] = number
        link = self._reader = self._link(grid, number, {self.configrecord_key: config})
        instructions = run.begin(
            number,
            self._unpack(arrays),
            link,
            lambda sites: cohort_size(sites, self.fraction_train, self.min_train_nodes),
            max(self.min_available_nodes, minimum),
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


def _content(report: SiteMetrics, key: str) -> RecordDict:
    """A reply's records, with the examples that it counts for. A secure sum has only its mean."""
    content = RecordDict(report.records or {"metrics": MetricRecord({**report.metrics, key: 0})})
    for name, record in list(content.items()):
        if isinstance(record, MetricRecord) and key in record:
            content[name] = MetricRecord({**record, key: report.examples})
    return content
