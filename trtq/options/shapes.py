"""The two ways to write shapes: trtexec's `x:1x3x256x256,'in:0':1x4`, and `batch=1:4:8,seq=128`."""

from __future__ import annotations

import fnmatch
import operator
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from trtq.errors import InputError
from trtq.graph.signature import Shape, TensorSpec

MAX_SIZE = 2**31 - 1  # of one dimension, in TensorRT
_ENTRY = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]+)):\s*(scalar|\d+(?:[xX]\d+)*)\s*(?:,|$)""")
_LONGEST_QUOTE = 200

Dims: TypeAlias = dict[str, tuple[int, int, int]]  # each named dimension's min, opt and max
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class ProfileFlags:
    """What was asked of one optimization profile. The fields are named as the options are."""

    shapes: dict[str, Shape] = field(default_factory=dict)
    min_shapes: dict[str, Shape] = field(default_factory=dict)
    opt_shapes: dict[str, Shape] = field(default_factory=dict)
    max_shapes: dict[str, Shape] = field(default_factory=dict)
    dims: Dims = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    @property
    def ends(self) -> list[dict[str, Shape]]:
        """The min, opt and max shapes that were given by input."""
        return [self.min_shapes, self.shapes | self.opt_shapes, self.max_shapes]


SHAPE_FIELDS = ("shapes", "min_shapes", "opt_shapes", "max_shapes")


class PartialShapes(dict[str, Any]):
    """Shapes that follow from `--dims`, in which a dimension that it leaves open keeps its name."""


def parse_shapes(value: str | Mapping[str, Sequence[int]], flag: str) -> dict[str, Shape]:
    if isinstance(value, PartialShapes):
        return value
    problem = InputError(
        f"{flag}{_quoted(value)} is not understood. Write NAME:1x3x224x224, with commas between "
        "inputs."
    )
    if not isinstance(value, str):
        if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
            raise problem
        return {name: _sizes(dims, "[xX]", flag, problem) for name, dims in value.items()}
    entries: list[tuple[str, Shape]] = []
    position = 0
    while position < len(value) or not entries:
        if not (match := _ENTRY.match(value, position)):
            raise problem
        dims = () if match[4] == "scalar" else _sizes(match[4], "[xX]", flag, problem)
        entries.append((match[1] or match[2] or match[3], dims))
        position = match.end()
    return _once_each(entries, flag)


def parse_dims(value: str | Mapping[str, Any], flag: str) -> Dims:
    """One profile's sizes. In a mapping, each is a number, three of them, or text such as 1:4:8."""
    problem = InputError(
        f"{flag}{_quoted(value)} is not understood. Write NAME=SIZE or NAME=MIN:OPT:MAX, with "
        "commas between dimensions, as in batch=1:4:8,seq=128."
    )
    if isinstance(value, str):
        parts = [entry.rpartition("=") for entry in value.strip().rstrip(",").split(",")]
        given = [(name.strip(), sizes) for name, _, sizes in parts]
    elif isinstance(value, Mapping):
        given = list(value.items())
    else:
        raise problem
    entries = []
    for name, written in given:
        is_several = isinstance(written, Iterable)
        sizes = _sizes(written if is_several else [written], ":", flag, problem)
        if not name or not isinstance(name, str) or len(sizes) not in (1, 3):
            raise problem
        low, usual, high = sizes if len(sizes) == 3 else sizes * 3
        if not low <= usual <= high:
            raise InputError(
                f"{flag}: the sizes of {name!r} must rise from min through opt to max, but they "
                f"are {low}:{usual}:{high}."
            )
        entries.append((name, (low, usual, high)))
    return _once_each(entries, flag)


def parse_profile(value: ProfileFlags | Mapping[str, Any], flag: str) -> ProfileFlags:
    """What follows one `--profile N`: a mapping with the keys of the shape options, and `dims`."""
    if isinstance(value, ProfileFlags):
        return value
    keys = (*SHAPE_FIELDS, "dims")
    problem = InputError(f"each {flag} takes one or more of {', '.join(keys)}, and nothing else.")
    if not isinstance(value, Mapping) or not value:
        raise problem
    parts = []
    for key, written in value.items():
        name = str(key).replace("-", "_").replace("Shapes", "_shapes")
        if name not in keys:
            raise problem
        parse = parse_dims if name == "dims" else parse_shapes
        parsed: dict[str, Any] = {name: parse(written, _flag_of(name))}
        parts.append(ProfileFlags(**parsed))
    return _joined(parts)


def each_profile(
    common: ProfileFlags, dims: Sequence[Dims], sections: Sequence[ProfileFlags]
) -> tuple[ProfileFlags, ...]:
    """One for each `--profile`, or else for each `--dims`, and at least one. `common` is in all."""
    repeats = [ProfileFlags(dims=each) for each in dims]
    if not sections:
        return tuple(_joined([common, each]) for each in repeats) or (common,)
    if len(repeats) > 1:
        raise InputError(
            "a repeated --dims and --profile both make profiles. Put each --dims after its own "
            "--profile N, or drop --profile."
        )
    return tuple(_joined([common, *repeats, section]) for section in sections)


