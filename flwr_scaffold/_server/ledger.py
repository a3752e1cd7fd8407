"""The members, each one's accepted deltas summed to its c_i, and their mean c."""

import math
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from .._core import storage
from .._core.algorithm import Arrays, NDArray, blocks, control_dtype, squared_norm
from .._core.errors import ScaffoldError

_CONTROL_FILE = "[0-9a-f]" * 32 + ".safetensors"
_TOLERANCE = 1e-9  # the sum is kept in float64, so rounding stays far below this
_STALE_SCALE = 1e4  # how far `scale` may exceed every present term


@dataclass(frozen=True, kw_only=True, slots=True)
class Member:
    """What the ledger knows of a site that has enrolled."""

    weight: float
    version: str  # digest of its control, and the name of the file that holds it
    squared_norm: float
    last_heard: int  # the round of its last accepted reply
    missed: int = 0  # rounds since then in which it was offline, or was asked in vain
    node: int  # the node that speaks for it

    @property
    def term(self) -> float:
        """w_i‖c_i‖, the size of its part in the total."""
        return self.weight * math.sqrt(self.squared_norm)


class Ledger:
    """Keeps c = Σ w_i c_i / Σ w_i true (L5), with the c_i on disk and only their sum in memory.

    A control's file never changes. In a durable ledger it stays until `prune`, so that the last
    checkpoint is whole while a round is under way.
    """

    def __init__(self, folder: Path, *, durable: bool) -> None:
        self.members: dict[str, Member] = {}
        self.total: Arrays = {}  # Σ w_i c_i
        self.scale = 0.0  # the largest term whose rounding the total holds
        self._folder = folder
        self._durable = durable
        self._stored = {path.stem for path in folder.glob(_CONTROL_FILE)}

    @property
    def weight(self) -> float:
        return math.fsum(member.weight for member in self.members.values())

    def mean(self) -> Iterator[tuple[str, NDArray]]:
        """c, in float64."""
        weight = self.weight or 1.0
        return ((name, np.asarray(total / weight)) for name, total in self.total.items())

    def snapshot(self, parameters: Arrays) -> Arrays:
        """c as the sites get it, kept on disk until `prune` while the total moves on."""
        mean = {name: each.astype(control_dtype(parameters[name])) for name, each in self.mean()}
        name = uuid.uuid4().hex
        storage.write(self._path(name), {"control": mean})
        self._stored.add(name)
        return self.view(name)

    def norm_and_spread(self) -> tuple[float, float]:
        """‖c‖, and the root mean square of ‖c_i − c‖."""
        weight = self.weight or 1.0
        of_mean = squared_norm(self.total.values()) / weight**2
        of_each = math.fsum(each.weight * each.squared_norm for each in self.members.values())
        return math.sqrt(of_mean), math.sqrt(max(of_each / weight - of_mean, 0))

    def read(self, version: str) -> Arrays:
        return storage.read(self._path(version))[0]["control"]

    def view(self, version: str) -> Arrays:
        """Like `read`, but with neither a copy nor a check."""
        return storage.view(self._path(version))["control"]

    def store(self, version: str, control: Arrays) -> None:
        """Put a control on disk. It counts once a member is entered with its version."""
        if version not in self._stored:
            storage.write(self._path(version), {"control": control}, durable=self._durable)
            self._stored.add(version)

    def enter(self, site: str, member: Member, control: Arrays) -> None:
        """Add or replace a member whose control is stored."""
        if old := self.members.get(site):
            before = self.view(old.version)
            _add(self.total, member.weight, control, less=before)
            if member.weight != old.weight:
                _add(self.total, member.weight - old.weight, before)
        else:
            _add(self.total, member.weight, control)
        self.members[site] = member
        self.scale = max(self.scale, member.term)
        if old:
            self._drop_old_rounding()
            if not self._durable:  # no checkpoint needs it, and freed pages are quick to reuse
                self._delete_unused({old.version})

    def amend(self, site: str, **changes: Any) -> None:
        """Change facts about a member that c does not depend on."""
        self.members[site] = replace(self.members[site], **changes)

    def remove(self, site: str) -> None:
        member = self.members[site]
        _add(self.total, -member.weight, self.read(member.version))
        del self.members[site]
        self._drop_old_rounding()

    def prune(self) -> None:
        """Delete the controls that belong to no member."""
        self._delete_unused(self._stored)

    def check(self) -> float:
        """Sum the controls afresh. Return c's distance from their mean, relative to `scale`."""
        difference = {name: np.array(-total) for name, total in self.total.items()}
        self._add_members(difference)
        error = math.sqrt(squared_norm(difference.values())) / (self.scale or 1.0)
        if not error <= _TOLERANCE:
            raise ScaffoldError(
                f"The global control is not the mean of the controls in {self._folder}: the "
                f"relative error is {error:.1e}. Restore the state folder from a backup."
            )
        return error

    def _drop_old_rounding(self) -> None:
        """A huge control rounds the others out of the total. Once it has gone, sum them afresh."""
        if not any(_STALE_SCALE * each.term >= self.scale for each in self.members.values()):
            for total in self.total.values():
                total.fill(0)
            self._add_members(self.total)
            self.scale = max((each.term for each in self.members.values()), default=0.0)

    def _add_members(self, totals: Arrays) -> None:
        for _, member in sorted(self.members.items()):
            _add(totals, member.weight, self.read(member.version))

    def _delete_unused(self, versions: set[str]) -> None:
        for version in versions.difference(each.version for each in self.members.values()):
            with suppress(PermissionError):  # Windows keeps a mapped file, until the next prune
                self._path(version).unlink(missing_ok=True)
                self._stored.discard(version)

    def _path(self, version: str) -> Path:
        return self._folder / f"{version}.safetensors"


def _add(totals: Arrays, weight: float, control: Arrays, less: Arrays | None = None) -> None:
    """totals += weight · (control − less), in float64."""
    for name, array in control.items():
        if name not in totals:
            totals[name] = np.zeros(array.shape)
        subtracted = blocks(less[name]) if less else []
        for total, plus, minus in zip_longest(blocks(totals[name]), blocks(array), subtracted):
            term = plus.astype(np.float64)
            if minus is not None:
                term -= minus
            term *= weight
            total += term
