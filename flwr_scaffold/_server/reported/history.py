"""The history file: one JSON line for each round's training and for each evaluation."""

import json
import math
from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from ..._core.errors import ScaffoldError
from ..._core.storage import FILE_FORMAT, check_format

HISTORY = "history.jsonl"

Kind = Literal["train", "central", "federated"]
Metrics = Mapping[str, Any]


class Line(BaseModel):
    """One line of the file."""

    round: int
    kind: Kind
    metrics: dict[str, float]
    sites: dict[str, dict[str, float]] = {}  # each site's own
    accepted: list[str] = []
    late: list[str] = []
    repaired: list[str] = []
    missed: list[str] = []
    left_out: list[str] = []  # accepted, but given no weight by `outlier_limit`
    dormant: list[str] = []


def numbers(metrics: Metrics) -> dict[str, float]:
    """The metrics that are single numbers."""
    return {
        name: value.item() if isinstance(value, np.number) else value
        for name, value in metrics.items()
        if isinstance(value, int | float | np.number)
    }


def flat(kind: Kind, metrics: Metrics) -> dict[str, float]:
    """The metrics as `on_round` gets them: "loss" as "train/loss", and a list as "train/f1/0"."""
    spread_out = {
        f"{name}/{place}": value
        for name, values in metrics.items()
        if isinstance(values, list) and not name.startswith("scaffold/")
        for place, value in enumerate(values)
    }
    return {
        name if name.startswith("scaffold/") else f"{kind}/{name}": value
        for name, value in numbers({**metrics, **spread_out}).items()
    }


def append(folder: Path, number: int, kind: Kind, metrics: Metrics, **extra: Any) -> None:
    """Add a line with the metrics that are numbers."""
    line = {
        "format": FILE_FORMAT,
        "round": number,
        "kind": kind,
        "metrics": _as_json(metrics),
        **extra,
    }
    if "sites" in extra:
        line["sites"] = {site: _as_json(own) for site, own in sorted(extra["sites"].items())}
    try:
        with (folder / HISTORY).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
    except OSError as error:
        raise ScaffoldError(
            f"Could not write {folder / HISTORY}: {error}. The last checkpoint is intact. "
            "Check the folder's free space and permissions."
        ) from error


def read(folder: Path, completed: int) -> Iterator[Line]:
    """The lines up to the last round that was completed."""
    return takewhile(lambda line: line.round <= completed, (line for line, _ in _lines(folder)))


def rewind(folder: Path, completed: int) -> None:
    """Drop what a stopped run wrote after its last checkpoint."""
    size = 0
    for line, length in _lines(folder):
        if not completed and line.round > 1:
            raise ScaffoldError(
                f"state_dir {folder} holds a run's history but not its checkpoint. "
                "Restore the folder from a backup, or name another folder."
            )
        if completed and line.round <= completed:
            size += length
    with (folder / HISTORY).open("ab") as file:
        file.truncate(size)


def _as_json(metrics: Metrics) -> dict[str, float | str]:
    """JSON has no NaN or infinity, so those are written as text."""
    values = numbers(metrics).items()
    return {name: value if math.isfinite(value) else str(value) for name, value in values}


def _lines(folder: Path) -> Iterator[tuple[Line, int]]:
    """Each whole line of the file, with its length in bytes."""
    if not (path := folder / HISTORY).exists():
        return
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if not text.endswith(b"\n"):  # torn by a kill
                return
            try:
                fields = json.loads(text)
                check_format(fields["format"], str(path))
                line = Line.model_validate(fields)
            except (KeyError, RecursionError, TypeError, ValueError) as error:
                raise ScaffoldError(
                    f"Line {number} of {path} is damaged. Delete that line: only reports need it."
                ) from error
            yield line, len(text)
