"""The float model that goes with a calibration table, and the Q/DQ model that simulates both."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np

from trtq.graph.constants import derive
from trtq.graph.convert import nested
from trtq.graph.ir import Graph, reroute
from trtq.graph.layers import weighted
from trtq.graph.signature import Array
from trtq.graph.types import infer_types
from trtq.passes.lower.fp16 import convert_to_fp16
from trtq.passes.lower.qdq import add_pair
from trtq.passes.lower.rewriter import Rewriter
from trtq.plan.edits import code_change, code_edits, scale_inputs, shift_outputs
from trtq.plan.narrowing import choose_fp16_nodes
from trtq.plan.plan import Adjustment, Edit, Plan
from trtq.plan.scales import activation_scale, rounded_weight, weight_scales
from trtq.plan.table import TablePlacement
from trtq.targets.formats import INT8, QuantSpec


def recovery_in_table(plan: Plan) -> tuple[Adjustment, ...]:
    """All smoothing stays when a layer turns float, so that every tensor keeps its range."""
    return tuple(
        each
        for each in plan.recovery
        if each.layer is None or each.fits(plan.layers[each.layer].weight)
    )


def recovered(source: Graph, plan: Plan) -> Graph:
    """`source`, with the recovery in its constants, and the quantized layers' weights rounded."""
    graph, recovery = source.clone(), recovery_in_table(plan)
    shift_outputs(graph, recovery)
    scale_inputs(graph, recovery)
    edits = code_edits(recovery)
    for layer in filter(None, map(weighted, graph.nodes)):
        if spec := plan.layers[layer.node.name].weight:
            change = functools.partial(_on_the_grid, spec, edits.get(layer.node.name))
            name = graph.fresh(layer.weight.name)
            layer.node.inputs[layer.slot] = derive(name, layer.weight, change)
    return graph.tidy()


def _on_the_grid(spec: QuantSpec, edit: Edit | None, weight: Array) -> Array:
    """TensorRT takes a channel's largest weight for 127 steps, so that one is never moved. Then it
    finds the very codes that rounding chose."""
    change = None
    if edit is not None:
        is_largest = np.abs(weight) == spec.broadcast(spec.peaks(weight), weight.ndim)
        change = np.where(is_largest, 0, code_change(edit, weight.shape))
    scales = weight_scales(weight, spec)
    peaks = spec.peaks(weight) / INT8.largest
    is_floored = spec.peaks(rounded_weight(weight, spec, scales)) < (INT8.largest - 0.5) * scales
    if is_floored.any():  # as for a Q in FP16, which a table has no need of
        scales = np.asarray(np.where(is_floored & (peaks > 0), peaks, scales), np.float32)
        if change is not None:
            change = np.where(spec.broadcast(is_floored, weight.ndim), 0, change)
    return rounded_weight(weight, spec, scales, change)


def with_pairs(
    graph: Graph, placement: TablePlacement, fp32: Mapping[str, str], *, in_fp16: bool
) -> Graph:
    """Takes `graph` over. An INT8 node's result is rounded for all who read it, and any other
    tensor for its INT8 readers."""
    int8, tensors = set(placement.int8_nodes), graph.all_tensors()
    own = {node.name for node in graph.nodes}
    for name, amax in placement.quantized.items():
        tensor, scale = tensors[name], activation_scale(amax, INT8)
        if tensor.inputs and (maker := tensor.inputs[0]).name in int8:
            slot = [each.name for each in maker.outputs].index(name)
            inner, result = Rewriter(graph, maker).detach(slot)
            inner.dtype, inner.shape = result.dtype, result.shape
            add_pair(graph, inner, QuantSpec(INT8), scale).inputs[0].outputs = [result]
        else:
            readers = [reader for reader in tensor.outputs if reader.name in int8]
            reroute(tensor, add_pair(graph, tensor, QuantSpec(INT8), scale), readers)
    infer_types(graph.tidy())
    if in_fp16:
        exact = [node.name for node in graph.nodes if node.name in int8 or node.name not in own]
        harmed = {**fp32, **dict.fromkeys(exact, "INT8 sums are exact")}
        convert_to_fp16(graph, choose_fp16_nodes(graph, harmed, (), fp16_scales=True)[0], set())
    return nested(graph)
