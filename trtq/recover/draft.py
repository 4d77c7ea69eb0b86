"""Drawing a plan from calibration's statistics: each range, and the noise that it leaves."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from trtq.calibration.stats import CalibrationStats
from trtq.calibration.thresholds import threshold
from trtq.graph.ir import Graph
from trtq.plan.overrides import allowed_residuals
from trtq.plan.placement import residual_adds, scale_groups
from trtq.plan.plan import Decision, Plan, ScaleGroup
from trtq.plan.protection import least_range, with_headroom
from trtq.plan.settings import PlanSettings
from trtq.recover.noise import THRESHOLDS


def draft_plan(
    graph: Graph,
    digest: str,
    stats: CalibrationStats,
    decisions: Mapping[str, Decision],
    settings: PlanSettings,
) -> Plan:
    known = graph.all_tensors()
    groups = tuple(
        ScaleGroup(names, _range(stats, [known[name] for name in names], settings))
        for names in scale_groups(graph, stats.histograms)
    )
    noise = _tensor_noise(stats, groups)
    layers = {
        name: replace(decision, macs=stats.macs.get(name), noise=_layer_noise(stats, name, noise))
        for name, decision in decisions.items()
    }
    ours = [name for name, each in layers.items() if each.activations and not each.from_model]
    adds = residual_adds(graph, ours)
    return Plan(
        model=digest,
        method=settings.method,
        remainder=settings.remainder,
        format=settings.main_format,
        block_size=settings.block_size,
        layers=layers,
        groups=groups,
        residuals=allowed_residuals(adds, settings.exclude, settings.include),
        fp32=stats.fp32,
        recovery=stats.recovery,
    )


def residual_noise(stats: CalibrationStats, plan: Plan) -> float:
    """The predicted noise of the skip inputs, which no layer answers for."""
    noise = _tensor_noise(stats, plan.groups)
    return sum(_layer_noise(stats, name, noise) or 0.0 for name in plan.residuals)


def _range(stats: CalibrationStats, tensors: Sequence[gs.Tensor], settings: PlanSettings) -> float:
    names = [tensor.name for tensor in tensors]
    amax = _fitted_range(stats, names, settings)
    largest = {name: stats.histograms[name].largest for name in names}
    bounds = [least_range(tensor, largest[tensor.name]) for tensor in tensors]
    if settings.method == "auto" and not all(bounds):
        values = min((stats.counts[name] for name in names if name in stats.counts), default=None)
        amax = with_headroom(amax, max(largest.values()), values)
    return max(amax, *bounds)


def _fitted_range(stats: CalibrationStats, tensors: Sequence[str], settings: PlanSettings) -> float:
    if settings.method == "auto" and stats.sensitivity:
        noise = np.sum([stats.sensitivity[name].curve for name in tensors], axis=0)
        if noise.any():  # some output depends on the tensors
            return float(THRESHOLDS[np.argmin(noise)] * stats.sensitivity[tensors[0]].unit)
    # The widest: clipping one member would cost more than a finer step saves the others.
    format = settings.main_format
    return max(threshold(stats.histograms[name], settings.method, format) for name in tensors)


def _tensor_noise(stats: CalibrationStats, groups: Iterable[ScaleGroup]) -> dict[str, float]:
    noise = {}
    for group in groups:
        for name in filter(stats.sensitivity.__contains__, group.tensors):
            known = stats.sensitivity[name]
            ranges = THRESHOLDS[::-1] * known.unit
            noise[name] = float(np.interp(group.amax, ranges, known.curve[::-1]))
    return noise


def _layer_noise(stats: CalibrationStats, name: str, noise: Mapping[str, float]) -> float | None:
    if name not in stats.shares:
        return stats.weight_noise.get(name)
    inputs = sum(share * noise[tensor] for tensor, share in stats.shares[name].items())
    return inputs + stats.weight_noise.get(name, 0.0)
