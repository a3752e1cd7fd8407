"""The state folder: who may use it, and the checkpoint in it."""

from pathlib import Path
from typing import Any

import filelock
import numpy as np
from pydantic import BaseModel

from .._core import storage
from .._core.algorithm import Arrays
from .._core.errors import ScaffoldError
from .._core.messages import Layout, is_positional
from .ledger import Ledger, Member

CHECKPOINT = "checkpoint.safetensors"
FROZEN = "frozen.safetensors"
CONTROLS = "controls"


class Progress(BaseModel):
    """What a run must remember besides its arrays and members."""

    round: int = 0  # rounds completed
    seed: int
    settings: dict[str, Any]  # those that a resume may not change
    layout: Layout | None = None  # known from the first enrolment on
    retired: list[str] = []


class _Facts(BaseModel):
    progress: Progress
    members: dict[str, Member]
    scale: float


def load(folder: Path, ledger: Ledger) -> tuple[Progress, Arrays]:
    """Fill the ledger from the folder's checkpoint, and return the progress and the model."""
    groups, text = storage.read(folder / CHECKPOINT)
    facts = _Facts.model_validate_json(text)
    ledger.members, ledger.scale, ledger.total = facts.members, facts.scale, groups["total"]
    layout, model = facts.progress.layout, groups["model"]
    assert layout
    if "frozen" in layout.roles.values():
        model |= storage.read(folder / FROZEN)[0]["model"]
    return facts.progress, {name: model[layout.ties.get(name, name)] for name in layout.roles}


class StateFolder:
    """A run's exclusive use of its `state_dir`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = filelock.FileLock(path / "lock", thread_local=False)
        self._left_as: tuple[int, ...] | None = None

    @property
    def held(self) -> bool:
        return self._lock.is_locked

    def hold(self) -> None:
        if self.held:
            return
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise self._refusal("is in use by a live run", "Stop that run") from None
        except OSError as error:
            raise self._refusal(f"is not a writable folder ({error})", "Make it one") from error
        if self._left_as not in (None, self._stamp()):
            self._lock.release()
            raise self._refusal("was changed by another run", "Run again to resume from there")

    def release(self) -> None:
        if self.held:
            self._left_as = self._stamp()
            self._lock.release()

    def resume(self, ledger: Ledger, fresh: Progress, initial: Arrays) -> tuple[Progress, Arrays]:
        """Carry on from the checkpoint, if it is this run's. Without one, start afresh."""
        storage.sweep(self.path)
        storage.sweep(self.path / CONTROLS)
        if not (self.path / CHECKPOINT).exists():
            return fresh, initial
        progress, model = load(self.path, ledger)
        progress.settings["bind_nodes"] |= fresh.settings["bind_nodes"]  # on later, but never off
        for name, value in fresh.settings.items():
            if progress.settings[name] != value:
                raise self._refusal(
                    f"is from a run with {name}={progress.settings[name]!r}, not {value!r}",
                    "Use that setting",
                )
        assert progress.layout
        if difference := _difference(model, initial, progress.layout):
            raise self._refusal(f"is from another model: {difference}", "Use that model")
        ledger.check()
        return progress, model

    def save(self, progress: Progress, model: Arrays, ledger: Ledger) -> None:
        """Commit. Until the last write's rename, the folder holds the previous checkpoint."""
        layout = progress.layout
        assert layout
        if "frozen" in layout.roles.values() and not (self.path / CHECKPOINT).exists():
            frozen = layout.select(model, "frozen")
            storage.write(self.path / FROZEN, {"model": frozen}, durable=True)
        groups = {"model": layout.select(model, "trained", "buffer"), "total": ledger.total}
        facts = _Facts(
            progress=progress, members=ledger.members, scale=ledger.scale
        ).model_dump_json()
        storage.write(self.path / CHECKPOINT, groups, facts, durable=True)

    def _stamp(self) -> tuple[int, ...]:
        path = self.path / CHECKPOINT
        return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else ()

    def _refusal(self, cause: str, remedy: str) -> ScaffoldError:
        return ScaffoldError(f"state_dir {self.path} {cause}. {remedy}, or name another folder.")


def _difference(stored: Arrays, given: Arrays, layout: Layout) -> str | None:
    if len(stored) != len(given):
        return f"it has {len(stored)} arrays, and this one has {len(given)}"
    named = not is_positional(list(given))
    for (name, old), (new_name, new) in zip(stored.items(), given.items(), strict=True):
        if (named and name != new_name) or (old.shape, old.dtype) != (new.shape, new.dtype):
            return (
                f"it has {name!r} as {old.dtype}{list(old.shape)} "
                f"where this one has {new_name!r} as {new.dtype}{list(new.shape)}"
            )
        if layout.roles[name] == "frozen" and not np.array_equal(old, new):
            return f"its frozen {name!r} has other values (if they are random, seed them)"
    return None
