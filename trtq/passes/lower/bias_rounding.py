"""Make up, in a weight's codes, for FP16's rounding of a bias that undoes a Relu's shift.

Such a bias is large, and its error is the same at every position, so it adds up where noise would
cancel. But most shifted values lie near -shift. So moving one code up by a step lowers the output
by about `step * shift` everywhere, and a few such moves take the error out.
"""

from __future__ import annotations

import functools

import numpy as np

from trtq.graph.constants import derive
from trtq.graph.ir import Graph
from trtq.graph.layers import Weighted, weighted
from trtq.graph.signature import Array
from trtq.plan.edits import bias_input
from trtq.plan.plan import Pair, TargetPlan

_CANDIDATES = 32  # codes of each output
_STRIDE = 37  # from one output's candidates to the next one's, so that no input takes all moves


def offset_bias_rounding(graph: Graph, plan: TargetPlan) -> None:
    """`graph` is shifted, and still FP32."""
    nodes, pairs = graph.by_name(), {pair.node: pair for pair in plan.weight_pairs}
    for shift in (each for each in plan.shifts if each.is_of_a_floor and each.amounts.size == 1):
        for name, _ in shift.returns:
            layer = weighted(nodes[name])
            if layer is None or name not in plan.fp16:
                continue
            per_move = pairs[name].scale * shift.amounts * layer.node.attrs.get("alpha", 1.0)
            moves = np.rint(_bias_error(graph, layer, plan) / per_move) if per_move.all() else None
            if moves is not None and moves.any():
                change = functools.partial(_moved, pairs[name], layer.axis or 0, moves)
                weight = derive(graph.fresh(layer.weight.name), layer.weight, change)
                layer.node.inputs[layer.slot] = weight


def _bias_error(graph: Graph, layer: Weighted, plan: TargetPlan) -> Array:
    """What FP16 will add to each output."""
    found = bias_input(graph, layer.node)
    assert found is not None
    node, slot, factor = found
    bias = node.inputs[slot].values
    is_a_vector = bias.shape[-1:] == (layer.output_channels,) and bias.size == bias.shape[-1]
    if node.name not in plan.fp16 or not is_a_vector:
        return np.zeros(layer.output_channels)
    return np.asarray((bias.astype(np.float16) - bias).ravel() * factor)


def _moved(pair: Pair, axis: int, moves: Array, weight: Array) -> Array:
    """Zeros stay, since sparse kernels need them, and so do the largest codes."""
    rows = np.array(weight.T if axis else weight.reshape(len(weight), -1))
    outputs, steps = np.arange(len(rows))[:, None], np.reshape(pair.scale, (-1, 1))
    inputs = (outputs * _STRIDE + np.arange(min(_CANDIDATES, rows.shape[1]))) % rows.shape[1]
    values = rows[outputs, inputs]
    codes = np.rint(values / steps)
    is_free = (codes != 0) & (np.abs(codes) < pair.spec.format.largest)
    is_moved = is_free & (is_free.cumsum(1) <= np.abs(moves)[:, None])
    rows[outputs, inputs] = np.where(is_moved, (codes + np.sign(moves)[:, None]) * steps, values)
    return np.ascontiguousarray(rows.T) if axis else rows.reshape(weight.shape)
