"""What types cannot say of a stored value: that its numbers are usable, and that it is unedited."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from trtq.store.codec import Malformed
from trtq.targets.formats import Format

_INT64 = range(-(1 << 63), 1 << 63)


def check_numbers(value: object, *, unbounded: Collection[str] = ()) -> None:
    """Raises Malformed for NaN, an infinity, or a whole number past 64 bits, and names its place.

    In the fields that are named `unbounded`, infinity is a value like any other.
    """
    checked: set[int] = set()
    for place, field, item in _leaves(value, "$", ""):
        if isinstance(item, int) and item not in _INT64:
            raise Malformed(f"a number does not fit in 64 bits - at `{place}`")
        if isinstance(item, np.ndarray) and id(item) not in checked:
            checked.add(id(item))  # one array may be named any number of times
            numbers = [item.min(initial=0), item.max(initial=0)]
        else:
            numbers = [item] if isinstance(item, float) else []
        for number in numbers:
            if not math.isfinite(number) and not (number > 0 and field in unbounded):
                raise Malformed(f"a number is {number} - at `{place}`")


def checksum(value: object) -> str:
    """Of the values that differ from their fields' defaults, so that a new field changes none."""
    digest, arrays = hashlib.sha256(), {}
    for place, _, item in _leaves(value, "$", ""):
        if isinstance(item, np.ndarray):
            if id(item) not in arrays:
                arrays[id(item)] = hashlib.sha256(item.tobytes()).hexdigest()
            item = item.dtype.name, item.shape, arrays[id(item)]
        elif isinstance(item, (float, np.number)) or (isinstance(item, int) and item in _INT64):
            item = float(item)  # as it is after reading, whatever it was before writing
        elif isinstance(item, (Format, enum.Enum)):
            item = item.name
        digest.update(ascii((place, item)).encode())
    return digest.hexdigest()[:16]


def _leaves(value: Any, place: str, field: str) -> Iterator[tuple[str, str, Any]]:
    """Each plain value or array, with its place and the name of the field that holds it."""
    if dataclasses.is_dataclass(value):
        for each in dataclasses.fields(value):
            item = getattr(value, each.name)
            if isinstance(item, np.ndarray) or item != each.default:
                yield from _leaves(item, f"{place}.{each.name}", each.name)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{place}[{key!r}]", field)
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from _leaves(item, f"{place}[{index}]", field)
    else:
        yield place, field, value
