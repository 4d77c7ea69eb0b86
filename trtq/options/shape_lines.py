"""Shapes in few words, however many inputs there are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trtq.graph.signature import ENDS, Declared, Profile, Shape, ShapeRange, shapes_at
from trtq.options.shapes import format_dims, format_shapes, with_wildcards

_FEW_INPUTS = 3  # up to this many are listed one by one
_MOST_ENTRIES = 6


def describe_shapes(shapes: Mapping[str, Shape], declared: Declared) -> str:
    """One feed's shapes, as `--shapes` takes them, or for many inputs as `--dims` does."""
    profile = {name: ShapeRange(shape, shape, shape) for name, shape in shapes.items()}
    return _by_dimension(profile, declared) or _by_input(shapes)


def profile_lines(profiles: Sequence[Profile], declared: Declared) -> list[str]:
    lines = []
    for number, profile in enumerate(profiles):
        low, high = shapes_at(profile, 0), shapes_at(profile, 2)
        if by_dimension := _by_dimension(profile, declared):
            own = [f"{by_dimension} only" if low == high else f"{by_dimension} (min:opt:max)"]
        elif low == high:
            own = [f"{_by_input(low)} only"]
        else:
            own = [f"{ENDS[end]} {_by_input(shapes_at(profile, end))}" for end in range(3)]
        lead = f"profile {number}: " if len(profiles) > 1 else ""
        lines += [lead + own[0], *(" " * len(lead) + line for line in own[1:])]
    if len(profiles) > 1 or (profiles and _by_dimension(profiles[0], declared)):
        lines.append("change with --dims; each repeat of it is another profile")
    elif profiles:
        lines.append("widen with --min-shapes, --opt-shapes and --max-shapes")
    return lines


def _by_input(shapes: Mapping[str, Shape]) -> str:
    if len(shapes) <= _FEW_INPUTS:
        return format_shapes(shapes)
    entries = list(with_wildcards(shapes, ()).items())
    more = len(entries) - _MOST_ENTRIES
    shown = format_shapes(dict(entries[:_MOST_ENTRIES]))
    return f"{shown} and {more} more" if more > 0 else shown


def _by_dimension(profile: Profile, declared: Declared) -> str | None:
    """None unless the inputs are many, and a few names tell all of their sizes."""
    if len(profile) <= _FEW_INPUTS:
        return None
    dims: dict[str, tuple[int, ...]] = {}
    for name, shapes in profile.items():
        if len(declared.get(name, ())) != len(shapes.opt):
            return None
        for dim, *sizes in zip(declared[name], *shapes, strict=False):
            if isinstance(dim, int):
                continue
            if dim == "?" or dims.setdefault(dim, tuple(sizes)) != tuple(sizes):
                return None
    return format_dims(dims) if len(dims) <= 2 * _MOST_ENTRIES else None
