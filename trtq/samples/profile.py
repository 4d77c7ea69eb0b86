"""The shapes that an engine takes: from flags, else from the data, else by default."""

from __future__ import annotations

import difflib
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from trtq.errors import InputError
from trtq.graph.signature import ENDS, Profile, Shape, ShapeRange, TensorSpec
from trtq.options import DataOptions, declared, flag_of
from trtq.options.shapes import (
    SHAPE_FIELDS,
    PartialShapes,
    ProfileFlags,
    expand_dims,
    expand_patterns,
    format_shapes,
    with_wildcards,
)
from trtq.samples.store import Samples

_IMAGE_SIZE = 256
_MOST_RANK = 8
_NAMES_SHOWN = 8
_Options = TypeVar("_Options", bound=DataOptions)


@dataclass(frozen=True)
class ProfileDraft:
    """`fixed` holds, for min, opt and max, each input's axes whose size a flag decided."""

    profile: Profile
    fixed: list[set[tuple[str, int]]]


def seen_shapes(samples: Samples) -> Profile:
    """The smallest and largest sizes of each input, and between them the shapes of one real run."""
    seen = {}
    for (name, counts), usual in zip(samples.shapes.items(), _usual_run(samples), strict=True):
        sizes = list(zip(*(shape for shape in counts if len(shape) == len(usual)), strict=True))
        seen[name] = ShapeRange(tuple(map(min, sizes)), usual, tuple(map(max, sizes)))
    return seen


def _usual_run(samples: Samples) -> tuple[Shape, ...]:
    """Each input's commonest shape if a run has those together, and else the commonest run's."""
    runs = _runs_of_the_commonest_branch(samples)
    by_input = [Counter[Shape]() for _ in samples.shapes]
    for shapes, count in runs.items():
        for counts, shape in zip(by_input, shapes, strict=True):
            counts[shape] += count
    commonest = tuple(map(_commonest, by_input))
    return commonest if commonest in runs else _commonest(runs)


def _runs_of_the_commonest_branch(samples: Samples) -> Counter[tuple[Shape, ...]]:
    """A merged decoder's first steps all have one shape, and each later step has its own. A switch
    among the inputs tells them apart."""
    switches = [
        spec.name
        for spec in samples.inputs
        if spec.dtype == bool and all(math.prod(each) == 1 for each in samples.shapes[spec.name])
    ]
    if not switches:
        return samples.run_shapes
    kinds: dict[tuple[bool, ...], Counter[tuple[Shape, ...]]] = defaultdict(Counter)
    for feed in samples:
        shapes = tuple(feed[name].shape for name in samples.shapes)
        kinds[tuple(feed[name].item() for name in switches)][shapes] += 1
    return kinds[max(kinds, key=lambda kind: (kinds[kind].total(), kind))]


def _commonest(counts: Counter[Any]) -> Any:
    return max(counts, key=lambda each: (counts[each], each))


def may_be_sizes(inputs: Sequence[TensorSpec]) -> list[str]:
    """Small integer inputs, with or without a batch axis. If the model uses one as a shape,
    TensorRT needs its values."""
    return [spec.name for spec in inputs if spec.dtype.kind == "i" and _is_short(spec.shape)]


def _is_short(shape: Sequence[int | str] | None) -> bool:
    if shape is None:
        return False
    if len(shape) > 1 and isinstance(shape[0], str):
        shape = shape[1:]
    return all(isinstance(size, int) for size in shape) and math.prod(map(int, shape)) <= _MOST_RANK


def seen_values(inputs: Sequence[TensorSpec], samples: Samples) -> Profile:
    names = [name for name in may_be_sizes(inputs) if len(samples.shapes[name]) == 1]
    rows = [[feed[name].ravel().tolist() for name in names] for feed in (samples if names else ())]
    return {
        name: ShapeRange(
            *(tuple(end.tolist()) for end in np.quantile(column, [0, 0.5, 1], 0, method="lower"))
        )
        for name, column in zip(names, zip(*rows, strict=True), strict=True)
    }


def with_input_names(options: _Options, inputs: Sequence[TensorSpec]) -> _Options:
    """`options` with the globs in its shape flags replaced by the inputs that they match."""
    expanded: dict[str, Any] = {
        field: expand_patterns(shapes, inputs)
        for field in SHAPE_FIELDS
        if (shapes := getattr(options, field))
    }
    return replace(options, **expanded) if expanded else options


