"""Work out what a plan's choices mean on one target: each pair, each scale, each node's type."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from trtq.errors import InputError
from trtq.graph.branches import Branch, scopes_of
from trtq.graph.constants import is_constant
from trtq.graph.ir import Graph
from trtq.graph.layers import weighted
from trtq.graph.signature import Array
from trtq.plan.attention import attention_blocks, packed_projections
from trtq.plan.biases import returning_bias
from trtq.plan.edits import narrowings, scale_inputs, shift_outputs
from trtq.plan.narrowing import choose_fp16_nodes
from trtq.plan.placement import Edge, edge_formats, planned_edges, quantized_edges
from trtq.plan.plan import AS_WRITTEN, Adjustment, Pair, Plan, Shift, TargetPlan
from trtq.plan.precision import FP16_TINY, SAFE_PEAK
from trtq.plan.scales import needs_fp32, weight_scales
from trtq.plan.shifts import activation_pairs, apply_shifts
from trtq.plan.token_scales import (
    TOKEN_SCALE,
    apply_token_scales,
    fitting_the_folds,
    per_token_layers,
)
from trtq.system.threads import each_layer
from trtq.targets.formats import STATIC, QuantSpec
from trtq.targets.target import Target

_FP16_OVERFLOW = 2.0**16


def complete(source: Graph, plan: Plan, target: Target) -> TargetPlan:
    """`source` is the simplified float graph, and is left as it is."""
    _require_formats(plan, target)
    edges = planned_edges(source, plan)
    specs = _weight_specs(plan, target)
    recovery = _applicable(source, plan, edges, specs, target)
    graph = source.clone()
    shift_outputs(graph, recovery)
    added = scale_inputs(graph, recovery)
    per_token = per_token_layers(plan)
    added |= apply_token_scales(graph, per_token, recovery)
    edges = [edge for edge in edges if edge.node not in per_token]

    nodes = graph.by_name()
    formats, groups = edge_formats(source, plan.layers, edges, plan.format), plan.group_of
    ranges = {edge: groups[edge.tensor].range_in(format) for edge, format in formats.items()}
    weights = list(_weight_pairs(graph, specs, narrowings(recovery)))
    taken = {(pair.node, pair.slot) for pair in plan.model_pairs}
    weights = [pair for pair in weights if (pair.node, pair.slot) not in taken]
    activations, shifts = activation_pairs(graph, formats, ranges, recovery, weights)
    activations += [Pair(name, 0, STATIC, TOKEN_SCALE) for name in per_token]
    added |= apply_shifts(graph, shifts)
    for pair in plan.model_pairs:
        is_weight = is_constant(nodes[pair.node].inputs[pair.slot])
        (weights if is_weight else activations).append(pair)

    activations += _fifth_pairs(source, activations)

    fp32 = _in_unknown_branches(graph, plan) | _fp32_nodes(plan, activations, weights)
    fp32 = _beside_large_biases(graph, shifts) | fp32
    for node in graph.nodes:
        is_written_out = node.op.endswith("Normalization") and node.op not in target.operators
        if is_written_out and not target.fp16_by_types:
            fp32.setdefault(node.name, f"{target.title} gets it written out, and squares overflow")
    for name, reader in added.items():
        if reader in fp32:
            fp32[name] = f"it serves {reader!r}, which is FP32"
    fp16: frozenset[str] = frozenset()
    if plan.remainder == "fp16" and target.fp16_by_types:
        readers = {pair.node for pair in (*activations, *weights)}
        fp16, fp32 = choose_fp16_nodes(graph, fp32, readers, fp16_scales=target.takes_fp16_scales)
        weights = [_floored(pair) if pair.node in fp16 else pair for pair in weights]
    return TargetPlan(
        choices=plan,
        target=target,
        recovery=recovery,
        shifts=shifts,
        activation_pairs=tuple(activations),
        weight_pairs=tuple(weights),
        float_weights=_float_weights(graph, weights, per_token, target),
        ranges={edge.tensor: amax for edge, amax in ranges.items()},
        fp16=fp16,
        fp32={node.name: fp32[node.name] for node in graph.nodes if node.name in fp32},
    )


def has_one_scale(op: str, target: Target) -> bool:
    """Whether the target cannot scale this kind of layer by channel."""
    return op == "ConvTranspose" and not target.scales_convtranspose_by_channel


def one_scale_layers(plan: Plan, target: Target) -> list[str]:
    ours = {name: d for name, d in plan.layers.items() if d.weight and not d.from_model}
    return [name for name, decision in ours.items() if has_one_scale(decision.op, target)]


def _require_formats(plan: Plan, target: Target) -> None:
    for name, decision in plan.layers.items():
        if decision.format and decision.format.name not in target.formats:
            raise InputError(
                f"{target.title} cannot run {name!r} in {decision.format}. Choose another --target."
            )


def _weight_specs(plan: Plan, target: Target) -> dict[str, QuantSpec]:
    specs = {n: d.weight for n, d in plan.layers.items() if d.weight and not d.from_model}
    return specs | {name: QuantSpec(specs[name].format) for name in one_scale_layers(plan, target)}


def _applicable(
    graph: Graph, plan: Plan, edges: Sequence[Edge], specs: Mapping[str, QuantSpec], target: Target
) -> tuple[Adjustment, ...]:
    """What was fitted to a weight in one format, or to its scales by channel, holds for no
    other."""
    coarse = one_scale_layers(plan, target)
    layers = {name: spec for name, spec in specs.items() if name not in coarse}
    weights_alone = [name for name, spec in specs.items() if spec.format.is_for_weights_alone]
    tensors = {edge.tensor for edge in (*edges, *quantized_edges(graph, weights_alone, ()))}
    per_token = per_token_layers(plan)
    fitting = [
        each
        for each in plan.recovery
        if each.fits(layers.get(each.layer or ""), per_token.get(each.layer or ""))
        or tensors.intersection(each.tensors)
    ]
    return fitting_the_folds(fitting)


def _weight_pairs(
    graph: Graph, specs: Mapping[str, QuantSpec], narrowed: Mapping[str, Array]
) -> Iterator[Pair]:
    nodes = graph.by_name()

    def pair_of(name: str) -> Pair:
        layer = weighted(nodes[name])
        assert layer is not None
        with np.errstate(invalid="ignore"):
            scales = weight_scales(layer.weight.values, specs[name], narrowed.get(name))
        if not np.isfinite(scales).all():
            raise InputError(
                f"the weight of {name!r} holds NaN or infinity. Export the model again."
            )
        return Pair(name, layer.slot, specs[name], scales)

    return each_layer(pair_of, specs)


def _float_weights(
    graph: Graph, weights: Sequence[Pair], per_token: Collection[str], target: Target
) -> frozenset[str]:
    """The compiler parts a packed projection's weight before fused attention. It then loses the DQ
    of constant codes, unless a per-token scale stands between."""
    if not target.takes_quantized_constants:
        return frozenset(pair.node for pair in weights)
    names = {pair.node for pair in weights if not pair.spec.block_size}
    return frozenset(names.intersection(packed_projections(graph)).difference(per_token))


def _fifth_pairs(graph: Graph, pairs: Sequence[Pair]) -> list[Pair]:
    """A fused block's result needs a pair before its masked rows are zeroed. The projection's scale
    serves, so that nothing is rounded twice."""
    by_node = {pair.node: pair for pair in pairs if pair.slot == 0}
    return [
        replace(by_node[block.projection], node=block.zeroing)
        for block in attention_blocks(graph)
        if block.zeroing and block.zeroing not in by_node
        if block.mix in by_node and block.projection in by_node
    ]


def _fp32_nodes(plan: Plan, activations: Sequence[Pair], weights: Sequence[Pair]) -> dict[str, str]:
    """The plan's own, and the readers of scales that FP16 cannot hold."""
    found = dict(plan.fp32)
    for name, decision in plan.layers.items():
        if decision.float_type == "fp32" and plan.remainder != AS_WRITTEN:
            found.setdefault(name, decision.reason)
    for pair in weights:
        if needs_fp32(pair.scale, pair.spec.format):
            found.setdefault(pair.node, "FP16 cannot hold the scales of its weight")
    for pair in activations:
        lowest_value = -float(pair.scale) * (pair.spec.format.largest + 1)
        if pair.scale < FP16_TINY or lowest_value <= -_FP16_OVERFLOW:
            found.setdefault(pair.node, "FP16 cannot hold the range of its input")
    return found


