"""Moving layers to float or from it, with all that must move along."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx_graphsurgeon as gs

from trtq.graph.ir import Graph, producer
from trtq.plan.attention import attention_blocks
from trtq.plan.placement import quantized_edges, residual_adds, residual_branch
from trtq.plan.plan import Decision, Plan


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

    gone = {*reasons, *(node.name for node in graph.nodes if residual_branch(node, layers))}
    if spared:
        gone |= {node.name for node in graph.nodes if _is_shortcut_of(graph, node, layers)}
    pairs = tuple(pair for pair in plan.model_pairs if pair.node not in gone)
    moved = replace(plan, model_pairs=pairs).with_layers(layers)
    return moved.with_residuals(name for name in plan.residuals if name not in gone)


def to_quantized(graph: Graph, plan: Plan, layers: Mapping[str, Decision]) -> Plan:
    """`layers` are quantized decisions. A residual Add follows its convolution."""
    new = [name for name in layers if not plan.layers[name].is_quantized]
    moved = plan.with_layers(layers)
    return moved.with_residuals([*plan.residuals, *following_adds(graph, moved, new)])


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
