"""The history file: one JSON line for each round's training and for each evaluation."""

import json
import math
from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from ..._core.errors import ScaffoldError
from ..._core.storage import FORMAT, check_format

HISTORY = "history.jsonl"


def append(folder: Path, number: int, kind: str, metrics: Mapping[str, Any], **extra: Any) -> None:
    """Add a line with the metrics that are numbers."""
    numbers = {
        name: value.item() if isinstance(value, np.number) else value
        for name, value in metrics.items()
        if isinstance(value, int | float | np.number) and math.isfinite(value)
    }
    line = {"format": FORMAT, "round": number, "kind": kind, "metrics": numbers, **extra}
    try:
        with (folder / HISTORY).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
    except OSError as error:
        raise ScaffoldError(
            f"Could not write {folder / HISTORY}: {error}. The last checkpoint is intact. "
            "Check the folder's free space and permissions."
        ) from error


def read(folder: Path, completed: int) -> Iterator[dict[str, Any]]:
    """The lines up to the last round that was completed."""
    return takewhile(lambda line: line["round"] <= completed, (line for line, _ in _lines(folder)))


def rewind(folder: Path, completed: int) -> None:
    """Drop what a stopped run wrote after its last checkpoint."""
    size = 0
    for line, length in _lines(folder):
        if not completed and line["round"] > 1:
            raise ScaffoldError(
                f"state_dir {folder} holds a run's history but not its checkpoint. "
                "Restore the folder from a backup, or name another folder."
            )
        if completed and line["round"] <= completed:
            size += length
    with (folder / HISTORY).open("ab") as file:
        file.truncate(size)


def _lines(folder: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole line of the file, with its length in bytes."""
    if not (path := folder / HISTORY).exists():
        return
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if not text.endswith(b"\n"):  # torn by a kill
                return
            try:
                line = json.loads(text)
                check_format(line["format"], str(path))
            except (KeyError, TypeError, ValueError) as error:
                raise ScaffoldError(
                    f"Line {number} of {path} is damaged. Delete that line: only reports need it."
                ) from error
            yield line, len(text)
