"""Atomic, versioned, checksummed files of named arrays, and a digest of such arrays."""

import json
import mmap
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from .algorithm import Arrays, NDArray, widen
from .errors import ScaffoldError

FILE_FORMAT = 5
_PARTIAL = ".partial"
_LONGEST_WAIT_FOR_A_READER = 60  # seconds

Groups = Mapping[str, Arrays]


def digest(arrays: Arrays, metadata: str = "") -> str:
    """A hash that tells sets of arrays apart. It guards against accidents, not forgery."""
    hasher = xxhash.xxh3_128(metadata.encode())
    for name, array in sorted(arrays.items()):
        hasher.update(json.dumps([name, _dtype_name(array.dtype), array.shape]).encode())
        hasher.update(np.ravel(array).data)
    return hasher.hexdigest()


@cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # cached, as this is slower than hashing a small array


def fingerprint(array: NDArray) -> str:
    """The digest of one array's values, the same in 16 bits and in 32."""
    return digest({"": widen(array)})


def flatten(groups: Groups) -> Arrays:
    """Groups of arrays as one dict, with keys like "group/name"."""
    return {
        f"{group}/{name}": array
        for group, arrays in groups.items()
        for name, array in arrays.items()
    }


def unflatten(arrays: Arrays) -> dict[str, Arrays]:
    groups: dict[str, Arrays] = {}
    for key, array in arrays.items():
        group, name = key.split("/", 1)
        groups.setdefault(group, {})[name] = array
    return groups


def check_format(found: object, what: str) -> None:
    """Raise unless this release can read a file of the format that was found."""
    if str(found) not in map(str, range(1, FILE_FORMAT + 1)):
        raise ScaffoldError(
            f"{what} has format {found!r}, and this flwr-scaffold reads formats 1 to "
            f"{FILE_FORMAT}. Upgrade flwr-scaffold."
        )


def write(path: Path, groups: Groups, metadata: str = "{}", *, durable: bool = False) -> None:
    """Write a file whole or not at all. With `durable`, a crash leaves the old one or the new."""
    arrays = {name: np.asarray(array, order="C") for name, array in flatten(groups).items()}
    header = {"format": str(FILE_FORMAT), "facts": metadata, "checksum": digest(arrays, metadata)}
    partial = path.with_name(uuid.uuid4().hex + _PARTIAL)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not durable:  # deleting first is quicker: ext4 flushes a file that replaces another
            path.unlink(missing_ok=True)
        safetensors.numpy.save_file(arrays, partial, header)
        if durable:
            _sync(partial)
        _rename(partial, path)
        if durable and os.name == "posix":
            _sync(path.parent)
    except (OSError, safetensors.SafetensorError) as error:
        if partial.exists():
            partial.unlink()
        intact = " What was saved before is intact." if durable else ""
        raise ScaffoldError(
            f"Could not write {path}: {error}.{intact} "
            "Check the folder's free space and permissions."
        ) from error


def sweep(folder: Path) -> None:
    """Delete what a killed `write` left: our temporary file, or the one that safetensors makes."""
    for pattern in "[0-9a-f]" * 32 + _PARTIAL, ".tmp" + "[0-9A-Za-z]" * 6:
        for path in folder.glob(pattern):
            path.unlink(missing_ok=True)


def read(path: Path, *, mapped: bool = False) -> tuple[dict[str, Arrays], str]:
    """The groups of arrays and the metadata in a file, checked against its checksum.

    With `mapped`, a file of floats is not copied. Drop its arrays before the file is replaced.
    """
    with _open(path) as file:
        header, names = file.metadata(), file.offset_keys()
        arrays = _map(path) if mapped else {name: file.get_tensor(name) for name in names}
        if digest(arrays, header["facts"]) != header["checksum"]:
            raise ValueError("its checksum does not match")
    return unflatten(arrays), header["facts"]


def read_metadata(path: Path) -> str:
    """A file's metadata alone, which is not checked against its checksum."""
    with _open(path) as file:
        return str(file.metadata()["facts"])


def view(path: Path) -> dict[str, Arrays]:
    """A file of floats, mapped into memory and not checked: the caller does that."""
    with _open(path):
        return unflatten(_map(path))


def _map(path: Path) -> Arrays:
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start, data = file.tell(), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    del header["__metadata__"]
    dtypes = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
    return {
        key: np.ndarray(info["shape"], dtypes[info["dtype"]], data, start + info["data_offsets"][0])
        for key, info in header.items()
    }


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            check_format((file.metadata() or {})["format"], str(path))
            yield file
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise ScaffoldError(
            f"{path} is missing or damaged ({error}). Restore its folder from a backup."
        ) from error


def _rename(source: Path, target: Path) -> None:
    """Windows refuses to replace a file that is being read, so wait for the reader."""
    deadline = time.monotonic() + _LONGEST_WAIT_FOR_A_READER
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(0.05)
    source.replace(target)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
