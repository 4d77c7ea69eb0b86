"""Appending arithmetic to a graph as one would write it."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.ir import Graph
from trtq.graph.signature import Array

PRIME_PERIOD = 65521  # a table of this length lines up with no tensor's rows
_FIRST_WITH_AXES_INPUT = 18  # ReduceSum has had it since 13


class Writer:
    """`write("Mul", x, 0.5)`. Python floats become FP32 constants and ints INT64 ones."""

    def __init__(self, graph: Graph, prefix: str) -> None:
        self.graph, self._prefix = graph, prefix

    def __call__(self, op: str, *inputs: Any, **attrs: Any) -> gs.Variable:
        return self.graph.add(op, [*map(self.tensor, inputs)], f"{self._prefix}/{op}", **attrs)

    def tensor(self, value: Any) -> gs.Tensor:
        if isinstance(value, gs.Tensor):
            return value
        dtype = {float: np.float32, int: np.int64}.get(type(value))
        return self.graph.constant(f"{self._prefix}/constant", value, dtype)

    def ints(self, *values: int) -> gs.Tensor:
        return self.tensor(np.array(values, np.int64))

    def reduce(self, op: str, tensor: gs.Tensor, axes: list[int], **attrs: Any) -> gs.Variable:
        if op == "ReduceSum" or self.graph.opset >= _FIRST_WITH_AXES_INPUT:
            return self(op, tensor, self.ints(*axes), **attrs)
        return self(op, tensor, axes=axes, **attrs)

    def positions(self, shape: gs.Tensor) -> gs.Variable:
        """Each element's flat index, for a tensor of `shape`."""
        count = self("ReduceProd", shape, keepdims=0)
        return self("Reshape", self("Range", 0, count, 1), shape, allowzero=1)

    def repeated(self, table: Array, shape: gs.Tensor, start: Any = 0) -> gs.Variable:
        """A tensor of `shape` filled from `table`, over and over."""
        indices = self("Mod", self("Add", self.positions(shape), start), len(table))
        return self("Gather", table.astype(np.float32), indices)
