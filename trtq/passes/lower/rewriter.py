"""Saying one node in other nodes, so that its name and its outputs stay."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.ir import Graph
from trtq.graph.protos import onnx_type
from trtq.graph.writer import Writer

TO_THE_END = np.iinfo(np.int32).max  # of a Slice; TensorRT 8 has no larger integer


class Rewriter(Writer):
    """What it adds is named `NODE/...`, by which `origin_of` knows it."""

    def __init__(self, graph: Graph, node: gs.Node) -> None:
        super().__init__(graph, node.name or node.op)
        self.node = node

    def become(self, op: str, *inputs: Any, **attrs: Any) -> None:
        """Make the node itself the last step."""
        self.node.op, self.node.attrs = op, attrs
        self.node.inputs = [*map(self.tensor, inputs)]

    def detach(self, slot: int = 0) -> tuple[gs.Variable, gs.Variable]:
        """Give the node a result of its own. Returns that, and the old one for a step to make."""
        old = self.node.outputs[slot]
        self.node.outputs[slot] = gs.Variable(self.graph.fresh(f"{old.name}/inner"))
        return self.node.outputs[slot], old

    def make(self, result: gs.Variable, op: str, *inputs: Any, **attrs: Any) -> None:
        step = self(op, *inputs, **attrs).inputs[0]
        step.outputs = [result]

    def cast(self, tensor: gs.Tensor, dtype: Any) -> gs.Tensor:
        if tensor.dtype is not None and tensor.dtype == dtype:
            return tensor
        if isinstance(tensor, gs.Constant):
            return self.tensor(tensor.values.astype(dtype))
        result = self("Cast", tensor, to=onnx_type(dtype))
        result.dtype = np.dtype(dtype)
        return result


def origin_of(name: str, own_names: set[str]) -> str:
    """The node among `own_names` that the node `name` is, or is a step of."""
    stem = name
    while stem and stem not in own_names:
        stem = stem.rpartition("/")[0]
    return stem or name
