"""The format that recovery fits each weight and each tensor to.

Layers that stay float have one too, so that one calibration serves any --exclude.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from trtq.graph.ir import Graph
from trtq.plan.layer_formats import can_be_quantized, quantized_decision
from trtq.plan.placement import Edge, edge_formats, edge_tensors, scale_groups
from trtq.plan.plan import Decision
from trtq.targets.formats import INT8, Format, QuantSpec


@dataclass(frozen=True)
class FittedFormats:
    """A tensor that is read in both formats counts as INT8, where its range matters more."""

    weights: Mapping[str, QuantSpec]  # by layer
    tensors: Mapping[str, Format]  # none where only weights are quantized


def fitted_formats(
    graph: Graph,
    decisions: Mapping[str, Decision],
    edges: Sequence[Edge],
    format: Format,
    block_size: int | None = None,
    in_int8: Collection[str] = (),
) -> FittedFormats:
    """A layer has the format of its decision, or else `format`; but INT8 if it is in `in_int8`."""
    nodes, layers = graph.by_name(), {}
    for name in dict.fromkeys(edge.node for edge in edges if edge.node in decisions):
        if name in in_int8:
            layers[name] = quantized_decision(decisions[name], nodes[name], INT8)
        elif decisions[name].is_quantized:
            layers[name] = decisions[name]
        elif can_be_quantized(nodes[name], format):
            layers[name] = quantized_decision(decisions[name], nodes[name], format, block_size)
    weights = {name: each.weight for name, each in layers.items() if each.weight}
    if format.is_for_weights_alone:
        return FittedFormats(weights, {})
    formats = edge_formats(graph, {**decisions, **layers}, edges, format)
    read_in_int8 = {edge.tensor for edge, each in formats.items() if each is INT8}
    tensors = {
        name: INT8 if read_in_int8.intersection(group) else format
        for group in scale_groups(graph, edge_tensors(edges))
        for name in group
    }
    return FittedFormats(weights, tensors)
