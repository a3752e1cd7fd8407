"""Arrays that wait on disk, so that the server's memory does not grow with the number of sites.

Stored bytes have one owner, a `Spilled`, and every array that is read from them keeps that owner
alive. Their space is reused only once it is gone. So no array can change while anyone holds it.
"""

import mmap
import tempfile
import threading
import weakref
from collections import defaultdict
from functools import lru_cache
from typing import Any

import numpy as np

from ..._core import storage
from ..._core.algorithm import Arrays
from ..._core.errors import ScaffoldError

_ALIGNMENT = 16  # bytes
_Contents = tuple[tuple[str, tuple[int, ...], np.dtype[Any]], ...]  # each name, shape and dtype


class SpillFile:
    """A temporary file that has no name, so that a killed server leaves no gradient behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="flwr-scaffold-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._free: defaultdict[int, list[int]] = defaultdict(list)  # offsets, by size
        self._end = 0

    def write(self, arrays: Arrays, owner: object) -> tuple[int, int]:
        """Store arrays for as long as their owner lives. Return their offset and size."""
        length = sum(_round_up(array.nbytes, _ALIGNMENT) for array in arrays.values())
        size = _round_up(length + 1, mmap.ALLOCATIONGRANULARITY)
        with self._lock:
            free = self._free[size]
            offset = free.pop() if free else self._end
            self._end = max(self._end, offset + size)
            weakref.finalize(owner, free.append, offset)
            try:
                self._file.seek(offset)
                for array in arrays.values():
                    self._file.write(np.ravel(array).data)
                    self._file.write(bytes(-array.nbytes % _ALIGNMENT))
                self._file.write(bytes(size - length))
                self._file.flush()
            except OSError as error:
                raise ScaffoldError(
                    f"Could not write to the temporary folder: {error}. Make room, or set TMPDIR."
                ) from error
        return offset, size

    def map(self, offset: int, size: int, owner: object) -> mmap.mmap:
        """The bytes at a place, read-only. They keep their owner alive."""
        data = _OwnedBytes(self._file.fileno(), size, access=mmap.ACCESS_READ, offset=offset)
        data.owner = owner
        return data


class Spilled:
    """Groups of arrays in a `SpillFile`."""

    def __init__(self, groups: storage.Groups, file: SpillFile) -> None:
        arrays = storage.flatten(groups)
        contents = tuple((name, array.shape, array.dtype) for name, array in arrays.items())
        self._file, self._groups, self._contents = file, tuple(groups), _shared(contents)
        self._offset, self._size = file.write(arrays, owner=self)

    def read(self) -> dict[str, Arrays]:
        """The arrays, read-only and without a copy."""
        data = self._file.map(self._offset, self._size, owner=self)
        arrays: Arrays = {}
        start = 0
        for name, shape, dtype in self._contents:
            arrays[name] = np.ndarray(shape, dtype, data, start)
            start += _round_up(arrays[name].nbytes, _ALIGNMENT)
        groups = storage.unflatten(arrays)
        return {group: groups.get(group, {}) for group in self._groups}


class _OwnedBytes(mmap.mmap):
    owner: object


@lru_cache(maxsize=8)
def _shared(contents: _Contents) -> _Contents:
    """One description serves all the sites that send the same arrays."""
    return contents


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit
