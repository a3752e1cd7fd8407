"""Every site's control on disk, and their weighted sum in memory."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from ..._core import storage
from ..._core.algorithm import Arrays, in_blocks, norm, squared_norm
from ..._core.errors import ScaffoldError
from .controls import ControlFolder, SpilledControls

_TOLERANCE = 1e-9  # the sum is kept in float64, so rounding stays far below this
_STALE_SCALE = 1e4  # the total is summed afresh once `scale` is this many times every present term


class Sizes(NamedTuple):
    """The three norms by which a reply is compared with others."""

    move: float  # ‖y − x‖
    control: float  # ‖c_i‖
    buffers: float  # of the change in the buffers


@dataclass(frozen=True, kw_only=True, slots=True)
class Entry:
    """A site's line in the ledger: its weight, and which control it has."""

    weight: float
    version: str  # the control's digest, and its name on disk
    squared_norm: float
    node: int = 0  # that the control came from, or that has shown that it held it
    counted: bool = True  # in the total
    trust: float = 1.0  # two factors on its weight there, which `rounds.weigh` explains
    balance: float = 1.0
    # Of its last reply: K, its examples, ‖y − x‖, and the norm of the change in its buffers.
    steps: int = 0
    examples: float = 0.0
    move: float = 0.0
    buffers: float = 0.0
    first_sizes: Sizes | None = None  # of its first reply
    # For each array that the site has left untrained: in how many of its rounds others trained it.
    ages: dict[str, int] = field(default_factory=dict)

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.move, math.sqrt(self.squared_norm), self.buffers)

    @property
    def share(self) -> float:
        """Its weight in c."""
        return self.weight * self.trust * self.balance

    @property
    def term(self) -> float:
        """w_i‖c_i‖, the size of its part in the total."""
        return self.share * math.sqrt(self.squared_norm)


class LedgerMetadata(BaseModel):
    """What a checkpoint holds of the ledger, besides its total."""

    entries: dict[str, Entry] = {}
    scale: float = 0.0  # the largest term whose rounding is in the total
    last_trained: dict[str, int] = {}  # for each array, the last round in which a site trained it


