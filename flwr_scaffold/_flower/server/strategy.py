"""The base class of `Scaffold` and `ScaffoldStrategy`, the strategies for Flower's two APIs."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any, ClassVar, Generic, TypeVar

from flwr.app import Array

from ..._core.algorithm import Arrays, NDArray
from ..._core.errors import ScaffoldError
from ..._core.messages import TrainReply
from ..._server.choices import step_rule
from ..._server.evaluation import share_of
from ..._server.kinds import open_run
from ..._server.rounds.link import Answers
from ..._server.rounds.plain import PlainRound
from ..._server.run import Run
from ..._server.settings import Settings
from ..wire import packets
from .subclasses import Reader, ShownReplies, foreign_instructions_error

M = TypeVar("M")  # how a Flower API holds a model
OnRound = Callable[[int, dict[str, float], Any], object]
F = TypeVar("F", bound=Callable[..., None])

NO_EXAMPLES = (
    "A round has no federated evaluation, as no site that answered has examples for it. Give the "
    "sites test data, or raise fraction_evaluate."
)


@dataclass(frozen=True)
class Membership:
    """What a strategy's ``members`` says of one site."""

    weight: float | None  # 0 until the site has a control, and None under secure aggregation
    last_heard: int  # the round of the site's last accepted reply
    dormant: bool = False  # it has not trained for so long that it is left out of c
    trust: float = 1.0  # the fraction of its weight that `outlier_limit` left to its last reply
    node: int = 0  # the id of the node that it last enrolled from


@dataclass(frozen=True)
class BestRound(Generic[M]):
    """What a strategy's ``best`` says of the best round so far."""

    round: int
    value: float  # of the metric that ``monitor`` names
    model: M


