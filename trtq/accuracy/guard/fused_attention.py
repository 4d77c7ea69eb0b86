"""Quantize attention blocks, the quietest first, while that costs little or the result stays
accurate."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from trtq.accuracy.guard.guard import Guard
from trtq.accuracy.guard.measured import NOISE_DB, Measured, predicted_noise
from trtq.graph.ir import Graph
from trtq.plan.attention import Block
from trtq.plan.layer_formats import quantized_decision
from trtq.plan.moves import to_quantized
from trtq.plan.plan import Plan
from trtq.plan.token_scales import with_input
from trtq.targets.formats import FP8, INT8, STATIC

# FP8 has the same relative error on every tensor, so a block's four pairs always cost their share.
_MOST_LOSS_DB = {INT8: 1.0, FP8: 2.0}
_ACCURATE_DB = 32.0  # a result that keeps this may lose more: fresh data still gets about 30
_PLANNED = 0.8  # of that loss, by the predictions, which leaves room for their error
# At this many times the loss, half of the blocks would still lose too much. Predictions miss that
# many small probabilities all round to zero.
_HOPELESS = 3.0
_MOST_TRIALS = 2
_FEWEST = 0.2  # of the blocks: fewer save too little to be worth a simulation, or any accuracy


def with_fused_attention(
    graph: Graph, start: Measured, blocks: Collection[Block], guard: Guard, other_noise: float
) -> Measured:
    """`start` meets the targets, and so does the result. `other_noise` is predicted noise that no
    layer answers for."""
    chosen = _affordable(start.plan, blocks, other_noise) if blocks else []
    for _ in range(_MOST_TRIALS):
        if not chosen or len(chosen) < _FEWEST * len(blocks):
            break
        plan = _fusing(graph, start.plan, chosen)
        hopeless_db = min(start.sqnr_db - _HOPELESS * _MOST_LOSS_DB[plan.format], _ACCURATE_DB)
        label = f"Trying {len(chosen)} attention blocks in {plan.format}"
        fused = guard.measure(plan, label, hopeless_db)
        if fused.sqnr_db < hopeless_db:
            break
        least_db = min(start.sqnr_db - _MOST_LOSS_DB[plan.format], _ACCURATE_DB)
        if fused.sqnr_db >= least_db and guard.passes(fused):
            return fused
        chosen = chosen[: len(chosen) // 2]
    return start


def _affordable(plan: Plan, blocks: Collection[Block], other_noise: float) -> list[Block]:
    noise = predicted_noise(plan) + other_noise
    growth = 10 ** (_PLANNED * _MOST_LOSS_DB[plan.format] / 10)
    room = max(growth * noise, 10 ** (-(_ACCURATE_DB + NOISE_DB) / 10)) - noise
    costs = {block: _noise_of_fusing(plan, block) for block in blocks if _is_open(plan, block)}
    chosen = []
    for block in sorted(costs, key=costs.__getitem__):
        if costs[block] <= room:
            chosen.append(block)
            room -= costs[block]
    return chosen


def _noise_of_fusing(plan: Plan, block: Block) -> float:
    """With what the projection loses by a stored scale."""
    noise = sum(plan.layers[name].noise or 0.0 for name in block.products)
    projection = plan.layers.get(block.projection or "")
    if projection and projection.activations and projection.activations.per_token:
        noise += (with_input(projection, STATIC).noise or 0.0) - (projection.noise or 0.0)
    return noise


def _is_open(plan: Plan, block: Block) -> bool:
    """Whether the products are free to move, and the rest of the fused form is there."""
    is_free = not any(plan.layers[name].pinned for name in block.products)
    return is_free and block.can_fuse_in(plan) and plan.remainder == "fp16"


def _fusing(graph: Graph, plan: Plan, blocks: Sequence[Block]) -> Plan:
    nodes, layers = graph.by_name(), {}
    for name in (name for block in blocks for name in block.products):
        decision = replace(plan.layers[name], reason="fused attention, which loses little here")
        layers[name] = quantized_decision(decision, nodes[name], plan.format)
    return to_quantized(graph, plan, layers)
