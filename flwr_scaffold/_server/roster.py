"""Which node speaks for which site in this run, and whom to ask."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import xxhash

_LONGEST_WAIT = 8  # rounds


@dataclass(slots=True)
class Seat:
    node: int
    in_step: bool  # as far as the server knows, the site holds the ledger's c_i
    needs_frozen: bool


class Roster:
    def __init__(self) -> None:
        self.seats: dict[str, Seat] = {}
        self.online: set[int] = set()
        self._waits: dict[int, tuple[float, float]] = {}  # node → (round of next try, next wait)

    def refresh(self, nodes: Iterable[int]) -> None:
        before, self.online = self.online, set(nodes)
        if before - self.online:  # a site may have come free for a node that was refused
            self._waits = {node: wait for node, wait in self._waits.items() if wait[0] == math.inf}
        for seat in self.seats.values():
            seat.in_step &= seat.node in self.online  # it may come back restarted

    def present(self) -> list[str]:
        return sorted(site for site, seat in self.seats.items() if seat.node in self.online)

    def strangers(self, number: int | None) -> set[int]:
        """The nodes to ask to enrol in this round, or with None all that ever may."""
        unseated = self.online - {seat.node for seat in self.seats.values()}
        latest = math.inf if number is None else number + 1
        return {node for node in unseated if self._waits.get(node, (0, 0))[0] < latest}

    def postpone(self, node: int, number: int) -> None:
        """Try a node less and less often: each try costs the whole federation an exchange."""
        wait = self._waits.get(node, (0, 1))[1]
        self._waits[node] = number + wait, min(2 * wait, _LONGEST_WAIT)

    def dismiss(self, node: int) -> None:
        self._waits[node] = math.inf, math.inf

    def sample(self, fraction: float, minimum: int, draw: str) -> list[str]:
        """A uniform cohort that depends on `draw` and on site ids, never on node ids."""
        sites = self.present()
        sites.sort(key=lambda site: xxhash.xxh3_64_intdigest(f"{draw}/{site}".encode()))
        return sorted(sites[: max(int(len(sites) * fraction + 1e-9), minimum, 1)])
