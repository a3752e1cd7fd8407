"""The members, each one's accepted deltas summed to its c_i, and their mean c."""

import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from .. import _storage
from .._errors import ScaffoldError
from .._maths import Arrays, Tensor, squared_norm

_OWN_FILE = re.compile(r"[0-9a-f]{32}\.(safetensors|partial)")
_TOLERANCE = 1e-9  # the sum is kept in float64, so rounding stays far below this


class Member(BaseModel, frozen=True):
    """A site that has enrolled."""

    weight: float
    version: str  # digest of its control, and the name of the file that holds it
    squared_norm: float
    last_heard: int  # the round of its last accepted reply
    missed: int = 0  # rounds since then in which it was offline, or was asked in vain
    node: int  # the node that speaks for it


class Ledger:
    """Keeps c = Σ w_i c_i / Σ w_i true (L5), with the c_i on disk and only their sum in memory.

    A control's file never changes, and stays until `prune`. The last checkpoint therefore stays
    whole while a round is under way.
    """

    def __init__(self, folder: Path, *, durable: bool) -> None:
        self.members: dict[str, Member] = {}
        self.total: Arrays = {}  # Σ w_i c_i
        self.scale = 0.0  # the largest w_i‖c_i‖ ever summed, whose rounding the total still holds
        self._folder = folder
        self._durable = durable
        self._files = {path.name for path in folder.glob("*") if _OWN_FILE.fullmatch(path.name)}

    @property
    def weight(self) -> float:
        return math.fsum(member.weight for member in self.members.values())

    def mean(self) -> Iterator[tuple[str, Tensor]]:
        """c, in float64."""
        weight = self.weight or 1.0
        return ((name, np.asarray(total / weight)) for name, total in self.total.items())

    def norm_and_spread(self) -> tuple[float, float]:
        """‖c‖, and the root mean square of ‖c_i − c‖."""
        weight = self.weight or 1.0
        of_mean = squared_norm(self.total.values()) / weight**2
        of_each = math.fsum(each.weight * each.squared_norm for each in self.members.values())
        return math.sqrt(of_mean), math.sqrt(max(of_each / weight - of_mean, 0))

    def read(self, version: str) -> Arrays:
        return _storage.read(self._path(version))[0]["control"]

    def stream(self, version: str) -> Iterator[tuple[str, Tensor]]:
        return _storage.stream(self._path(version))

    def store(self, version: str, control: Arrays) -> None:
        """Put a control on disk. It counts once a member is entered with its version."""
        path = self._path(version)
        if path.name not in self._files:
            _storage.write(path, {"control": control}, durable=self._durable)
            self._files.add(path.name)

    def enter(self, site: str, member: Member, control: Arrays) -> None:
        """Add or replace a member whose control is stored."""
        if old := self.members.get(site):
            for name, array in self.stream(old.version):
                _accumulate(self.total[name], member.weight, control[name], less=array)
                if member.weight != old.weight:
                    _accumulate(self.total[name], member.weight - old.weight, array)
        else:
            _add(self.total, member.weight, control.items())
        self.members[site] = member
        self.scale = max(self.scale, member.weight * math.sqrt(member.squared_norm))

    def amend(self, site: str, **changes: int) -> None:
        """Change facts about a member that c does not depend on."""
        self.members[site] = self.members[site].model_copy(update=changes)

    def remove(self, site: str) -> None:
        member = self.members[site]
        _add(self.total, -member.weight, self.read(member.version).items())
        del self.members[site]
        if not self.members:
            for total in self.total.values():
                total.fill(0)

    def prune(self) -> None:
        """Delete the controls that belong to no member."""
        used = {f"{member.version}.safetensors" for member in self.members.values()}
        for name in self._files - used:
            (self._folder / name).unlink(missing_ok=True)
        self._files &= used

    def check(self) -> float:
        """Sum the controls afresh. Return c's distance from their mean, relative to `scale`."""
        difference = {name: np.array(-total) for name, total in self.total.items()}
        for member in self.members.values():
            _add(difference, member.weight, self.read(member.version).items())
        error = math.sqrt(squared_norm(difference.values())) / (self.scale or 1.0)
        if not error <= _TOLERANCE:
            raise ScaffoldError(
                f"The global control is not the mean of the controls in {self._folder}: the "
                f"relative error is {error:.1e}. Restore the state folder from a backup."
            )
        return error

    def _path(self, version: str) -> Path:
        return self._folder / f"{version}.safetensors"


def _add(total: Arrays, weight: float, control: Iterable[tuple[str, Tensor]]) -> None:
    for name, array in control:
        if name not in total:
            total[name] = np.zeros(array.shape)
        _accumulate(total[name], weight, array)


def _accumulate(total: Tensor, weight: float, array: Tensor, less: Tensor | None = None) -> None:
    """total += weight · (array − less) in float64, in blocks that stay in the cache."""
    total, array, block = total.reshape(-1), array.reshape(-1), 1 << 15
    less = None if less is None else less.reshape(-1)
    for start in range(0, total.size, block):
        part = slice(start, start + block)
        term = array[part].astype(np.float64)
        if less is not None:
            term -= less[part]
        term *= weight
        total[part] += term
