"""A packet's two encodings: records for the Message API, and one flat list for NumPyClient."""

import io
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from .._core.algorithm import Arrays, NDArray
from .._core.errors import PAIRING, ScaffoldError
from .._core.messages import Packet
from .._core.storage import FORMAT, check_format, unflatten

HEADER = "scaffold"
NPY = "numpy.ndarray"  # Flower's name for the encoding
_SAME_FOR_ALL_SITES = ("model", "frozen", "global_control")

P = TypeVar("P", bound=Packet)


def to_record(arrays: Arrays) -> ArrayRecord:
    return ArrayRecord({name: _encode(array) for name, array in arrays.items()})


def from_record(record: ArrayRecord) -> Arrays:
    return {name: view(array.data) for name, array in record.items()}


def view(data: bytes) -> NDArray:
    """A read-only array on the bytes of a .npy file. Flower's own reader would copy them."""
    file = io.BytesIO(data)
    np.lib.format.read_magic(file)
    shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
    if dtype.kind not in "biufc":
        raise ValueError(f"an array holds {dtype}, not numbers")
    return np.ndarray(shape, dtype, data, file.tell(), order="F" if fortran else "C")


def _encode(array: NDArray) -> Array:
    if isinstance(data := array.base, bytes):  # it came from `view`, so it is encoded already
        return Array(str(array.dtype), array.shape, NPY, data)
    return Array(array)


def header(packet: Packet) -> str:
    names = {group: list(getattr(packet, group)) for group in packet.GROUPS}
    return json.dumps({"format": FORMAT, "names": names, **packet.model_dump()})


class Encoder:
    """Encodes the packets of one exchange, and what they have in common only once."""

    def __init__(self) -> None:
        self._shared: dict[str, ArrayRecord] = {}

    def content(self, packet: Packet) -> RecordDict:
        content = RecordDict({HEADER: ConfigRecord({"header": header(packet)})})
        for group, record in self._records(packet).items():
            content[_record_key(group)] = record
        return content

    def tensors(self, packet: Packet) -> list[bytes]:
        return [
            array.data for record in self._records(packet).values() for array in record.values()
        ]

    def _records(self, packet: Packet) -> dict[str, ArrayRecord]:
        records = {}
        for group in packet.GROUPS:
            if arrays := getattr(packet, group):
                records[group] = self._shared.get(group) or to_record(arrays)
                if group in _SAME_FOR_ALL_SITES:
                    self._shared[group] = records[group]
        return records


def to_list(packet: Packet) -> list[NDArray]:
    return [array for group in packet.GROUPS for array in getattr(packet, group).values()]


def from_list(kind: type[P], scalars: Mapping[str, Any], arrays: Iterable[NDArray]) -> P:
    def split(names: Mapping[str, Sequence[str]]) -> dict[str, Arrays]:
        keys = [f"{group}/{name}" for group in kind.GROUPS for name in names[group]]
        values = list(arrays)
        if len(values) != len(keys):
            raise ValueError(f"it holds {len(values)} arrays, and its header names {len(keys)}")
        return unflatten(dict(zip(keys, values, strict=True)))

    return _decode(kind, scalars.get(HEADER), split)


def from_content(kind: type[P], content: RecordDict) -> P:
    def split(names: Mapping[str, Sequence[str]]) -> dict[str, Arrays]:
        return {
            group: from_record(content.array_records[_record_key(group)])
            for group in kind.GROUPS
            if names[group]
        }

    record = content.config_records.get(HEADER)
    return _decode(kind, record and record.get("header"), split)


def _decode(kind: type[P], text: object, split: Callable[[Any], dict[str, Arrays]]) -> P:
    what = f"The {kind.__name__.lower()}"
    if not isinstance(text, str):
        raise ScaffoldError(
            f"{what} comes from plain FedAvg code, or from Flower's other API. {PAIRING}"
        )
    try:
        fields = json.loads(text)
        check_format(fields["format"], what)
        fields = {key: value for key, value in fields.items() if key not in kind.GROUPS}
        return kind.model_validate(fields | split(fields["names"]))
    except (EOFError, KeyError, TypeError, ValueError) as error:
        raise ScaffoldError(
            f"{what} is malformed ({error}). Remove any mod or wrapper that changes messages."
        ) from error


def _record_key(group: str) -> str:
    return "arrays" if group == "model" else f"{HEADER}.{group}"  # "arrays" is FedAvg's key
