"""Which inputs and outputs FP16 would harm."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx_graphsurgeon as gs

from trtq.graph import operators as ops
from trtq.graph.ir import Graph, is_float, op_of, reroute
from trtq.plan.exact import exact_nodes
from trtq.plan.precision import FP16_TINY, SAFE_PEAK, complete_peaks

_FAINT_PEAK = 16 * FP16_TINY  # as for the tensors inside
_GROWING = ops.ACCUMULATING | {"ReduceSum", "ReduceL1", "ReduceSumSquare"}


def fp32_tensors(
    graph: Graph, peaks: Mapping[str, float], observed: Mapping[str, str], chosen: Mapping[str, str]
) -> dict[str, str]:
    """The names of float inputs and outputs, each with the reason that it must stay FP32.

    `observed` are the nodes that the samples showed to need FP32, and `chosen` those of the plan.
    A node that only needs the range inside it, as a norm does, does not bind its tensors.
    """
    graph = _with_entry_nodes(graph)
    peaks, nodes = complete_peaks(graph, peaks), graph.by_name()
    binding = {n: f"node {n!r} is FP32: {why}" for n, why in chosen.items() if n not in observed}
    binding |= exact_nodes(graph, peaks, {})
    growing = {n: why for n, why in observed.items() if n in nodes and op_of(nodes[n]) in _GROWING}
    found = {}
    for tensor in filter(is_float, graph.inputs):
        if reason := _problem(peaks.get(tensor.name), readers_past_moves(tensor), binding):
            found[tensor.name] = reason
    for tensor in filter(is_float, graph.outputs):
        if not tensor.inputs:
            found[tensor.name] = "no node computes it"
        elif reason := _problem(peaks.get(tensor.name), _makers(tensor), growing | binding):
            found[tensor.name] = reason
    return found


def _with_entry_nodes(graph: Graph) -> Graph:
    """A copy with an Identity after each input, since `exact_nodes` names nodes and not tensors."""
    result = graph.clone()
    for tensor in filter(is_float, result.inputs):
        readers = list(tensor.outputs)
        entered = result.add("Identity", [tensor], f"{tensor.name}/entered", tensor.dtype)
        entered.shape = tensor.shape
        reroute(tensor, entered, readers)
    return result.tidy()


def _problem(peak: float | None, nodes: Iterator[gs.Node], binding: Mapping[str, str]) -> str:
    if peak is None:
        return "its range is not known"
    if not peak <= SAFE_PEAK:
        return f"it reaches {peak:.3g}, which could overflow FP16"
    if 0 < peak < _FAINT_PEAK:
        return f"it stays below {peak:.3g}, where FP16 loses its digits"
    for node in nodes:
        if node.name in binding:
            return binding[node.name]
    return ""


def readers_past_moves(tensor: gs.Tensor) -> Iterator[gs.Node]:
    """The nodes that read the values of `tensor`, and the readers of those that only move them."""
    stack, seen = list(tensor.outputs), set()
    while stack:
        node = stack.pop()
        if id(node) in seen or op_of(node) in ops.READ_ONLY_SHAPE:
            continue
        seen.add(id(node))
        yield node
        if op_of(node) in ops.MOVES:
            stack += [reader for result in node.outputs for reader in result.outputs]


def _makers(tensor: gs.Tensor) -> Iterator[gs.Node]:
    """The node that computed `tensor`, and those that only moved or joined it since."""
    stack, seen = list(tensor.inputs), set()
    while stack:
        node = stack.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        if op_of(node) in ops.MOVES | {"Concat"}:
            stack += [maker for each in filter(is_float, node.inputs) for maker in each.inputs]
