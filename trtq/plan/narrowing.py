"""Which nodes become FP16, where the graph's types decide.

Besides the nodes that FP16 would harm, these stay FP32: operators whose types are fixed, those
that TensorRT's parser gets wrong in FP16, and everything before the first weight. That is
preprocessing, masks and arithmetic on shapes, which is cheap and often needs its digits.

A fault of any release counts, so that one measured figure holds for all of them.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtq.graph.constants import is_constant
from trtq.graph.convert import is_large
from trtq.graph.ir import Graph, is_opaque, op_of
from trtq.graph.operators import LAYER_OPS, MOVES, READ_ONLY_SHAPE
from trtq.graph.parser_faults import faults_in_fp16
from trtq.plan.epsilons import guarded_nodes


def choose_fp16_nodes(
    graph: Graph, harmed: Mapping[str, str], pair_readers: Collection[str], *, fp16_scales: bool
) -> tuple[frozenset[str], dict[str, str]]:
    """The nodes that become FP16, and the float nodes that do not, each with its reason.

    `harmed` must stay FP32. `pair_readers` will read a DQ, and so count as layers. Without
    `fp16_scales` they stay FP32, and FP16 begins only at a float layer, so that no Cast comes
    between a quantized layer and what TensorRT fuses into it.
    """
    faults = {
        node.name: f"the parser of {fault.releases} {fault.problem}"
        for node in graph.nodes
        for fault in faults_in_fp16(node)
    }
    guarded = guarded_nodes(graph)  # which a stored plan may lack
    fp16, fp32 = set(), _with_their_transposes(graph, {**guarded, **faults, **harmed})
    narrowed: set[str] = set()
    after_a_weight: set[str] = set()
    for node in graph.nodes:
        op, operands = op_of(node), list(filter(is_fp32, node.inputs))
        is_quantized = node.name in pair_readers or op in ("QuantizeLinear", "DequantizeLinear")
        reads_a_weight = any(is_constant(tensor) and is_large(tensor) for tensor in operands)
        follows = any(tensor.name in after_a_weight for tensor in operands)
        if op in LAYER_OPS or is_quantized or reads_a_weight or follows:
            after_a_weight.update(tensor.name for tensor in node.outputs)
        if takes_any_type(node) or node.name in fp32:
            continue
        moved = node.inputs[0] if op in MOVES and not is_quantized else None
        if node.outputs[0].name not in after_a_weight:
            reason = "it comes before the first weight"
        elif fp16_slots(node, graph.opset) is None:
            reason = "its types are fixed"
        elif is_quantized and not fp16_scales:
            reason = "its scales are FP32"
        elif not (fp16_scales or op in LAYER_OPS or any(t.name in narrowed for t in operands)):
            reason = "it follows a layer with FP32 scales"
        elif moved is not None and not is_constant(moved) and moved.name not in narrowed:
            reason = "it only moves FP32 values, and would gain nothing by a cast"
        else:
            fp16.add(node.name)
            narrowed.update(tensor.name for tensor in filter(is_fp32, node.outputs))
            continue
        if operands:
            fp32[node.name] = reason
    return frozenset(fp16), fp32


def _with_their_transposes(graph: Graph, harmed: Mapping[str, str]) -> dict[str, str]:
    """TensorRT-RTX fails on a Cast on either side of a Transpose that feeds a recurrent layer."""
    found = dict(harmed)
    for node in reversed(graph.nodes):
        result = node.outputs[0]
        if op_of(node) != "Transpose" or graph.is_output(result):
            continue
        if all(reader.name in found for reader in result.outputs):
            found.setdefault(node.name, "only FP32 nodes read this Transpose")
    for layer in graph.nodes:
        if op_of(layer) in ("LSTM", "GRU", "RNN") and layer.name in found:
            for node in _back_to_arithmetic(layer.inputs[0]):
                found.setdefault(node.name, f"it feeds {layer.name!r}, an FP32 recurrent layer")
    return found


def _back_to_arithmetic(tensor: gs.Tensor) -> Iterator[gs.Node]:
    """The nodes that only moved `tensor`, and the one that computed it."""
    while tensor.inputs:
        node = tensor.inputs[0]
        yield node
        if op_of(node) not in MOVES:
            return
        tensor = node.inputs[0]


def is_fp32(tensor: gs.Tensor) -> bool:
    return bool(tensor.name) and tensor.dtype is not None and tensor.dtype == np.float32


def takes_any_type(node: gs.Node) -> bool:
    return op_of(node) in READ_ONLY_SHAPE or op_of(node) == "Cast"


def fp16_slots(node: gs.Node, opset: int) -> set[int] | None:
    """The inputs that are FP16 when the node is, or None if it cannot be."""
    typed = all(tensor.dtype is not None for tensor in (*node.inputs, *node.outputs) if tensor.name)
    if is_opaque(node) or not typed or not onnx.defs.has(node.op, opset):
        return None
    inputs, outputs, halves = _type_names(node.op, opset)
    names = [inputs[min(slot, len(inputs) - 1)] for slot in range(len(node.inputs))]
    present = {name for name, tensor in zip(names, node.inputs, strict=True) if tensor.name}
    for slot, tensor in enumerate(node.outputs):
        name = outputs[min(slot, len(outputs) - 1)]
        if is_fp32(tensor) and name not in halves & present:
            return None
    slots = {slot for slot, name in enumerate(names) if name in halves}
    return slots & {0} if node.op == "Resize" else slots


@functools.cache
def _type_names(op: str, opset: int) -> tuple[list[str], list[str], set[str]]:
    """The schema's type of each input and output, and those of them that may be FP16."""
    schema = onnx.defs.get_schema(op, opset)
    halves = {
        constraint.type_param_str
        for constraint in schema.type_constraints
        if "tensor(float16)" in constraint.allowed_type_strs
    }
    return [p.type_str for p in schema.inputs], [p.type_str for p in schema.outputs], halves
