"""The server's view of the network: instructions go out, and answers come back."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeVar

from ..._core.algorithm import NDArray
from ..._core.contribution import OUT_OF_RANGE
from ..._core.messages import Instruction, Reply, SecureReply
from ..stored.spill import Spilled, SpillFile
from .requests import Request

R = TypeVar("R", bound=Reply)


@dataclass(frozen=True)
class Failure:
    """What comes in place of a reply."""

    reason: str
    # An "error" is the site's own. A "lost" reply is the SuperLink's doing, or of unknown cause.
    kind: Literal["lost", "error", "malformed"] = "lost"


@dataclass
class Traffic:
    """The bytes that went down and came up in one round."""

    sent: int = 0
    received: int = 0


class Wait(Protocol):
    """The rule by which an exchange ends."""

    def start(self, pending: list[Request]) -> None:
        """Its messages are out. `pending` includes the requests of earlier exchanges."""

    def finished(self, request: Request) -> None:
        """A request has been answered, or given up."""

    def ends_at(self, now: float) -> float:
        """`now` to stop waiting. Otherwise when to ask again, unless an answer comes first."""


Instructions = Iterable[tuple[Request, Instruction]]
Answers = Iterable[tuple[int | None, R | Failure]]  # by node, where Flower tells which


class Link(Protocol):
    """One round's traffic, as each Flower API provides it."""

    traffic: Traffic

    @property
    def is_simulation(self) -> bool:
        """Whether all nodes are the user's own."""

    def nodes(self) -> Iterable[int]:
        """The connected nodes."""

    def now(self) -> float:
        """The time, in seconds."""

    def pending(self) -> list[Request]:
        """The requests that await their answers. This is the one record of who is busy."""

    def cancel(self, request: Request) -> None:
        """Give up on a pending request."""

    def exchange(
        self, instructions: Instructions, kind: type[R], wait: Wait | None = None
    ) -> Answers[R]:
        """Send all the instructions, then yield the answers as they come, late ones too."""


@dataclass
class SecureSum:
    """The outcome of one secure sum: its total or why there is none, and who dropped out."""

    total: NDArray | None = None
    why_not: str = "Too many sites dropped out for the rest to stay hidden."
    replies: dict[int, SecureReply] = field(default_factory=dict)  # for each node in the total
    drop_outs: dict[int, Failure] = field(default_factory=dict)  # by node

    @property
    def is_out_of_range(self) -> bool:
        """Whether some site's values were too large for the sum."""
        return any(failure.reason == OUT_OF_RANGE for failure in self.drop_outs.values())


class SecureLink(Link, Protocol):
    """A link that can also take a secure sum."""

    def secure_sum(
        self, instructions: Instructions, *, threshold: int, may_unmask: Callable[[set[int]], bool]
    ) -> SecureSum:
        """Add up the sites' vectors, unless too few remain or `may_unmask` declines them."""


def in_order(answers: Answers[R], nodes: Iterable[int], file: SpillFile) -> Answers[R]:
    """The answers in the order of `nodes`, so that their order of arrival cannot change a sum.

    A reply is not safe in the SuperLink, and memory must not grow with the cohort. So one that
    comes early waits on disk.
    """
    if isinstance(answers, Sequence):  # they are all here, so none need wait on disk
        places: dict[int | None, int] = {node: place for place, node in enumerate(nodes)}
        yield from sorted(answers, key=lambda answer: places.get(answer[0], -1))
        return
    queue = deque(nodes)
    expected = set(queue)
    early: dict[int, tuple[R | Failure, Spilled | None]] = {}

    def release(node: int) -> Iterator[tuple[int, R | Failure]]:
        answer, spilled = early.pop(node)
        if spilled and not isinstance(answer, Failure):
            answer = answer.model_copy(update=spilled.read())
        yield node, answer

    for node, answer in answers:
        if node is None or node not in expected:
            yield node, answer
        elif node == queue[0]:
            queue.popleft()
            yield node, answer
        elif isinstance(answer, Failure):
            early[node] = answer, None
        else:
            early[node] = answer.without_arrays(), Spilled(answer.groups(), file)
        del answer  # or it would stay in memory while the next one arrives
        expected -= {node}
        while queue and queue[0] in early:
            yield from release(queue.popleft())
    for node in queue:
        if node in early:
            yield from release(node)
