"""The layers of a plan that one target's compiler is better off running in float."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.ir import Graph
from trtq.graph.layers import Weighted, upsampling_factor, weighted
from trtq.graph.signature import Shape
from trtq.graph.types import infer_types
from trtq.plan.attention import KERNELS, attention_blocks
from trtq.plan.complete import one_scale_layers
from trtq.plan.plan import Plan
from trtq.plan.scales import weight_scales
from trtq.targets.formats import FP8, Format
from trtq.targets.target import Target

_MOST_SPREAD = 4.0  # of a weight's scales by channel: the narrow ones would lose two bits


def better_in_float(
    graph: Graph, plan: Plan, target: Target, *, fuses: bool, heads: Mapping[str, int]
) -> dict[str, str]:
    """Each with its reason. Those that the user or the model chose are not among them.

    `fuses` says that attention has a number of tokens that fuses, over the whole profile.
    `heads` are from `fp8_heads`.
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
        elif node.name in heads and heads[node.name] not in (sizes := target.fp8_head_sizes):
            found[node.name] = (
                f"{target.title} fuses FP8 heads of {sizes[0]} to {sizes[-1]} in steps of "
                f"{sizes.step}, and these have {heads[node.name]}"
            )
    return {name: reason for name, reason in found.items() if reason}


def fp8_heads(graph: Graph, plan: Plan, inputs: Mapping[str, Shape]) -> dict[str, int]:
    """The head size of each FP8 attention block, by its first product, where the graph tells it
    for `inputs` of these shapes."""
    products = {name for name, each in plan.layers.items() if each.format is FP8}
    blocks = [block for block in attention_blocks(graph) if block.scores in products]
    if not blocks:
        return {}
    pinned = graph.clone()
    for tensor in pinned.inputs:
        tensor.shape = inputs.get(tensor.name, tensor.shape)
    infer_types(pinned, through_values=True)
    nodes, found = pinned.by_name(), {}
    for block in blocks:
        (queries, keys), values = nodes[block.scores].inputs, nodes[block.mix].inputs[1]
        sizes = _size(queries, -1), _size(keys, -2), _size(values, -1)
        if size := next(filter(None, sizes), None):
            found[block.scores] = size
    return found


def _size(tensor: gs.Tensor, axis: int) -> int | None:
    shape = tensor.shape or ()
    return shape[axis] if len(shape) > 1 and isinstance(shape[axis], int) else None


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
