"""Which nodes FP16 would harm at the profile's largest shapes, though not at the samples'.

A sum grows with its length, and so does whatever follows it. Each tensor gets a factor on the peak
that was seen, as if all terms had one sign. The model is not run.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import onnx_graphsurgeon as gs

from trtq.graph import operators as ops
from trtq.graph.constants import is_constant
from trtq.graph.ir import Graph, made_by, op_of
from trtq.graph.signature import Shape
from trtq.graph.types import shapes_for_inputs
from trtq.plan.precision import FP16_MAX, SAFE_PEAK

_TOTALS = (ops.SUMS | ops.SUMS_OF_SQUARES) - {"ReduceMean", "GlobalAveragePool"}


def fp32_at_larger_shapes(
    graph: Graph,
    peaks: Mapping[str, float],
    seen: Mapping[str, Shape],
    largest: Mapping[str, Shape],
) -> dict[str, str]:
    """`peaks` were seen with inputs up to the shapes `seen`. Node names, each with its reason."""
    grown = {name: shape for name, shape in largest.items() if _exceeds(shape, seen.get(name))}
    if not grown or not peaks:
        return {}
    before, after = shapes_for_inputs(graph, seen), shapes_for_inputs(graph, {**seen, **grown})
    # Where a length cannot be inferred, it grows as the inputs do. Their first axis is the batch.
    by_default = max(_ratio(shape[1:], seen[name][1:]) for name, shape in grown.items())
    factors: dict[str, float] = {}
    found = {}
    for node in graph.nodes:
        old, new = _terms(node, before), _terms(node, after)
        longer = new / old if old and new else by_default
        factor = _factor(node, factors, max(longer, 1.0))
        factors |= {tensor.name: factor for tensor in node.outputs if factor > 1}
        for tensor in (*node.inputs, *node.outputs):
            peak = peaks.get(tensor.name, 0.0) * factors.get(tensor.name, 0.0)
            if peak > SAFE_PEAK:
                found[node.name] = f"{tensor.name!r} could reach {peak:.3g} at the largest shapes"
        if op_of(node) in ops.SUMS | ops.SUMS_OF_SQUARES and longer > 1:
            term = peaks.get(node.inputs[0].name, math.inf) ** (1 if node.op in ops.SUMS else 2)
            if (new or math.inf) * term > FP16_MAX:
                found.setdefault(node.name, "its sum could overflow FP16 at the largest shapes")
    return found


def _exceeds(shape: Shape, seen: Shape | None) -> bool:
    if seen is None or len(seen) != len(shape):
        return False
    return any(size > known for size, known in zip(shape, seen, strict=True))


def _ratio(shape: Shape, seen: Shape) -> float:
    return math.prod(max(size / max(known, 1), 1) for size, known in zip(shape, seen, strict=True))


def _terms(node: gs.Node, shapes: Mapping[str, Shape]) -> int | None:
    """How many values go into each of the node's results, if that can be told."""
    if not node.inputs:
        return None
    source, result = shapes.get(node.inputs[0].name), shapes.get(node.outputs[0].name)
    if op_of(node) == "MatMul":
        return source[-1] if source else None
    if op_of(node) not in ops.SUMS | ops.SUMS_OF_SQUARES or source is None or result is None:
        return None
    return math.prod(source) // max(math.prod(result), 1)


def _factor(node: gs.Node, factors: Mapping[str, float], longer: float) -> float:
    """By how much the node's result grows, if what it adds up is `longer` times as long."""
    op, inputs = op_of(node), [factors.get(tensor.name, 1.0) for tensor in node.inputs]
    if op in ops.UNIT_RANGE | ops.READ_ONLY_SHAPE or "Normalization" in op.removeprefix("Batch"):
        return inputs[0] if op == "BatchNormalization" else 1.0
    if op in ("Range", "CumSum"):
        return longer * inputs[0]
    if op in _TOTALS:
        total = longer * inputs[0] ** (2 if op in ops.SUMS_OF_SQUARES else 1)
        return math.sqrt(total) if op in ("ReduceL2", "GlobalLpPool") else total
    if op == "MatMul" and not any(map(is_constant, node.inputs)):
        averages = made_by(node.inputs[0]) == "Softmax"
        return math.prod(inputs) * (1.0 if averages else longer)
    if op == "Mul":
        return math.prod(inputs)
    if op == "Div":
        return inputs[0] / inputs[1]
    if op in ("Pow", "Sqrt"):
        return float(inputs[0] ** (2 if op == "Pow" else 0.5))
    return max(inputs, default=1.0)
