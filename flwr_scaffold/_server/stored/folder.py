"""A run's `state_dir`: who may use it, and when a run may carry on from it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from ..._core import storage
from ..._core.algorithm import Arrays
from ..._core.errors import ScaffoldError, logger
from ..._core.layout import is_positional, may_become
from .. import choices
from ..reported import history
from ..settings import Settings
from ..state import C, State
from . import checkpoint

_FIXED = "weighting", "controls", "secure_aggregation"  # they give the stored state its meaning
_STEP = "server_optimizer", "server_learning_rate", "server_momentum", "average"


class StateFolder:
    """The folder of one run's checkpoint and history, with the lock that keeps others out."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self._lock = filelock.FileLock(self.path / checkpoint.LOCK, thread_local=False)
        self._left_as: tuple[int, ...] | None = None  # the checkpoint's stamp at our last unlock

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A block in which this run holds the folder. Blocks may nest."""
        first = not self._lock.is_locked
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            held = self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise self._refusal("is in use by a live run", "Stop that run") from None
        except OSError as error:
            raise self._refusal(f"is not a writable folder ({error})", "Make it one") from error
        with held:
            if first and self._left_as not in (None, self._stamp()):
                raise self._refusal("was changed by another run", "Run again to resume from there")
            try:
                yield
            finally:
                self._left_as = self._stamp()

    def resume(self, fresh: State[C], sampling: dict[str, Any]) -> State[C]:
        """Carry on from the checkpoint, if it is this run's. Without one, start afresh."""
        state = fresh
        if (self.path / checkpoint.CHECKPOINT).exists():
            state, old_sampling = checkpoint.load(self.path)
            if difference := _difference(state, fresh.model.x):
                raise self._refusal(f"is from another model: {difference}", "Use that model")
            settings = self._reconcile(state.settings, fresh.settings)
            logger.info("Resuming after round %d from %s", state.round, self.path)
            old = _in_use(state) | old_sampling
            state.settings = settings
            state.has_old_step &= settings.server_optimizer != "spectral"
            state.is_edited &= settings.asks_for_no_smoothing
            _log_changes(old, _in_use(state) | sampling)
            state.seed = state.seed if settings.seed is None else settings.seed
        history.rewind(self.path, state.round)
        state.is_resumed = state is not fresh or (self.path / checkpoint.RUN_ID).exists()
        if state is fresh or not state.run_id:  # before format 4, only a secure run had one
            state.run_id = self._lasting_run_id(fresh.run_id)
        storage.sweep(self.path)
        storage.sweep(self.path / checkpoint.CONTROLS)
        return state

    def _lasting_run_id(self, new: str) -> str:
        """Sites keep their own state under the run id, so it is on disk before any hears it."""
        if not (path := self.path / checkpoint.RUN_ID).exists():
            storage.write(path, {}, json.dumps(new), durable=True)
        return str(json.loads(storage.read(path)[1]))

    def _reconcile(self, old: Settings, new: Settings) -> Settings:
        """The settings to go on with. The stored guard and step stay unless others are given."""
        for name in (*_FIXED, "bind_nodes") if old.bind_nodes else _FIXED:
            if (was := getattr(old, name)) != (now := getattr(new, name)):
                cause = f"is from a run with {name}={was!r}, not {now!r}"
                raise self._refusal(cause, "Use that setting")
        kept: dict[str, Any] = {"guard": old.guard} if new.guard == "auto" else {}
        leaves_adam = old.server_optimizer == "adam" and new.server_momentum
        if not (new.names_a_step or leaves_adam):
            kept |= {name: getattr(old, name) for name in _STEP if getattr(new, name) is None}
        return new.model_copy(update=kept)

    def _stamp(self) -> tuple[int, ...]:
        path = self.path / checkpoint.CHECKPOINT
        return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else ()

    def _refusal(self, cause: str, remedy: str) -> ScaffoldError:
        return ScaffoldError(f"state_dir {self.path} {cause}. {remedy}, or name another folder.")


def _in_use(state: State[Any]) -> dict[str, Any]:
    """The settings, with the server's choices in the place of None."""
    step = zip(_STEP, astuple(choices.rule_of(state)), strict=True)
    return state.settings.model_dump(exclude={"state_dir"}) | dict(step)


def _log_changes(old: dict[str, Any], new: dict[str, Any]) -> None:
    for name, value in new.items():
        if old[name] != value:
            logger.info("The run goes on with %s=%r. It had %r.", name, value, old[name])


def _difference(state: State[Any], given: Arrays) -> str | None:
    stored = state.model.x
    if len(stored) != len(given):
        return f"it has {len(stored)} arrays, and this one has {len(given)}"
    named = not is_positional(given) and not is_positional(stored)
    for (name, old), (new_name, new) in zip(stored.items(), given.items(), strict=True):
        sized = state.layout.roles[name] == "buffer" and may_become(new.shape, old.shape)
        alike = old.dtype == new.dtype and (old.shape == new.shape or sized)
        if (named and name != new_name) or not alike:
            return (
                f"it has {name!r} as {old.dtype}{list(old.shape)} "
                f"where this one has {new_name!r} as {new.dtype}{list(new.shape)}"
            )
        if state.layout.roles[name] == "frozen" and not np.array_equal(old, new):
            return f"its frozen {name!r} has other values (if they are random, seed them)"
    return None
