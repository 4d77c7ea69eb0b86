"""trtexec's shape syntax: `x:1x3x256x256,'in:0':1x4`."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence

from trtq.errors import InputError
from trtq.signature import Shape

_ENTRY = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]+)):\s*(scalar|\d+(?:[xX]\d+)*)\s*(?:,|$)""")


def parse_shapes(value: str | Mapping[str, Sequence[int]], flag: str) -> dict[str, Shape]:
    problem = InputError(
        f"{flag} {value!r} is not understood. Write NAME:1x3x224x224, with commas between inputs."
    )
    if not isinstance(value, str):
        try:
            shapes = {name: tuple(map(operator.index, dims)) for name, dims in value.items()}
        except (TypeError, AttributeError):
            raise problem from None
        if any(size < 0 for dims in shapes.values() for size in dims):
            raise problem
        return shapes
    shapes, position = {}, 0
    while position < len(value) or not shapes:
        if not (match := _ENTRY.match(value, position)):
            raise problem
        dims = () if match[4] == "scalar" else tuple(map(int, match[4].lower().split("x")))
        shapes[match[1] or match[2] or match[3]] = dims
        position = match.end()
    return shapes


def format_shapes(shapes: Mapping[str, Sequence[int | str]]) -> str:
    def entry(name: str, dims: Sequence[int | str]) -> str:
        quoted = f"'{name}'" if re.search("[:,]", name) else name
        return f"{quoted}:{'x'.join(map(str, dims)) or 'scalar'}"

    return ",".join(entry(name, dims) for name, dims in shapes.items())
