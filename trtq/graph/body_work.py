"""The work of the layers inside a Loop or a Scan: that of one step, times the number of steps."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
import onnx_graphsurgeon as gs

from trtq.graph.convert import body_graph
from trtq.graph.ir import CAPTURES, Graph, bodies, given
from trtq.graph.known_values import known_values
from trtq.graph.operators import WORKING_OPS
from trtq.graph.protos import all_nodes
from trtq.graph.signature import Shape
from trtq.graph.types import shapes_for_inputs, static_shapes
from trtq.graph.work import count_macs, does_work

_ENDLESS = 2**31 - 1  # exporters give a `while` the largest integer as its trip count


def macs_in_bodies(graph: Graph, shapes: Mapping[str, Shape]) -> dict[str, int]:
    """By node. A Loop whose length only its data tells counts as one step."""
    macs: dict[str, int] = {}
    for node in graph.nodes:
        for body in bodies(node):
            if any(inner.op_type in WORKING_OPS for inner in all_nodes(body)):
                macs |= _macs_in(graph, node, body, {**static_shapes(graph), **shapes})
    return macs


def _macs_in(
    outer: Graph, node: gs.Node, body: onnx.GraphProto, shapes: Mapping[str, Shape]
) -> dict[str, int]:
    graph = body_graph(outer.clone(), node, body)
    known = shapes_for_inputs(graph, _input_shapes(graph, node, body, shapes))
    counts = {each.name: count_macs(each, known) for each in graph.nodes if does_work(each)}
    counts |= macs_in_bodies(graph, known)
    steps = _steps(outer, node, body, shapes)
    return {name: count * steps for name, count in counts.items() if count is not None}


def _operands(node: gs.Node) -> list[gs.Tensor]:
    return list(node.inputs[: len(node.inputs) - len(node.attrs[CAPTURES])])


def _scanned_axes(node: gs.Node) -> dict[int, int]:
    """By input slot."""
    count = node.attrs.get("num_scan_inputs", 0)
    first = len(_operands(node)) - count
    return dict(enumerate(node.attrs.get("scan_input_axes", [0] * count), first))


def _input_shapes(
    graph: Graph, node: gs.Node, body: onnx.GraphProto, shapes: Mapping[str, Shape]
) -> dict[str, Shape]:
    """In the first step. The body's inputs also get their types, which it need not declare."""
    operands, scanned, found = _operands(node), _scanned_axes(node), static_shapes(graph)
    names = [*(value.name for value in body.input), *node.attrs[CAPTURES]]
    sources = [*operands[: len(body.input)], *node.inputs[len(operands) :]]
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    for slot, (name, source) in enumerate(zip(names, sources, strict=False)):
        if name in inputs and source.name in shapes:
            shape = list(shapes[source.name])
            if slot in scanned:
                del shape[scanned[slot]]
            found[name] = tuple(shape)
            inputs[name].dtype = source.dtype
    return found


def _steps(graph: Graph, node: gs.Node, body: onnx.GraphProto, shapes: Mapping[str, Shape]) -> int:
    for slot, axis in _scanned_axes(node).items():
        if node.inputs[slot].name in shapes:
            return shapes[node.inputs[slot].name][axis]
    if node.op != "Loop":
        return 1
    carried = len(body.input) - 2
    for stacked in node.outputs[carried:]:
        if shapes.get(stacked.name):
            return shapes[stacked.name][0]
    limit = given(node, 0)
    known = known_values(graph, [] if limit is None else [limit], shapes)
    count = next((int(values.item()) for values in known.values()), _ENDLESS)
    return count if 0 <= count < _ENDLESS else 1