class Ledger:
    """Each site's control, and their `total` Σ w_i c_i over the entries that count."""

    def __init__(self, folder: Path | None, total: Arrays, metadata: LedgerMetadata) -> None:
        self.total, self.entries = total, metadata.entries
        self.last_trained, self._scale = metadata.last_trained, metadata.scale
        self._folder = folder
        self._disk = ControlFolder(folder) if folder else SpilledControls()
        self._users = Counter(entry.version for entry in self.entries.values())

    @property
    def weight(self) -> float:
        return math.fsum(entry.share for entry in self.counted().values())

    @property
    def squared_norms(self) -> float:
        return math.fsum(entry.share * entry.squared_norm for entry in self.counted().values())

    def metadata(self) -> dict[str, Any]:
        return LedgerMetadata(
            entries=self.entries,
            scale=self._scale,
            last_trained=self.last_trained,
        ).model_dump()

    def counted(self) -> dict[str, Entry]:
        return {site: entry for site, entry in self.entries.items() if entry.counted}

    def ages_of(self, site: str) -> dict[str, int]:
        return self.entries[site].ages if site in self.entries else {}

    def trained_since(self, server_round: int) -> set[str]:
        """The arrays that some site has trained in that round or later."""
        return {name for name, last in self.last_trained.items() if last >= server_round}

    def put(self, version: str, control: Arrays) -> None:
        """Put a control on disk. It counts once it is entered."""
        self._disk.put(version, control)

    def flush(self) -> None:
        """Wait until all that was `put` would survive a crash."""
        self._disk.flush()

    def view(self, version: str) -> Arrays:
        """A control straight from disk, without the check that `read` makes."""
        return self._disk.view(version)

    def read(self, version: str) -> Arrays:
        """A control, checked against its version."""
        control = self.view(version)
        if storage.digest(control) != version:
            raise ScaffoldError(
                f"The control {version} in {self._folder or 'the temporary folder'} is damaged. "
                "Run again: a run resumes without it."
            )
        return control

    def enter(self, site: str, entry: Entry, control: Arrays) -> None:
        """Add or replace a site's entry. The control that it replaces must have been checked."""
        old = self.entries.get(site)
        before = self.view(old.version) if old and old.counted else {}
        if old and old.share == entry.share and before.keys() == control.keys():  # in one pass
            _add(self.total, entry.share, control, less=before)
        else:
            _add(self.total, -old.share if old else 0.0, before)
            _add(self.total, entry.share, control)
        self.entries[site] = entry
        self._users[entry.version] += 1
        self._scale = max(self._scale, entry.term)
        if old:
            self._release(old.version)

    def enter_first(self, site: str, node: int, weight: float, version: str) -> None:
        """Add a new site's entry, for a control that is on disk."""
        control = self.read(version)
        size = squared_norm(array for _, array in sorted(control.items()))
        self.enter(
            site, Entry(weight=weight, version=version, squared_norm=size, node=node), control
        )

    def hand_over(self, site: str, node: int) -> None:
        """Let another node be sent a site's control."""
        self.entries[site] = replace(self.entries[site], node=node)

    def reweigh(self, site: str, *, trust: float, balance: float) -> None:
        """Change the factors on the weight of an entry that counts."""
        old = self.entries[site]
        new = self.entries[site] = replace(old, trust=trust, balance=balance)
        if new.share != old.share:
            _add(self.total, new.share - old.share, self.read(new.version))
            self._scale = max(self._scale, new.term)

    def suspend(self, site: str) -> None:
        """Leave a site out of the total, until its next entry."""
        if (entry := self.entries.get(site)) and entry.counted:
            _add(self.total, -entry.share, self.read(entry.version))
            self.entries[site] = replace(entry, counted=False)
            self.resum_if_imprecise()

    def remove(self, site: str) -> None:
        self.suspend(site)
        if entry := self.entries.pop(site, None):
            self._release(entry.version)

    def resum_if_imprecise(self) -> None:
        """Sum the controls afresh if a huge one, now gone, had rounded the others out."""
        if not any(_STALE_SCALE * entry.term >= self._scale for entry in self.counted().values()):
            self._resum()

    def drop_damaged(self) -> list[str]:
        """Forget the controls that cannot be read back. Return their sites."""
        damaged = [site for site in sorted(self.entries) if not self._is_intact(site)]
        for site in damaged:
            self._release(self.entries.pop(site).version)
        if damaged:
            self._resum()
        return damaged

    def prune(self) -> None:
        """Delete the controls that only the last checkpoint needed."""
        for version in self._disk.versions() - self._users.keys():
            self._disk.delete(version)

    def check(self) -> float:
        """Sum the controls afresh. Return the total's distance from that, relative to its scale."""
        difference = {name: np.array(-total) for name, total in self.total.items()}
        self._add_all(difference)
        # The total may be as large as all its terms together, and its rounding grows with it.
        error = norm(difference.values()) / (self._scale * len(self.entries) or 1.0)
        if not error <= _TOLERANCE:
            raise ScaffoldError(
                f"The global control is not the mean of the controls in {self._folder}: the "
                f"relative error is {error:.1e}. Restore the state folder from a backup."
            )
        return error

    def _is_intact(self, site: str) -> bool:
        try:
            self.read(self.entries[site].version)
        except ScaffoldError:
            return False
        return True

    def _resum(self) -> None:
        for total in self.total.values():
            total.fill(0)
        self._add_all(self.total)
        self._scale = max((entry.term for entry in self.counted().values()), default=0.0)

    def _add_all(self, totals: Arrays) -> None:
        for _, entry in sorted(self.entries.items()):
            if entry.counted:
                _add(totals, entry.share, self.read(entry.version))

    def _release(self, version: str) -> None:
        self._users[version] -= 1
        if not self._users[version]:
            del self._users[version]
            self._disk.release(version)


def _add(totals: Arrays, weight: float, control: Arrays, less: Arrays | None = None) -> None:
    """totals += weight · (control − less), in float64."""
    for name, array in control.items():
        if name not in totals:
            totals[name] = np.zeros(array.shape)
        subtracted = [less[name]] if less and name in less else []
        for total, plus, *minus in in_blocks(totals[name], array, *subtracted):
            term = plus.astype(np.float64)
            if minus:
                term -= minus[0]
            term *= weight
            total += term
