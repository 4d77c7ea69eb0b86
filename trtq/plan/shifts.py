"""Shifting a tensor into INT8's range, which is a zero point that TensorRT never sees.

    layer(x) = layer(x - shift) + weight shift

The second term is a constant, and joins the layer's bias. It is computed from the quantized weight,
so it adds no error of its own. The shift is a whole number of steps, so that 0 stays exact. It
follows from the scale, so a plan holds only where the tensor's floor or centre lies.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.ir import Graph, given
from trtq.graph.layers import weighted
from trtq.graph.signature import Array
from trtq.plan.biases import Bias, rectifier_bound, returning_bias, source_of, spread, value_readers
from trtq.plan.edits import code_change, code_edits
from trtq.plan.placement import Edge
from trtq.plan.plan import Adjustment, EditKind, Pair, Shift
from trtq.plan.scales import activation_scale, rounded_weight, scales_for_peaks
from trtq.system.threads import each_layer
from trtq.targets.formats import INT8, UNSIGNED, Format, QuantSpec

SHIFTING = (EditKind.CENTRE_INPUT, EditKind.FLOOR_INPUT)
LOWEST_CODE = -128


def activation_pairs(
    graph: Graph,
    formats: Mapping[Edge, Format],
    ranges: Mapping[Edge, float],
    recovery: Sequence[Adjustment],
    weights: Iterable[Pair],
) -> tuple[list[Pair], tuple[Shift, ...]]:
    """The pair on each edge of the smoothed `graph`, and the shifts that those pairs count on.

    An edge that cannot undo its tensor's shift gets a range that holds without it.
    """
    edits = {a.tensors[0]: e for a in recovery for e in a.edits if e.kind in SHIFTING}
    nodes, changes = graph.by_name(), code_edits(recovery)
    weight_pairs = {pair.node: pair for pair in weights}

    def returned(edge: Edge) -> Array:
        reader, amounts = nodes[edge.node], shifts[edge.tensor].amounts
        layer = weighted(reader)
        if layer is None:
            return amounts
        pair, edit, weight = weight_pairs[reader.name], changes.get(reader.name), layer.weight
        change = code_change(edit, weight.shape) if edit else None
        return layer.response(rounded_weight(weight.values, pair.spec, pair.scale, change), amounts)

    def can_undo(edge: Edge) -> bool:
        reader = nodes[edge.node]
        has_its_weight = reader.op == "Add" or edge.node in weight_pairs
        return has_its_weight and returning_bias(graph, reader, edge.slot) is not None

    pairs, shifts, undoing = [], dict[str, Shift](), []
    for edge, format in formats.items():
        edit = edits.get(edge.tensor)
        if edit and format is INT8 and can_undo(edge):
            is_floor = edit.kind is EditKind.FLOOR_INPUT
            scale, amounts = _scale_and_amounts(edit.values, is_floor, ranges[edge])
            shifts.setdefault(edge.tensor, Shift(amounts, is_floor, {}))
            undoing.append(edge)
        else:
            reach = float(np.abs(edit.values).max()) if edit else 0.0
            scale = activation_scale(ranges[edge] + reach, format)
        pairs.append(Pair(edge.node, edge.slot, QuantSpec(format), scale))
    for edge, amounts in zip(undoing, each_layer(returned, undoing), strict=True):
        shifts[edge.tensor].returns[edge.node, edge.slot] = amounts
    return pairs, tuple(shifts.values())


def _scale_and_amounts(offsets: Array, is_floor: bool, amax: float) -> tuple[Array, Array]:
    """The scale is exact in FP16 if it can be, and then so is 128 times it."""
    scale = scales_for_peaks(np.asarray(amax), UNSIGNED if is_floor else INT8)
    steps = offsets.astype(np.float64) / scale
    steps = np.floor(steps) - LOWEST_CODE if is_floor else np.rint(steps)
    return scale, np.asarray(steps * scale, np.float32)


def apply_shifts(graph: Graph, shifts: Iterable[Shift]) -> dict[str, str]:
    """Returns the Add nodes that it had to add, each with a node that reads it."""
    nodes, added = graph.by_name(), {}
    returns = {  # found first, since an added node could hide a residual branch
        (name, slot): _bias_of(graph, nodes[name], slot)
        for shift in shifts
        for name, slot in shift.returns
    }
    unfolded = []
    for shift in shifts:
        for reading, amounts in shift.returns.items():
            returns[reading].add(graph, amounts)
        name, slot = next(iter(shift.returns))
        tensor, spatial_axes = nodes[name].inputs[slot], returns[name, slot].spatial_axes
        if not _fold(graph, tensor, shift, spatial_axes):
            unfolded.append((tensor, shift, spatial_axes))
    for tensor, shift, spatial_axes in unfolded:
        amounts = graph.constant(f"{tensor.name}/shift", spread(-shift.amounts, spatial_axes))
        shifted = graph.add("Add", [tensor, amounts], f"{tensor.name}/shifted", np.float32)
        shifted.shape = tensor.shape
        for name, slot in shift.returns:
            nodes[name].inputs[slot] = shifted
            added[shifted.inputs[0].name] = name
    graph.tidy()
    return added


def _bias_of(graph: Graph, reader: gs.Node, slot: int) -> Bias:
    bias = returning_bias(graph, reader, slot)
    assert bias is not None
    return bias


def _fold(graph: Graph, tensor: gs.Tensor, shift: Shift, spatial_axes: int) -> bool:
    """Shift `tensor` itself, by the bias before it, if nothing needs it as it was."""
    source = source_of(graph, tensor, spatial_axes)
    if source is None or graph.is_output(tensor) or value_readers(tensor) != shift.returns.keys():
        return False
    if source.rectifier is not None:
        if shift.amounts.size > 1:  # a Clip has one pair of bounds
            return False
        _shift_bounds(graph, source.rectifier, shift.amounts.item())
    source.bias.add(graph, -shift.amounts)
    return True


def _shift_bounds(graph: Graph, rectifier: gs.Node, amount: float) -> None:
    bounds = [0.0] if given(rectifier, 2) is None else [0.0, rectifier_bound(rectifier) or 0.0]
    shifted = [graph.constant(f"{rectifier.name}/bound", b - amount, np.float32) for b in bounds]
    rectifier.op, rectifier.inputs = "Clip", [rectifier.inputs[0], *shifted]
