"""Mend FP8 pairs, and layers whose two operands differ in format. Constants must be folded."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.constants import derive
from trtq.graph.ir import Graph, op_of
from trtq.graph.operators import LAYER_OPS
from trtq.graph.quantizers import Quantizer, axes_needed, is_dq
from trtq.graph.signature import Array
from trtq.passes.checks.operands import operands_of, slot_to_change
from trtq.passes.checks.rules import is_fp8_weight, quantizer_problems
from trtq.passes.lower.qdq import add_pair
from trtq.passes.requantize.strip import real_weight
from trtq.plan.precision import FP16_TINY
from trtq.plan.scales import weight_scales
from trtq.targets.formats import FORMATS, FP8, INT4, Format, QuantSpec
from trtq.targets.target import Target


def repair_fp8(graph: Graph, target: Target) -> int:
    """An activation keeps its scale, around zero. A weight with an error gets a new pair."""
    if FP8.dtype.name not in target.types:
        return 0
    count = 0
    for dq in map(Quantizer, list(filter(is_dq, graph.nodes))):
        if dq.code_type != FP8.dtype or dq.is_blocked:
            continue
        pair = [Quantizer(node) for node in (dq.node, dq.q) if node is not None]
        saturated = dq.q is not None and not dq.q.attrs.pop("saturate", 1)
        problems = [
            found for each in pair for found in quantizer_problems(each, graph.opset, target)
        ]
        errors = {found.rule for found in problems if found.severity == "error"}
        if errors and is_fp8_weight(dq):
            graph.replace(dq.node.outputs[0], _new_pair(graph, dq, FP8))
        elif "zero-point" in errors and dq.q is not None:
            for each in pair:
                _clear_zero_point(graph, each)
        elif not saturated:
            continue
        count += 1
    graph.tidy()
    return count


def repair_mixed_layers(graph: Graph) -> int:
    count = 0
    for node in [node for node in graph.nodes if op_of(node) in LAYER_OPS and len(node.inputs) > 1]:
        slot = slot_to_change(node)
        if slot is None:
            continue
        operands = operands_of(node)
        changed, other = operands[slot], operands[1 - slot]
        assert changed is not None and other is not None
        if changed.dq.q is not None and not changed.is_weight:
            node.inputs[slot] = changed.dq.q.inputs[0]
        else:
            node.inputs[slot] = _new_pair(graph, changed.dq, FORMATS[other.format.lower()])
        count += 1
    graph.tidy()
    return count


def _clear_zero_point(graph: Graph, each: Quantizer) -> None:
    if each.zero is not None and len(each.node.inputs) > 2:
        name = each.node.inputs[2].name
        each.node.inputs[2] = graph.constant(name, np.zeros_like(each.zero))


def _new_pair(graph: Graph, dq: Quantizer, format: Format) -> gs.Variable:
    """The weight behind `dq` in `format`, with its scales on the axis that its layers need."""
    weight = real_weight(graph, dq)
    rank = len(weight.shape)
    axes = {axis for _, axis in axes_needed(dq.node, rank)}
    axis = axes.pop() if len(axes) == 1 else None
    spec = QuantSpec(format, None if axis is None or weight.shape[axis] == 1 else axis)
    if dq.code_type == INT4.dtype:  # its codes are exact in either 8-bit format
        own = np.asarray(dq.scale, np.float32)
        spec = QuantSpec(format, dq.axis % rank if dq.is_per_axis else None)
        steps = dq.shaped(own, rank)

        def rounded(values: Array) -> Array:
            return np.asarray(INT4.nearest_codes(values / steps) * steps)

        weight = derive(graph.fresh(weight.name), weight, rounded)
        scale = own if dq.is_per_axis else own.reshape(())
    else:
        scale = weight_scales(weight.values.astype(np.float32), spec)
        scale = np.maximum(scale, FP16_TINY) if weight.dtype == np.float16 else scale
    return add_pair(graph, weight, spec, scale, dq.node.inputs[1].dtype)
