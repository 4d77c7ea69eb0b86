"""Undo dynamic quantization, whose activation scales are computed on each run.

    DynamicQuantizeLinear(x) -> MatMulInteger or ConvInteger -> Cast -> Mul(x_scale * w_scale)

becomes the float layer on `x`, with the weight that the codes stand for. DynamicQuantizeLSTM
becomes an LSTM in the same way.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtq.errors import InputError
from trtq.graph.constants import along, derive, is_constant
from trtq.graph.ir import Graph, constant_at, constant_slot, op_of, producer
from trtq.graph.quantizers import Quantizer, is_dq, is_q
from trtq.graph.types import infer_types
from trtq.graph.writer import Writer
from trtq.passes.normalize.fold_constants import fold_constants
from trtq.passes.requantize.operators import expand_integer_operators
from trtq.passes.requantize.strip import real_weight

_FLOAT_OPS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}
_LSTM = "com.microsoft.DynamicQuantizeLSTM"


def undo_dynamic_quantization(graph: Graph) -> bool:
    """Returns whether there was any. Constant tables behind a DQ become float too."""
    if not any(map(_is_dynamic, graph.nodes)):
        return False
    fold_constants(graph)
    if not any(map(_is_dynamic, graph.nodes)):  # the scales were constant after all
        return False
    for node in list(graph.nodes):
        if op_of(node) in _FLOAT_OPS:
            _undo_layer(graph, node)
        elif op_of(node) == _LSTM:
            _undo_lstm(graph, node)
        elif is_dq(node) and _is_dynamic(producer(node.inputs[0])):
            graph.replace(node.outputs[0], producer(node.inputs[0]).inputs[0])
    expand_integer_operators(graph.tidy())
    if not any(is_q(node) and not is_constant(node.inputs[0]) for node in graph.tidy().nodes):
        for node in filter(is_dq, list(graph.nodes)):
            _undo_table(graph, node)
    infer_types(graph.tidy())
    return True


def _is_dynamic(node: gs.Node | None) -> bool:
    computed = node is not None and is_q(node) and not is_constant(node.inputs[1])
    return computed or op_of(node) in ("DynamicQuantizeLinear", _LSTM)


def _undo_layer(graph: Graph, node: gs.Node) -> None:
    """Anything but the pattern in this module's docstring stays as it is."""
    source, codes = producer(node.inputs[0]), node.inputs[1]
    cast = graph.sole_reader(node.outputs[0])
    product: Any = graph.sole_reader(cast.outputs[0]) if op_of(cast) == "Cast" else None
    if (
        op_of(source) != "DynamicQuantizeLinear"
        or op_of(product) != "Mul"
        or not is_constant(codes)
    ):
        return
    scales = producer(next(t for t in product.inputs if t is not cast.outputs[0]))
    slot = constant_slot(scales) if op_of(scales) == "Mul" else None
    if slot is None:
        return
    axis, rank = (0 if node.op == "ConvInteger" else -1), len(codes.shape)
    zero = constant_at(node, 3)
    shift = along(np.ravel(0 if zero is None else zero).astype(np.float32), axis, rank)
    scale = along(scales.inputs[slot].values.ravel(), axis, rank)
    weight = derive(
        graph.fresh(codes.name), codes, lambda w: (w - shift) * scale, dtype=scale.dtype
    )
    graph.add_node(
        _FLOAT_OPS[node.op], [source.inputs[0], weight], [product.outputs.pop()], **node.attrs
    )
    graph.nodes[-1].name = node.name


def _undo_lstm(graph: Graph, node: gs.Node) -> None:
    """Its inputs are an LSTM's eight, and then a scale and a zero point for each of W and R."""
    for slot in (1, 2, 8, 9, 10, 11):
        if not is_constant(node.inputs[slot]):
            raise InputError(
                f"node {node.name!r} ({node.op}): its input {node.inputs[slot].name!r} is not a "
                "constant, and TensorRT has no such operator. Give trtq the float model."
            )
    inputs = list(node.inputs[:8])
    inputs[1] = _lstm_weight(graph, inputs[1], *node.inputs[8:10])
    inputs[2] = _lstm_weight(graph, inputs[2], *node.inputs[10:12])
    while not inputs[-1].name:
        inputs.pop()
    node.op, node.domain, node.inputs = "LSTM", None, inputs


def _lstm_weight(
    graph: Graph, codes: gs.Constant, scale: gs.Constant, zero: gs.Constant
) -> gs.Constant:
    """The codes are [direction, input, gate], with a scale for each direction or for each of its
    gates. An LSTM's weight is [direction, gate, input]."""
    directions, inputs, gates = codes.shape
    step, shift = (t.values.astype(np.float32).reshape(directions, 1, -1) for t in (scale, zero))
    return derive(
        graph.fresh(codes.name),
        codes,
        lambda w: ((w - shift) * step).transpose(0, 2, 1),
        dtype=np.float32,
        shape=(directions, gates, inputs),
    )


def _undo_table(graph: Graph, node: gs.Node) -> None:
    """An embedding is gathered as codes and dequantized after."""
    quantizer, gather = Quantizer(node), producer(node.inputs[0])
    if quantizer.scale is None or quantizer.zero is None:
        return
    if quantizer.constant is not None:
        graph.replace(node.outputs[0], real_weight(graph, quantizer))
    elif op_of(gather) == "Gather" and is_constant(gather.inputs[0]) and quantizer.scale.size == 1:
        node.inputs[0] = gather.inputs[0]
        table = real_weight(graph, quantizer)
        rows = Writer(graph, gather.name)("Gather", table, gather.inputs[1], **gather.attrs)
        graph.replace(node.outputs[0], rows)