def with_names(flags: ProfileFlags, inputs: Sequence[TensorSpec]) -> ProfileFlags:
    """`flags` with no globs. Refuses a name or a shape that the model does not declare."""
    specs = {spec.name: spec for spec in inputs}
    expanded = {field: expand_patterns(getattr(flags, field), inputs) for field in SHAPE_FIELDS}
    for field, shapes in expanded.items():
        flag = flag_of(field)
        for name, shape in shapes.items():
            if name not in specs:
                raise InputError(f"{flag}: the model has no input {name!r}. {_hint(name, specs)}")
            if not specs[name].accepts(shape):
                raise InputError(
                    f"{flag} gives {name!r} the shape {list(shape)}, but it is {specs[name]}. "
                    "Only dynamic dimensions can change."
                )
    symbols = dict.fromkeys(dim for spec in inputs for dim in spec.shape or () if _is_named(dim))
    known = list(map(str, symbols))
    dims = expand_dims(flags.dims, known)
    for name in dims:
        if name not in known:
            hint = _hint(name, known) if known else "It names none: use --shapes, or drop the flag."
            raise InputError(f"--dims: the model's inputs have no dimension {name!r}. {hint}")
    return ProfileFlags(dims=dims, **expanded)


def _is_named(dim: int | str) -> bool:
    return isinstance(dim, str) and dim != "?"


def _hint(name: str, known: Collection[str]) -> str:
    if close := difflib.get_close_matches(name, known, 1):
        return f"Did you mean {close[0]!r}?"
    more = f" and {len(known) - _NAMES_SHOWN} more" if len(known) > _NAMES_SHOWN else ""
    return f"It has {', '.join(list(known)[:_NAMES_SHOWN])}{more}."


def for_reading(options: DataOptions, inputs: Sequence[TensorSpec]) -> DataOptions:
    """`options` with the first profile's opt shapes as its only shapes, by input.

    Those give samples their batch, and images their size.
    """
    flags = with_names(options.asked_profiles()[0], inputs)
    wanted = PartialShapes()
    for spec in inputs:
        dims = spec.shape or ()
        if any(dim in flags.dims for dim in dims):
            sizes = [flags.dims[str(dim)][1] if dim in flags.dims else dim for dim in dims]
            wanted[spec.name] = (1 if isinstance(sizes[0], str) else sizes[0], *sizes[1:])
    wanted.update(flags.ends[1])
    own: dict[str, Any] = {name: getattr(options, name) for name in declared(DataOptions)}
    own |= dict.fromkeys((*SHAPE_FIELDS, "dims", "profile")) | {"shapes": wanted}
    return DataOptions(**own)


def size_ranges(
    inputs: Sequence[TensorSpec], options: DataOptions, spec: TensorSpec, axis: int
) -> list[tuple[int, int | None]]:
    """For each profile, the least and the most that an axis may be. None where nothing says."""
    dim = spec.shape[axis] if spec.shape and -len(spec.shape) <= axis < len(spec.shape) else "?"
    if isinstance(dim, int):
        return [(dim, dim)]
    ranges = []
    for asked in options.asked_profiles():
        flags = with_names(asked, inputs)
        low, usual, high = (
            shapes[spec.name][axis]
            if shapes.get(spec.name)
            else _symbols(inputs, flags, end).get(dim)
            for end, shapes in enumerate(flags.ends)
        )
        ranges.append(((usual or 0) if low is None else low, usual if high is None else high))
    return ranges


def length_range(
    inputs: Sequence[TensorSpec], options: DataOptions, spec: TensorSpec, axis: int
) -> tuple[int, int | None]:
    """That of `size_ranges` which reaches furthest."""
    ranges = size_ranges(inputs, options, spec, axis)
    return max(ranges, key=lambda each: math.inf if each[1] is None else each[1])


