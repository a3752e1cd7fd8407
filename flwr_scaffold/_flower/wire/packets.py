"""A packet's two encodings: records for the Message API, and one flat list for NumPyClient."""

import io
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, TypeVar

import numpy as np
import pydantic_core
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from pydantic import Field, TypeAdapter

from ..._core.algorithm import Arrays, NDArray
from ..._core.errors import PAIRING, ScaffoldError
from ..._core.messages import MESSAGE_FORMAT, EnrolInstruction, Packet, TrainInstruction
from ..._core.storage import unflatten

HEADER = "scaffold"
NPY = "numpy.ndarray"  # Flower's name for the encoding
_LONGEST_HEADER = 16_000_000  # characters
_GROUPS = "model", "global_control", "control", "delta", "moves", "buffers"  # of all packets

P = TypeVar("P")
Groups = dict[str, Arrays]
# A parser makes a packet from its header's fields and its groups of arrays, in one dict.
Parser = Callable[[dict[str, Any]], P]
INSTRUCTION: Parser[EnrolInstruction | TrainInstruction] = TypeAdapter(
    Annotated[EnrolInstruction | TrainInstruction, Field(discriminator="task")]
).validate_python


def to_record(arrays: Arrays) -> ArrayRecord:
    return ArrayRecord({name: encode(array) for name, array in arrays.items()})


def from_record(record: ArrayRecord) -> Arrays:
    return {name: view(array.data) for name, array in record.items()}


def view(data: bytes) -> NDArray:
    """A read-only array on the bytes of a .npy file.

    Flower's own reader copies them, which costs a site two models' worth of memory.
    """
    start = 10 + int.from_bytes(data[8:10], "little")
    shape, fortran, dtype = _parse_npy_header(data[:start])
    return np.ndarray(shape, dtype, data, start, order="F" if fortran else "C")


@lru_cache(maxsize=256)  # parsing takes longer than a small model's arithmetic
def _parse_npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    file = io.BytesIO(header)
    try:
        np.lib.format.read_magic(file)
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
    except Exception as error:  # NumPy parses the header as Python, and lets any error through
        raise ValueError(f"an array has a broken header: {error!r}") from error
    if dtype == "V2":
        raise ValueError('Flower cannot carry bfloat16, so give the arrays astype("float32")')
    if dtype.kind not in "biufc" or min(shape, default=0) < 0:
        raise ValueError(f"an array is {dtype}{list(shape)}, not numbers in a shape")
    return shape, fortran, dtype


def encode(array: NDArray) -> Array:
    """An array in Flower's encoding."""
    data: object = array.base
    if not isinstance(data, bytes):  # one that came from `view` is encoded already
        data = b"".join([_npy_header(array.shape, array.dtype), np.ravel(array).data])
    return Array(str(array.dtype), array.shape, NPY, data)


@lru_cache(maxsize=256)
def _npy_header(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    """The header of a .npy file. `np.save` would write it too, but copies the values twice."""
    file = io.BytesIO()
    fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, fields)
    return file.getvalue()


def header(packet: Packet, model_key: str = "arrays") -> str:
    """The JSON text with all of a packet that is not an array."""
    names = {group: list(arrays) for group, arrays in packet.groups().items()}
    envelope = {"format": MESSAGE_FORMAT, "names": names, "key": model_key}
    return json.dumps(envelope | packet.model_dump())


def header_in(content: RecordDict) -> dict[str, Any]:
    """The fields of our header in a message of either API. Empty if it has no readable one."""
    for key, record in _records(content, ConfigRecord).items():
        if isinstance(text := record.get("header" if key == HEADER else HEADER), str):
            with suppress(TypeError, ValueError):
                return dict(pydantic_core.from_json(text))
    return {}


def is_ours(record_key: str) -> bool:
    return record_key == HEADER or record_key.startswith(f"{HEADER}.")


