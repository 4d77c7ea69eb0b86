"""Nodes that need more digits than FP16 has: those that carry an index, a position, an angle or a
box's offset, those that take the log of a probability, and those that `epsilons.py` finds.

They are found from both ends: forwards from where integers become floats, and backwards from the
operators that need exact inputs. Both pass through a thin product, such as positions times
frequencies, and that layer is then not quantized either.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph import operators as ops
from trtq.graph.constants import is_constant
from trtq.graph.ir import Graph, is_float, op_of, varying_tensors
from trtq.graph.operators import LAYER_OPS
from trtq.graph.signature import Shape
from trtq.plan.epsilons import guarded_nodes

_COARSE = 16.0  # beyond it FP16 is off by more than 0.01, as an angle or as a position
_THIN = 4  # terms in each sum: an outer product, or an affine map of coordinates
_ANGLES = ("Sin", "Cos", "Tan")
_PROBABILITIES = ("Softmax", "Sigmoid")
_JOIN = {"Add", "Sub", "Concat", "Where", "Min", "Max", "ScatterND", "ScatterElements"}
_KEEP = ops.MOVES | ops.ROUNDING | {"Cast", "Clip", "Neg", "Abs", "Mod"}
_COUNTING = ("Range", "CumSum", "NonZero")


def exact_nodes(
    graph: Graph, peaks: Mapping[str, float], shapes: Mapping[str, Shape]
) -> dict[str, str]:
    """Node names, each with the reason that it must be exact."""
    carriers, from_integers = _carriers_of_positions(graph, peaks, shapes)
    after_a_layer: set[str] = set()
    found: dict[str, str] = {}
    for node in graph.nodes:
        if op_of(node) in LAYER_OPS or any(t.name in after_a_layer for t in node.inputs):
            after_a_layer.update(tensor.name for tensor in node.outputs)
        needed = _exact_inputs(node, peaks, from_integers)
        stack = [maker for tensor in needed for maker in tensor.inputs]
        reason = f"{node.op} {node.name!r} needs exact values"
        if stack:
            found.setdefault(node.name, reason)
        visited: set[str] = set()
        while stack:
            each = stack.pop()
            if each.name in visited or each.name in found:
                continue
            visited.add(each.name)
            if op_of(each) in LAYER_OPS and not _is_thin(each, shapes):
                is_first = not any(tensor.name in after_a_layer for tensor in each.inputs)
                if not (is_first and node.op in _ANGLES):  # as Fourier features are
                    continue
            found[each.name] = reason
            if not (node.op == "Log" and op_of(each) in _PROBABILITIES):
                stack += [t.inputs[0] for t in each.inputs if t.inputs and is_float(t)]
    positions = dict.fromkeys(carriers, "it carries an index or a position")
    return guarded_nodes(graph) | positions | found


def _exact_inputs(
    node: gs.Node, peaks: Mapping[str, float], from_integers: Mapping[str, float]
) -> list[gs.Tensor]:
    op, tensors = op_of(node), []
    if op in _ANGLES:
        angle = node.inputs[0]
        if angle.name in from_integers or peaks.get(angle.name, math.inf) > _COARSE:
            tensors = [angle]
    elif op in ("Resize", "GridSample", "RoiAlign"):
        tensors = node.inputs[1:]
    elif op in ("Log", "NonMaxSuppression") or "NMS" in op:
        tensors = node.inputs[:1]  # FP16 has nothing below 6e-8; classes are moved far apart
    elif op in ops.ROUNDING | {"Range", "Mod"} or (op == "Cast" and _is_integer(node.outputs[0])):
        tensors = node.inputs
    return [tensor for tensor in tensors if is_float(tensor)]


def _carriers_of_positions(
    graph: Graph, peaks: Mapping[str, float], shapes: Mapping[str, Shape]
) -> tuple[list[str], dict[str, float]]:
    """The nodes that carry positions. Also every float tensor that stems from integers, with the
    largest of those: a mask's are 0 and 1, and are no positions."""
    varying, sizes = varying_tensors(graph), _sizes(graph)
    carriers: list[str] = []
    largest: dict[str, float] = {}
    for node in graph.nodes:
        op, result = op_of(node), node.outputs[0]
        if not is_float(result):
            continue
        stems = [tensor for tensor in node.inputs if tensor.name in largest]
        data = [t for t in node.inputs if is_float(t) and t.name in varying]
        data = [tensor for tensor in data if tensor.name not in largest]
        integers = max((largest[tensor.name] for tensor in stems), default=0.0)
        if op == "Range":
            integers = math.inf
        elif op == "Cast" and _is_wide_integer(node.inputs[0]) and node.inputs[0].name not in sizes:
            integers = peaks.get(result.name, math.inf)
        elif not stems:
            continue
        elif op in _JOIN and data:
            if integers <= 1 or all(peaks.get(t.name, math.inf) <= _COARSE for t in stems):
                continue
        elif data or not (op in _KEEP | _JOIN | {"Mul", "Div"} or _is_thin(node, shapes)):
            continue
        largest |= {tensor.name: integers for tensor in node.outputs}
        is_fine_layer = op in LAYER_OPS and peaks.get(stems[0].name, math.inf) <= _COARSE
        if integers > 1 and not is_fine_layer:
            carriers.append(node.name)
    return carriers, largest


def _sizes(graph: Graph) -> set[str]:
    """Tensors that hold only shapes. As floats they scale things, and are no positions."""
    sizes: set[str] = set()
    for node in graph.nodes:
        variables = [tensor for tensor in node.inputs if tensor.name and not is_constant(tensor)]
        follows = bool(variables) and all(tensor.name in sizes for tensor in variables)
        if op_of(node) in ops.READ_ONLY_SHAPE or (follows and op_of(node) not in _COUNTING):
            sizes.update(tensor.name for tensor in node.outputs)
    return sizes


def _is_thin(node: gs.Node, shapes: Mapping[str, Shape]) -> bool:
    if op_of(node) not in ("MatMul", "Gemm"):
        return False
    left = node.inputs[0]
    shape = shapes.get(left.name) or left.shape
    if not shape:
        return False
    terms = shape[0 if node.attrs.get("transA") else -1]
    return isinstance(terms, int) and terms <= _THIN


def _is_integer(tensor: gs.Tensor) -> bool:
    return tensor.dtype is not None and np.dtype(tensor.dtype).kind in "iu"


def _is_wide_integer(tensor: gs.Tensor) -> bool:
    """Narrower ones are pixels and sound."""
    return _is_integer(tensor) and np.dtype(tensor.dtype).itemsize >= 4
