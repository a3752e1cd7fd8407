"""SCAFFOLD as a strategy of Flower's Message API, and the loop that runs it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result

from ._core.errors import ScaffoldError, logger
from ._flower.server.mailbox import Mailbox
from ._flower.server.message_strategy import MessageStrategy
from ._flower.server.strategy import OnRound, showing_settings
from ._flower.server.subclasses import refuse_other_strategies
from ._server.reported.log import in_words

__all__ = ["Scaffold"]

EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]


class Scaffold(MessageStrategy):
    """SCAFFOLD (Karimireddy et al., 2020), for sites under ``ScaffoldMod`` or ``correct_drift``.

    Each site adds c − c_i to its gradients, where its control c_i is the mean gradient of its
    last round and c is the mean of all sites' controls::

        result = Scaffold(fraction_train=0.25).start(grid, ArrayRecord(model.state_dict()), 50)

    Besides the arguments below it takes those of ``flwr.serverapp.strategy.FedAvg``, such as
    ``fraction_train`` and ``min_available_nodes``.

    Parameters
    ----------
    server_optimizer
        The server's step. "spectral" evens out the singular values of each layer's mean update,
        and comes with momentum and the average. "sgd" is the paper's step, and "adam" is like
        FedAdam's. By default a network gets "spectral", and a linear model "sgd". A run
        with ``guard``, ``controls=False``, ``server_learning_rate`` or a fixed momentum gets "sgd".
    server_learning_rate
        The factor on the server's step. It is 1, or 0.01 for Adam.
    server_momentum
        Nesterov momentum on the mean update. "auto" chooses the amount in each round, and speeds
        up linear models too. A fixed number can make the step too long.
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
    outlier_limit
        How many times the usual size a reply may have and still count in full. From twice that it
        does not count at all. 5 keeps out a broken site, and few sound ones.
    bits
        8 or 4: quantise the updates and the controls. The global model stays exact.
    secure_aggregation
        Let the server see only sums. Sites need ``ScaffoldMod(secure_aggregation=True)``.
        Federated evaluation is in the clear, so it is then off unless ``fraction_evaluate`` is set.
    seed
        Fixes which sites are sampled in each round.
    state_dir
        A folder for the checkpoint and the history. A run resumes from what it finds there.
    monitor
        A metric as ``on_round`` gets it, such as "central/accuracy" or "federated/loss". The
        result and ``flwr-scaffold export`` then give the model of the round that was best by it.
    mode
        Whether that metric is best at its "min" or its "max". "auto" knows the usual names.
    patience
        Stop after this many rounds without a better value of that metric.
    on_round
        Called after each round's evaluations with its number, all its metrics in one flat dict of
        numbers, and the model.
    retire_after
        Forget a site after this many rounds in which it was offline or asked in vain.
    bind_nodes
        Tie each site to the node that first enrolled it. Set it under SuperNode authentication,
        where a node keeps its id: no other node is then sent that site's control.
    """

    @showing_settings
    def __init__(self, *, on_round: OnRound | None = None, **options: Any) -> None:
        refuse_other_strategies(type(self), Scaffold, FedAvg, (self._CONFIGURE, self._AGGREGATE))
        super().__init__(options, on_round)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: EvaluateFn | None = None,
        should_stop: Callable[[int, Result], bool] | None = None,
    ) -> Result:
        """Train until ``num_rounds`` rounds are done, counting those in ``state_dir``.

        The arguments and the result are FedAvg's. Unlike Flower's loop, this one takes replies
        as they come, and holds few at a time. ``should_stop`` is asked after each round, with its
        number and the result so far.
        """
        if num_rounds < 1:
            raise ValueError(f"num_rounds must be 1 or more, not {num_rounds!r}.")
        train_config = ConfigRecord() if train_config is None else train_config
        evaluate_config = ConfigRecord() if evaluate_config is None else evaluate_config
        self._check_monitor(has_evaluate_fn=bool(evaluate_fn))
        mailbox = Mailbox(grid, timeout, has_quorum=self._settings.quorum < 1)
        run = self._open_on(initial_arrays)
        if run.resumed > num_rounds:
            raise ScaffoldError(
                f"state_dir {self._settings.state_dir} already holds {run.resumed} rounds. "
                f"num_rounds is the total, so it cannot be {num_rounds}."
            )
        run.note_config(run.resumed, train_config)
        run.plan(num_rounds)
        result = Result(self._result() if run.resumed else initial_arrays)
        with run.locked(), self._driving(mailbox):
            self.summary()
            self._evaluate_centrally(run.resumed, result, evaluate_fn)
            for number in range(run.resumed + 1, num_rounds + 1):
                if run.stopped:
                    break
                mailbox.drop_late_evaluations()
                self._train(number, result, train_config, grid)
                self._evaluate(number, result, evaluate_config, grid)
                with mailbox.watching():
                    self._evaluate_centrally(number, result, evaluate_fn)
                    self._end_round(number, lambda: result.arrays)
                if should_stop and should_stop(number, result):
                    self.stop()
        if run.state.round > run.resumed:
            _log_final(result, run.state.round)
        run.log.best(run.state)
        if best := self.best:
            result.arrays = best.model
        return result

    def _train(self, number: int, result: Result, config: ConfigRecord, grid: Grid) -> None:
        """A subclass gets lists, as it does from FedAvg. Otherwise messages pass one by one."""
        run = self._run
        with run.unlocking_on_error():
            begin = self.configure_train if self._overrides("configure_train") else self._begin
            messages = begin(number, result.arrays, config, grid)
            replies = (self._reader or self._link(grid, number)).send(messages, "train", run.quorum)
            arrays, metrics = self.aggregate_train(number, replies)
        if arrays is not None:
            result.arrays = arrays
        if metrics is not None:
            result.train_metrics_clientapp[number] = metrics

    def _evaluate(self, number: int, result: Result, config: ConfigRecord, grid: Grid) -> None:
        """Federated evaluation, which ends at the same quorum as training."""
        link, lacking = self._link(grid, number), self._run.state.members.lacking_examples
        replies: list[Message] = []
        while True:
            quorum, known = self._run.evaluation_quorum(), len(lacking)
            busy = {request.node for request in link.pending()}
            messages = list(self.configure_evaluate(number, result.arrays, config, grid))
            for_idle = [message for message in messages if message.metadata.dst_node_id not in busy]
            for reply in link.send(for_idle or messages, "evaluate", quorum):
                replies.append(reply)
                if quorum and not reply.has_error() and self._has_examples(reply):
                    quorum.count(link.sender(reply))
                elif quorum and not reply.has_error():
                    lacking.add(link.sender(reply))
            if not quorum or quorum.usable or len(lacking) == known:  # or others may have examples
                break
        if (metrics := self.aggregate_evaluate(number, replies)) is not None:
            logger.info("Round %d, federated evaluation: %s", number, in_words(metrics))
            result.evaluate_metrics_clientapp[number] = metrics

    def _evaluate_centrally(self, number: int, result: Result, evaluate: EvaluateFn | None) -> None:
        if evaluate and (metrics := evaluate(number, result.arrays)) is not None:
            logger.info("Round %d, central evaluation: %s", number, in_words(metrics))
            self._run.journal.record(number, "central", metrics)
            result.evaluate_metrics_serverapp[number] = metrics

    @contextmanager
    def _driving(self, mailbox: Mailbox) -> Iterator[None]:
        """A block in which all rounds share one mailbox."""
        self._mailbox = mailbox
        try:
            yield
        finally:
            self._mailbox = None


def _log_final(result: Result, number: int) -> None:
    logger.info("Final results, after round %d:", number)
    for kind, by_round in (
        ("training", result.train_metrics_clientapp),
        ("federated evaluation", result.evaluate_metrics_clientapp),
        ("central evaluation", result.evaluate_metrics_serverapp),
    ):
        if by_round:
            last = by_round[max(by_round)].items()
            shown = {
                name: value for name, value in last if value or not name.startswith("scaffold/")
            }
            logger.info("\t%s: %s", kind, in_words(shown))
