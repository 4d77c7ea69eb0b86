"""Scales from made-up samples, which are good for timing only."""

from __future__ import annotations

from dataclasses import replace

from trtq.accuracy.calibration.observe import observe
from trtq.accuracy.recover.draft import draft_plan, warn_if_mixed_blindly
from trtq.graph.ir import Graph
from trtq.ort.survey import require_runnable, tensor_shapes, unseen_nodes
from trtq.pipeline.sources.planned import Planned, Source
from trtq.plan.overrides import starting_decisions
from trtq.plan.placement import candidate_edges, edge_tensors
from trtq.plan.protection import protected, without_unseen
from trtq.plan.settings import PlanSettings
from trtq.results import Calibration
from trtq.samples.store import Samples


def plan_from_synthetic(
    graph: Graph, digest: str, samples: Samples, settings: PlanSettings, device: str
) -> Planned:
    require_runnable(graph)
    runs, shapes = range(len(samples)), tensor_shapes(graph, samples, device)
    unseen = unseen_nodes(graph, samples, runs, device)
    decisions = without_unseen(starting_decisions(graph, settings), unseen)
    edges = [edge for edge in candidate_edges(graph, decisions) if edge.node not in unseen]
    axes = dict.fromkeys(edge_tensors(edges))
    stats = observe(graph, samples, runs, shapes, axes=axes, device=device)
    decisions = protected(graph, decisions, stats.macs, stats.exact_layers)
    warn_if_mixed_blindly(settings)
    plan = draft_plan(graph, digest, stats, decisions, settings)
    return Planned(
        graph=graph,
        plan=replace(plan, made_up=True),
        provenance=Calibration(source=Source.SYNTHETIC.value),
        stats=stats,
    )
