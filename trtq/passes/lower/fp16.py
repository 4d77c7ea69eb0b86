"""Convert nodes to FP16 by their types, which is the only way that TensorRT 11 has.

The model's inputs and outputs keep their names and types.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.constants import cast, is_constant
from trtq.graph.ir import Graph, made_by, reroute
from trtq.graph.protos import onnx_type
from trtq.plan.narrowing import fp16_slots, is_fp32, takes_any_type

_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)


def convert_to_fp16(
    graph: Graph, nodes: Collection[str], untouched: Collection[tuple[str, int]] = ()
) -> None:
    """`untouched` are constant inputs, by node and slot, that stay FP32 to be quantized from."""
    casts = _Casts(graph)
    narrowed: set[str] = set()  # tensors that were FP32
    outputs = {tensor.name for tensor in graph.outputs}
    for node in list(graph.nodes):
        if takes_any_type(node):
            continue
        halves = fp16_slots(node, graph.opset) if node.name in nodes else None
        for slot, tensor in enumerate(node.inputs):
            if (tensor.name in narrowed or is_fp32(tensor)) and (node.name, slot) not in untouched:
                node.inputs[slot] = casts.to(tensor, _HALF if slot in (halves or ()) else _SINGLE)
        if halves is None:
            continue
        for slot, tensor in enumerate(node.outputs):
            if is_fp32(tensor):
                result = _behind_a_cast(graph, node, slot) if tensor.name in outputs else tensor
                result.dtype = _HALF
                narrowed.add(result.name)
    graph.tidy()


def _behind_a_cast(graph: Graph, node: gs.Node, slot: int) -> gs.Variable:
    """Give `node` a result of its own, from which a Cast makes the model's output."""
    output = node.outputs[slot]
    inner = gs.Variable(graph.fresh(f"{output.name}/fp16"), shape=output.shape)
    node.outputs[slot] = inner
    reroute(output, inner, list(output.outputs))
    graph.add_node("Cast", [inner], [output], to=onnx_type(_SINGLE))
    return inner


class _Casts:
    """One copy of each tensor in each type."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._copies: dict[tuple[str, Any], gs.Tensor] = {}

    def to(self, tensor: gs.Tensor, dtype: np.dtype[Any]) -> gs.Tensor:
        if tensor.dtype == dtype:
            return tensor
        if (tensor.name, dtype) not in self._copies:
            self._copies[tensor.name, dtype] = self._copy(tensor, dtype)
        return self._copies[tensor.name, dtype]

    def _copy(self, tensor: gs.Tensor, dtype: np.dtype[Any]) -> gs.Tensor:
        name = f"{tensor.name}/{'fp16' if dtype == _HALF else 'fp32'}"
        if is_constant(tensor):
            return cast(self._graph.fresh(name), tensor, dtype)
        if is_fp32(tensor) and made_by(tensor) == "Cast":
            widened = tensor.inputs[0].inputs[0]
            if widened.dtype is not None and widened.dtype == dtype:
                return widened
        copy = self._graph.add("Cast", [tensor], name, dtype, to=onnx_type(dtype))
        copy.shape = tensor.shape
        return copy
