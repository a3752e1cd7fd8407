"""Arrays kept on disk, in a file that has no name and so goes with the process."""

import mmap
import tempfile
import uuid
import weakref
from collections import defaultdict
from functools import lru_cache
from typing import Any

import numpy as np

from ..._core import storage
from ..._core.algorithm import Arrays
from ..._core.errors import ScaffoldError

_Contents = tuple[tuple[str, tuple[int, ...], np.dtype[Any]], ...]


class Scratch:
    """Sets of arrays by key, in one temporary file whose space is used again."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="flwr-scaffold-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: dict[str, tuple[int, int, _Contents]] = {}  # key → offset, size, contents
        self._free: defaultdict[int, list[int]] = defaultdict(list)  # size → offsets
        self._end = 0

    def keys(self) -> set[str]:
        return set(self._places)

    def put(self, key: str, arrays: Arrays) -> None:
        if key in self._places:
            return
        length = sum(_round_up(array.nbytes, 16) for array in arrays.values())
        size = _round_up(length + 1, mmap.ALLOCATIONGRANULARITY)
        offset = self._free[size].pop() if self._free[size] else self._end
        self._end = max(self._end, offset + size)
        try:
            self._file.seek(offset)
            for array in arrays.values():
                self._file.write(np.ravel(array).data)
                self._file.write(bytes(-array.nbytes % 16))
            self._file.write(bytes(size - length))
            self._file.flush()
        except OSError as error:
            raise ScaffoldError(
                f"Could not write to the temporary folder: {error}. Make room, or set TMPDIR."
            ) from error
        contents = tuple((name, array.shape, array.dtype) for name, array in arrays.items())
        self._places[key] = offset, size, _shared(contents)

    def view(self, key: str) -> Arrays:
        """The arrays under a key. They are read-only, and good until it is dropped."""
        offset, size, contents = self._places[key]
        data = mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ, offset=offset)
        arrays: Arrays = {}
        start = 0
        for name, shape, dtype in contents:
            arrays[name] = np.ndarray(shape, dtype, data, start)
            start += _round_up(arrays[name].nbytes, 16)
        return arrays

    def drop(self, key: str) -> None:
        offset, size, _ = self._places.pop(key)
        self._free[size].append(offset)


class Parked:
    """Groups of arrays that wait in a `Scratch` for as long as this object lives."""

    def __init__(self, groups: storage.Groups, disk: Scratch) -> None:
        self._disk, self._key, self._groups = disk, uuid.uuid4().hex, list(groups)
        disk.put(self._key, storage.flatten(groups))
        weakref.finalize(self, disk.drop, self._key)

    def read(self) -> dict[str, Arrays]:
        found = storage.unflatten(self._disk.view(self._key))
        return {group: found.get(group, {}) for group in self._groups}


@lru_cache(maxsize=8)
def _shared(contents: _Contents) -> _Contents:
    """One description serves all the sites that send the same arrays."""
    return contents


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit
