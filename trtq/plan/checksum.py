"""A digest of dataclasses and arrays, which is the same after they are stored and read again."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from trtq.targets.formats import Format

INT64 = range(-(1 << 63), 1 << 63)
Leaf: TypeAlias = tuple[str, str, Any]


def checksum(found: Iterable[Leaf]) -> str:
    digest, arrays = hashlib.sha256(), {}
    for place, _, item in found:
        if isinstance(item, np.ndarray):
            if id(item) not in arrays:
                arrays[id(item)] = hashlib.sha256(item.tobytes()).hexdigest()
            item = item.dtype.name, item.shape, arrays[id(item)]
        elif isinstance(item, (float, np.number)) or (isinstance(item, int) and item in INT64):
            item = float(item)  # as it is after reading, whatever it was before writing
        elif isinstance(item, (Format, enum.Enum)):
            item = item.name
        digest.update(ascii((place, item)).encode())
    return digest.hexdigest()[:16]


def leaves(value: Any, place: str = "$", field: str = "") -> Iterator[Leaf]:
    """Each plain value or array, with its place and the name of the field that holds it.

    A field that has its default is left out, so that a new field changes no checksum.
    """
    if dataclasses.is_dataclass(value):
        for each in dataclasses.fields(value):
            item = getattr(value, each.name)
            if isinstance(item, np.ndarray) or item != each.default:
                yield from leaves(item, f"{place}.{each.name}", each.name)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, f"{place}[{key!r}]", field)
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from leaves(item, f"{place}[{index}]", field)
    else:
        yield place, field, value
