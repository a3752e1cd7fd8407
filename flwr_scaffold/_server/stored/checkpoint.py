"""The server's state as files, in today's format or an earlier one."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..._core import storage
from ..._core.errors import ScaffoldError
from ..._core.layout import Layout
from ..best import Best
from ..members import Member, Members
from ..model import Model
from ..reported.history import HISTORY
from ..settings import Settings
from ..state import State
from .ledger import Ledger, LedgerMetadata
from .totals import Totals

CHECKPOINT = "checkpoint.safetensors"
CONTROLS = "controls"
LOCK = "lock"
RUN_ID = "run-id.safetensors"
_FROZEN = "frozen.safetensors"
_MOMENT = "moment."


class _Metadata(BaseModel):
    """All in a checkpoint that is not an array."""

    round: int
    seed: int
    series: str | None = None  # the run id. Before format 4, a secure run's is in `controls`.
    settings: dict[str, Any]
    sampling: dict[str, Any]
    layout: Layout
    averaged: int = 0
    since_restart: int = 0
    is_adaptive: bool = False
    is_edited: bool = False
    has_old_step: bool = True  # as in every format before 5
    members: dict[str, Member]
    retired: list[str]
    lapsed: list[str] = []  # the sites that have expired
    controls: dict[str, Any]
    train_config: dict[str, str] | None = None
    best: Best | None = None


def is_part_of_a_run(path: Path) -> bool:
    """Whether a file, which need not exist, has a place of its own in some run's folder."""
    path = path.resolve()
    if path.parent.name == CONTROLS and (path.parent.parent / CHECKPOINT).exists():
        return True
    names = CHECKPOINT, RUN_ID, _FROZEN, HISTORY, LOCK
    return path.name.lower() in names and (path.parent / CHECKPOINT).exists()


def save(folder: Path, state: State[Any], last_round: int, sampling: dict[str, Any]) -> None:
    """Write the checkpoint. Until the last rename, the folder holds the previous one."""
    layout, model, members = state.layout, state.model, state.members
    if state.fingerprints and not (folder / CHECKPOINT).exists():
        storage.write(folder / _FROZEN, {"model": layout.select(model.x, "frozen")}, durable=True)
    x = layout.select(model.x, "trained", "buffer")
    result = layout.select(model.result, "trained", "buffer")
    best = state.stored_best.arrays if state.stored_best else {}
    groups = {
        "model": x,
        "result": {name: array for name, array in result.items() if array is not x[name]},
        "best": {name: array for name, array in best.items() if array is not model.result[name]},
        "total": state.controls.total,
        **{_MOMENT + name: arrays for name, arrays in model.moments.items()},
    }
    metadata = _Metadata(
        round=last_round,
        seed=state.seed,
        series=state.run_id,
        settings=state.settings.model_dump(exclude={"state_dir"}),
        sampling=sampling,
        layout=layout,
        averaged=model.averaged,
        since_restart=model.since_restart,
        is_adaptive=state.is_adaptive,
        is_edited=state.is_edited,
        has_old_step=state.has_old_step,
        members=members.sites,
        retired=sorted(members.retired),
        lapsed=sorted(members.expired),
        controls=state.controls.metadata(),
        train_config=state.train_config,
        best=state.stored_best,
    )
    storage.write(folder / CHECKPOINT, groups, metadata.model_dump_json(), durable=True)


def load(folder: Path) -> tuple[State[Any], dict[str, Any]]:
    """The state, with the settings that it was run with, and the sampling arguments."""
    if not (folder / CHECKPOINT).is_file():
        cause = "holds no SCAFFOLD checkpoint" if folder.is_dir() else "is not a folder"
        raise ScaffoldError(f"{folder} {cause}. Name the state_dir of a strategy.")
    try:
        return _load(folder)
    except (KeyError, TypeError, ValueError) as error:
        raise ScaffoldError(
            f"{folder} has a file that is not this run's. Restore the folder from a backup."
        ) from error


def _load(folder: Path) -> tuple[State[Any], dict[str, Any]]:
    groups, text = storage.read(folder / CHECKPOINT)
    stored = json.loads(text)
    metadata = _Metadata.model_validate(_from_format_1(stored) if "progress" in stored else stored)
    # Format 1 had no choice of step.
    plain_step = {"server_optimizer": "sgd"}
    settings = Settings.model_validate(plain_step | metadata.settings | {"state_dir": folder})
    layout = metadata.layout
    frozen = storage.read(folder / _FROZEN)[0]["model"] if "frozen" in layout.roles.values() else {}
    x = layout.tie(groups["model"] | frozen)
    moments = {
        group.removeprefix(_MOMENT): arrays
        for group, arrays in groups.items()
        if group.startswith(_MOMENT)
    }
    total, result = groups.get("total", {}), layout.tie(x | groups.get("result", {}))
    if metadata.best:
        metadata.best.arrays = layout.select(result, "trained", "buffer", "tied") | groups.get(
            "best", {}
        )
    state: State[Any] = State(
        settings=settings,
        seed=metadata.seed,
        run_id=metadata.series or metadata.controls.get("series") or "",
        round=metadata.round,
        layout=layout,
        fingerprints={name: storage.fingerprint(array) for name, array in frozen.items()},
        model=Model(x, result, moments, metadata.averaged, metadata.since_restart),
        members=Members(metadata.members, metadata.retired, metadata.lapsed),
        controls=Totals(total=total, **metadata.controls)
        if settings.secure_aggregation
        else Ledger(folder / CONTROLS, total, _ledger_metadata(metadata)),
        train_config=metadata.train_config,
        stored_best=metadata.best,
        is_adaptive=metadata.is_adaptive,
        is_edited=metadata.is_edited,
        has_old_step=metadata.has_old_step,
    )
    return state, metadata.sampling


def _ledger_metadata(metadata: _Metadata) -> LedgerMetadata:
    """Before format 5, an entry named no node, and the largest sizes stood for the first ones.

    Format 4 has null for the change in a buffer that started at infinity.
    """
    largest = [size or 0.0 for size in metadata.controls.get("largest", [0.0] * 3)]
    for site, entry in metadata.controls["entries"].items():
        entry.setdefault("node", metadata.members[site].node)
        entry["buffers"] = entry.get("buffers") or 0.0
        if entry.get("steps"):
            entry.setdefault("first_sizes", largest)
    return LedgerMetadata(**metadata.controls)


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """Format 1's metadata in today's form. It had one record for a member and its entry."""
    progress, members, entries = old["progress"], {}, {}
    for site, record in old["members"].items():
        members[site] = Member(record["node"], record["last_heard"], record["missed"])
        entries[site] = {name: record[name] for name in ("weight", "version", "squared_norm")}
    sampling = {
        "fraction": progress["settings"].pop("fraction of sites per round"),
        "minimum": progress["settings"].pop("fewest sites per round"),
    }
    controls = {"entries": entries, "scale": old["scale"]}
    return {**progress, "sampling": sampling, "members": members, "controls": controls}
