"""Feature names and labels as JSON, with their types kept."""

import datetime as dt
from collections.abc import Callable, Hashable
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np

from tfmcache.errors import InputError

# tag: (type, to text, from text). datetime comes before date, of which it is a subclass.
_AS_TEXT: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Hashable]]] = {
    "float": (float, repr, float),  # As text, because JSON has no infinity.
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "datetime": (dt.datetime, dt.datetime.isoformat, dt.datetime.fromisoformat),
    "date": (dt.date, dt.date.isoformat, dt.date.fromisoformat),
    "time": (dt.time, dt.time.isoformat, dt.time.fromisoformat),
    "decimal": (Decimal, str, Decimal),
    "uuid": (UUID, str, UUID),
}
_COLLECTIONS = {"tuple": tuple, "frozenset": frozenset}


def to_json(value: Hashable) -> Any:
    """A JSON value that `from_json` turns into an equal value: itself, or [tag, ...]."""
    if isinstance(value, np.generic):
        return ["numpy", value.dtype.str, to_json(value.item())]
    if value is None or isinstance(value, str | int):
        return value
    for tag, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return [tag, *map(to_json, value)]  # type: ignore[call-overload]
    for tag, (kind, write, _) in _AS_TEXT.items():
        if isinstance(value, kind):
            return [tag, write(value)]
    raise InputError(
        f"cannot save the name or label {value!r} of type {type(value).__name__}; "
        "use text, numbers, dates or tuples of these"
    )


def from_json(saved: Any) -> Hashable:
    if not isinstance(saved, list):
        return saved
    tag, *parts = saved
    if tag == "numpy":
        return np.array([from_json(parts[1])], dtype=parts[0])[0]
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](map(from_json, parts))
    return _AS_TEXT[tag][2](parts[0])