def draft_profile(
    inputs: Sequence[TensorSpec], flags: ProfileFlags, seen: Profile, size: Shape | None = None
) -> ProfileDraft:
    """For dynamic inputs. A dimension that a flag sets holds wherever its symbol recurs.

    `flags` are those of `with_names`, and `size` is an image's, for want of anything else.
    """
    symbols = [_symbols(inputs, flags, end) for end in range(3)]
    draft = ProfileDraft({}, [set(), set(), set()])
    for spec in (spec for spec in inputs if spec.is_dynamic):
        given = [shapes.get(spec.name) for shapes in flags.ends]
        base = seen.get(spec.name) or _default(spec, size, next(filter(None, given), None))
        if any(own is not None and len(own) != len(base.opt) for own in given):
            raise InputError(f"the shapes of {spec.name!r} differ in rank. Give them all the same.")
        ends = []
        for axis, dim in enumerate(spec.shape or ("?",) * len(base.opt)):
            asked = [
                own[axis] if own else table.get(dim)
                for own, table in zip(given, symbols, strict=True)
            ]
            ends.append(_ends(asked, [end[axis] for end in base]))
            for end, fixed in enumerate(draft.fixed):
                if isinstance(dim, int) or asked[end] is not None or asked[1] is not None:
                    fixed.add((spec.name, axis))
        draft.profile[spec.name] = ShapeRange(*(tuple(end[i] for end in ends) for i in range(3)))
        if any(not low <= usual <= high for low, usual, high in ends):
            low, usual, high = map(list, draft.profile[spec.name])
            raise InputError(
                f"the shapes of {spec.name!r} must rise from --min-shapes through --opt-shapes to "
                f"--max-shapes, but they are {low}, {usual} and {high}."
            )
    return draft


def check_shape_flags(inputs: Sequence[TensorSpec], options: DataOptions) -> None:
    """Refuse what the declared inputs alone rule out."""
    ranked = [spec for spec in inputs if spec.shape is not None]
    for flags in options.asked_profiles():
        draft_profile(ranked, with_names(flags, inputs), {}, options.size)


def _ends(asked: list[int | None], seen: list[int]) -> tuple[int, int, int]:
    """As in trtexec, an opt size alone fixes all three."""
    low, usual, high = asked
    if usual is not None:
        return usual if low is None else low, usual, usual if high is None else high
    usual = min(max(seen[1], low or 0), seen[1] + (low or 0) if high is None else high)
    return (
        min(seen[0], usual) if low is None else low,
        usual,
        max(seen[2], usual) if high is None else high,
    )


def _symbols(inputs: Sequence[TensorSpec], flags: ProfileFlags, end: int) -> dict[int | str, int]:
    """The size that `flags` give each named dimension at one end."""
    sizes: dict[int | str, int] = {name: ends[end] for name, ends in flags.dims.items()}
    shapes: Mapping[str, Shape] = flags.ends[end]
    for spec in inputs:
        for dim, size in zip(spec.shape or (), shapes.get(spec.name, ()), strict=False):
            if dim in flags.dims and sizes[dim] != size:
                raise InputError(
                    f"--dims gives {dim!r} the {ENDS[end]} size {sizes[dim]}, and the shape of "
                    f"{spec.name!r} gives it {size}. Drop one."
                )
            if _is_named(dim):
                sizes[dim] = size
    return sizes


def _default(spec: TensorSpec, image: Shape | None, given: Shape | None) -> ShapeRange:
    if spec.shape is None and given is None:
        raise InputError(f"input {spec.name!r} has no declared rank. Give its shape with --shapes.")
    dims = list(spec.shape or given or ())
    if len(dims) == 4:
        first = dims[1] in (1, 3, 4) or all(isinstance(dim, str) for dim in dims[2:])
        spatial = (2, 3) if first else (1, 2) if isinstance(dims[2], str) else ()
        for axis, size in zip(spatial, image or (_IMAGE_SIZE,) * 2, strict=False):
            dims[axis] = size if isinstance(dims[axis], str) else dims[axis]
    shape = tuple(1 if isinstance(dim, str) else dim for dim in dims)
    return ShapeRange(shape, shape, shape)


def shapes_to_fill_in(inputs: Sequence[TensorSpec]) -> str:
    blanks = {
        spec.name: [str(dim).upper().replace("?", "N") for dim in spec.shape or "?"]
        for spec in inputs
        if spec.is_dynamic
    }
    static = [spec.name for spec in inputs if not spec.is_dynamic]
    return f"--shapes {format_shapes(with_wildcards(blanks, static))}"
