"""What was sent to whom, from the instruction until the reply."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from ..._core.algorithm import Arrays, norm
from ..._core.messages import TrainInstruction


class Broadcast:
    """What all the instructions of one round have in common, as the sites will decode it."""

    def __init__(self, instruction: TrainInstruction) -> None:
        self.round, self.bits = instruction.round, instruction.bits
        self.model: Arrays = instruction.model  # x
        self.global_control = instruction.decoded_control()  # c
        self.control_norm = norm(self.global_control.values())


@dataclass(frozen=True, slots=True)
class Sent:
    """One instruction that awaits its reply."""

    ticket: str
    site: str
    node: int
    broadcast: Broadcast


class InFlight:
    """The instructions that await replies. A reply finds its own by the ticket that it echoes."""

    def __init__(self) -> None:
        self._by_ticket: dict[str, Sent] = {}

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
        del self._by_ticket[sent.ticket]