def _beside_large_biases(graph: Graph, shifts: Iterable[Shift]) -> dict[str, str]:
    """Recovery fits no such shift, but a range may have been widened since."""
    nodes, found = graph.by_name(), dict[str, str]()
    for (name, slot), amounts in (each for shift in shifts for each in shift.returns.items()):
        if np.abs(amounts).max() > SAFE_PEAK:
            bias = returning_bias(graph, nodes[name], slot)
            names = (name, bias.node.name) if bias else (name,)
            found |= dict.fromkeys(names, "FP16 cannot hold the bias that undoes a shift")
    return found


def _in_unknown_branches(graph: Graph, plan: Plan) -> dict[str, str]:
    """A branch whose layers are all FP32 is so as a whole: nothing is known of its ranges."""
    scopes, narrow = scopes_of(graph)[0], set()
    reasons: dict[Branch, str] = {}
    for name, decision in plan.layers.items():
        for branch in scopes.get(name, ()):
            reasons.setdefault(branch, decision.reason)
            if decision.is_quantized or decision.float_type == "fp16":
                narrow.add(branch)
    return {
        name: reasons[branch]
        for name, scope in scopes.items()
        for branch in scope
        if branch in reasons and branch not in narrow
    }


def _floored(pair: Pair) -> Pair:
    """A trained scale of a dead channel may underflow FP16, and TensorRT refuses a zero."""
    return replace(pair, scale=np.asarray(np.maximum(pair.scale, FP16_TINY)))
