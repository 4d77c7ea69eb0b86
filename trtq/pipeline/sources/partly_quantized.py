"""Calibrate the float layers of a model that came with some Q/DQ, and guard the whole.

The model's own pairs stay as they are. A layer that has one of its two, as in a weight-only model
or behind a lone DQ, gets the other.
"""

from __future__ import annotations

from dataclasses import replace

from trtq.graph.constants import is_constant
from trtq.graph.ir import Graph
from trtq.graph.operators import LAYER_OPS
from trtq.plan.overrides import overruled
from trtq.plan.placement import default_decisions
from trtq.plan.plan import AS_WRITTEN, Plan
from trtq.plan.settings import PlanSettings

# Of the work in layers with a weight. A smaller rest was left in float on purpose, as the first
# and last layers often are in quantization-aware training.
_LEAST_REST = 0.1


def has_rest(twin: Graph, own: Plan, settings: PlanSettings) -> bool:
    """Whether samples are to quantize more than the model's `own` plan does."""
    rest = _float_layers(twin, own)
    left = sum(own.layers[name].macs or 1 for name in rest)
    done = sum(
        each.macs or 1 for each in own.layers.values() if each.is_quantized or each.kept_format
    )
    return bool(settings.include) or (bool(rest) and left >= _LEAST_REST * (left + done))


def remainder_for(own: Plan) -> str:
    """Calibration works on FP32 layers, so the file's float types become a choice of the plan."""
    if own.remainder != AS_WRITTEN:
        return own.remainder
    types = {each.float_type for each in own.layers.values() if each.op in LAYER_OPS}
    return "fp16" if "fp16" in types else "fp32"


def with_rest_open(twin: Graph, own: Plan, settings: PlanSettings) -> Plan:
    """`own`, with its float layers placed as a float model's are. It has no ranges for them yet."""
    defaults = default_decisions(twin, own.format)
    layers = {name: replace(each, pinned=True) for name, each in own.layers.items()}
    rest = _float_layers(twin, own) if has_rest(twin, own, replace(settings, include=())) else ()
    for name, decision in defaults.items():
        if name not in layers or name in rest:
            layers[name] = decision
    chosen = overruled(twin, layers, own.format, settings.exclude, settings.include)
    return replace(own, layers=layers).with_layers(chosen)


def with_own_weights(twin: Graph, cached: Plan, own: Plan) -> Plan:
    """A cached plan, with the weights' scales as this run's target takes them."""
    nodes, pairs = twin.by_name(), {(pair.node, pair.slot): pair for pair in own.model_pairs}
    result = []
    for pair in cached.model_pairs:
        key = pair.node, pair.slot
        is_weight = key in pairs and is_constant(nodes[pair.node].inputs[pair.slot])
        result.append(pairs[key] if is_weight else pair)
    return replace(cached, model_pairs=tuple(result))


def _float_layers(twin: Graph, own: Plan) -> set[str]:
    """Those with a weight, but for any that trtq itself left in float."""
    layers = (node for node in twin.nodes if node.op in LAYER_OPS and node.name in own.layers)
    return {
        node.name
        for node in layers
        if not (own.layers[node.name].is_quantized or own.layers[node.name].kept_format)
        if not own.layers[node.name].pinned
        if sum(map(is_constant, node.inputs[:2])) == 1
    }
