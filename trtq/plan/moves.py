"""Moving layers to float or from it, with all that must move along."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx_graphsurgeon as gs

from trtq.graph.ir import Graph, producer
from trtq.plan.attention import attention_blocks
from trtq.plan.placement import quantized_edges, residual_adds, residual_branch
from trtq.plan.plan import Decision, Plan
from trtq.plan.token_scales import per_token_layers, with_input
from trtq.targets.formats import INT8, STATIC


def to_float(graph: Graph, plan: Plan, reasons: Mapping[str, str], *, spared: bool = False) -> Plan:
    """`reasons` are by node: a layer or a residual Add. `spared` says that it is for accuracy.

    An attention block goes whole, and a residual Add follows its convolution.
    """
    quantized = set(plan.quantized_layers)
    layers = {
        name: plan.layers[name].in_float(reason, spared=spared)
        for name, reason in reasons.items()
        if name in quantized
    }
    for block in attention_blocks(graph) if layers else ():
        for name in quantized.intersection(block.products) - layers.keys():
            format = plan.layers[name].format or plan.format
            if floats := [part for part in block.parts(format) if part in layers]:
                reason = f"attention is {format} whole or not at all, and {floats[0]!r} is float"
                layers[name] = plan.layers[name].in_float(reason)
        if block.mix in layers and block.projection in quantized - layers.keys():
            projection = plan.layers[block.projection]
            if projection.unfused and projection.format is INT8:
                restored = with_input(projection, projection.unfused)
                layers[block.projection] = replace(restored, unfused=None)

    floats = [name for name, decision in layers.items() if not decision.is_quantized]
    gone = {*reasons, *(node.name for node in graph.nodes if residual_branch(node, floats))}
    if spared:
        gone |= {node.name for node in graph.nodes if _is_shortcut_of(graph, node, floats)}
    pairs = tuple(pair for pair in plan.model_pairs if pair.node not in gone)
    moved = replace(plan, model_pairs=pairs).with_layers(layers)
    return moved.with_residuals(name for name in plan.residuals if name not in gone)


def to_quantized(graph: Graph, plan: Plan, layers: Mapping[str, Decision]) -> Plan:
    """`layers` are quantized decisions. A residual Add follows its convolution."""
    new = [name for name in layers if not plan.layers[name].is_quantized]
    moved = with_fusable_projections(graph, plan.with_layers(layers))
    return moved.with_residuals([*plan.residuals, *following_adds(graph, moved, new)])


def fused_projections(graph: Graph, plan: Plan) -> set[str]:
    """They read the last pair of a fused attention block, so their scale must be stored."""
    blocks = [x for x in attention_blocks(graph) if plan.layers[x.mix].is_quantized]
    return {block.projection for block in blocks if block.projection}


def with_fusable_projections(graph: Graph, plan: Plan) -> Plan:
    per_token = per_token_layers(plan)
    names = fused_projections(graph, plan).intersection(per_token) if per_token else ()
    return plan.with_layers(
        {n: replace(with_input(plan.layers[n], STATIC), unfused=per_token[n]) for n in names}
    )


def following_adds(graph: Graph, plan: Plan, layers: Collection[str] | None = None) -> list[str]:
    """The residual Adds after `layers`, or after all, that trtq's own ranges can quantize."""
    names = plan.layers if layers is None else layers
    ours = [n for n in names if plan.layers[n].activations and not plan.layers[n].from_model]
    return with_ranges(graph, plan, residual_adds(graph, ours))


def with_ranges(graph: Graph, plan: Plan, adds: Collection[str]) -> list[str]:
    """Those of the residual `adds` whose skip input has a range."""
    ranges = plan.ranges
    return [edge.node for edge in quantized_edges(graph, (), adds) if edge.tensor in ranges]


def _is_shortcut_of(graph: Graph, add: gs.Node, layers: Collection[str]) -> bool:
    """Whether one of `layers` makes the skip input for `add` alone. One Q is needed either way,
    and after the Add it is there already."""
    branch = residual_branch(add)
    if branch is None or graph.sole_reader(add.inputs[branch[1]]) is None:
        return False
    maker = producer(add.inputs[branch[1]])
    return maker is not None and maker.name in layers
