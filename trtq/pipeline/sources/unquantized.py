"""A plan with no scales: for a float engine, or for TensorRT to calibrate."""

from __future__ import annotations

from dataclasses import replace

from trtq.accuracy.calibration.observe import observe, stats_from_the_graph_alone
from trtq.accuracy.calibration.stats import CalibrationStats
from trtq.graph.ir import Graph
from trtq.ort.blame import FloatModelError
from trtq.ort.plugins import runnable_part
from trtq.ort.survey import tensor_shapes
from trtq.plan.placement import default_decisions
from trtq.plan.plan import Plan
from trtq.samples.store import Samples
from trtq.targets.formats import INT8


def float_stats(graph: Graph, samples: Samples, device: str) -> CalibrationStats:
    """What FP16 needs to know. It comes from the graph alone if that cannot be run on them."""
    if not runnable_part(graph).outputs:
        return stats_from_the_graph_alone(graph)
    try:
        shapes = tensor_shapes(graph, samples, device)
        return observe(graph, samples, range(len(samples)), shapes, device=device)
    except FloatModelError:
        if not samples.is_synthetic:
            raise
        return stats_from_the_graph_alone(graph)


def float_plan(
    graph: Graph, digest: str, stats: CalibrationStats, remainder: str, reason: str
) -> Plan:
    layers = {}
    for name, default in default_decisions(graph, INT8).items():
        decision = default if default.float_type == "fp32" else default.in_float(reason)
        layers[name] = replace(decision, macs=stats.macs.get(name))
    return Plan(model=digest, method="none", remainder=remainder, layers=layers, fp32=stats.fp32)
