"""Carrying a plan's choices over to a model with other weights.

Precisions, residual Adds, FP32 nodes and the remainder go by name. Ranges and recovery were fitted
to the old weights, so they stay behind.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from trtq.errors import InputError
from trtq.graph.ir import Graph
from trtq.plan.layer_formats import can_be_quantized, quantized_decision
from trtq.plan.placement import default_decisions, residual_branch
from trtq.plan.plan import AS_WRITTEN, Decision, Plan
from trtq.system.progress import log, warn

_MOST_NAMED = 8


def carried_over(graph: Graph, old: Plan, digest: str, origin: str) -> Plan:
    """The choices of `old` for the float `graph`, with no ranges yet. Every layer is pinned."""
    defaults, nodes = default_decisions(graph, old.format), graph.by_name()
    kept = {}
    for name, decision in old.layers.items():
        if name not in defaults:
            continue
        decision = replace(decision, op=defaults[name].op, from_model=False, macs=None, noise=None)
        if decision.format is None:
            kept[name] = decision
        elif name in nodes and can_be_quantized(nodes[name], decision.format):
            block_size = decision.weight.block_size if decision.weight else old.block_size
            kept[name] = quantized_decision(decision, nodes[name], decision.format, block_size)
    adds = [name for name in old.residuals if name in nodes and residual_branch(nodes[name])]
    lost = [name for name in old.residuals if name not in adds]
    _report(graph, old, kept, defaults, lost, origin, "stay float unless --include names them")
    layers = {
        name: replace(kept.get(name) or default.in_float("not in the plan"), pinned=True)
        for name, default in defaults.items()
    }
    return Plan(
        model=digest,
        method=old.method,
        remainder="fp16" if old.remainder == AS_WRITTEN else old.remainder,
        format=old.format,
        block_size=old.block_size,
        layers=layers,
        residuals=tuple(adds),
        fp32={name: reason for name, reason in old.fp32.items() if name in nodes},
    )


def carried_over_to_quantized(twin: Graph, own: Plan, old: Plan, origin: str) -> Plan:
    """`own` holds the model's Q/DQ, which are its scales. Layers that `old` has in float follow."""
    kept = {}
    for name, decision in old.layers.items():
        if name in own.layers and not decision.is_quantized:
            kept[name] = own.layers[name].in_float(decision.reason, float_type=decision.float_type)
        elif name in own.layers and own.layers[name].is_quantized:
            kept[name] = own.layers[name]
    _report(twin, old, kept, own.layers, (), origin, "stay as the model has them")
    nodes = twin.by_name()
    fp32 = {name: reason for name, reason in old.fp32.items() if name in nodes}
    return replace(own.with_layers(kept), fp32=own.fp32 | fp32)


def _report(
    graph: Graph,
    old: Plan,
    kept: Mapping[str, Decision],
    layers: Mapping[str, Decision],
    lost_adds: Sequence[str],
    origin: str,
    outcome: str,
) -> None:
    """Warn of the names that only one side has."""
    if not kept:
        raise InputError(
            f"{origin} is for another model: none of its layers ({_listed(list(old.layers))}) "
            f"matches one of this model's ({_listed(list(layers))}). Make one with --save-plan."
        )
    nodes = graph.by_name()
    lost = [name for name in old.layers if name not in kept]
    lost = list(dict.fromkeys([*lost, *lost_adds, *(n for n in old.fp32 if n not in nodes)]))
    if lost:
        warn(f"{len(lost)} name(s) in {origin} no longer match the model: {_listed(lost)}.")
    new = [name for name in layers if name not in old.layers]
    if new:
        warn(f"{len(new)} layer(s) are not in {origin}, and {outcome}: {_listed(new)}.")


def _listed(names: Sequence[str]) -> str:
    text = ", ".join(map(repr, names[:_MOST_NAMED]))
    if len(names) > _MOST_NAMED:
        log.debug("All of them: %s", ", ".join(map(repr, names)))
        text += f" and {len(names) - _MOST_NAMED} more, which --verbose lists"
    return text
