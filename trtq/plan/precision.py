"""Which nodes would leave FP16's range, from the graph's structure and the peaks seen."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import onnx_graphsurgeon as gs

from trtq.graph import operators as ops
from trtq.graph.constants import is_constant, size_of
from trtq.graph.ir import Graph, constant_slot, is_float, made_by, op_of, producers
from trtq.graph.operators import LAYER_OPS
from trtq.graph.signature import Shape

FP16_MAX = 65504.0
FP16_TINY = 2.0**-14  # the smallest normal value
SAFE_PEAK = FP16_MAX / 4  # room for inputs that calibration did not see
_FAINT_PEAK = 16 * FP16_TINY
_PASS_MASKS = ops.KEEP_RANGE | {"Add", "Sub", "Mul", "Cast", "Min", "Max"}


def tensors_to_watch(graph: Graph) -> list[str]:
    """The float tensors whose peak cannot be told from their neighbours'."""
    tensors = [t for node in graph.nodes if not _is_bounded(node) for t in node.outputs]
    return [
        tensor.name
        for tensor in (*graph.inputs, *tensors)
        if tensor.name and is_float(tensor) and _epilogue(graph, tensor) is None
    ]


def _is_bounded(node: gs.Node) -> bool:
    return op_of(node) in ops.KEEP_RANGE | ops.UNIT_RANGE


def _epilogue(graph: Graph, tensor: gs.Tensor) -> gs.Node | None:
    """The node that finishes `tensor` in the same kernel, and whose result stands in for it."""
    reader, maker = graph.sole_reader(tensor), made_by(tensor)
    if reader is None or maker not in (*LAYER_OPS, "Add"):
        return None
    biased = maker == "Conv" or (maker == "MatMul" and constant_slot(reader) is not None)
    return (
        reader if op_of(reader) in ("Relu", "Clip") or (op_of(reader) == "Add" and biased) else None
    )


def complete_peaks(graph: Graph, measured: Mapping[str, float]) -> dict[str, float]:
    """The largest magnitude of each float tensor, where it can be told."""
    peaks = dict(measured)
    for node in reversed(graph.nodes):
        for tensor in node.outputs:
            after = _epilogue(graph, tensor)
            if tensor.name not in peaks and after and after.outputs[0].name in peaks:
                peaks[tensor.name] = peaks[after.outputs[0].name]
    for node in graph.nodes:
        floats = [tensor for tensor in node.inputs if tensor.name and is_float(tensor)]
        for tensor in floats:
            if is_constant(tensor) and tensor.name not in peaks:
                values = tensor.values
                peaks[tensor.name] = float(max(values.max(initial=0), -values.min(initial=0)))
        known = [peaks[tensor.name] for tensor in floats if tensor.name in peaks]
        op = op_of(node)
        for tensor in filter(is_float, node.outputs):
            if op in _PASS_MASKS and max(known, default=0) > FP16_MAX**2:
                peaks[tensor.name] = math.inf  # a mask, even if no sample used it
            elif op in ops.UNIT_RANGE:
                peaks.setdefault(tensor.name, 1.0)
            elif op in ops.KEEP_RANGE and known:
                peaks.setdefault(tensor.name, max(known))
    return peaks


def fp32_nodes(
    graph: Graph, peaks: Mapping[str, float], shapes: Mapping[str, Shape] | None
) -> dict[str, str]:
    """Node names, each with the reason that it stays FP32.

    `peaks` is from `complete_peaks`. Without `shapes`, the length of sums is not looked at.
    """
    found: dict[str, str] = {}
    for node in graph.nodes:
        if reason := _range_problem(node, peaks, shapes):
            found[node.name] = reason
        for member in _written_out_norm(node):
            found.setdefault(member.name, "part of a normalization, whose squares could overflow")
    return {node.name: found[node.name] for node in graph.nodes if node.name in found}


def _range_problem(
    node: gs.Node, peaks: Mapping[str, float], shapes: Mapping[str, Shape] | None
) -> str | None:
    op = op_of(node)
    if op in ops.ACCUMULATING:
        return "accumulates along an axis"
    if op.startswith("Scatter") and node.attrs.get("reduction", "none") != "none":
        return "gathers any number of values in one place"
    for slot, tensor in enumerate((*node.inputs, *node.outputs)):
        peak = peaks.get(tensor.name, 0.0)
        if op == "Clip" and is_constant(tensor) and peak > FP16_MAX:
            continue  # "no bound", in FP16 too
        if peak > (FP16_MAX if is_constant(tensor) else SAFE_PEAK):
            return f"{tensor.name!r} reaches {peak:.3g}, which could overflow FP16"
        is_bias = op in LAYER_OPS and slot == 2
        is_scalar = is_constant(tensor) and size_of(tensor) == 1
        if 0 < peak < (FP16_TINY if is_scalar else _FAINT_PEAK) and (
            not is_constant(tensor) or is_scalar or not (is_bias or op == "Add" or "Norm" in op)
        ):
            return f"{tensor.name!r} stays below {peak:.3g}, where FP16 loses its digits"
    if shapes is not None and op in ops.SUMS | ops.SUMS_OF_SQUARES:
        source, result = node.inputs[0].name, node.outputs[0].name
        if not (source in peaks and source in shapes and result in shapes):
            return "a reduction of unknown length"
        length = math.prod(shapes[source]) // max(math.prod(shapes[result]), 1)
        if length * peaks[source] ** (1 if op in ops.SUMS else 2) > FP16_MAX:
            return f"a sum of {length:,} values could overflow FP16"
    return None


def _written_out_norm(reduction: gs.Node) -> Iterator[gs.Node]:
    """From the mean and the square before `reduction` to the division by its root."""
    if op_of(reduction) not in ops.SUMS | ops.SUMS_OF_SQUARES:
        return
    squares = [
        node
        for node in producers(reduction)[:1]
        if node.op == "Pow" or (node.op == "Mul" and node.inputs[0] is node.inputs[1])
    ]
    if not squares and reduction.op in ops.SUMS:
        return
    yield from squares
    for centring in (node for square in squares for node in producers(square) if node.op == "Sub"):
        yield centring
        yield from (node for node in producers(centring) if node.op in ops.SUMS)
    stack = [(reduction, 0)]
    while stack:
        node, depth = stack.pop()
        yield node
        if node.op not in ("Div", "Mul") and depth < 6:
            readers = node.outputs[0].outputs
            stack += [(r, depth + 1) for r in readers if op_of(r) not in LAYER_OPS]
