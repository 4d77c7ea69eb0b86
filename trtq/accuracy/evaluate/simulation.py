"""Running a Q/DQ graph so that every node and every type means just what it says.

ONNX Runtime's fusions would swap in its own integer kernels, so they are off. Its FP16
QuantizeLinear truncates in some releases, so each Q divides in FP32, as TensorRT does. Its CPU
provider runs a chain of FP16 nodes in FP32, so each FP16 tensor is rounded on purpose. TensorRT
keeps some values inside a fused kernel wider, which makes this the pessimistic end. An INT8 layer
reads its input's codes, so the result of that DQ is never rounded.
"""

from __future__ import annotations

import functools

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtq.graph.constants import LazyConstant, cast, derive, is_constant
from trtq.graph.convert import rewrite_bodies
from trtq.graph.ir import Graph, made_by, op_of, producer
from trtq.graph.operators import LAYER_OPS, MOVES
from trtq.graph.quantizers import Quantizer, ScaleLayout, wrong_length
from trtq.graph.signature import Array
from trtq.graph.types import infer_types
from trtq.ort.session import Session
from trtq.targets.formats import FP8, INT4

# Their FP16 results are exact already.
_NEVER_ROUND = MOVES | {"Constant", "DequantizeLinear", "Concat", "Relu", "MaxPool"}


def simulation(graph: Graph, device: str, workers: int = 1, runs: int | None = None) -> Session:
    """Takes `graph` over. Its tensors must have their types."""
    _dequantize_weights(graph)  # not in bodies, where they would have to go into the message
    _make_literal(graph)
    return Session(graph, device, workers=workers, runs=runs)


def _make_literal(graph: Graph, *, is_body: bool = False) -> int:
    """Returns the number of changes."""
    changes = _round_fp16_results(graph)
    changes += _divide_in_fp32(graph) + _compute_in_fp32(graph, layers=not is_body)
    graph.tidy()
    return changes + rewrite_bodies(graph, _make_body_literal)


def _make_body_literal(body: Graph) -> int:
    infer_types(body)
    return _make_literal(body, is_body=True)


def _dequantize_weights(graph: Graph) -> None:
    """ONNX Runtime would do so on each run, and from FP8 or INT4, or to FP16, that is most of
    its time."""
    weights = [Quantizer(node) for node in graph.nodes if _is_slow_weight_dq(node)]
    for each in weights:
        codes, scale = each.node.inputs[:2]
        change = functools.partial(_dequantized, each.layout, scale.values)
        values = derive(graph.fresh(codes.name), codes, change, dtype=scale.dtype)
        graph.replace(each.node.outputs[0], values)
    graph.tidy()


def _is_slow_weight_dq(node: gs.Node) -> bool:
    if op_of(node) != "DequantizeLinear" or not all(map(is_constant, node.inputs)):
        return False
    each = Quantizer(node)
    is_plain = "output_dtype" not in node.attrs and not np.any(each.zero)
    if each.code_type == np.int8 and node.inputs[1].dtype == np.float16:
        return is_plain and not wrong_length(each, each.weight_shape)
    return is_plain and each.code_type in (FP8.dtype, INT4.dtype)


def _dequantized(layout: ScaleLayout, scale: Array, codes: Array) -> Array:
    if codes.dtype == np.int8:
        result = codes.astype(np.float32)
    else:
        values = np.arange(256, dtype=np.uint8).view(codes.dtype).astype(np.float32)
        result = values[codes.view(np.uint8)]  # faster than a cast
    result *= layout.spread(scale.astype(np.float32), codes.shape)
    return np.asarray(result)


def _round_fp16_results(graph: Graph) -> int:
    """Two Identity nodes are what ONNX Runtime leaves in FP16. It would widen one alone."""
    count = 0
    for node in list(graph.nodes):
        for slot, result in enumerate(node.outputs):
            if result.dtype is None or result.dtype != np.float16 or op_of(node) in _NEVER_ROUND:
                continue
            if "Sequence" in node.op or "Optional" in node.op:
                continue
            node.outputs[slot] = gs.Variable(graph.fresh(f"{result.name}/wide"), result.dtype)
            copy = graph.add("Identity", [node.outputs[slot]], f"{result.name}/rounded")
            graph.add_node("Identity", [copy], [result])
            count += 1
    return count


def _divide_in_fp32(graph: Graph) -> int:
    quantizers = [node for node in graph.nodes if op_of(node) == "QuantizeLinear"]
    in_fp16 = [node for node in quantizers if node.inputs[1].dtype == np.float16]
    for node in in_fp16:
        for slot, tensor in enumerate(node.inputs[:2]):
            node.inputs[slot] = _widened(graph, tensor)
    return len(in_fp16)


def _compute_in_fp32(graph: Graph, *, layers: bool) -> int:
    """ONNX Runtime's FP16 Clip is slow, and it would widen a layer's weight again on each run. A
    body's `layers` are left, as their wide weights would have to go into the message."""

    def is_slow(node: gs.Node) -> bool:
        has_weight = any(isinstance(tensor, LazyConstant) for tensor in node.inputs)
        is_layer = layers and op_of(node) in LAYER_OPS
        reads_codes = any(map(_is_from_int8, node.inputs))
        return op_of(node) == "Clip" or (is_layer and (has_weight or reads_codes))

    in_fp16 = [n for n in graph.nodes if is_slow(n) and n.outputs[0].dtype == np.float16]
    for node in in_fp16:
        for slot, tensor in enumerate(node.inputs):
            if tensor.name:
                node.inputs[slot] = _widened(graph, tensor)
        result = node.outputs[0]
        node.outputs[0] = gs.Variable(graph.fresh(result.name), np.dtype(np.float32))
        graph.add_node("Cast", [node.outputs[0]], [result], to=TensorProto.FLOAT16)
    return len(in_fp16)


def _widened(graph: Graph, tensor: gs.Tensor) -> gs.Tensor:
    if is_constant(tensor):
        return cast(graph.fresh(tensor.name), tensor, np.float32)
    if _is_from_int8(tensor):
        node = producer(tensor)
        codes, scale, *zero = node.inputs
        inputs = [codes, _widened(graph, scale), *zero]
        return graph.add(node.op, inputs, tensor.name, np.float32, **node.attrs)
    return graph.add("Cast", [tensor], tensor.name, to=TensorProto.FLOAT)


def _is_from_int8(tensor: gs.Tensor) -> bool:
    if made_by(tensor) != "DequantizeLinear" or "output_dtype" in producer(tensor).attrs:
        return False
    dtype = producer(tensor).inputs[0].dtype
    return dtype is not None and dtype == np.int8
