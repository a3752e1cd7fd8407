"""What a site's own handlers keep in ``Context.state``: a personal head, or a privacy accountant.

Flower empties that at each restart and each new run. So a site with a folder stores a copy under
our run id, which stays the same through resumes. A counter goes up with every change. Of the
context and the copy, the one with the higher counter wins, and each reply reports the counter.
"""

import json
from typing import Any

from flwr.app import ConfigRecord, Context
from pydantic import BaseModel

from ..._core import storage
from ..._core.algorithm import Arrays
from ..._core.errors import ScaffoldError, logger
from ..._core.messages import Instruction, OwnStateReport, TrainInstruction
from ..wire import packets
from ..wire.compatibility import SECAGG_STATE
from . import records
from .store import KEY, LARGEST_CONTEXT, StateDir, remembered_run_id, site_folder, site_id

_STAMP_KEY = f"{KEY}.stamp"


class _Stamp(BaseModel):
    """Which version of its own state a site has, in its context or in its copy."""

    run_id: str = ""
    counter: int = 0
    round: int = 0  # the last round of training that it has seen
    first_round: int = 0
    checksum: str = ""  # of the records, to tell when they change


class OwnState:
    """A site's own records, for the time of one message. Making it puts back any that were lost."""

    def __init__(
        self, context: Context, state_dir: StateDir, instruction: Instruction | None = None
    ) -> None:
        self._context = context
        self._training_round = instruction.round if isinstance(instruction, TrainInstruction) else 0
        stamp = _Stamp.model_validate(dict(context.state.get(_STAMP_KEY, {})))
        named = instruction.run_id if instruction else ""
        self._run_id = remembered_run_id(site_folder(context, state_dir), named) or stamp.run_id
        folder = self._run_id and site_folder(context, state_dir, self._run_id)
        self._path = folder / "own.safetensors" if folder else None
        # Flower may hand on the context of another run, whose counter means nothing here.
        self._found = stamp if stamp.run_id == self._run_id else _Stamp()
        self.was_lost = self._stored_stamp().counter > self._found.counter
        if self.was_lost:
            self.put_back()

    def put_back(self) -> None:
        """Replace the site's own records with the stored ones."""
        assert self._path
        groups, metadata = storage.read(self._path)
        self._found, text = _parse(metadata)
        data = groups.get("bytes", {})
        self._found.run_id, self._found.checksum = self._run_id, storage.digest(data, text)
        for key in self._own_records():
            del self._context.state[key]
        self._context.state.update(records.decode(text, data))
        self._context.state[_STAMP_KEY] = ConfigRecord(self._found.model_dump())

    def sit_out(self) -> str:
        """Skip this message, as the site's code has read the context too early. Return why."""
        self.put_back()
        self.save()
        if too_large := self._too_large():
            return f"{too_large} Use ScaffoldMod, which puts it back before your code runs."
        return (
            "The site was restarted, and its own state came back only after its code had begun. "
            "It sits this message out, and needs nothing."
        )

    def save(self) -> OwnStateReport | None:
        """Store the records, before the reply leaves. Return what the server is to hear of them."""
        own, found = self._own_records(), self._found
        if not (own or found.counter):
            return None
        text, data = records.encode(own)
        checksum = storage.digest(data, text)
        stamp = _Stamp(
            run_id=self._run_id,
            counter=found.counter + (checksum != found.checksum),
            round=self._training_round or found.round,
            first_round=found.first_round or self._training_round,
            checksum=checksum,
        )
        self._context.state[_STAMP_KEY] = ConfigRecord(stamp.model_dump())
        problem = self._store(stamp, text, data)
        return OwnStateReport(
            before=found.counter,
            after=stamp.counter,
            round=found.round,
            first_round=stamp.first_round,
            has_copy=bool(self._path) and not problem,
            problem=problem,
        )

    def _store(self, stamp: _Stamp, text: str, data: Arrays) -> str | None:
        """Bring the copy up to date. Return why the state may not last, if it may not."""
        if not self._path:
            too_large = self._too_large()
            return too_large and f"{too_large} Give the site a state_dir."
        # In a simulation, a handler that outlasts its timeout may end after a later one.
        stored = self._stored_stamp()
        is_overtaken = stored.counter > self._found.counter and stored.round > stamp.round
        if is_overtaken or stored.counter == stamp.counter == self._found.counter:
            return None
        metadata = json.dumps({"stamp": stamp.model_dump(), "records": text})
        try:
            storage.sweep(self._path.parent)
            storage.write(self._path, {"bytes": data}, metadata, durable=True)
        except ScaffoldError as error:
            if stored.counter:  # the old copy would come back as if it were the last
                raise
            logger.warning("Site %r: %s", site_id(self._context), error)
            return "It keeps no copy of its state, which a restart would lose. Check its state_dir."
        return None

    def _too_large(self) -> str | None:
        if (size := packets.size(self._context.state)) <= LARGEST_CONTEXT:
            return None
        return (
            f"Its Context.state has {size / 1e6:.0f} MB, and Flower may drop one above "
            f"{LARGEST_CONTEXT / 1e6:.0f} MB after every message."
        )

    def _stored_stamp(self) -> _Stamp:
        if self._path and self._path.exists():
            return _parse(storage.read_metadata(self._path))[0]
        return _Stamp()

    def _own_records(self) -> dict[str, Any]:
        state = self._context.state
        return {key: state[key] for key in state if not key.startswith((KEY, SECAGG_STATE))}


def _parse(metadata: str) -> tuple[_Stamp, str]:
    """A copy's stamp, and the text of its records."""
    fields = json.loads(metadata)
    if isinstance(fields, list):  # format 4 has the records alone
        return _Stamp(counter=1), metadata
    return _Stamp.model_validate(fields["stamp"]), fields["records"]
