"""Multiply-accumulates of one run, for each operator that does a model's heavy work."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import onnx_graphsurgeon as gs

from trtq.graph.constants import is_constant
from trtq.graph.einsum import parse_equation
from trtq.graph.ir import op_of
from trtq.graph.operators import RECURRENT, WORKING_OPS
from trtq.graph.signature import Shape


def does_work(node: gs.Node) -> bool:
    """An Einsum of one operand only moves or sums it."""
    return op_of(node) in WORKING_OPS and len(node.inputs) > 1


def count_macs(node: gs.Node, shapes: Mapping[str, Shape]) -> int | None:
    """None unless `shapes` has what it takes to count them."""
    count: Callable[[gs.Node, Sequence[Shape]], int | None]
    if node.op in RECURRENT:
        count, tensors = _recurrent, node.inputs[:3]
    elif node.op == "Einsum":
        count, tensors = _einsum, node.inputs
    else:
        count, tensors = _layer, [*node.inputs[:2], node.outputs[0]]
    found = [tuple(t.shape) if is_constant(t) else shapes.get(t.name) for t in tensors]
    known = [shape for shape in found if shape is not None]
    return count(node, known) if len(known) == len(found) else None


def _layer(node: gs.Node, shapes: Sequence[Shape]) -> int:
    left, right, result = shapes
    if node.op.startswith("Conv"):
        return math.prod(result if node.op == "Conv" else left) * math.prod(right[1:])
    return math.prod(result) * left[0 if node.attrs.get("transA") else -1]


def _recurrent(_: gs.Node, shapes: Sequence[Shape]) -> int:
    """Each step of each sequence meets every weight once."""
    x, weights, recurrence = shapes
    return math.prod(x[:2]) * (math.prod(weights) + math.prod(recurrence))


def _einsum(node: gs.Node, shapes: Sequence[Shape]) -> int | None:
    """Operands are taken from left to right. Each product spans the labels of its two factors, but
    for those that one of them could sum by itself."""
    equation = parse_equation(node.attrs["equation"], [len(shape) for shape in shapes])
    if equation is None:
        return None
    sizes: dict[str, int] = {}
    for labels, shape in zip(equation.operands, shapes, strict=True):
        for label, size in zip(labels, shape, strict=True):
            sizes[label] = max(size, sizes.get(label, 0))
    total, carried = 0, set(equation.operands[0])
    for index in range(1, len(shapes)):
        own = set(equation.operands[index])
        needed_later = set(equation.result).union(*equation.operands[index + 1 :])
        spanned = (carried & own) | ((carried | own) & needed_later)
        total += math.prod(sizes[label] for label in spanned)
        carried = spanned & needed_later
    return total