def _joined(parts: Sequence[ProfileFlags]) -> ProfileFlags:
    joined: dict[str, Any] = {}
    for name in (*SHAPE_FIELDS, "dims"):
        entries = [entry for part in parts for entry in getattr(part, name).items()]
        joined[name] = _once_each(entries, _flag_of(name))
    return ProfileFlags(**joined)


def _flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _once_each(entries: Iterable[tuple[str, T]], flag: str) -> dict[str, T]:
    """Refuses a name that comes with two different values."""
    found: dict[str, T] = {}
    for name, value in entries:
        if found.setdefault(name, value) != value:
            raise InputError(
                f"{flag} gives {name!r} twice, as {found[name]} and as {value}. Drop one. For "
                "several profiles, repeat --dims, or put --profile N before each one's shape flags."
            )
    return found


def _sizes(written: Any, separator: str, flag: str, problem: InputError) -> Shape:
    try:
        if isinstance(written, str):
            sizes = tuple(map(int, re.split(separator, written)))
        elif any(isinstance(size, bool) for size in written):
            raise problem
        else:
            sizes = tuple(map(operator.index, written))
    except (TypeError, ValueError):
        raise problem from None
    if min(sizes, default=0) < 0:
        raise problem
    if max(sizes, default=0) > MAX_SIZE:
        raise InputError(f"{flag} has a size over {MAX_SIZE:,}, the most that TensorRT takes.")
    return sizes


def _quoted(value: object) -> str:
    """With a space before it, or nothing for a value that is no short text."""
    return f" {value!r}" if isinstance(value, str) and len(value) <= _LONGEST_QUOTE else ""


def expand_patterns(shapes: Mapping[str, Shape], inputs: Sequence[TensorSpec]) -> dict[str, Shape]:
    """Replace each glob, such as `*` or `past.*.key`, by the inputs that it matches.

    An input's own name comes before any glob, and a longer glob before a shorter. A glob passes
    over a static input of another shape, unless it matches nothing else. One that matches nothing
    stays, for the caller to refuse.
    """
    names = {spec.name for spec in inputs}
    expanded = {}
    for pattern in sorted((key for key in shapes if key not in names), key=len):
        shape = shapes[pattern]
        matched = [spec for spec in inputs if _matches(pattern, spec.name)]
        settable = [spec for spec in matched if spec.is_dynamic or spec.accepts(shape)]
        for name in [spec.name for spec in settable or matched] or [pattern]:
            expanded[name] = shape
    return expanded | {name: shape for name, shape in shapes.items() if name in names}


def expand_dims(dims: Dims, known: Collection[str]) -> Dims:
    """Likewise for the names of dimensions."""
    expanded = {}
    for pattern in sorted((key for key in dims if key not in known), key=len):
        for name in [name for name in known if _matches(pattern, name)] or [pattern]:
            expanded[name] = dims[pattern]
    return expanded | {name: sizes for name, sizes in dims.items() if name in known}


def _matches(pattern: str, name: str) -> bool:
    """trtexec knows only `*`, so brackets may also stand for themselves."""
    literal = pattern.replace("[", "[[]")
    return fnmatch.fnmatchcase(name, literal) or fnmatch.fnmatchcase(name, pattern)


def format_shapes(shapes: Mapping[str, Sequence[int | str]]) -> str:
    def entry(name: str, dims: Sequence[int | str]) -> str:
        quoted = f"'{name}'" if re.search("[:,]", name) else name
        return f"{quoted}:{'x'.join(map(str, dims)) or 'scalar'}"

    return ",".join(entry(name, dims) for name, dims in shapes.items())


def format_dims(dims: Mapping[str, Sequence[int]]) -> str:
    def entry(name: str, sizes: Sequence[int]) -> str:
        return f"{name}={sizes[0] if len(set(sizes)) == 1 else ':'.join(map(str, sizes))}"

    return ",".join(entry(name, sizes) for name, sizes in dims.items())


def with_wildcards(shapes: Mapping[str, T], others: Collection[str]) -> dict[str, T]:
    """`shapes`, with one `PREFIX*` for each family of numbered inputs that share a value.

    This is the inverse of `expand_patterns`, in the one form that trtexec knows too. No pattern
    matches an input of another value, one in `others`, or one that another pattern matches.
    """
    shortened: dict[str, T] = {}
    for name, value in shapes.items():
        prefix = re.split(r"\d", name)[0]
        family = [each for each in (*shapes, *others) if each.startswith(prefix)]
        are_alike = all(
            each in shapes and shapes[each] == value and re.split(r"\d", each)[0] == prefix
            for each in family
        )
        is_plain = prefix and not re.search(r"[*?\[]", prefix)
        shortened[f"{prefix}*" if is_plain and are_alike and len(family) > 2 else name] = value
    return shortened
