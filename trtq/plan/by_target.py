"""The layers of a plan that one target's compiler is better off running in float."""

from __future__ import annotations

import numpy as np

from trtq.graph.ir import Graph
from trtq.graph.layers import Weighted, upsampling_factor, weighted
from trtq.plan.attention import KERNELS
from trtq.plan.complete import one_scale_layers
from trtq.plan.plan import Plan
from trtq.plan.scales import weight_scales
from trtq.targets.formats import Format
from trtq.targets.target import Target

_MOST_SPREAD = 4.0  # of a weight's scales by channel: the narrow ones would lose two bits


def better_in_float(graph: Graph, plan: Plan, target: Target, *, fuses: bool) -> dict[str, str]:
    """Each with its reason. Those that the user or the model chose are not among them.

    `fuses` says that attention has a number of tokens that fuses, over the whole profile.
    """
    found = {}
    for node in graph.nodes:
        layer, decision = weighted(node), plan.layers.get(node.name)
        if decision is None or decision.format is None or decision.pinned:
            continue
        if layer:
            found[node.name] = _objection(layer, target)
        elif not target.fuses_int8_attention:
            found[node.name] = f"{target.title} is not known to fuse {decision.format} attention"
        elif not fuses:
            found[node.name] = _unfused(decision.format)
    return {name: reason for name, reason in found.items() if reason}


def _unfused(format: Format) -> str:
    kernel = KERNELS[format]
    least = f"from {kernel.fewest_keys} and " if kernel.fewest_keys else ""
    return f"{format} attention fuses only {least}up to {kernel.most_tokens} tokens"


def _objection(layer: Weighted, target: Target) -> str | None:
    if layer.node.op == "ConvTranspose":
        is_int8 = target.has_int8_convtranspose or upsampling_factor(layer)
        return None if is_int8 else f"{target.title} runs no such ConvTranspose in INT8"
    if layer.is_depthwise and target.pads_int8_groups:
        return f"depthwise: {target.title} pads it for INT8, and then moves more than in float"
    return None


def crushed_by_one_scale(graph: Graph, plan: Plan, target: Target) -> dict[str, str]:
    """The layers that may lose much to the target's one scale, for when that cannot be measured."""
    nodes, found = graph.by_name(), {}
    for name in one_scale_layers(plan, target):
        layer, decision = weighted(nodes[name]), plan.layers[name]
        if layer and decision.weight and not decision.pinned:
            scales = weight_scales(layer.weight.values, decision.weight)
            if scales.max() > _MOST_SPREAD * np.quantile(scales, 0.1):
                found[name] = f"{target.title} has one scale for its weight, whose channels differ"
    return found
