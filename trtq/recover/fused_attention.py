"""Take attention blocks to INT8, those with the least noise first, while that costs little."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from trtq.graph.ir import Graph
from trtq.plan.attention import Block
from trtq.plan.layer_formats import quantized_decision
from trtq.plan.plan import Plan
from trtq.recover.guard import Guard, Measured

_PLANNED_LOSS_DB = 0.8  # by the predictions, which leaves room for their error
_MOST_LOSS_DB = 1.0
# Half of the blocks would still lose too much. Predictions miss that many small probabilities all
# round to zero.
_HOPELESS_DB = 3.0
_MOST_TRIALS = 2


def with_fused_attention(
    graph: Graph, start: Measured, blocks: Collection[Block], guard: Guard, other_noise: float
) -> Measured:
    """`start` meets the targets, and so does the result. `other_noise` is predicted noise that no
    layer answers for."""
    chosen = _affordable(start.plan, blocks, other_noise)
    for _ in range(_MOST_TRIALS):
        if not chosen:
            break
        plan = _fusing(graph, start.plan, chosen)
        accuracy = guard.passed(plan, f"Trying {len(chosen)} attention blocks in INT8")
        if accuracy is not None:
            loss = start.sqnr_db - Measured(plan, accuracy).sqnr_db
            if loss <= _MOST_LOSS_DB:
                return Measured(plan, accuracy)
            if loss > _HOPELESS_DB:
                break
        chosen = chosen[: len(chosen) // 2]
    return start


def _affordable(plan: Plan, blocks: Collection[Block], other_noise: float) -> list[Block]:
    def noise(names: Collection[str]) -> float:
        return sum(plan.layers[name].noise or 0.0 for name in names)

    room = (10 ** (_PLANNED_LOSS_DB / 10) - 1) * (noise(plan.quantized_layers) + other_noise)
    chosen = []
    for block in sorted(blocks, key=lambda block: noise(block.products)):
        if _is_open(plan, block) and noise(block.products) <= room:
            chosen.append(block)
            room -= noise(block.products)
    return chosen


def _is_open(plan: Plan, block: Block) -> bool:
    """Whether the products are free to move, and the rest of the fused form is there."""
    has_fifth_pair = block.projection in plan.quantized_layers
    is_free = not any(plan.layers[name].pinned or name in plan.fp32 for name in block.products)
    return has_fifth_pair and is_free and plan.remainder == "fp16"


def _fusing(graph: Graph, plan: Plan, blocks: Sequence[Block]) -> Plan:
    nodes, layers = graph.by_name(), {}
    for name in (name for block in blocks for name in block.products):
        decision = replace(plan.layers[name], reason="fused attention, which loses little here")
        layers[name] = quantized_decision(decision, nodes[name], plan.format)
    return plan.with_layers(layers)
