"""The one record of each message that the server sends, until its answer has been taken."""

import math
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from ..._core.algorithm import Arrays, is_same, norm
from ..._core.messages import EnrolInstruction, TrainInstruction
from ..stored.ledger import Sizes
from ..stored.spill import Spilled, SpillFile
from .weigh import NO_SIZES

Task = Literal["enrol", "train", "evaluate"]


@dataclass(slots=True, eq=False, kw_only=True)
class Request:
    """A message to one node. It is pending, and its node busy, until it is answered or given up."""

    node: int
    task: Task
    round: int
    site: str | None = None  # unknown while the node enrols
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # which the reply echoes
    last_round: int | None = None  # in which it is open, once its site is dormant
    # The mailbox fills in the times, in seconds.
    sent: float = 0.0
    deadline: float = math.inf
    longest_reply: float = math.inf  # of the node's earlier ones, if they tell anything
    took: float | None = None  # once a reply has come that is no error


@dataclass(slots=True, eq=False, kw_only=True)
class EnrolRequest(Request):
    """A request to enrol, with what it asked for."""

    task: Task = "enrol"
    instruction: EnrolInstruction  # without its arrays


@dataclass(slots=True, eq=False, kw_only=True)
class TrainRequest(Request):
    """A request to train, with what it takes to decode the reply."""

    task: Task = "train"
    site: str
    broadcast: "Broadcast"
    is_answered: bool = False  # by a reply that has passed its checks


def busy_sites(pending: Iterable[Request]) -> set[str]:
    """The sites that are training or evaluating."""
    return {request.site for request in pending if request.site is not None}


class Broadcast:
    """The x and c of one round's instructions, as the sites will decode them."""

    def __init__(self, instruction: TrainInstruction) -> None:
        self.bits = instruction.bits
        self._names = list(instruction.model)
        self._x, self._c = instruction.model, instruction.decoded_control()
        self._spilled: list[Spilled] = []
        self.control_norm = norm(self._c.values())
        self.usual: Sizes = NO_SIZES  # the usual sizes of a reply, once its round has ended

    def arrays(self) -> tuple[Arrays, Arrays]:
        """x and c."""
        x, c = self._x, self._c
        for groups in map(Spilled.read, self._spilled):
            x, c = x | groups["x"], c | groups["c"]
        return {name: x[name] for name in self._names}, c

    def spill(self, model: Arrays, file: SpillFile) -> None:
        """Move to disk all but the arrays that today's model still has, such as frozen ones."""
        outdated = {name: x for name, x in self._x.items() if not is_same(x, model[name])}
        if outdated or self._c:
            self._spilled.append(Spilled({"x": outdated, "c": self._c}, file))
        self._x, self._c = {name: model[name] for name in self._x.keys() - outdated.keys()}, {}
