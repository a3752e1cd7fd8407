"""What a site's own handlers keep in ``Context.state``: a personal head, or a privacy accountant.

Flower empties that at each restart and each new run. A site with a folder stores a copy under the
id that our run keeps through its resumes, and leaves that copy's checksum in the context.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, MetricRecord

from ..._core import storage
from ..._core.algorithm import Arrays
from ..._core.errors import ScaffoldError, logger
from ..._core.messages import (
    MOST_WARNINGS,
    EnrolInstruction,
    Instruction,
    Reply,
    TrainInstruction,
    TrainReply,
)
from ..wire.compatibility import SECAGG_STATE
from .store import KEY, StateDir, site_folder, site_id

_MARK, _TRAINED = f"{KEY}.own", f"{KEY}.trained"
_KINDS: dict[str, Any] = {"arrays": ArrayRecord, "config": ConfigRecord, "metrics": MetricRecord}

SITS_OUT = (
    "The site was restarted, and its own state came back only after its code had begun. It sits "
    "this message out, and needs nothing."
)
_STARTED_AFRESH = (
    "Context.state was emptied in the middle of the run, so what the handlers keep there, such as "
    "a privacy accountant or a personal head, has started afresh. Give the site a state_dir that "
    "lasts."
)


class OwnState:
    """A site's own records, for the time of one message. Making it puts back any that were lost."""

    def __init__(
        self, context: Context, state_dir: StateDir, instruction: Instruction | None = None
    ) -> None:
        self._context, self._instruction = context, instruction
        self._is_blank = not any(key.startswith(KEY) and key != _MARK for key in context.state)
        series = _series(context, state_dir, instruction)
        folder = series and site_folder(context, state_dir, series)
        self._path = folder / "own.safetensors" if folder else None
        self._stored = self._path and self._path.exists() and storage.checksum_in(self._path)
        self.was_lost = bool(self._stored) and self._stored != self._mark()
        if self.was_lost:
            self.put_back()

    def put_back(self) -> None:
        """Replace the site's own records with the stored ones."""
        assert self._path
        groups, text = storage.read(self._path)
        for key in self._records():
            del self._context.state[key]
        self._context.state.update(_decode(text, groups.get("bytes", {})))
        self._leave_mark(str(self._stored))

    def save(self, reply: Reply | None = None) -> None:
        """Store the records, before the `reply` leaves, and tell it if they have been lost."""
        records, asked = self._records(), self._instruction
        if self._path and (records or self._stored):
            text, data = _encode(records)
            if (checksum := storage.digest(storage.flatten({"bytes": data}), text)) != self._stored:
                self._write(self._path, text, data)
            self._leave_mark(checksum)
        if isinstance(asked, EnrolInstruction) and asked.init:  # the server counts that as training
            self._note_training()
        if not isinstance(asked, TrainInstruction):
            return
        is_first_here = self._note_training() and self._is_blank
        if records:
            self._context.state[_TRAINED] = ConfigRecord()
        if records and is_first_here and asked.version and asked.round > 1:
            logger.warning("Site %r: %s", site_id(self._context), _STARTED_AFRESH)
            if isinstance(reply, TrainReply):
                reply.warnings = [_STARTED_AFRESH, *reply.warnings][:MOST_WARNINGS]

    def _write(self, path: Path, text: str, data: Arrays) -> None:
        try:
            storage.write(path, {"bytes": data}, text, durable=True)
        except ScaffoldError as error:
            if self._stored:  # an old copy would come back as if it were the last
                raise
            logger.warning("Site %r keeps no copy of its state: %s", site_id(self._context), error)

    def _note_training(self) -> bool:
        """Leave a trace of this run in the folder. Return whether there was none."""
        if not self._path:
            return True
        storage.sweep(self._path.parent)
        if is_new := not (trace := self._path.with_name("trained.safetensors")).exists():
            _note(trace, {})
        return is_new

    def _records(self) -> dict[str, Any]:
        state = self._context.state
        return {key: state[key] for key in state if not key.startswith((KEY, SECAGG_STATE))}

    def _mark(self) -> object:
        return self._context.state[_MARK]["checksum"] if _MARK in self._context.state else None

    def _leave_mark(self, checksum: str) -> None:
        self._context.state[_MARK] = ConfigRecord({"checksum": checksum})


def _series(context: Context, state_dir: StateDir, instruction: Instruction | None) -> str | None:
    """Our run's id. An evaluation does not name it, so it is noted under Flower's run."""
    if not (folder := site_folder(context, state_dir)):
        return None
    note = folder / "series.safetensors"
    noted: str | None = json.loads(storage.read(note)[1])["series"] if note.exists() else None
    if instruction and instruction.run_id != noted:
        _note(note, {"series": instruction.run_id})
    return instruction.run_id if instruction else noted


def _note(path: Path, facts: dict[str, str]) -> None:
    with suppress(ScaffoldError):  # a site that cannot write still trains, and says so there
        storage.write(path, {}, json.dumps(facts), durable=True)


def _encode(records: dict[str, Any]) -> tuple[str, Arrays]:
    """The records as JSON, and beside it the bytes that they hold."""
    data: Arrays = {}

    def plain(value: bytes | Array) -> dict[str, Any]:
        if isinstance(value, Array):
            return {"array": [value.dtype, value.shape, value.stype, value.data]}
        data[key := str(len(data))] = np.frombuffer(value, np.uint8)
        return {"bytes": key}

    found = [
        [key, kind, list(record.items())]
        for key, record in records.items()
        for kind, of_kind in _KINDS.items()
        if isinstance(record, of_kind)
    ]
    return json.dumps(found, default=plain), data


def _decode(text: str, data: Arrays) -> dict[str, Any]:
    def value(plain: dict[str, Any]) -> bytes | Array:
        if "bytes" in plain:
            return data[plain["bytes"]].tobytes()
        dtype, shape, stype, values = plain["array"]
        return Array(dtype, tuple(shape), stype, values)

    found = json.loads(text, object_hook=value)
    return {key: _KINDS[kind](dict(items)) for key, kind, items in found}
