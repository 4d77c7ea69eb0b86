"""Take out the test for NaN that PyTorch exports after attention's Softmax, which stops it fusing.

    Where(IsNaN(p), 0, p)

It only acts on a row whose keys are all masked with -inf. Where the masks are known to be finite,
it just goes. Otherwise the mask is made finite, and such rows are zeroed in the block's result.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto, numpy_helper

from trtq.graph.constants import is_constant
from trtq.graph.ir import Graph, constant_at, made_by, op_of, producer
from trtq.graph.operators import MOVES
from trtq.graph.writer import Writer
from trtq.plan.attention import is_product, product_before

_LARGEST = float(np.finfo(np.float32).max)
_HARMLESS = 1e30  # added to the largest value, it rounds away
_LARGEST_INTEGER = 2.0**63
_MOST_STEPS = 12  # back from a mask


def is_nan_guard(node: gs.Node | None) -> bool:
    if node is None or op_of(node) != "Where" or made_by(node.inputs[0]) != "IsNaN":
        return False
    return producer(node.inputs[0]).inputs[0] is node.inputs[2]


def unguard_softmax(graph: Graph) -> int:
    """Returns the number of tests that it took out."""
    count = 0
    for guard in list(filter(is_nan_guard, graph.nodes)):
        softmax, fill = producer(guard.inputs[2]), constant_at(guard, 1)
        if op_of(softmax) != "Softmax" or fill is None or fill.size != 1 or fill.any():
            continue
        masks = _masks_before(softmax.inputs[0])
        if masks is None or len(softmax.outputs[0].outputs) != 2:
            continue
        if graph.is_output(softmax.outputs[0]):
            continue
        bounds = sorted((_bound(node.inputs[slot]), node.name, slot) for node, slot in masks)
        if sum(bound for bound, _, _ in bounds[:-1]) > _HARMLESS:
            continue
        if bounds and bounds[-1][0] > _LARGEST:
            mix, (_, name, slot) = graph.sole_reader(guard.outputs[0]), bounds[-1]
            if not _is_over_the_keys(softmax, mix, guard.outputs[0]):
                continue
            _zero_masked_rows(graph, graph.by_name()[name], slot, mix)
        softmax.outputs[0] = guard.outputs.pop()
        count += 1
    if count:
        graph.tidy()
    return count


def _masks_before(scores: gs.Tensor) -> list[tuple[gs.Node, int]] | None:
    """The inputs that mask the scores, by node and slot. None unless they all come last."""
    masks = []
    while made_by(scores) in ("Add", "Where", "Cast"):
        node = producer(scores)
        values = range(node.op == "Where", len(node.inputs))
        slots = [slot for slot in values if product_before(node.inputs[slot])]
        if len(slots) != 1 or scores.dtype != np.float32:
            return None
        masks += [(node, slot) for slot in values if slot != slots[0]]
        scores = node.inputs[slots[0]]
    while made_by(scores) in MOVES | {"Mul", "Div"}:
        scores = next((x for x in producer(scores).inputs if product_before(x)), None)
        if scores is None:
            return None
    return masks if scores.inputs and is_product(producer(scores)) else None


def _bound(tensor: gs.Tensor, steps: int = _MOST_STEPS) -> float:
    """Of its magnitude, whatever the model is fed."""
    node, op = producer(tensor), made_by(tensor)
    if is_constant(tensor):
        return float(np.abs(tensor.values.astype(np.float64)).max(initial=0))
    if tensor.dtype is not None and np.dtype(tensor.dtype).kind in "biu":
        return 1.0 if tensor.dtype == bool else _LARGEST_INTEGER
    if op == "ConstantOfShape":
        value = node.attrs.get("value")
        return 0.0 if value is None else abs(float(numpy_helper.to_array(value.t).item()))
    if not steps:
        return math.inf
    if op in MOVES | {"Gather", "Expand", "Slice", "Trilu", "Neg"} - {"Pad"}:
        return _bound(node.inputs[0], steps - 1)
    if op == "Cast" and node.attrs["to"] in (TensorProto.FLOAT, TensorProto.DOUBLE):
        return _bound(node.inputs[0], steps - 1)
    combine = {"Add": sum, "Sub": sum, "Mul": math.prod, "Where": max, "Concat": max}.get(op or "")
    if combine is None:
        return math.inf
    bound = combine([_bound(each, steps - 1) for each in node.inputs[op == "Where" :]])  # type: ignore[operator]
    return float(bound) if bound <= _LARGEST else math.inf


def _is_over_the_keys(softmax: gs.Node, mix: gs.Node | None, chances: gs.Tensor) -> bool:
    is_last = softmax.attrs.get("axis", -1) in (-1, len(chances.shape or ()) - 1)
    return is_last and mix is not None and is_product(mix) and mix.inputs[0] is chances


def _zero_masked_rows(graph: Graph, masking: gs.Node, slot: int, mix: gs.Node) -> None:
    write, mask = Writer(graph, f"{mix.name}/masked_rows"), masking.inputs[slot]
    if masking.op == "Where":  # as an Add, whose mask is whole
        branches = (mask, 0.0) if slot == 1 else (0.0, mask)
        mask = write("Where", masking.inputs[0], *branches)
        masking.op, masking.inputs, slot = "Add", [masking.inputs[3 - slot], mask], 1
    masking.inputs[slot] = write("Max", mask, -_LARGEST)
    is_open = write("Cast", write("GreaterOrEqual", mask, -_LARGEST), to=TensorProto.FLOAT)
    result = mix.outputs[0]
    mix.outputs[0] = gs.Variable(graph.fresh(f"{result.name}/all_rows"), result.dtype, result.shape)
    has_a_key = write.reduce("ReduceMax", is_open, [-1])
    graph.add_node("Mul", [mix.outputs[0], has_a_key], [result])
