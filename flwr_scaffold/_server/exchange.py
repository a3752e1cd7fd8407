"""The server's view of the network, and the count of what came back over it."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from .._core.messages import Instruction, Reply
from .._flower.compatibility import cause_of

logger = logging.getLogger("flwr.scaffold")


@dataclass(frozen=True)
class Failure:
    """In place of a reply: an error from the node or the network, or an unreadable answer."""

    reason: str
    answered: bool = False

    @classmethod
    def from_error(cls, text: str) -> "Failure":
        return cls(cause_of(text))


Requests = Iterable[tuple[int, Instruction]]
Answers = Iterable[tuple[int | None, Reply | Failure]]  # by node, where Flower tells which


class Link(Protocol):
    """What each Flower API provides."""

    def nodes(self) -> Iterable[int]:
        """The connected nodes."""

    def exchange(self, requests: Requests) -> Answers:
        """Send all the instructions, then yield the answers in the order of the requests."""


@dataclass
class Tally:
    """What became of one round's instructions."""

    accepted: list[str] = field(default_factory=list)
    repaired: list[str] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)
    rejected: int = 0
    overflowed: bool = False  # some were rejected for NaN
    _reasons: Counter[str] = field(default_factory=Counter)

    def reject(self, who: str, reason: object) -> None:
        self.rejected += 1
        self._warn(f"Rejected the reply of {who}", str(reason))

    def replies(self, answers: Answers, sites: dict[int, str]) -> Iterator[tuple[int, Reply]]:
        """The readable answers. The others are logged and counted."""
        for node, answer in answers:
            who = "a node" if node is None else f"node {node}"
            who = f"site {sites[node]!r}" if node is not None and node in sites else who
            if isinstance(answer, Reply):
                assert node is not None
                yield node, answer
            elif answer.answered:
                self.reject(who, answer.reason)
            else:
                self._warn(f"Error from {who}", answer.reason)
            del answer  # or it would stay in memory while the next one arrives

    def explain(self) -> str:
        """The commonest reasons for having no usable reply."""
        reasons = [f"\n- {reason}" for reason, _ in self._reasons.most_common(3)]
        return "".join(reasons) or "\n- No reply came in time. Check the nodes' logs."

    def _warn(self, event: str, reason: str) -> None:
        logger.warning("%s: %s", event, reason)
        known = next((each for each in self._reasons if each.endswith(reason)), None)
        self._reasons[known or f"{event}: {reason}"] += 1
