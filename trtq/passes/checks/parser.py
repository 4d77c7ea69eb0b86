"""What a target's ONNX parser would refuse or misread in any model, quantized or not."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtq.graph.branches import SIDES, results_of
from trtq.graph.convert import body_graph
from trtq.graph.ir import Graph, bodies, is_real, op_of
from trtq.graph.known_values import known_values
from trtq.graph.operators import is_integer_operator
from trtq.graph.parser_faults import faults_of, literal
from trtq.graph.protos import numpy_type
from trtq.graph.quantizers import Quantizer, is_dq, is_q
from trtq.graph.sizes import follows_from_shapes, inputs_on_the_host, sizes_of
from trtq.graph.types import infer_types
from trtq.passes.checks.dialects import FP4_CODES, FP4_QUANTIZE, MXFP8_DEQUANTIZE, MXFP8_QUANTIZE
from trtq.targets import imports
from trtq.targets.faults import Fault
from trtq.targets.releases import Span, spelled
from trtq.targets.target import Target

_ONNX_RUNTIME_DOMAINS = ("com.microsoft", "ai.onnx.ml")
_MXFP8_RELEASES = Span((10, 12), rtx=True)
_FORMAT_OPERATORS = {
    FP4_QUANTIZE: imports.TYPES[FP4_CODES.name],
    MXFP8_QUANTIZE: _MXFP8_RELEASES,
    MXFP8_DEQUANTIZE: _MXFP8_RELEASES,
}


class Obstacle(NamedTuple):
    """`is_certain`: it stops every release of the target, and not only some."""

    rule: str
    node: str
    problem: str
    is_certain: bool


def find_obstacles(graph: Graph, target: Target) -> list[Obstacle]:
    """An operator that neither ONNX nor ONNX Runtime defines is a plugin's, and is not listed."""
    found = [
        obstacle
        for tensor in graph.inputs
        for obstacle in _type_obstacles(tensor.name, tensor.dtype, "this input is", target)
    ]
    for node in graph.nodes:
        inputs = (each for size in sizes_of(node) for each in inputs_on_the_host(size))
        if any(map(is_real, inputs)):
            found += _fault_obstacles(node, [Fault.FLOAT_SIZE_INPUT], target)
    main = graph.clone()
    graphs = [main]
    while graphs:
        current = graphs.pop()
        for node in current.nodes:
            inner = [body_graph(current, node, body) for body in bodies(node)]
            for body in inner:
                _infer_afresh(body)
            found += _node_obstacles(node, current.opset, target)
            if op_of(node) == "If":
                found += _branch_obstacles(current, node, inner, target, is_main=current is main)
            graphs += inner
    return found


def _infer_afresh(body: Graph) -> None:
    """The parser does not read the shapes that a body declares for its results."""
    for tensor in body.outputs:
        if tensor.inputs:
            tensor.shape = None
    infer_types(body)


def _branch_obstacles(
    graph: Graph, node: gs.Node, branches: list[Graph], target: Target, *, is_main: bool
) -> Iterator[Obstacle]:
    """The parser reads only one branch of a constant condition. Later builders take any ranks
    where they find the condition fixed, which a profile may make it."""
    if literal(node, 0) is not None:
        return
    results = [each.outputs for each in branches] or [results_of(node, side) for side in SIDES]
    shapes = [(one.shape, other.shape) for one, other in zip(*results, strict=True)]
    known = [(one, other) for one, other in shapes if one is not None and other is not None]
    sizes = (pair for one, other in known for pair in zip(one, other, strict=False))
    ranks_differ = any(len(one) != len(other) for one, other in known)
    sizes_differ = any(a != b and isinstance(a, int) and isinstance(b, int) for a, b in sizes)
    if ranks_differ and not known_values(graph, node.inputs[:1]):
        varies = is_main and not follows_from_shapes(node.inputs[0])
        is_sure = varies or Fault.IF_SIZES.releases.covers(target.releases)
        for obstacle in _fault_obstacles(node, [Fault.IF_RANKS], target):
            yield obstacle._replace(is_certain=obstacle.is_certain and is_sure)
    elif ranks_differ or sizes_differ:
        yield from _fault_obstacles(node, [Fault.IF_SIZES], target)


def label_of(node: gs.Node) -> str:
    return str(node.name or f"{node.op} that makes {node.outputs[0].name}")


def _node_obstacles(node: gs.Node, opset: int, target: Target) -> Iterator[Obstacle]:
    label = label_of(node)
    if node.op in _FORMAT_OPERATORS and not _FORMAT_OPERATORS[node.op].covers(target.releases):
        yield _lacking("operator", label, node.op, _FORMAT_OPERATORS[node.op], target)
    if is_dq(node) and Quantizer(node).code_type == FP4_CODES and target.strongly_typed:
        yield from _type_obstacles(label, FP4_CODES, "its codes are", target)
    if is_integer_operator(node.op) or is_q(node) or is_dq(node):
        return  # the rules for quantization speak of these
    is_known = node.domain in _ONNX_RUNTIME_DOMAINS or onnx.defs.has(node.op, node.domain or "")
    if is_known and node.op not in target.operators:  # the parser looks at no domain
        yield _lacking("operator", label, op_of(node), imports.OPERATORS.get(node.op), target)
        return
    if op_of(node) == "Cast":
        yield from _type_obstacles(label, numpy_type(node.attrs["to"]), "it casts to", target)
    elif op_of(node) == "CastLike":
        yield from _type_obstacles(label, node.inputs[1].dtype, "it casts to", target)
    yield from _fault_obstacles(node, faults_of(node, opset), target)


def _fault_obstacles(node: gs.Node, faults: Iterable[Fault], target: Target) -> Iterator[Obstacle]:
    for fault in faults:
        if fault in target.faults:
            is_certain = fault.releases.covers(target.releases)
            who = target.title if is_certain else str(fault.releases)
            article = "an" if node.op.startswith(("A", "E", "I")) else "a"
            problem = f"it is {article} {node.op}, and the parser of {who} {fault.problem}"
            yield Obstacle(fault.rule, label_of(node), problem, is_certain)


def _type_obstacles(label: str, dtype: object, verb: str, target: Target) -> Iterator[Obstacle]:
    name = None if dtype is None else np.dtype(dtype).name  # type: ignore[call-overload]
    if name is not None and name not in target.types:
        lacking = _lacking("type", label, name, imports.TYPES.get(name), target)
        yield lacking._replace(problem=f"{verb} {name}, and {lacking.problem}")


def _lacking(rule: str, label: str, what: str, takers: Span | None, target: Target) -> Obstacle:
    if takers is not None and takers.first and target.releases.first:
        problem = f"TensorRT cannot import {what} before {spelled(takers.first)}"
        return Obstacle(rule, label, problem, not takers.overlaps(target.releases))
    others = "" if takers is None else f"; {takers} can"
    return Obstacle(rule, label, f"{target.title} cannot import {what}{others}", True)
