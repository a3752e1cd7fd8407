"""The members, each one's accepted deltas summed to its c_i, and their mean c."""

import math
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from .. import _storage
from .._errors import ScaffoldError
from .._maths import Arrays, Tensor, blocks, control_dtype, squared_norm

_OWN_FILE = re.compile(r"[0-9a-f]{32}\.(safetensors|partial)")
_TOLERANCE = 1e-9  # the sum is kept in float64, so rounding stays far below this


@dataclass(frozen=True, kw_only=True, slots=True)
class Member:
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

    def snapshot(self, parameters: Arrays) -> Arrays:
        """c as the sites get it, kept on disk until `prune` while the total moves on."""
        mean = {name: each.astype(control_dtype(parameters[name])) for name, each in self.mean()}
        path = self._path(uuid.uuid4().hex)
        _storage.write(path, {"control": mean})
        self._files.add(path.name)
        return _storage.view(path)["control"]

    def norm_and_spread(self) -> tuple[float, float]:
        """‖c‖, and the root mean square of ‖c_i − c‖."""
        weight = self.weight or 1.0
        of_mean = squared_norm(self.total.values()) / weight**2
        of_each = math.fsum(each.weight * each.squared_norm for each in self.members.values())
        return math.sqrt(of_mean), math.sqrt(max(of_each / weight - of_mean, 0))

    def read(self, version: str) -> Arrays:
        return _storage.read(self._path(version))[0]["control"]

    def view(self, version: str) -> Arrays:
        """Like `read`, but with neither a copy nor a check."""
        return _storage.view(self._path(version))["control"]

    def store(self, version: str, control: Arrays) -> None:
        """Put a control on disk. It counts once a member is entered with its version."""
        path = self._path(version)
        if path.name not in self._files:
            _storage.write(path, {"control": control}, durable=self._durable)
            self._files.add(path.name)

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
        self.scale = max(self.scale, member.weight * math.sqrt(member.squared_norm))
        if old and not self._durable:  # no checkpoint needs it, and freed pages are quick to reuse
            self._delete_unused({self._path(old.version).name})

    def amend(self, site: str, **changes: Any) -> None:
        """Change facts about a member that c does not depend on."""
        self.members[site] = replace(self.members[site], **changes)

    def remove(self, site: str) -> None:
        member = self.members[site]
        _add(self.total, -member.weight, self.read(member.version))
        del self.members[site]
        if not self.members:
            for total in self.total.values():
                total.fill(0)

    def prune(self) -> None:
        """Delete the controls that belong to no member."""
        self._delete_unused(self._files)

    def check(self) -> float:
        """Sum the controls afresh. Return c's distance from their mean, relative to `scale`."""
        difference = {name: np.array(-total) for name, total in self.total.items()}
        for member in self.members.values():
            _add(difference, member.weight, self.read(member.version))
        error = math.sqrt(squared_norm(difference.values())) / (self.scale or 1.0)
        if not error <= _TOLERANCE:
            raise ScaffoldError(
                f"The global control is not the mean of the controls in {self._folder}: the "
                f"relative error is {error:.1e}. Restore the state folder from a backup."
            )
        return error

    def _delete_unused(self, files: set[str]) -> None:
        for name in files - {f"{member.version}.safetensors" for member in self.members.values()}:
            with suppress(PermissionError):  # Windows keeps a mapped file, until the next prune
                (self._folder / name).unlink(missing_ok=True)
                self._files.discard(name)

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
