"""Plans and entries of release 0.1.0, whose normalized graph differed from today's.

This part of the migration needs the model, so it follows that of `format1.py`.
"""

from __future__ import annotations

from dataclasses import replace

from trtq.accuracy.calibration.stats import CalibrationStats
from trtq.graph.ir import Graph
from trtq.plan.overrides import checked_against
from trtq.plan.placement import candidate_edges
from trtq.plan.plan import Plan
from trtq.system.progress import warn


def migrated_plan(graph: Graph, plan: Plan) -> Plan:
    """`graph` is today's simplified float model."""
    return plan


def migrated_calibration(
    graph: Graph, plan: Plan, stats: CalibrationStats, origin: str
) -> tuple[Plan, CalibrationStats]:
    """The plan and the statistics of an entry. `origin` names it in messages."""
    plan = checked_against(graph, migrated_plan(graph, plan), origin)
    return _allowing_for_unseen_layers(graph, plan, stats), stats


def _allowing_for_unseen_layers(graph: Graph, plan: Plan, stats: CalibrationStats) -> Plan:
    """An earlier release saw no layer in an Einsum, a packed Attention or float64. Of a model that
    is all such, it has no peaks either, so nothing shows that FP16 is safe. A layer that
    the samples could not reach is FP32 already, and has its own warning."""
    edges = candidate_edges(graph, plan.layers)
    unseen = [edge.node for edge in edges if edge.tensor not in stats.histograms]
    floats = {name for name, decision in plan.layers.items() if not decision.is_quantized}
    unseen = [name for name in unseen if name in floats and name not in plan.fp32]
    if not unseen:
        return plan
    warn(
        f"the cache entry has no ranges for {len(unseen)} layers, such as {unseen[0]!r}, so they "
        "stay float. Pass --calib to quantize them."
    )
    return plan if stats.histograms else replace(plan, remainder="fp32")
