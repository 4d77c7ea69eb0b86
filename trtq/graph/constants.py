"""Constants that are computed when read and never kept, so that a model need not fit in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs
from onnx import numpy_helper

from trtq.graph.protos import is_four_bits
from trtq.graph.signature import Array

_EAGER_ELEMENTS = 1 << 14
_HALVES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))


class LazyConstant(gs.Constant):
    """`narrow`, if set, is a half-size constant that this one merely widens."""

    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        dtype: Any,
        compute: Callable[[], Array],
        narrow: gs.Constant | None = None,
    ) -> None:
        super().__init__(name, np.broadcast_to(np.zeros((), dtype), tuple(shape)))
        self._compute, self.narrow = compute, narrow

    @property
    def values(self) -> Array:
        return np.asarray(self._compute(), self.dtype)

    def copy(self) -> LazyConstant:
        return LazyConstant(self.name, self.shape, self.dtype, self._compute, self.narrow)


def is_constant(tensor: gs.Tensor) -> bool:
    return isinstance(tensor, gs.Constant)


def size_of(constant: gs.Constant) -> int:
    return math.prod(constant.shape)


def bytes_of(constant: gs.Constant) -> int:
    return size_of(constant) * int(np.dtype(constant.dtype).itemsize)


def stored_size(constant: gs.Constant) -> int:
    """In an ONNX file, in bytes."""
    return (size_of(constant) + 1) // 2 if is_four_bits(constant.dtype) else bytes_of(constant)


def stored_bytes(constant: gs.Constant) -> Array:
    """As an ONNX file holds them."""
    if is_four_bits(constant.dtype):
        return np.frombuffer(numpy_helper.from_array(constant.values).raw_data, np.uint8)
    return np.ascontiguousarray(constant.values).reshape(-1).view(np.uint8)


def derive(
    name: str,
    parent: gs.Constant,
    change: Callable[[Array], Array],
    *,
    dtype: Any = None,
    shape: Sequence[int] | None = None,
) -> gs.Constant:
    """`change(parent.values)`, computed now if it is small and on each read otherwise."""
    dtype = parent.dtype if dtype is None else dtype
    if size_of(parent) <= _EAGER_ELEMENTS:
        return gs.Constant(name, np.asarray(change(parent.values), dtype))
    source = parent.copy()  # detached, so that it keeps no graph alive
    shape = parent.shape if shape is None else shape
    return LazyConstant(name, shape, dtype, lambda: change(source.values))


def cast(name: str, parent: gs.Constant, dtype: Any) -> gs.Constant:
    def change(values: Array) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            return values.astype(dtype, copy=False)

    result = derive(name, parent, change, dtype=dtype)
    if isinstance(result, LazyConstant) and parent.dtype in _HALVES and dtype == np.float32:
        result.narrow = parent.copy()
    return result


def along(vector: Array, axis: int, rank: int) -> Array:
    """`vector` shaped to broadcast along `axis` of a tensor of `rank`."""
    return vector.reshape(-1, *[1] * (rank - 1 - axis % rank))