class Encoder:
    """An encoder for the packets of one exchange. It encodes x and c once for all of them."""

    def __init__(self, model_key: str = "arrays") -> None:
        self._model_key = model_key
        self._shared: dict[tuple[str, str], Array] = {}

    def content(self, packet: Packet) -> RecordDict:
        content = RecordDict({HEADER: ConfigRecord({"header": header(packet, self._model_key)})})
        for group, arrays in self._encode(packet).items():
            content[_record_key(group, self._model_key)] = ArrayRecord(arrays)
        return content

    def tensors(self, packet: Packet) -> list[bytes]:
        return [array.data for group in self._encode(packet).values() for array in group.values()]

    def _encode(self, packet: Packet) -> dict[str, dict[str, Array]]:
        return {
            group: {name: self._array(group, name, array) for name, array in arrays.items()}
            for group, arrays in packet.groups().items()
            if arrays
        }

    def _array(self, group: str, name: str, array: NDArray) -> Array:
        if group not in ("model", "global_control"):
            return encode(array)
        if (group, name) not in self._shared:
            self._shared[group, name] = encode(array)
        return self._shared[group, name]


def metrics_in(content: RecordDict) -> dict[str, Any]:
    """The metrics of all a message's records, in one dict."""
    records = _records(content, MetricRecord).values()
    return {name: value for record in records for name, value in record.items()}


def handlers_records(content: RecordDict) -> dict[str, Any]:
    """The records that a site's own code has put into its reply, but for the arrays."""
    records = {**_records(content, MetricRecord), **_records(content, ConfigRecord)}
    return {key: record for key, record in records.items() if not is_ours(key)}


def _records(content: RecordDict, kind: type[P]) -> dict[str, P]:
    """The records of one kind. Flower's views form reference cycles, which keep replies alive."""
    return {key: record for key, record in content.items() if isinstance(record, kind)}


def size(content: RecordDict) -> int:
    """A message's content in bytes. A ConfigRecord's own count raises on an empty text or list."""
    return sum(
        len(record.deflate()) if isinstance(record, ConfigRecord) else record.count_bytes()
        for record in content.values()
    )


def to_list(packet: Packet) -> list[NDArray]:
    return [array for arrays in packet.groups().values() for array in arrays.values()]


def from_list(parse: Parser[P], scalars: Mapping[str, Any], arrays: Iterable[NDArray]) -> P:
    """The packet in a message of the NumPyClient API."""

    def split(fields: dict[str, Any]) -> Groups:
        names: Mapping[str, Sequence[str]] = fields["names"]
        keys = [f"{group}/{name}" for group in names for name in names[group]]
        values = list(arrays)
        if len(values) != len(keys):
            raise ValueError(f"it holds {len(values)} arrays, and its header names {len(keys)}")
        return unflatten(dict(zip(keys, values, strict=True)))

    return _decode(parse, scalars.get(HEADER), split)


def from_content(parse: Parser[P], content: RecordDict) -> P:
    """The packet in a message of the Message API."""

    def split(fields: dict[str, Any]) -> Groups:
        return {
            group: from_record(_records(content, ArrayRecord)[_record_key(group, fields["key"])])
            for group in fields["names"]
            if fields["names"][group]
        }

    record = _records(content, ConfigRecord).get(HEADER)
    return _decode(parse, record and record.get("header"), split)


def _decode(parse: Parser[P], text: object, split: Callable[[dict[str, Any]], Groups]) -> P:
    if not isinstance(text, str):
        raise ScaffoldError(
            f"The message comes from plain FedAvg code, or from Flower's other API. {PAIRING}"
        )
    try:
        if len(text) > _LONGEST_HEADER:
            raise ValueError(f"its header has more than {_LONGEST_HEADER:,} characters")
        fields = pydantic_core.from_json(text)  # it limits the nesting
        if fields["format"] != MESSAGE_FORMAT:
            raise ScaffoldError(
                f"The message has format {fields['format']!r}, not {MESSAGE_FORMAT}. Upgrade "
                "flwr-scaffold to the same release on the server and at every site."
            )
        groups = split(fields)
        return parse(fields | {group: groups.get(group, {}) for group in _GROUPS})
    except (IndexError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise ScaffoldError(
            f"The message is malformed ({error}). Remove any mod or wrapper that changes messages."
        ) from error


def _record_key(group: str, model_key: str) -> str:
    return model_key if group == "model" else f"{HEADER}.{group}"
