"""What a target's ONNX parser would refuse or misread in any model, quantized or not."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtq.graph.convert import body_graphs
from trtq.graph.ir import Graph, op_of
from trtq.graph.operators import is_integer_operator
from trtq.graph.parser_faults import faults_of
from trtq.graph.protos import numpy_type
from trtq.graph.quantizers import Quantizer, is_dq, is_q
from trtq.graph.types import infer_types
from trtq.passes.checks.dialects import FP4_CODES, FP4_QUANTIZE, MXFP8_DEQUANTIZE, MXFP8_QUANTIZE
from trtq.targets import imports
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
    graphs = [graph.clone()]
    while graphs:
        current = graphs.pop()
        for node in current.nodes:
            found += _node_obstacles(node, current.opset, target)
        for body in body_graphs(current):
            infer_types(body)
            graphs.append(body)
    return found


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
    is_known = node.domain in _ONNX_RUNTIME_DOMAINS if node.domain else onnx.defs.has(node.op)
    if is_known and node.op not in target.operators:  # the parser looks at no domain
        yield _lacking("operator", label, op_of(node), imports.OPERATORS.get(node.op), target)
        return
    if op_of(node) == "Cast":
        yield from _type_obstacles(label, numpy_type(node.attrs["to"]), "it casts to", target)
    for fault in faults_of(node, opset):
        if fault in target.faults:
            is_certain = fault.releases.covers(target.releases)
            who = target.title if is_certain else str(fault.releases)
            problem = f"it is a {node.op}, and the parser of {who} {fault.problem}"
            yield Obstacle(fault.rule, label, problem, is_certain)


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
