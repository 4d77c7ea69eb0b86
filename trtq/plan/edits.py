"""Carrying out recovery's edits on a float graph."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Iterable, Iterator

import numpy as np
import onnx_graphsurgeon as gs

from trtq.errors import InputError
from trtq.graph.constants import derive, is_constant
from trtq.graph.ir import Graph, constant_slot, given, op_of
from trtq.graph.layers import multiply
from trtq.graph.signature import Array, Shape
from trtq.plan.plan import Adjustment, Edit, EditKind, Pair
from trtq.plan.scales import rounded_weight

_DEFLATED_FROM = 1 << 16  # weights


def edits_of(adjustments: Iterable[Adjustment], kind: EditKind) -> Iterator[Edit]:
    return (edit for each in adjustments for edit in each.edits if edit.kind is kind)


def bias_input(graph: Graph, node: gs.Node) -> tuple[gs.Node, int, float] | None:
    """The constant input that is added to the layer's result, and the factor it is added with."""
    if node.op == "MatMul":
        add = graph.sole_reader(node.outputs[0])
        slot = constant_slot(add) if op_of(add) == "Add" else None
        return None if slot is None else (add, slot, 1.0)
    bias, beta = given(node, 2), node.attrs.get("beta", 1.0)
    return (node, 2, beta) if beta and (bias is None or is_constant(bias)) else None


def shift_outputs(graph: Graph, adjustments: Iterable[Adjustment]) -> None:
    shifts = {edit.node: edit.values for edit in edits_of(adjustments, EditKind.SHIFT_OUTPUT)}
    for layer in graph.nodes:
        found = bias_input(graph, layer) if layer.name in shifts else None
        if found is None:
            continue
        node, slot, factor = found
        old = given(node, slot)
        values = shifts[layer.name] / np.float32(factor) + (0 if old is None else old.values)
        new = graph.constant(f"{layer.name}/bias", values, np.float32)
        node.inputs = [*node.inputs[:slot], new, *node.inputs[slot + 1 :]]


def scale_inputs(graph: Graph, adjustments: Iterable[Adjustment]) -> dict[str, str]:
    """Returns the Mul nodes that it had to add, each with a layer that reads it."""
    nodes, added = graph.by_name(), {}
    products: dict[str, gs.Variable] = {}
    for edit in edits_of(adjustments, EditKind.SCALE_INPUT):
        node = nodes[edit.node]
        tensor = given(node, edit.slot)
        factor = edit.values.astype(np.float32) ** edit.power
        if tensor is None:
            continue
        if is_constant(tensor):
            multiply(graph, node, edit.slot, factor)
            continue
        if tensor.name not in products:
            gains = graph.constant(f"{tensor.name}/gains", factor)
            product = graph.add("Mul", [tensor, gains], f"{tensor.name}/smoothed", np.float32)
            product.shape = tensor.shape
            products[tensor.name] = product
            added[product.inputs[0].name] = node.name
        node.inputs[edit.slot] = products[tensor.name]
    graph.tidy()
    return added


def narrowings(adjustments: Iterable[Adjustment]) -> dict[str, Array]:
    """By layer."""
    return {edit.node: edit.values for edit in edits_of(adjustments, EditKind.NARROW_SCALES)}


def code_edit(layer: str, change: Array) -> Edit:
    """A large weight's changes are deflated, so that a whole model's fit in memory."""
    if change.size < _DEFLATED_FROM:
        return Edit(EditKind.CHANGE_CODES, layer, change)
    deflater = zlib.compressobj(strategy=zlib.Z_RLE)
    stream = deflater.compress(change.tobytes()) + deflater.flush()
    return Edit(EditKind.CHANGE_CODES_DEFLATED, layer, np.frombuffer(stream, np.int8))


def code_edits(adjustments: Iterable[Adjustment]) -> dict[str, Edit]:
    """By layer."""
    kinds = EditKind.CHANGE_CODES, EditKind.CHANGE_CODES_DEFLATED
    return {edit.node: edit for each in adjustments for edit in each.edits if edit.kind in kinds}


def code_change(edit: Edit, shape: Shape) -> Array:
    """What `code_edit` was given, for a weight of `shape`."""
    if edit.kind is EditKind.CHANGE_CODES:
        return edit.values
    try:
        inflated = zlib.decompressobj().decompress(edit.values.tobytes(), math.prod(shape) + 1)
        return np.frombuffer(inflated, np.int8).reshape(shape)
    except (zlib.error, ValueError):
        raise InputError(
            f"the stored rounding of {edit.node!r} does not fit its weight. Undo the edit, or make "
            "the plan anew with --calib."
        ) from None


def change_codes(graph: Graph, adjustments: Iterable[Adjustment], weights: Iterable[Pair]) -> None:
    """Give each layer the float weight whose nearest codes are the changed ones."""
    edits, nodes = code_edits(adjustments), graph.by_name()
    for pair in weights:
        if pair.node in edits:
            weight = nodes[pair.node].inputs[pair.slot]
            change = functools.partial(_changed, pair, edits[pair.node])
            nodes[pair.node].inputs[pair.slot] = derive(graph.fresh(weight.name), weight, change)


def _changed(pair: Pair, edit: Edit, weight: Array) -> Array:
    return rounded_weight(weight, pair.spec, pair.scale, code_change(edit, weight.shape))
