"""What each instruction held, from when it is sent until its reply is decoded."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from ..._core.algorithm import Arrays, is_same, norm
from ..._core.messages import TrainInstruction
from ..stored.spill import Spilled, SpillFile
from .weigh import NO_SIZES, Sizes


class Broadcast:
    """What all the instructions of one round have in common, as the sites will decode it."""

    def __init__(self, instruction: TrainInstruction) -> None:
        self.round, self.bits = instruction.round, instruction.bits
        self._names = list(instruction.model)
        self._x, self._c = instruction.model, instruction.decoded_control()
        self._spilled: list[Spilled] = []
        self.control_norm = norm(self._c.values())
        self.usual: Sizes = NO_SIZES  # among the replies of its round, once that has ended

    def arrays(self) -> tuple[Arrays, Arrays]:
        """x and c."""
        x, c = self._x, self._c
        for groups in map(Spilled.read, self._spilled):
            x, c = x | groups["x"], c | groups["c"]
        return {name: x[name] for name in self._names}, c

    def spill(self, model: Arrays, disk: SpillFile) -> None:
        """Move to disk all that today's model does not hold anyway, as it does frozen arrays."""
        outdated = {name: x for name, x in self._x.items() if not is_same(x, model[name])}
        if outdated or self._c:
            self._spilled.append(Spilled({"x": outdated, "c": self._c}, disk))
        self._x, self._c = {name: model[name] for name in self._x.keys() - outdated.keys()}, {}


@dataclass(frozen=True, slots=True)
class Sent:
    """One instruction that awaits its reply."""

    ticket: str
    site: str
    node: int
    broadcast: Broadcast


class Tickets:
    """The instructions that await replies. A reply finds its own by the ticket that it echoes."""

    def __init__(self) -> None:
        self._by_ticket: dict[str, Sent] = {}
        self.disk = SpillFile()  # replies that wait use it too, as its pages are quick to reuse

    def __iter__(self) -> Iterator[Sent]:
        return iter(list(self._by_ticket.values()))

    def add(self, site: str, node: int, broadcast: Broadcast) -> Sent:
        sent = Sent(uuid.uuid4().hex, site, node, broadcast)
        self._by_ticket[sent.ticket] = sent
        return sent

    def find(self, ticket: str, node: int) -> Sent | None:
        sent = self._by_ticket.get(ticket)
        return sent if sent and sent.node == node else None

    def remove(self, sent: Sent) -> None:
        self._by_ticket.pop(sent.ticket, None)

    def carry_over(self, model: Arrays) -> None:
        """End a round. What it takes to decode the late replies waits on disk, not in memory."""
        for broadcast in {sent.broadcast for sent in self}:
            broadcast.spill(model, self.disk)
