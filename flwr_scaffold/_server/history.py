"""The history file: one JSON line for each round's training and for each evaluation."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._core.errors import ScaffoldError
from .._core.storage import FORMAT, check_format

HISTORY = "history.jsonl"


def append(folder: Path, number: int, kind: str, metrics: Mapping[str, Any], **facts: Any) -> None:
    numbers = {
        name: value.item() if isinstance(value, np.number) else value
        for name, value in metrics.items()
        if isinstance(value, int | float | np.number) and math.isfinite(value)
    }
    line = {"format": FORMAT, "round": number, "kind": kind, "metrics": numbers, **facts}
    try:
        with (folder / HISTORY).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
    except OSError as error:
        raise ScaffoldError(
            f"Could not write {folder / HISTORY}: {error}. The last checkpoint is intact. "
            "Check the folder's free space and permissions."
        ) from error


def read(folder: Path, completed: int) -> list[dict[str, Any]]:
    return [line for line, _ in _lines(folder) if line["round"] <= completed]


def rewind(folder: Path, completed: int) -> None:
    """Drop what a stopped run wrote after its last checkpoint."""
    lines = list(_lines(folder))
    if completed == 0 and any(line["round"] > 1 for line, _ in lines):
        raise ScaffoldError(
            f"state_dir {folder} holds a run's history but not its checkpoint. "
            "Restore the folder from a backup, or name another folder."
        )
    with (folder / HISTORY).open("ab") as file:
        file.truncate(sum(size for line, size in lines if completed and line["round"] <= completed))


def _lines(folder: Path) -> Iterator[tuple[dict[str, Any], int]]:
    path = folder / HISTORY
    for number, text in enumerate(path.read_bytes().splitlines(True) if path.exists() else [], 1):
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