class StrategyBase(ABC, Generic[M]):
    """The settings, the run, and the public methods that both strategies offer.

    Each instance wraps the methods that Flower calls, so that our checks and the checkpoint also
    follow a subclass that overrides them.
    """

    _CONFIGURE: ClassVar[str]  # this API's names for the two methods of training
    _AGGREGATE: ClassVar[str]
    fraction_evaluate: float  # FedAvg's, in both APIs

    def __init__(self, options: dict[str, Any], on_round: OnRound | None) -> None:
        """`options` has our settings and FedAvg's arguments together."""
        if not (on_round is None or callable(on_round)):
            raise TypeError("on_round must be a function of the round, its metrics and the model.")
        self._on_round = on_round
        settings = {name: options[name] for name in options if name in Settings.model_fields}
        self._settings = Settings(**settings)
        super().__init__(**{name: options[name] for name in options if name not in settings})
        self._opened: Run[Any] | None = None
        self._reader: Reader | None = None  # reads the replies of the round under way
        self._shown: ShownReplies | None = None  # set only while a subclass aggregates
        self._retired: dict[str, bool] = {}  # the sites given to `retire`: True once applied
        for method, around in (
            (self._CONFIGURE, self._then_check),
            (self._AGGREGATE, self._then_commit),
            ("aggregate_evaluate", self._then_record),
        ):
            setattr(self, method, partial(around, getattr(self, method)))

    @property
    def control(self) -> Arrays:
        """A copy of the global control c, in float64, by parameter name."""
        return self._run.state.global_control(exact=True)

    @property
    def members(self) -> Mapping[str, Membership]:
        """The enrolled sites by id, each as a ``Membership``."""
        state, members = self._run.state, {}
        unknown = None if self._settings.secure_aggregation else 0.0
        for site, member in state.members.sites.items():
            entry = state.controls.entries.get(site)
            weight, trust = (entry.weight, entry.trust) if entry else (unknown, 1.0)
            is_dormant = member.dormant or bool(entry and not entry.counted)
            members[site] = Membership(weight, member.last_heard, is_dormant, trust, member.node)
        return MappingProxyType(members)

    @property
    def best(self) -> BestRound[M] | None:
        """The best round by the metric that ``monitor`` names, once a round has had it."""
        state = self._run.state
        if not state.best:
            return None
        model = self._pack(list(map(packets.encode, state.final_model().values())))
        return BestRound(state.best.round, state.best.value, model)

    def check_control(self) -> float:
        """Check that c is the weighted mean of the controls of all members that are not dormant.

        This reads every control in the ledger. It returns the relative error, and raises
        ``ScaffoldError`` if that is more than rounding.
        """
        return self._run.check_control()

    def retire(self, site: str | int) -> None:
        """Take a site out of c, and out of the run, for good.

        Call it from ``on_round``, or before resuming a run.
        """
        if self._opened:
            self._retire(self._opened, str(site))
        else:
            self._retired[str(site)] = False

    def stop(self) -> None:
        """Train no further round, and let the run return its result. Call it from ``on_round``."""
        self._run.stopped = True

    @abstractmethod
    def _unpack(self, model: M) -> list[NDArray]:
        """A model's arrays, in the run's order."""

    @abstractmethod
    def _pack(self, arrays: list[Array]) -> M:
        """The run's arrays, as this API holds a model."""

    @abstractmethod
    def _addressee(self, instruction: Any) -> int | None:
        """The node that an instruction to train is for, or None if it is not SCAFFOLD's."""

    @abstractmethod
    def _evaluations_in(self, replies: list[Any]) -> dict[int, dict[str, Any]]:
        """Each node's own metrics, from the replies to an evaluation."""

    @abstractmethod
    def _metrics_in(self, aggregated: Any) -> MutableMapping[str, Any]:
        """The metrics in what `aggregate_evaluate` has returned."""

    @abstractmethod
    def _after_evaluation(self, number: int) -> None:
        """End the round now, unless we are still to see a central evaluation."""

    def _overrides(self, method: str) -> bool:
        """Whether a subclass has its own method of this name."""
        return not str(getattr(type(self), method).__module__).startswith(f"{__package__}.")

    @property
    def _run(self) -> Run[Any]:
        if not self._opened:
            raise ScaffoldError("The strategy has no sites yet. Ask once its run has started.")
        return self._opened

    def _open(self, model: Arrays, fraction: float, minimum: int) -> Run[Any]:
        if self._opened:
            self._opened.unlock_round()  # an interrupt may have left its round open
            self._opened = None
        run = self._opened = open_run(self._settings, model, sampling(fraction, minimum))
        for site in list(self._retired):
            self._retire(run, site)
        return run

    def _check_monitor(self, *, has_evaluate_fn: bool) -> None:
        """Refuse a metric to monitor that no round could have."""
        monitor = self._settings.monitor or ""
        if monitor.startswith("central/") and not has_evaluate_fn:
            raise ValueError(f"monitor={monitor!r} needs an evaluate_fn, which measures it.")
        if monitor.startswith("federated/") and not self.fraction_evaluate:
            raise ValueError(f"monitor={monitor!r} needs a fraction_evaluate above 0.")

    def _describe(self) -> str:
        """The server's step, and the settings that differ from the defaults."""
        settings = self._opened.state.settings if self._opened else self._settings
        network, linear = (
            step_rule(settings, on_network=is_network) for is_network in (True, False)
        )
        step = f"{network} for a network, and {linear} for a linear model"
        values = settings.model_dump(mode="json", exclude_defaults=True)
        if self._opened:
            values["seed"] = self._opened.state.seed
        given = ", ".join(f"{name}={value!r}" for name, value in values.items())
        return f"the server's step is {linear if network == linear else step}; {given}"

    def _end_round(self, number: int, model: Callable[[], object]) -> None:
        """After the evaluations, unless the round was skipped: monitor it, and call `on_round`."""
        run = self._run
        if run.resumed < number == run.state.round:
            run.end_round(is_evaluation_sampled=self.fraction_evaluate < 1)
            if self._on_round:
                self._on_round(number, dict(run.journal.latest), model())

    def _result(self) -> M:
        """The model to return to Flower. It may differ from the x that the sites train from."""
        state = self._run.state
        encoded = packets.to_record(state.model.result)
        # Flower will hold these bytes. Sharing them saves a copy, and lets `is_same` see at once
        # that a subclass has not edited an array.
        state.model = state.model.stored_in(packets.from_record(encoded))
        return self._pack(list(encoded.values()))

    def _then_check(
        self, configure: Callable[..., Iterable[Any]], server_round: int, *given: Any, **named: Any
    ) -> list[Any]:
        """Run a subclass's configuration, and refuse instructions that are not ours."""
        instructions = list(configure(server_round, *given, **named))
        if not (run := self._opened):
            raise foreign_instructions_error()
        with run.unlocking_on_error():
            has_called_super = run.round or run.state.round >= server_round or run.stopped
            nodes = set(map(self._addressee, instructions))
            if not has_called_super or None in nodes:
                raise foreign_instructions_error()
            if isinstance(run.round, PlainRound):
                run.round.keep_only(nodes)
        return instructions

    def _then_commit(
        self,
        aggregate: Callable[..., tuple[M | None, Any]],
        server_round: int,
        replies: Iterable[Any] = (),
        *given: Any,
        **named: Any,
    ) -> tuple[M | None, Any]:
        """Run a subclass's aggregation and then commit, so that the checkpoint has its changes."""
        run, replies = self._run, named.pop("results", replies)  # as in the NumPyClient API
        before = run.state.model.result
        try:
            if self._overrides(self._AGGREGATE):
                if self._reader and isinstance(run.round, PlainRound):
                    self._shown = ShownReplies(run.round, self._reader, self._pack)
                replies = list(self._shown.show(replies) if self._shown else replies)
            model, metrics = aggregate(server_round, replies, *given, **named)
            arrays = list(before.values()) if model is None else self._unpack(model)
            has_trained = run.commit(arrays, before, metrics or {})
        finally:
            self._shown = None
            run.unlock_round()
        return model if has_trained else self._result(), metrics

    def _aggregate(self, replies: Iterable[Any]) -> dict[str, float]:
        """Fold the replies to the round under way and take the step. Return SCAFFOLD's metrics."""
        run, reader, shown = self._run, self._reader, self._shown
        assert run.round and reader
        if shown:
            return run.aggregate(run.round, partial(shown.take, replies))
        answers: Answers[TrainReply] = map(  # noqa: C417, as a generator would keep a reply alive
            lambda reply: (reader.sender(reply), reader.read(reply, TrainReply)), replies
        )
        answers = list(answers) if isinstance(replies, Sequence) else answers
        return run.aggregate(run.round, partial(run.round.gather, answers))

    def _then_record(
        self,
        aggregate: Callable[..., Any],
        server_round: int,
        replies: Iterable[Any] = (),
        *given: Any,
        **named: Any,
    ) -> Any:
        """Run a subclass's `aggregate_evaluate`, and keep its metrics beside each site's own."""
        replies = list(named.pop("results", replies))
        by_node = self._evaluations_in(replies)
        aggregated = aggregate(server_round, replies, *given, **named)
        if run := self._opened:
            metrics = self._metrics_in(aggregated)
            if metrics and self._settings.quorum < 1:
                metrics["scaffold/evaluated-share"] = share_of(run.state, by_node)
            run.journal.record_evaluation(server_round, metrics, by_node, run.state.members)
            self._after_evaluation(server_round)
        return aggregated

    def _retire(self, run: Run[Any], site: str) -> None:
        members = run.state.members
        known = site in members.sites or site in members.expired or site in members.retired
        if not (self._retired.pop(site, False) or known):
            raise ValueError(f"Cannot retire {site!r}: it is not one of the strategy's members.")
        self._retired[site] = True
        run.retire(site)


def showing_settings(init: F) -> F:
    """Put the settings into a strategy's signature, where ``help()`` finds them."""
    *named, rest = inspect.signature(init).parameters.values()
    settings = inspect.signature(Settings).parameters.values()
    vars(init)["__signature__"] = inspect.Signature([*named, *settings, rest])
    return init


def sampling(fraction: float, minimum: int) -> dict[str, float]:
    """FedAvg's sampling arguments, as the checkpoint records them."""
    return {"fraction": float(fraction), "minimum": int(minimum)}


def cohort_size(sites: int, fraction: float, minimum: int) -> int:
    return max(int(sites * float(fraction) + 1e-9), int(minimum))  # 0.29 · 100 is 28.99… in floats
