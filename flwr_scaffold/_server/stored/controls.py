"""Where the ledger keeps the sites' controls. Each has a version, the hash of its contents."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ..._core import storage
from ..._core.algorithm import Arrays
from .spill import Spilled, SpillFile


class ControlFolder:
    """Controls as files that outlive the process. A thread writes them, one at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._versions = {file.stem for file in path.glob("[0-9a-f]" * 32 + ".safetensors")}
        self._writer = ThreadPoolExecutor(1)
        self._writing: dict[str, Future[None]] = {}

    def versions(self) -> set[str]:
        return set(self._versions)

    def put(self, version: str, control: Arrays) -> None:
        if version not in self._versions:
            self.flush()
            self._writing[version] = self._writer.submit(
                storage.write, self._file(version), {"control": control}, durable=True
            )
            self._versions.add(version)

    def flush(self) -> None:
        """Wait until every control would survive a crash."""
        while self._writing:
            self._writing.popitem()[1].result()

    def view(self, version: str) -> Arrays:
        """The control, mapped into memory and not checked."""
        if version in self._writing:
            self.flush()
        return storage.view(self._file(version)).get("control", {})

    def release(self, version: str) -> None:
        """Do nothing. No site has this control any more, but the last checkpoint may name it."""

    def delete(self, version: str) -> None:
        self.flush()
        with suppress(PermissionError):  # on Windows, while it is mapped. We try again later.
            self._file(version).unlink(missing_ok=True)
            self._versions.discard(version)

    def _file(self, version: str) -> Path:
        return self._path / f"{version}.safetensors"


class SpilledControls:
    """Controls in a temporary file that is lost at exit, for a run without a `state_dir`."""

    def __init__(self) -> None:
        self._file = SpillFile()
        self._controls: dict[str, Spilled] = {}

    def versions(self) -> set[str]:
        return set(self._controls)

    def put(self, version: str, control: Arrays) -> None:
        if version not in self._controls:
            self._controls[version] = Spilled({"control": control}, self._file)

    def flush(self) -> None:
        """Do nothing, as these controls are not meant to survive a crash."""

    def view(self, version: str) -> Arrays:
        return self._controls[version].read()["control"]

    def delete(self, version: str) -> None:
        del self._controls[version]

    release = delete  # no checkpoint needs it
