"""One pass over samples, and what a plan needs from it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trtq.accuracy.calibration.collect import Observations, Wanted, collect
from trtq.accuracy.calibration.padding import Padding
from trtq.accuracy.calibration.peaks import KnownPeaks
from trtq.accuracy.calibration.settling import FEWEST_WITHOUT, enough_runs
from trtq.accuracy.calibration.stats import CalibrationStats
from trtq.graph.branches import Branch, scopes_of
from trtq.graph.constants import is_constant
from trtq.graph.ir import Graph
from trtq.graph.layers import layer_macs
from trtq.graph.signature import Shape
from trtq.graph.types import static_shapes
from trtq.ort.plugins import runnable_part
from trtq.ort.routes import find_routes
from trtq.ort.survey import untaken_nodes
from trtq.plan.exact import exact_nodes
from trtq.plan.precision import complete_peaks, fp32_nodes, tensors_to_watch
from trtq.samples.profile import seen_shapes
from trtq.samples.store import Samples

_HIGHEST_PEAK = 1e38  # stands for infinity, which JSON lacks


def observe(
    graph: Graph,
    samples: Samples,
    runs: Sequence[int],
    shapes: Mapping[str, Shape],
    *,
    axes: Mapping[str, int | None] | None = None,
    padding: Padding | None = None,
    device: str,
) -> CalibrationStats:
    """Statistics without recovery. The tensors in `axes` get histograms over `runs`."""
    axes, padding = axes or {}, padding or Padding()
    enough = enough_runs(graph, samples, shapes, axes, padding, FEWEST_WITHOUT)
    watched = tensors_to_watch(graph)
    wanted = Wanted(tensors=list(axes), watched=watched, padding=padding, enough=enough)
    observed = collect(graph, samples, runs, shapes, wanted, device)
    return stats_from_observations(
        graph, samples, runs, observed, shapes=shapes, axes=axes, device=device
    )


def stats_from_observations(
    graph: Graph,
    samples: Samples,
    runs: Sequence[int],
    observed: Observations,
    *,
    shapes: Mapping[str, Shape],
    axes: Mapping[str, int | None],
    device: str,
    known: KnownPeaks | None = None,
) -> CalibrationStats:
    """`observed` is of `runs`, and gains the peaks of every other run: one loud sample is enough
    to overflow FP16. Those that are `known`, of these same tensors, are not measured again."""
    others = sorted(set(range(len(samples))).difference(runs, known.runs if known else ()))
    if known:
        observed.absorb(Observations(peaks=dict(known.peaks)))
    wanted = Wanted(tensors=(), watched=[*tensors_to_watch(graph), *axes])
    observed.absorb(collect(graph, samples, others, shapes, wanted, device))
    observed.peaks = complete_peaks(graph, observed.peaks)
    # A skimmed run's values count too, since the ranges know its extremes.
    factor = len(runs) / max(len(runs) - observed.skimmed, 1)
    counts = {
        name: int(factor * observed.histograms[name].counts.sum())
        // _channels(shapes.get(name), axis)
        for name, axis in axes.items()
    }
    stats = stats_from_peaks(graph, observed.peaks, shapes)
    return replace(
        stats,
        macs=_as_often_as_they_run(stats.macs, graph, samples, device),
        fp32=stats.fp32 | untaken_nodes(graph, samples, range(len(samples)), device),
        histograms=observed.histograms,
        counts=counts,
        converged_on=_samples_in(samples, runs[: -observed.skimmed]) if observed.skimmed else None,
        input_shapes={name: each.max for name, each in seen_shapes(samples).items()},
    )


def _samples_in(samples: Samples, runs: Sequence[int]) -> int:
    return sum(name is not None for run in runs for name in samples.names_in(run))


def _as_often_as_they_run(
    macs: Mapping[str, int], graph: Graph, samples: Samples, device: str
) -> dict[str, int]:
    """A branch's work counts by how often it is taken, against the commoner side of its If."""
    part, taken = runnable_part(graph), Counter[Branch]()
    for route in find_routes(part, samples, range(len(samples)), device):
        taken.update(dict.fromkeys(route.branches, len(route.runs)))
    rates = {
        branch: count / max(n for other, n in taken.items() if other.node == branch.node)
        for branch, count in taken.items()
    }
    scopes = scopes_of(part)[0]
    return {
        name: math.ceil(count * math.prod(rates.get(each, 1) for each in scopes.get(name, ())))
        for name, count in macs.items()
    }


def stats_from_peaks(
    graph: Graph, peaks: Mapping[str, float], shapes: Mapping[str, Shape]
) -> CalibrationStats:
    """`peaks` are from `complete_peaks`."""
    macs, tensors = layer_macs(graph, shapes), graph.all_tensors()
    exact = exact_nodes(graph, peaks, shapes)
    variables = [name for name in peaks if name in tensors and not is_constant(tensors[name])]
    return CalibrationStats(
        macs=macs,
        fp32=exact | fp32_nodes(graph, peaks, shapes),
        exact_layers={name: reason for name, reason in exact.items() if name in macs},
        peaks={name: min(peaks[name], _HIGHEST_PEAK) for name in sorted(variables)},
    )


def stats_from_the_graph_alone(graph: Graph) -> CalibrationStats:
    return stats_from_peaks(graph, complete_peaks(graph, {}), static_shapes(graph))


def with_known_peaks(
    graph: Graph, stats: CalibrationStats, peaks: Mapping[str, float]
) -> CalibrationStats:
    """`stats`, with what else is known of some tensors' peaks, as from a text cache."""
    merged = {name: max(peak, stats.peaks.get(name, 0.0)) for name, peak in peaks.items()}
    complete = complete_peaks(graph, stats.peaks | merged)
    # Lengths are not known here, and sums were judged when `stats` were gathered.
    found = fp32_nodes(graph, complete, shapes=None)
    exact = exact_nodes(graph, complete, static_shapes(graph))
    return replace(
        stats,
        fp32=exact | found | stats.fp32,
        exact_layers=stats.exact_layers | {n: why for n, why in exact.items() if n in stats.macs},
        peaks=stats.peaks | merged,
    )


def _channels(shape: Shape | None, axis: int | None) -> int:
    return max(shape[axis], 1) if shape and axis is not None else 1
