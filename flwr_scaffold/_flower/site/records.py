"""Flower's records as JSON and arrays of bytes, which a file can hold without pickling."""

import json
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord

from ..._core.algorithm import Arrays

_KINDS: dict[str, Any] = {"arrays": ArrayRecord, "config": ConfigRecord, "metrics": MetricRecord}


def encode(records: dict[str, Any]) -> tuple[str, Arrays]:
    """The records as JSON, and beside it the bytes that they hold."""
    data: Arrays = {}

    def plain(value: bytes | Array) -> dict[str, Any]:
        if isinstance(value, Array):
            return {"array": [value.dtype, value.shape, value.stype, value.data]}
        data[key := str(len(data))] = np.frombuffer(value, np.uint8)
        return {"bytes": key}

    found = [
        [key, kind, list(record.items())]
        for key, record in records.items()
        for kind, record_type in _KINDS.items()
        if isinstance(record, record_type)
    ]
    return json.dumps(found, default=plain), data


def decode(text: str, data: Arrays) -> dict[str, Any]:
    """The records that `encode` was given."""

    def value(plain: dict[str, Any]) -> bytes | Array:
        if "bytes" in plain:
            return data[plain["bytes"]].tobytes()
        dtype, shape, stype, values = plain["array"]
        return Array(dtype, tuple(shape), stype, values)

    found = json.loads(text, object_hook=value)
    return {key: _KINDS[kind](dict(items)) for key, kind, items in found}
