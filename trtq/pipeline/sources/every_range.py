"""For a table: a range for every activation, where a plan has only those that layers read."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from trtq.accuracy.calibration.collect import Wanted, collect
from trtq.accuracy.calibration.thresholds import threshold
from trtq.errors import InputError
from trtq.graph.constants import is_constant
from trtq.graph.ir import Graph, given
from trtq.ort.survey import tensor_shapes
from trtq.pipeline.job import Job
from trtq.pipeline.request import any_samples
from trtq.pipeline.sources.planned import Planned, Source
from trtq.plan.edits import edits_of, scale_inputs
from trtq.plan.moves import to_float
from trtq.plan.plan import EditKind, Plan, ScaleGroup
from trtq.plan.protection import least_range, with_headroom
from trtq.plan.shifts import SHIFTING
from trtq.plan.table import activations
from trtq.samples.split import split_runs
from trtq.store.table import read_table
from trtq.targets.formats import INT8


def with_every_range(job: Job, planned: Planned) -> Planned:
    graph, plan, request = planned.graph, planned.plan, job.request
    _require_edits_of_constants(graph, plan)
    known = plan.ranges
    missing = [name for name in activations(graph) if name not in known]
    if request.table is not None:
        scales = read_table(request.table)
        ranges = {name: INT8.largest * scales[name] for name in missing if scales.get(name)}
        unscaled = set(missing) - ranges.keys()
        floats = [node.name for node in graph.nodes if node.outputs[0].name in unscaled]
        plan = to_float(graph, plan, dict.fromkeys(floats, "the table has no scale for its result"))
    elif missing and (request.samples is not None or request.source is Source.SYNTHETIC):
        ranges = _measured(job, planned, missing)
    else:
        return planned
    groups = (ScaleGroup((name,), amax) for name, amax in ranges.items())
    return replace(planned, plan=replace(plan, groups=(*plan.groups, *groups)))


def _require_edits_of_constants(graph: Graph, plan: Plan) -> None:
    """A plan for Q/DQ may count on a Q's clamp, or on a Mul that joins a kernel."""
    nodes = graph.by_name()
    scaled = (given(nodes[e.node], e.slot) for e in edits_of(plan.recovery, EditKind.SCALE_INPUT))
    adds_a_mul = any(tensor is not None and not is_constant(tensor) for tensor in scaled)
    shifts = any(edit.kind in SHIFTING for each in plan.recovery for edit in each.edits)
    if adds_a_mul or shifts or plan.format is not INT8:
        raise InputError(
            "the plan was made for Q/DQ, and does not hold for a table. Make one with --as-table, "
            "--calib and --save-plan."
        )


def _measured(job: Job, planned: Planned, tensors: Collection[str]) -> dict[str, float]:
    """No gradient tells what clipping these costs, so by default little is clipped."""
    graph, device, method = planned.graph.clone(), job.options.device, planned.plan.method
    scale_inputs(graph, planned.plan.recovery)
    with any_samples(job.model.source, job.request) as samples:
        shapes = job.evaluator.shapes or tensor_shapes(graph, samples, device)
        runs = split_runs(samples).fitted
        seen = collect(graph, samples, runs, shapes, Wanted(tensors=tensors), device)
    known, ranges = graph.all_tensors(), {}
    for name in (name for name in tensors if name in shapes):
        histogram = seen.histograms[name]
        if histogram.has_infinity:
            continue
        amax = threshold(histogram, method, INT8)
        if method == "auto":
            amax = max(amax, threshold(histogram, "percentile", INT8))
            values = len(runs) * _per_channel(shapes[name])
            amax = with_headroom(amax, histogram.largest, values)
        ranges[name] = max(amax, least_range(known[name], histogram.largest))
    return ranges


def _per_channel(shape: tuple[int, ...]) -> int:
    """Channels are taken to be the longest axis of a matrix or a sequence, and axis 1 of more."""
    channels = shape[1] if len(shape) > 3 else max(shape, default=1)
    return math.prod(shape) // max(channels, 1)
