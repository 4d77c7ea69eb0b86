"""Make a profile's shapes fit together, by changing only the sizes that no flag gave.

TensorRT needs the min, the opt and the max shapes each to be a feed that the model takes. The
largest size of each dimension seldom is one: with a KV cache, total = past + seq, and no sample has
both the longest past and the longest seq. So where the model refuses an end, each open dimension is
tried as a sum, a copy, a multiple or a product of the others, in the proportions of a real sample.
A change stays if the model gets further with it.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from trtq.graph.signature import Profile, Shape, ShapeRange, TensorSpec
from trtq.options.shapes import MAX_SIZE
from trtq.samples.profile import ProfileDraft

_MIN, _OPT, _MAX = range(3)
_MOST_TRIALS = 150  # for each end
_MOST_RELATED = 12  # dimensions, as the pairs among them are tried

# How many nodes the model gets through with these shapes, or None if it takes them.
Reach = Callable[[dict[str, Shape]], int | None]


@dataclass
class _Dimension:
    """Axes that have one size. `sizes` and `is_fixed` are for min, opt and max."""

    axes: list[tuple[str, int]]
    sizes: list[int]
    is_fixed: tuple[bool, ...]
    in_sample: int | None


def fit_together(
    inputs: Sequence[TensorSpec], draft: ProfileDraft, seen: Profile, reach: Reach
) -> Profile:
    """An end that nothing mends stays as it was drafted, for the caller to refuse."""
    dims = _dimensions(inputs, draft, seen)

    def reach_at(end: int) -> int | None:
        return reach(_shapes(draft.profile, dims, end))

    for end in (_OPT, _MIN, _MAX):
        drafted = [dim.sizes[end] for dim in dims]
        if _mend(dims, end, reach_at):
            _replace_broadcasts(dims, end, reach_at)
        else:
            for dim, size in zip(dims, drafted, strict=True):
                dim.sizes[end] = size
        for dim in dims:
            dim.sizes[_MIN] = min(dim.sizes[_MIN], dim.sizes[_OPT])
            dim.sizes[_MAX] = max(dim.sizes[_MAX], dim.sizes[_OPT])
    ends = [_shapes(draft.profile, dims, end) for end in range(3)]
    return {name: ShapeRange(*(shapes[name] for shapes in ends)) for name in draft.profile}


def _dimensions(
    inputs: Sequence[TensorSpec], draft: ProfileDraft, seen: Profile
) -> list[_Dimension]:
    """Axes go together if they share a name, or else if their inputs differ only in a number."""
    uses = Counter(dim for spec in inputs for dim in spec.shape or ())
    found: dict[object, _Dimension] = {}
    for spec in (spec for spec in inputs if spec.name in draft.profile):
        shapes = draft.profile[spec.name]
        for axis, declared in enumerate(spec.shape or ("?",) * len(shapes.opt)):
            if isinstance(declared, int):
                continue
            is_shared = declared != "?" and uses[declared] > 1
            family = declared if is_shared else (re.sub(r"\d+", "", spec.name), axis)
            sizes = [shape[axis] for shape in shapes]
            is_fixed = tuple((spec.name, axis) in fixed for fixed in draft.fixed)
            in_sample = seen[spec.name].opt[axis] if spec.name in seen else None
            new = _Dimension([], sizes, is_fixed, in_sample)
            found.setdefault((family, *sizes, is_fixed), new).axes.append((spec.name, axis))
    return list(found.values())


def _shapes(profile: Profile, dims: Sequence[_Dimension], end: int) -> dict[str, Shape]:
    shapes = {name: list(each[end]) for name, each in profile.items()}
    for dim in dims:
        for name, axis in dim.axes:
            shapes[name][axis] = dim.sizes[end]
    return {name: tuple(shape) for name, shape in shapes.items()}


def _mend(dims: Sequence[_Dimension], end: int, reach: Callable[[int], int | None]) -> bool:
    """Change the sizes at `end`, and say whether the model then takes them."""
    reached, trials = reach(end), 0
    while reached is not None and trials < _MOST_TRIALS:
        best: tuple[_Dimension, int] | None = None
        for dim, size in _changes(dims, end)[: _MOST_TRIALS - trials]:
            before, dim.sizes[end] = dim.sizes[end], size
            further, trials = reach(end), trials + 1
            if further is None:
                return True
            dim.sizes[end] = before
            if further > reached:
                reached, best = further, (dim, size)
        if best is None:
            break
        best[0].sizes[end] = best[1]
    if reached is None:
        return True
    for dim in dims:  # the last resort is not to vary what was left open
        if not dim.is_fixed[end]:
            dim.sizes[end] = dim.sizes[_OPT]
    return reach(end) is None


def _replace_broadcasts(
    dims: Sequence[_Dimension], end: int, reach: Callable[[int], int | None]
) -> None:
    """With no sample to go by, a size is 1, which broadcasting lets pass even for a mask's length.
    If the model takes the sum of two others there and not one more, that sum is what it wants."""

    def takes(dim: _Dimension, size: int) -> bool:
        before, dim.sizes[end] = dim.sizes[end], size
        reached = reach(end)
        dim.sizes[end] = before
        return reached is None

    for dim in dims[:_MOST_RELATED]:
        if dim.in_sample is not None or dim.is_fixed[end] or dim.sizes[end] != 1:
            continue
        others = [other.sizes[end] for other in dims[:_MOST_RELATED] if other is not dim]
        sums = sorted({a + b for a, b in itertools.combinations(others, 2)})
        allowed = (size for size in sums if size > 1 and _is_in_order(dim, end, size))
        size = next((size for size in allowed if takes(dim, size)), None)
        if size is not None and not takes(dim, size + 1) and not takes(dim, 2 * size):
            dim.sizes[end] = size


def _changes(dims: Sequence[_Dimension], end: int) -> list[tuple[_Dimension, int]]:
    """The likeliest first. A doubtful size of 1 comes last, since broadcasting hides its being
    wrong, and before that one that would leave some samples outside the profile."""
    ranked: dict[tuple[int, int], tuple[bool, bool, int, bool, int]] = {}
    for index, dim in enumerate(dims):
        if dim.is_fixed[end]:
            continue
        others = [other for other in dims if other is not dim][:_MOST_RELATED]
        now = dim.sizes[end]
        for doubt, size in _related_sizes(dim, others, end):
            if size != now and _is_in_order(dim, end, size):
                narrows = size > now if end == _MIN else end == _MAX and size < now
                rank = (size <= 1 and doubt > 0, narrows, doubt, size <= 1, -index)
                ranked[index, size] = min(rank, ranked.get((index, size), rank))
    return [(dims[index], size) for index, size in sorted(ranked, key=ranked.__getitem__)]


def _is_in_order(dim: _Dimension, end: int, size: int) -> bool:
    low, usual, high = dim.sizes
    if not 0 <= size <= MAX_SIZE or (size == 0 and low > 0):
        return False
    if end != _OPT:
        return size <= usual if end == _MIN else size >= usual
    return (size >= low or not dim.is_fixed[_MIN]) and (size <= high or not dim.is_fixed[_MAX])


def _related_sizes(
    dim: _Dimension, others: Sequence[_Dimension], end: int
) -> Iterator[tuple[int, int]]:
    """Sizes that `dim` may have to take, each after a number that grows with the doubt in it."""
    own = dim.in_sample
    for a, b in itertools.permutations(others, 2):
        first, second = a.sizes[end], b.sizes[end]
        if own is None or a.in_sample is None or b.in_sample is None:
            yield 2, first + second
            if a.is_fixed[end]:
                yield 3, first - second
            continue
        yield (0 if own == a.in_sample + b.in_sample else 3), first + second
        yield (1 if own == a.in_sample - b.in_sample else 4), first - second
        yield 5, first + second + own - a.in_sample - b.in_sample
        if a.in_sample * b.in_sample:
            yield 3, own * first * second // (a.in_sample * b.in_sample)
    for other in others:
        size = other.sizes[end]
        if own is None or other.in_sample is None:
            if other.is_fixed[end]:
                yield 1, size
            continue
        yield (1 if own == other.in_sample else 3), size + own - other.in_sample
        if other.in_sample:
            yield 2, own * size // other.in_sample
