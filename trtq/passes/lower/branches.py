"""The forms that TensorRT needs where Q/DQ meet the branches of an If.

Its parser makes one layer of each constant, and hands that to any other branch through an input
layer of the If. No INT8 constant may pass through one, but the result of its DQ may.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.branches import scopes_of
from trtq.graph.constants import derive, is_constant
from trtq.graph.ir import Graph, given, op_of, reroute
from trtq.graph.quantizers import Quantizer, is_dq, is_q
from trtq.targets.target import Target


def fit_to_branches(graph: Graph, target: Target) -> None:
    if scopes_of(graph)[0]:
        _share_dequantizers(graph, target)
        _copy_what_is_still_shared(graph)
        _part_products_from_branches(graph)


def _weight_dequantizers(graph: Graph) -> list[Quantizer]:
    found = (Quantizer(node) for node in graph.nodes if is_dq(node))
    return [each for each in found if each.constant is not None and each.scale is not None]


def _share_dequantizers(graph: Graph, target: Target) -> None:
    """A weight that branches share gets one DQ, which then stands before the If. A convolution
    of TensorRT 8 must read its own DQ directly."""
    firsts: dict[tuple[Any, ...], gs.Tensor] = {}
    for each in _weight_dequantizers(graph):
        result = each.node.outputs[0]
        if not target.strongly_typed and any(n.op.startswith("Conv") for n in result.outputs):
            continue
        source = (each.q or each.node).inputs[0]
        key = source.name, np.asarray(each.scale).tobytes(), each.axis, result.dtype
        if (first := firsts.setdefault(key, result)) is not result:
            reroute(result, first, list(result.outputs))
    graph.tidy()


def _copy_what_is_still_shared(graph: Graph) -> None:
    scopes, homes = scopes_of(graph)[0], dict[str, Any]()
    for each in _weight_dequantizers(graph):
        reader = each.q or each.node
        weight, scope = reader.inputs[0], scopes[reader.name]
        if is_constant(weight) and homes.setdefault(weight.name, scope) != scope:
            reader.inputs[0] = derive(graph.fresh(weight.name), weight, np.asarray)


def _part_products_from_branches(graph: Graph) -> None:
    """TensorRT-RTX crashes where both branches quantize the bare result of a matrix product.
    A bias of zeros prevents that, and costs no kernel."""
    scopes = scopes_of(graph)[0]
    for node in list(graph.nodes):
        if op_of(node) not in ("MatMul", "Gemm") or given(node, 2) is not None:
            continue
        result = node.outputs[0]
        readers = [each for each in result.outputs if is_q(each)]
        if len({scopes[each.name] for each in readers}) > 1:
            zeros = graph.constant(f"{node.name}/bias", [0], readers[0].inputs[1].dtype)
            biased = graph.add("Add", [result, zeros], f"{result.name}/biased", result.dtype)
            biased.shape = result.shape
            reroute(result, biased, readers)
    graph.tidy()
