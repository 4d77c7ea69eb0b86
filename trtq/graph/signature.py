"""A model's inputs and outputs, and the shapes they may take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    import numpy as np

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"
Feed: TypeAlias = "dict[str, Array]"
Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class TensorSpec:
    """A declared input or output.

    A dynamic dimension is a string: its symbol, or "?". `shape` is None when the rank is unknown.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None

    @property
    def is_dynamic(self) -> bool:
        return self.shape is None or any(isinstance(size, str) for size in self.shape)

    def accepts(self, shape: Shape) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            isinstance(want, str) or want == got
            for want, got in zip(self.shape, shape, strict=True)
        )

    def __str__(self) -> str:
        shape = "of any shape" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return f"{self.dtype} {shape}"


class ShapeRange(NamedTuple):
    """One input's entry in an optimization profile."""

    min: Shape
    opt: Shape
    max: Shape


Profile: TypeAlias = dict[str, ShapeRange]
Declared: TypeAlias = dict[str, tuple[int | str, ...]]
ENDS = ShapeRange._fields


def declared_shapes(inputs: Sequence[TensorSpec]) -> Declared:
    """With the names of their dimensions. An input of unknown rank has none."""
    return {spec.name: spec.shape or () for spec in inputs}


def shapes_at(profile: Profile, end: int) -> dict[str, Shape]:
    """Each input's min, opt or max shape, for an `end` of 0, 1 or 2."""
    return {name: shapes[end] for name, shapes in profile.items()}


def covers(bounds: ShapeRange, shape: Sequence[int]) -> bool:
    sizes = zip(bounds.min, shape, bounds.max, strict=False)
    return len(shape) == len(bounds.min) and all(low <= size <= high for low, size, high in sizes)


def envelope(profiles: Sequence[Profile]) -> Profile:
    """The smallest and the largest size in any of `profiles`, with the first one's opt shapes."""
    widest = {}
    for name, first in profiles[0].items() if profiles else ():
        lows = zip(*(profile[name].min for profile in profiles), strict=True)
        highs = zip(*(profile[name].max for profile in profiles), strict=True)
        widest[name] = ShapeRange(tuple(map(min, lows)), first.opt, tuple(map(max, highs)))
    return widest
