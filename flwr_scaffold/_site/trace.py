"""The record that anchors="full" keeps: every anchor and draw of one round, a file a step."""

import itertools
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from .._core import storage
from .._core.algorithm import Arrays
from .._core.errors import ScaffoldError


class Trace:
    """A folder with each step's anchor and draw."""

    def __init__(self, folder: Path, aliases: dict[str, str]) -> None:
        self.folder = folder
        self.aliases = aliases  # for parameters whose names were found only after training
        self._written = 0

    @classmethod
    def create(cls, parent: Path, steps: int, step_bytes: int) -> "Trace":
        """A new trace beside the last one, which stays until the new state is saved."""
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        needed, free = steps * step_bytes, shutil.disk_usage(parent).free
        if needed > free:
            raise ScaffoldError(
                f'anchors="full" needs {needed / 1e6:,.1f} MB for {steps:,} steps, and {parent} '
                f'has {free / 1e6:,.1f} MB free. Make room, or use anchors="summary".'
            )
        return cls(parent / f"anchors-{uuid.uuid4().hex}", {})

    def append(self, anchor: Arrays, draw: Arrays) -> None:
        storage.write(self._path(self._written), {"anchor": anchor, "draw": draw})
        self._written += 1

    def mark_start(self, model: Arrays, control: Arrays) -> None:
        """Record an enrolment, where all K pairs are the same and one file stands for them."""
        storage.write(self._path("start"), {"anchor": model, "draw": control})

    def read(self, steps: int) -> Iterator[tuple[Arrays, Arrays]]:
        """The pairs in order. Under several optimisers there are more than `steps`."""
        at_start = self._path("start").exists()
        for step in itertools.count():
            if step >= steps and not self._path(step).exists():
                return
            groups, _ = storage.read(self._path("start" if at_start else step))
            yield self._named(groups["anchor"]), self._named(groups["draw"])

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _named(self, arrays: Arrays) -> Arrays:
        return {self.aliases.get(key, key): array for key, array in arrays.items()}

    def _path(self, step: int | str) -> Path:
        return self.folder / f"{step}.safetensors"
