"""Lift the branches of each If that holds a layer into the graph, as `graph/branches.py` has them.

Nodes keep their names. So do tensors, unless the other branch has used the name already.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import onnx
import onnx_graphsurgeon as gs
from onnx import numpy_helper

from trtq.graph.branches import SIDES, has_branches
from trtq.graph.constants import is_constant, stored_bytes
from trtq.graph.convert import body_graph, is_large
from trtq.graph.ir import CAPTURES, LIFTED, NOTES, Graph, bodies, op_of, reroute
from trtq.graph.operators import LAYER_OPS
from trtq.graph.protos import all_nodes
from trtq.ort.runtime import has_operator


def holds_layers(node: gs.Node) -> bool:
    """An If with a plugin in it stays whole, since it cannot be run."""
    inner = [each for body in bodies(node) for each in all_nodes(body)]
    has_layer = any(each.op_type in (*LAYER_OPS, "Einsum") for each in inner)
    return has_layer and all(has_operator(each.domain, each.op_type) for each in inner)


def lift_branches(graph: Graph, is_wanted: Callable[[gs.Node], bool] = holds_layers) -> int:
    """Returns how many were lifted."""
    if not any(op_of(node) == "If" for node in graph.nodes):
        return 0
    used, count = set(graph.all_tensors()), 0
    pending, graph.nodes = graph.nodes[::-1], []
    while pending:
        node = pending.pop()
        if (
            op_of(node) == "If"
            and CAPTURES in node.attrs
            and _has_tensors(node)
            and is_wanted(node)
        ):
            pending += [node, *reversed(_lift(graph, node, used))]
            count += 1
        else:
            graph.nodes.append(node)
    graph.tidy()
    return count


def _has_tensors(node: gs.Node) -> bool:
    """And no sequences or optionals, as results."""
    kinds = {value.type.WhichOneof("value") for body in bodies(node) for value in body.output}
    return kinds <= {None, "tensor_type"}


def _lift(graph: Graph, node: gs.Node, used: set[str]) -> list[gs.Node]:
    """Returns the nodes of both branches. `used` holds the names of the graph's tensors."""
    captured = dict(zip(node.attrs[CAPTURES], node.inputs[1:], strict=True))
    nodes, results = [], []
    for side in SIDES:
        body = body_graph(graph, node, node.attrs[side].g)
        _hoist_constants(body)
        for name, tensor in body.all_tensors().items():
            if name in captured and not tensor.inputs:
                reroute(tensor, captured[name], list(tensor.outputs))
                body.outputs = [captured[name] if t is tensor else t for t in body.outputs]
            else:
                tensor.name = graph.fresh(name) if name in used else name
                used.add(tensor.name)
        nodes += body.nodes
        results += body.outputs
    outside = tuple(tensor.name for tensor in captured.values() if not is_constant(tensor))
    notes = {NOTES: node.attrs[NOTES]} if NOTES in node.attrs else {}
    node.attrs, node.inputs = {LIFTED: outside, **notes}, [node.inputs[0], *results]
    return nodes


def _hoist_constants(body: Graph) -> None:
    for node in body.nodes:
        value = node.attrs.get("value") if op_of(node) == "Constant" else None
        if isinstance(value, onnx.AttributeProto) and not body.is_output(node.outputs[0]):
            result = node.outputs[0]
            constant = gs.Constant(result.name, numpy_helper.to_array(value.t))
            reroute(result, constant, list(result.outputs))
    body.tidy()


def share_equal_weights(graph: Graph) -> None:
    """Where passes have given each branch its own copy of a weight, make them one again."""
    if not has_branches(graph):
        return
    alike: dict[tuple[Any, ...], list[gs.Constant]] = defaultdict(list)
    for tensor in graph.all_tensors().values():
        if is_constant(tensor) and is_large(tensor) and not graph.is_output(tensor):
            alike[tensor.dtype, tuple(tensor.shape)].append(tensor)
    for tensors in (each for each in alike.values() if len(each) > 1):
        firsts: dict[bytes, gs.Constant] = {}
        for tensor in tensors:
            digest = hashlib.sha256(stored_bytes(tensor).data).digest()
            first = firsts.setdefault(digest, tensor)
            if first is not tensor:
                reroute(tensor, first, list(tensor.outputs))
