"""Gather what the techniques need in one gradient pass, and fit each in turn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from trtq.accuracy.calibration.collect import Wanted
from trtq.accuracy.calibration.observe import stats_from_observations
from trtq.accuracy.calibration.peaks import KnownPeaks
from trtq.accuracy.calibration.settling import FEWEST_WITH_GRADIENTS, enough_runs
from trtq.accuracy.calibration.stats import CalibrationStats, Sensitivity
from trtq.accuracy.evaluate.readout import Readout
from trtq.accuracy.recover.bias import BiasCorrection
from trtq.accuracy.recover.channels import channel_axes
from trtq.accuracy.recover.fitted_formats import FittedFormats, fitted_formats
from trtq.accuracy.recover.format_choice import better_in_int8
from trtq.accuracy.recover.input_rows import InputRows
from trtq.accuracy.recover.noise import ActivationNoise
from trtq.accuracy.recover.probe import Probe, run_probe
from trtq.accuracy.recover.range_search import RangeSearch
from trtq.accuracy.recover.rounding import WeightRounding
from trtq.accuracy.recover.shifting import Shifting
from trtq.accuracy.recover.smoothing import Smoothing
from trtq.accuracy.recover.technique import Evidence, Recovered, Technique
from trtq.accuracy.recover.token_scales import Rotation, TokenScales
from trtq.errors import InputError
from trtq.graph.branches import weights_shared_by_branches
from trtq.graph.ir import Graph
from trtq.graph.layers import Weighted, weighted
from trtq.graph.signature import Shape
from trtq.options import MIXED
from trtq.plan.placement import Edge, scale_groups
from trtq.plan.plan import Adjustment, Decision, Pair
from trtq.plan.precision import tensors_to_watch
from trtq.plan.settings import DISABLE_VARIABLE, FOR_A_TABLE, PlanSettings
from trtq.samples.store import Samples
from trtq.system.threads import each_layer
from trtq.targets.formats import INT8

_SUSPECT = 4.0  # times the median run's predicted noise
_MOST_SUSPECTS = 3

# In this order: each works on the weights that those before it leave.
TECHNIQUES: tuple[Technique, ...] = (
    Shifting(),
    Smoothing(),
    TokenScales(),
    Rotation(),
    RangeSearch(),
    WeightRounding(),
    BiasCorrection(),
)


def enabled_techniques(disabled: Collection[str]) -> list[Technique]:
    names = [technique.name for technique in TECHNIQUES]
    for name in disabled:
        if name not in names:
            raise InputError(f"{DISABLE_VARIABLE}: {name!r} is not one of {', '.join(names)}.")
    return [technique for technique in TECHNIQUES if technique.name not in disabled]


def summarize(adjustments: Iterable[Adjustment]) -> tuple[str, ...]:
    """For each technique, how many tensors or layers it changed."""
    counts: Counter[str] = Counter()
    for adjustment in adjustments:
        counts[adjustment.technique] += len(adjustment.tensors) or 1
    titles = {technique.name: technique.summary for technique in TECHNIQUES}
    names = dict.fromkeys([*titles, *counts])
    return tuple(f"{titles.get(name, name)}: {counts[name]}" for name in names if counts[name])


def recover(
    graph: Graph,
    samples: Samples,
    runs: Sequence[int],
    *,
    settings: PlanSettings,
    decisions: Mapping[str, Decision],
    readout: Readout,
    edges: Sequence[Edge],
    shapes: Mapping[str, Shape],
    device: str,
    kept: Sequence[Pair] = (),
    known_peaks: KnownPeaks | None = None,
) -> tuple[CalibrationStats, CalibrationStats]:
    """The statistics of `runs`: plain, and with the sensitivities and the techniques' adjustments.

    `kept` are the pairs that the model came with.
    """
    techniques, axes = enabled_techniques(settings.disabled), channel_axes(graph, edges, shapes)
    if settings.format == FOR_A_TABLE:  # which has no Q whose clamp could stand for a Relu
        techniques = [each for each in techniques if not isinstance(each, Shifting)]

    def formats_with(in_int8: Collection[str] = ()) -> FittedFormats:
        main, block_size = settings.main_format, settings.block_size
        return fitted_formats(graph, decisions, edges, main, block_size, in_int8)

    formats, locked = formats_with(), {pair.node for pair in kept}
    free = [edge for edge in edges if edge.node not in locked and edge.node in formats.weights]
    readers, shared = _readers(graph, free, axes), weights_shared_by_branches(graph)
    layers = [x for each in readers.values() for x in each if x.weight.name not in shared]
    if settings.static_scales or settings.format != INT8.name:
        techniques = [each for each in techniques if not isinstance(each, TokenScales)]
    needs = [each.needs(layers, formats.weights) for each in techniques]
    enough = enough_runs(graph, samples, shapes, axes, readout.padding, FEWEST_WITH_GRADIENTS)
    with InputRows([rows for each in needs for rows in each.rows], len(runs[:enough])) as rows:
        wanted = Wanted(
            tensors=list(axes),
            watched=tensors_to_watch(graph),
            axes=axes,
            tap=rows.add,
            padding=readout.padding,
            enough=enough,
        )
        probe, observed = run_probe(
            graph,
            samples,
            runs,
            wanted,
            shapes=shapes,
            readout=readout,
            edges=edges,
            device=device,
            tokens={name for each in needs for name in each.tokens if name in axes},
        )
        plain = stats_from_observations(
            graph,
            samples,
            runs,
            observed,
            shapes=shapes,
            axes=axes,
            device=device,
            known=known_peaks,
        )
        if not edges:
            return plain, plain
        first, second = observed.halves
        if not second:  # one run alone leaves nothing to check a fit against
            techniques, second = [], first
        first, second = second | first, first | second  # a rare branch may be in one half only
        halves = {name: (first[name], second[name]) for name in axes}

        judged = [name for sources in readout.sources.values() for name in sources]

        def evidence_for(formats: FittedFormats) -> Evidence:
            return Evidence(
                graph=graph,
                formats=formats,
                edges=edges,
                groups=scale_groups(graph, axes),
                axes=axes,
                readers=readers,
                shapes=shapes,
                peaks=observed.peaks,
                fixed=[*judged, *(tensor.name for tensor in graph.outputs)],
                locked=locked,
                may_add_nodes=settings.format != FOR_A_TABLE,
                halves=halves,
                probe=probe,
                rows=rows,
                activations={
                    name: ActivationNoise(name, each, probe, len(runs), formats.tensors.get(name))
                    for name, each in halves.items()
                },
            )

        evidence = evidence_for(formats)
        if settings.format == MIXED:
            quick = [each for each in techniques if isinstance(each, (Shifting, Smoothing))]
            in_int8 = _fitted(evidence_for(formats_with(decisions)), quick)
            chosen = better_in_int8(evidence, _fitted(evidence, quick), in_int8)
            plain = replace(plain, better_in_int8=chosen)
            evidence = evidence_for(formats_with(chosen))
        return plain, _with_recovery(plain, evidence, _fitted(evidence, techniques), runs)


def _fitted(evidence: Evidence, techniques: Sequence[Technique]) -> Recovered:
    recovered = _unadjusted(evidence)
    for technique in techniques:
        technique.fit(evidence, recovered)
    return recovered


def _with_recovery(
    stats: CalibrationStats, evidence: Evidence, recovered: Recovered, runs: Sequence[int]
) -> CalibrationStats:
    histograms, curves = dict(stats.histograms), recovered.curves
    for name, gains in recovered.gains.items():
        if (gains != 1).any() or recovered.activations[name].offsets.any():
            histograms[name] = recovered.activations[name].histogram(gains)
    token_noise: dict[str, dict[str, float]] = {}
    for (layer, spec), noise in recovered.token_noise.items():
        token_noise.setdefault(layer, {})[spec.scaling] = sum(noise)
    return replace(
        stats,
        histograms=histograms,
        recovery=recovered.with_shifts(),
        sensitivity={
            name: Sensitivity(recovered.units[name], curves[name].astype(np.float32), format)
            for name, format in evidence.formats.tensors.items()
        },
        shares=evidence.shares if evidence.formats.tensors else {},
        weight_noise=recovered.weight_noise,
        token_noise=token_noise,
        scalings={name: spec.scaling for name, spec in recovered.inputs.items()},
        suspects=_suspects(evidence.probe, runs),
    )


def _suspects(probe: Probe, runs: Sequence[int]) -> tuple[int, ...]:
    measures = enumerate(zip(probe.noises, probe.signals, strict=True))
    fragility = {position: noise / signal for position, (noise, signal) in measures if signal}
    usual = float(np.median(list(fragility.values()))) if fragility else 0.0
    worst = sorted(fragility, key=lambda position: -fragility[position])[:_MOST_SUSPECTS]
    return tuple(runs[position] for position in worst if fragility[position] > _SUSPECT * usual)


def _readers(
    graph: Graph, edges: Sequence[Edge], axes: Mapping[str, int | None]
) -> dict[str, list[Weighted]]:
    nodes = graph.by_name()
    readers: dict[str, list[Weighted]] = {}
    for edge in edges:
        layer = weighted(nodes[edge.node])
        if layer and axes[edge.tensor] is not None:
            readers.setdefault(edge.tensor, []).append(layer)
    return readers


def _unadjusted(evidence: Evidence) -> Recovered:
    """The noise that is predicted for the model as it is."""
    recovered = Recovered(dict(evidence.activations))
    for group in evidence.groups:
        recovered.predict_unsmoothed(group)

    def weight_noise(layer: Weighted) -> tuple[str, float]:
        return layer.node.name, evidence.weight_noise(layer).total(recovered.gains[layer.data.name])

    layers = [layer for each in evidence.readers.values() for layer in each]
    recovered.weight_noise.update(each_layer(weight_noise, layers, evidence.workers))
    return recovered
