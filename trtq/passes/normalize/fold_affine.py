"""Fold BatchNormalization and constant Mul, Div, Add and Sub into the convolution before them.

For per-channel a and b:  a * (W x + B) + b  =  (a W) x + (a B + b).

TensorRT does the same, and per-channel weight scales absorb `a` exactly. Doing it first lets
recovery see the layer as it will run. The convolution's output must have no other reader.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.constants import is_constant
from trtq.graph.ir import Graph, constant_at, constant_slot, given, op_of
from trtq.graph.layers import Weighted, scale_outputs, weighted
from trtq.graph.signature import Array


def fold_affine(graph: Graph) -> None:
    for node in graph.nodes:
        if op_of(node) not in ("Conv", "ConvTranspose"):
            continue
        while (layer := weighted(node)) and (after := graph.sole_reader(node.outputs[0])):
            bias = given(node, 2)
            terms = _affine(after, layer) if bias is None or is_constant(bias) else None
            if terms is None or not np.isfinite(terms).all():
                break
            scale, shift = terms
            if (scale != 1).any():
                scale_outputs(graph, layer, scale)
            if shift.any():
                total = shift + (0 if bias is None else node.inputs[2].values)
                folded = graph.constant(f"{node.name}/bias", total, np.float32)
                node.inputs = [*node.inputs[:2], folded]
            result = after.outputs[0]
            after.outputs.clear()
            after.inputs.clear()
            node.outputs = [result]
    graph.tidy()


def _affine(node: gs.Node, layer: Weighted) -> tuple[Array, Array] | None:
    """`node` as (a, b), if it is a * x + b for each of the layer's channels."""
    op, count, rank = op_of(node), layer.output_channels, len(layer.weight.shape)
    if op == "BatchNormalization" and len(node.outputs) == 1:
        values = [constant_at(node, slot) for slot in range(1, 5)]
        known = [v.astype(np.float64) for v in values if v is not None and v.shape == (count,)]
        if len(known) < 4 or node.attrs.get("training_mode"):
            return None
        gamma, beta, mean, variance = known
        with np.errstate(all="ignore"):
            scale = gamma / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
            return scale, beta - mean * scale
    slot = constant_slot(node)
    if op not in ("Mul", "Div", "Add", "Sub") or slot is None:
        return None
    operand = node.inputs[slot]
    shape = (1,) * (rank - len(operand.shape)) + tuple(operand.shape)
    if shape not in ((1,) * rank, (1, count) + (1,) * (rank - 2)) or (op, slot) == ("Div", 0):
        return None
    vector = np.broadcast_to(operand.values.astype(np.float64).ravel(), count)
    ones, zeros = np.ones(count), np.zeros(count)
    if op == "Sub":
        return (ones, -vector) if slot == 1 else (-ones, vector)
    with np.errstate(divide="ignore"):
        return {"Mul": (vector, zeros), "Div": (1 / vector, zeros), "Add": (ones, vector)}[op]
