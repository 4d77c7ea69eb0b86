"""Compute on UINT8, INT8 and BOOL in FP32, where TensorRT refuses the type itself.

It takes UINT8 only as an input or an output, and casts it only to and from floats. FP32 holds every
product of two bytes exactly. A chain of such nodes stays FP32 between its ends.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper

from trtq.graph import operators as ops
from trtq.graph.ir import Graph, is_real, op_of
from trtq.graph.parser_faults import refused_bytes
from trtq.graph.protos import onnx_type
from trtq.passes.lower.rewriter import Rewriter

_WRAPPING = ("Add", "Sub", "Mul")
_EXACT = ops.MOVES | {
    *("Concat", "Where", "Min", "Max", "Clip", "Abs", "Sign", "MaxPool", "ConstantOfShape"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Mod"),
    *("ReduceMin", "ReduceMax", "ArgMin", "ArgMax", "TopK"),
}


def widen_bytes(graph: Graph) -> int:
    """Returns how many nodes were changed."""
    wide: dict[str, gs.Tensor] = {}
    changed = 0
    for node in list(graph.nodes):
        if op_of(node) in ("Cast", *ops.READ_ONLY_SHAPE):
            node.inputs[0] = wide.get(node.inputs[0].name, node.inputs[0])
        if (dtype := refused_bytes(node)) is not None and _can_widen(node):
            _widen(Rewriter(graph, node), dtype, wide)
            changed += 1
    if changed:
        graph.tidy()
    return changed


def _can_widen(node: gs.Node) -> bool:
    is_nearest = node.op == "Resize" and node.attrs.get("mode", "nearest") == "nearest"
    if node.op == "Cast":
        return node.inputs[0].dtype is not None
    return is_nearest or node.op in _EXACT or node.op in (*_WRAPPING, "Div")


def _widen(write: Rewriter, dtype: np.dtype[np.generic], wide: dict[str, gs.Tensor]) -> None:
    node = write.node
    for slot, tensor in enumerate(node.inputs):
        if tensor.name and tensor.dtype == dtype:
            node.inputs[slot] = wide.get(tensor.name) or write.cast(tensor, np.float32)
    if node.op == "Cast":
        _drop_all_but_a_byte(write)
    elif node.op == "Mod":
        node.attrs["fmod"] = node.attrs.get("fmod", 0) or int(dtype == np.uint8)
    elif node.op == "ConstantOfShape":
        value = numpy_helper.to_array(node.attrs["value"].t).astype(np.float32)
        node.attrs["value"] = helper.make_attribute("value", numpy_helper.from_array(value))
    for slot, tensor in enumerate(node.outputs):
        if not tensor.name or tensor.dtype is None or tensor.dtype != dtype:
            continue
        values, result = write.detach(slot)
        if dtype == np.bool_:
            write.make(result, "Greater", values, 0.0)
            continue
        if node.op == "Div":
            values = write("Floor", values)
        elif node.op in _WRAPPING:
            turns = write("Floor", write("Div", values, 256.0))
            values = write("Sub", values, write("Mul", turns, 256.0))
        values.dtype, wide[result.name] = np.dtype(np.float32), values
        write.make(result, "Cast", values, to=onnx_type(dtype))


def _drop_all_but_a_byte(write: Rewriter) -> None:
    """Before a Cast to UINT8. ONNX leaves a float beyond its range undefined."""
    source = write.node.inputs[0]
    if is_real(source):
        source = write("Floor", source)
    elif np.dtype(source.dtype).itemsize > 1:
        source = write("Mod", source, np.asarray(256, source.dtype))
    elif source.dtype == np.int8:
        source = write("Mod", write.cast(source, np.int32), np.int32(256))
    write.become("Cast", source, to=onnx_type(np.float32))
