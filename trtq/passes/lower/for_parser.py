"""Restate a graph in what the target's parser imports rightly. It computes the same.

What cannot be restated stays, for `checks/parser.py` to name.
"""

from __future__ import annotations

import contextlib

import onnx_graphsurgeon as gs

from trtq.errors import InputError
from trtq.graph.convert import rewrite_bodies
from trtq.graph.ir import Graph, is_custom
from trtq.graph.known_values import known_values
from trtq.graph.opset import expand_operators, lower_opset, needs_its_opset
from trtq.graph.parser_faults import faults_of
from trtq.graph.types import infer_types
from trtq.passes.lower.rewriter import Rewriter
from trtq.passes.lower.settle_conditions import settle_conditions
from trtq.passes.lower.widen_bytes import widen_bytes
from trtq.passes.lower.workarounds import WORKAROUNDS
from trtq.passes.lower.write_out_norms import NORMS, write_out_norm
from trtq.passes.normalize.fold_constants import fold_constants
from trtq.targets.faults import Fault
from trtq.targets.target import TRT8, TRT10, Target

_LAST_WITH_BICUBIC = 19  # the opset


def fit_to_parser(graph: Graph, target: Target) -> Graph:
    """`graph` is changed, and may be what is returned."""
    _work_around(graph, target)
    restated = _at_known_opset(_with_importable_operators(graph, target), target)
    if restated is not graph:  # ONNX's definitions meet faults too
        infer_types(restated)
        _work_around(restated, target)
    return restated


def _faults_on(target: Target, node: gs.Node, opset: int) -> list[Fault]:
    return [fault for fault in faults_of(node, opset) if fault in target.faults]


def _work_around(graph: Graph, target: Target) -> int:
    """Returns the number of changes. One may bring another fault to light."""

    def in_body(body: Graph) -> int:
        infer_types(body)
        return _work_around(body, target)

    total = settle_conditions(graph) + rewrite_bodies(graph, in_body)
    if prepared := _fold_what_must_be_constant(graph, target) + widen_bytes(graph):
        infer_types(graph)
        total += prepared
    while changes := sum(_work_around_one(graph, node, target) for node in list(graph.nodes)):
        infer_types(graph.tidy())
        total += changes
    return total


def _work_around_one(graph: Graph, node: gs.Node, target: Target) -> bool:
    if is_custom(node):
        return False
    if node.op in NORMS and node.op not in target.operators:
        return write_out_norm(Rewriter(graph, node))
    # Those of its family too: that costs nothing, and lets the model go on to another version.
    family = TRT10 if target.strongly_typed else TRT8
    faults = [*_faults_on(target, node, graph.opset), *_faults_on(family, node, graph.opset)]
    return any(WORKAROUNDS[each](Rewriter(graph, node)) for each in faults if each in WORKAROUNDS)


def _fold_what_must_be_constant(graph: Graph, target: Target) -> int:
    def needs_constants(node: gs.Node) -> bool:
        faults = _faults_on(target, node, graph.opset)
        return any(fault.name.startswith("COMPUTED_") for fault in faults)

    before = sum(map(needs_constants, graph.nodes))
    if not before:
        return 0
    fold_constants(graph, feeding=needs_constants)
    nodes = list(filter(needs_constants, graph.nodes))
    known = known_values(graph, (t for node in nodes for t in node.inputs[1:] if t.inputs))
    for node in nodes:
        for slot, tensor in list(enumerate(node.inputs))[1:]:
            if tensor.name in known:
                node.inputs[slot] = graph.constant(tensor.name, known[tensor.name])
    graph.tidy()
    return before - sum(map(needs_constants, graph.nodes))


def _with_importable_operators(graph: Graph, target: Target) -> Graph:
    known = target.operators
    highest = target.highest_opset or graph.opset
    if graph.opset >= 21 and (highest < 21 or Fault.GROUP_NORM_SCALES in target.faults):
        known -= {"GroupNormalization"}  # its scales meant something else before
    return expand_operators(graph, known)


def _at_known_opset(graph: Graph, target: Target) -> Graph:
    """From 10.0, an opset that cannot be lowered stays, since the parser does not refuse it."""
    opset = target.highest_opset or graph.opset
    if not target.strongly_typed:
        return lower_opset(graph, opset)
    if Fault.GRID_SAMPLE_MODE in target.faults and _samples_cubically(graph):
        opset = _LAST_WITH_BICUBIC
    if graph.opset > opset and not needs_its_opset(graph, opset):
        with contextlib.suppress(InputError):
            return lower_opset(graph, opset)
    return graph


def _samples_cubically(graph: Graph) -> bool:
    return any(
        node.op == "GridSample" and node.attrs.get("mode") == "cubic" for node in graph.nodes
    )
