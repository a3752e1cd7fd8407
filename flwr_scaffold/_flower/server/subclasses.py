"""What a subclass of a strategy is shown of a round, and what it may not do with it.

A subclass that overrides aggregation expects each site's model in its reply, as under FedAvg. So it
gets such replies. For each one that it hands to `super()`, the round folds the real update.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from flwr.app import Array

from ..._core.errors import ScaffoldError
from ..._core.messages import Reply, TrainReply
from ..._server.rounds.link import Failure
from ..._server.rounds.plain import PlainRound
from ..._server.rounds.update import Update
from ..wire import packets

_LEFT = (
    "The site's last control goes on pulling the model until the site is dormant. Call retire() to "
    "take it out for good, or let outlier_limit leave out broken sites, control and all."
)
_IN_PLACE_OF = {
    ("FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum", "Bulyan"): "give it outlier_limit=5",
    ("FedProx",): "its controls do the proximal term's job, or keep that term in the site's loss",
}


class Reader(Protocol):
    """How one of Flower's APIs holds a reply to training."""

    def sender(self, reply: Any, /) -> int: ...

    def read(self, reply: Any, kind: type[TrainReply], /) -> TrainReply | Failure: ...

    def read_metrics(self, reply: Any, into: Reply, /) -> None: ...

    def with_model(self, reply: Any, model: Any, /) -> Any:
        """The reply as a FedAvg site would have sent it."""

    def model_in(self, reply: Any, /) -> list[bytes]: ...


def foreign_instructions_error() -> ScaffoldError:
    return ScaffoldError(
        "The subclass makes its own training instructions, which lack the controls. Call the same "
        "method of super(), and change the config of what that returns in place."
    )


def refuse_other_strategies(
    kind: type, scaffold: type, fedavg: type, methods: tuple[str, str]
) -> None:
    """Raise if a class also inherits training from a strategy that cannot work with ours."""
    (_, aggregate), order = methods, kind.__mro__
    for other in order:
        if other in scaffold.__mro__ or other in fedavg.__mro__:
            continue
        ignored = order.index(other) > order.index(scaffold) and vars(other).keys() & set(methods)
        if ignored or (other.__module__.startswith("flwr.") and aggregate in vars(other)):
            found = (text for names, text in _IN_PLACE_OF.items() if other.__name__ in names)
            remedy = next(found, 'it takes server_momentum and server_optimizer="adam"')
            raise TypeError(
                f"{kind.__name__} cannot inherit from both {scaffold.__name__} and "
                f"{other.__name__}. Inherit from {scaffold.__name__} alone: {remedy}."
            )


class ShownReplies:
    """A round's replies as a subclass sees them: checked, and each with its site's model."""

    def __init__(self, round: PlainRound, reader: Reader, pack: Callable[[list[Array]], Any]):
        self._round, self._reader, self._pack = round, reader, pack
        self._updates: dict[int, tuple[Update, list[bytes]]] = {}  # by node, with the model shown

    def show(self, replies: Iterable[Any]) -> Iterator[Any]:
        """The good replies, and Flower's errors."""
        reader = self._reader
        for reply in replies:
            node, answer = reader.sender(reply), reader.read(reply, TrainReply)
            if update := self._round.check(node, answer):
                shown = reader.with_model(reply, self._pack(_encoded(update)))
                self._round.spill(update)
                self._updates[node] = update, reader.model_in(shown)
                yield shown
            elif isinstance(answer, Failure) and answer.kind != "malformed":
                yield reply

    def take(self, replies: Iterable[Any]) -> None:
        """Fold the replies that the subclass has passed on, with the metrics that they now have."""
        reader, updates = self._reader, []
        for reply in replies:
            update, shown = self._updates.pop(reader.sender(reply), (None, None))
            if not update:
                continue
            if reader.model_in(reply) != shown:
                raise ScaffoldError(
                    "The subclass changed a site's model before it called super(), which the "
                    "site's control would not follow. Leave the reply out, or change what super() "
                    "returns."
                )
            reader.read_metrics(reply, update.reply)
            updates.append(update)
        for update, _ in self._updates.values():
            self._round.report.missing(
                "The subclass left out the reply of {}", update.reply.site, _LEFT
            )
        self._round.take_chosen(updates)


def _encoded(update: Update) -> list[Array]:
    return list(map(packets.encode, update.model().values()))
