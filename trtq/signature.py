"""A model's inputs and outputs, and the shapes they may take."""

from __future__ import annotations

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
