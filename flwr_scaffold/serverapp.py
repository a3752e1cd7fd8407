"""SCAFFOLD as a strategy of Flower's Message API."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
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
from flwr.serverapp.strategy import FedAvg, Result

from ._core.algorithm import NDArray
from ._core.errors import ScaffoldError, logger
from ._core.messages import TrainReply
from ._flower import wire
from ._flower.compatibility import refuse_rewriters
from ._flower.links import GridLink
from ._flower.mailbox import Mailbox
from ._flower.secagg import SecureGridLink
from ._flower.strategy import (
    StrategyBase,
    cohort_size,
    sampling,
    showing_settings,
)
from ._flower.subclasses import ShownMessages, refuse_other_strategies
from ._server.reported.report import Report
from ._server.rounds.plain import PlainRound
from ._server.run import Run
from ._server.settings import check_sampling

__all__ = ["Scaffold"]

Aggregate = tuple[ArrayRecord | None, MetricRecord | None]

_TIMEOUT = 3600  # seconds. Flower's own loop does not tell a strategy its timeout.
_TRAINING = "configure_train", "aggregate_train"


class Scaffold(StrategyBase[ArrayRecord], FedAvg):
    """SCAFFOLD (Karimireddy et al., 2020), for sites under ``ScaffoldMod`` or ``correct_drift``.

    Each site adds c − c_i to its gradients, where its control c_i is the mean gradient of its
    last round and c is the mean of all sites' controls::

        result = Scaffold(fraction_train=0.25).start(grid, ArrayRecord(model.state_dict()), 50)

    Besides the arguments below it takes those of ``flwr.serverapp.strategy.FedAvg``, such as
    ``fraction_train`` and ``min_available_nodes``.

    Parameters
    ----------
    server_learning_rate
        The global step: x += server_learning_rate · mean of (y − x). It is 1, or 0.01 for Adam.
    server_momentum
        Nesterov momentum on the mean update. "auto" uses as much as the sites' updates cancel each
        other, and suits networks. A fixed number can make the step too long.
    server_optimizer
        "adam" takes the global step as FedAdam does.
    average
        Evaluate and return a running average of the global models.
    controls
        False is FedAvg with the same cohorts, history and options, to compare with.
    weighting
        "examples" minimises the same loss as FedAvg. "uniform" counts every site alike.
    init
        A site's first control: its "gradient" at the model it first sees, or "zeros". A site
        under the mod gets it from its first round instead.
    guard
        Scale the correction down where a site's gradient no longer bears its control out.
        "auto" does so for networks, which may otherwise collapse. False is the paper's algorithm.
    quorum
        The share of a round's sites that it waits for. The others go on working, and their replies
        count in full in a later round. It needs this class's own ``start``.
    bits
        8 or 4: quantise the updates and the controls. The global model stays exact.
    secure_aggregation
        Let the server see only sums. Sites need ``ScaffoldMod(secure_aggregation=True)``.
        Federated evaluation is in the clear, so it is then off unless ``fraction_evaluate`` is set.
    seed
        Fixes which sites are sampled in each round.
    state_dir
        A folder for the checkpoint and the history. A run resumes from what it finds there.
    retire_after
        Forget a site after this many rounds in which it was offline or asked in vain.
    bind_nodes
        Tie each site to the node that first enrolled it. Set it under SuperNode authentication,
        where a node keeps its id: no other node is then sent that site's control.
    """

    @showing_settings
    def __init__(self, **options: Any) -> None:
        refuse_other_strategies(type(self), Scaffold, FedAvg, _TRAINING)
        if options.get("secure_aggregation") and options.setdefault("fraction_evaluate", 0.0):
            logger.warning("Evaluation is not secure: the server sees each site's metrics for it.")
        super().__init__(options)
        check_sampling(self, "train", "nodes")
        self._flowers_mean = not options.get("train_metrics_aggr_fn") and self.train_metrics_aggr_fn
        self._mailbox: Mailbox | None = None  # while our own loop runs
        self._keys: list[str] = []  # the user's names for the arrays
        self._train_link: GridLink | None = None
        self._instructions: list[Message] = []  # when a caller sends them
        self._shown: ShownMessages | None = None  # while a subclass aggregates
        self.configure_train = partial(self._then_check, self.configure_train)  # type: ignore[method-assign]
        self.aggregate_train = partial(self._aggregate, self.aggregate_train)  # type: ignore[method-assign]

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

        The arguments and the result are FedAvg's. Unlike Flower's loop, this one takes replies
        as they come, and holds few at a time.
        """
        if num_rounds < 1:
            raise ValueError(f"num_rounds must be 1 or more, not {num_rounds!r}.")
        train_config = ConfigRecord() if train_config is None else train_config
        evaluate_config = ConfigRecord() if evaluate_config is None else evaluate_config
        self.summary()
        run = self._open_on(initial_arrays)
        run.last = num_rounds
        if run.resumed > num_rounds:
            raise ScaffoldError(
                f"state_dir {self._settings.state_dir} already holds {run.resumed} rounds. "
                f"num_rounds is the total, so it cannot be {num_rounds}."
            )
        result = Result(self._result() if run.resumed else initial_arrays)

        def keep(number: int, kind: str, metrics: MetricRecord | None) -> dict[int, MetricRecord]:
            if metrics is None:
                return {}
            logger.info("Round %d, %s evaluation: %s", number, kind, metrics)
            run.record(number, kind, metrics)
            return {number: metrics}

        def evaluate_centrally(number: int) -> None:
            metrics = evaluate_fn(number, result.arrays) if evaluate_fn else None
            result.evaluate_metrics_serverapp |= keep(number, "central", metrics)

        with run.locked(), self._driving(Mailbox(grid, timeout)):
            evaluate_centrally(run.resumed)
            for number in range(run.resumed + 1, num_rounds + 1):
                if run.stopped:
                    break
                logger.info("[ROUND %d/%d]", number, num_rounds)
                arrays, metrics = self._train(number, result.arrays, train_config, grid)
                result.arrays = result.arrays if arrays is None else arrays
                result.train_metrics_clientapp |= {} if metrics is None else {number: metrics}

                evaluated = self._evaluate(number, result.arrays, evaluate_config, grid)
                result.evaluate_metrics_clientapp |= keep(number, "federated", evaluated)
                evaluate_centrally(number)
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self._settings.quorum < 1 and not self._mailbox:
            raise ScaffoldError(
                "quorum needs Scaffold's own start(), since any other loop waits for every site. "
                "Call start() on the strategy itself, or drop quorum."
            )
        if not self._opened or (server_round == 1 and self._opened.state.round):
            self._open_on(arrays)  # a loop other than ours is starting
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
        if of_sites:
            logger.info("Round %d, training: %s", server_round, of_sites)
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

    def _metrics_of_sites(self, report: Report) -> Mapping[str, Any]:
        """What `train_metrics_aggr_fn` makes of the replies. A secure sum has only a mean."""
        if report.site_records and self.train_metrics_aggr_fn is not self._flowers_mean:
            contents = list(map(RecordDict, report.site_records))
        else:
            reported = _comparable([metrics for _, metrics in report.site_metrics])
            contents = [RecordDict({"metrics": MetricRecord(each)}) for each in reported]
        return self.train_metrics_aggr_fn(contents, self.weighted_by_key) if contents else {}

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Scaffold, method)

    def _has_header(self, instruction: Message) -> bool:
        return wire.HEADER in instruction.content

    def _train(
        self, number: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """A subclass gets lists, as it does from FedAvg. Otherwise messages pass one by one."""
        run = self._run
        with run.unlocking_on_error():
            self._link(grid, number).drop_late_evaluations()
            begin = self.configure_train if self._overrides("configure_train") else self._begin
            messages = begin(number, arrays, config, grid)
            link, round = self._train_link or self._link(grid, number), run.round
            may_end = round.may_end if isinstance(round, PlainRound) else lambda: False
            return self.aggregate_train(number, link.train(messages, may_end))

    def _evaluate(
        self, number: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> MetricRecord | None:
        """Federated evaluation, which ends at the same quorum as training."""
        run, link, quorum = self._run, self._link(grid, number), self._settings.quorum
        messages = self.configure_evaluate(number, arrays, config, grid)
        replies = link.evaluate(messages, 1 if number == run.last else quorum)
        metrics = self.aggregate_evaluate(number, replies)
        if metrics is not None and quorum < 1:
            nodes = {link.sender(reply) for reply in replies if not reply.has_error()}
            metrics["scaffold/evaluated-share"] = run.share_of(nodes)
        return metrics

    @contextmanager
    def _driving(self, mailbox: Mailbox) -> Iterator[None]:
        """A block in which all rounds share one mailbox."""
        self._mailbox = mailbox
        try:
            yield
        finally:
            self._mailbox = None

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
        return self._open(wire.from_record(arrays), self.fraction_train, self.min_train_nodes)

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
        return [wire.view(record[key].data) for key in keys]

    def _pack(self, arrays: list[Array]) -> ArrayRecord:
        return ArrayRecord(dict(zip(self._keys, arrays, strict=True)))


def _comparable(reports: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The metrics that all sites report alike. Flower's mean counts a missing one as 0."""
    shapes = [{(name, np.shape(value)) for name, value in each.items()} for each in reports]
    common = set.intersection(*shapes) if shapes else set()
    uneven = {name for each in shapes for name, _ in each - common}
    for name in sorted(uneven):
        logger.warning("The metric %r is left out: not every site reports it alike.", name)
    return [{name: each[name] for name in each if name not in uneven} for each in reports]
