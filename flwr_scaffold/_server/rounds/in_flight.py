"""What was sent to whom, from the instruction until the reply. It outlives a round."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from ..._core import storage
from ..._core.algorithm import Arrays, norm
from ..._core.messages import TrainInstruction
from ..stored.scratch import Scratch


class Broadcast:
    """What all the instructions of one round have in common, as the sites will decode it."""

    def __init__(self, instruction: TrainInstruction) -> None:
        self.round, self.bits, self.key = instruction.round, instruction.bits, uuid.uuid4().hex
        control = instruction.decoded_control()
        self.control_norm = norm(control.values())
        self._kept: dict[str, Arrays] | Scratch = {"x": instruction.model, "c": control}

    def arrays(self) -> tuple[Arrays, Arrays]:
        """x and c."""
        kept = self._kept
        groups = storage.unflatten(kept.view(self.key)) if isinstance(kept, Scratch) else kept
        return groups["x"], groups.get("c", {})

    def move_to(self, disk: Scratch) -> None:
        if not isinstance(self._kept, Scratch):
            disk.put(self.key, storage.flatten(self._kept))
            self._kept = disk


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
        self._disk = Scratch()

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

    def carry_over(self) -> None:
        """End a round. What it takes to decode the late replies waits on disk, not in memory."""
        wanted = {sent.broadcast.key: sent.broadcast for sent in self}
        for key in self._disk.keys() - wanted.keys():
            self._disk.drop(key)
        for broadcast in wanted.values():
            broadcast.move_to(self._disk)
