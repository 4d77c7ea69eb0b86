"""Drawing a plan from calibration's statistics: each range, and the noise that it leaves."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from trtq.accuracy.calibration.stats import CalibrationStats
from trtq.accuracy.calibration.thresholds import threshold
from trtq.accuracy.recover.noise import THRESHOLDS
from trtq.graph.ir import Graph
from trtq.options import MIXED
from trtq.plan.layer_formats import quantized_decision
from trtq.plan.moves import following_adds, with_fusable_projections
from trtq.plan.overrides import allowed_residuals
from trtq.plan.placement import scale_groups
from trtq.plan.plan import Decision, Plan, ScaleGroup
from trtq.plan.protection import least_range, with_fp8_headroom, with_headroom
from trtq.plan.settings import PlanSettings
from trtq.plan.token_scales import with_input
from trtq.system.progress import warn
from trtq.targets.formats import FP8, INT8, SCALINGS, STATIC, Format

_FLAT = 1.02  # of the least noise


def draft_plan(
    graph: Graph,
    digest: str,
    stats: CalibrationStats,
    decisions: Mapping[str, Decision],
    settings: PlanSettings,
    *,
    chooses_scalings: bool = True,
) -> Plan:
    if settings.format == MIXED:
        decisions = _in_the_better_format(graph, decisions, stats.better_in_int8)
    groups = _groups(graph, stats, settings.method, settings.main_format)
    noise = _tensor_noise(stats, groups)
    layers = {
        name: replace(decision, macs=stats.macs.get(name), noise=_layer_noise(stats, name, noise))
        for name, decision in decisions.items()
    }
    for name in stats.token_noise.keys() & layers.keys():
        noises = {STATIC.scaling: layers[name].noise or 0.0, **stats.token_noise[name]}
        decision = layers[name] = replace(layers[name], noise_by_input=noises)
        if decision.activations and decision.format is INT8:
            own = decision.activations.scaling  # the user's, in a plan
            scaling = stats.scalings.get(name, own) if chooses_scalings else own
            layers[name] = with_input(replace(decision, activations=STATIC), SCALINGS[scaling])
    plan = Plan(
        model=digest,
        method=settings.method,
        remainder=settings.remainder,
        format=settings.main_format,
        block_size=settings.block_size,
        layers=layers,
        groups=groups,
        fp32=stats.fp32,
        recovery=stats.recovery,
    )
    plan = with_fusable_projections(graph, plan)
    adds = following_adds(graph, plan)
    return plan.with_residuals(allowed_residuals(adds, settings.exclude, settings.include))


def residual_noise(stats: CalibrationStats, plan: Plan) -> float:
    """The predicted noise of the skip inputs, which no layer answers for."""
    noise = _tensor_noise(stats, plan.groups)
    return sum(_layer_noise(stats, name, noise) or 0.0 for name in plan.residuals)


def warn_if_mixed_blindly(settings: PlanSettings) -> None:
    """For a source that has no predictions of noise."""
    if settings.format == MIXED:
        warn(
            "choosing between FP8 and INT8 takes real samples in --calib, and no --fast. Every "
            "layer that FP8 can run is FP8."
        )


def _in_the_better_format(
    graph: Graph, decisions: Mapping[str, Decision], better_in_int8: Iterable[str]
) -> dict[str, Decision]:
    nodes, result = graph.by_name(), dict(decisions)
    for name in (name for name in better_in_int8 if name in result and result[name].format is FP8):
        reason = f"{result[name].reason}; INT8 since it loses less than FP8"
        result[name] = quantized_decision(replace(result[name], reason=reason), nodes[name], INT8)
    return result


def _groups(
    graph: Graph, stats: CalibrationStats, method: str, format: Format
) -> tuple[ScaleGroup, ...]:
    known, groups = graph.all_tensors(), []
    for names in () if format.is_for_weights_alone else scale_groups(graph, stats.histograms):
        tensors = [known[name] for name in names]
        int8_amax = None if format is INT8 else _range(stats, tensors, method, INT8)
        groups.append(ScaleGroup(names, _range(stats, tensors, method, format), int8_amax))
    return tuple(groups)


def _range(
    stats: CalibrationStats, tensors: Sequence[gs.Tensor], method: str, format: Format
) -> float:
    names = [tensor.name for tensor in tensors]
    amax = _fitted_range(stats, names, method, format)
    largest = {name: stats.histograms[name].largest for name in names}
    bounds = [least_range(tensor, largest[tensor.name]) for tensor in tensors]
    if method == "auto" and not all(bounds):
        values = min((stats.counts[name] for name in names if name in stats.counts), default=None)
        amax = with_headroom(amax, max(largest.values()), values)
        if format is FP8:
            amax = with_fp8_headroom(amax)
    return max(amax, *bounds)


def _fitted_range(
    stats: CalibrationStats, tensors: Sequence[str], method: str, format: Format
) -> float:
    known = [stats.sensitivity[name] for name in tensors if name in stats.sensitivity]
    if method == "auto" and known and known[0].format is format:
        noise = np.sum([each.curve for each in known], axis=0)
        if noise.any():  # some output depends on the tensors
            # FP8's curve is flat for octaves, and its widest end is the safe one.
            best = np.argmin(noise) if format is INT8 else np.argmax(noise <= _FLAT * noise.min())
            return float(THRESHOLDS[best] * known[0].unit)
    # The widest: clipping one member would cost more than a finer step saves the others.
    return max(threshold(stats.histograms[name], method, format) for name in tensors)


def _tensor_noise(stats: CalibrationStats, groups: Iterable[ScaleGroup]) -> dict[str, float]:
    noise = {}
    for group in groups:
        for name in filter(stats.sensitivity.__contains__, group.tensors):
            known = stats.sensitivity[name]
            ranges = THRESHOLDS[::-1] * known.unit
            amax = group.range_in(known.format)
            noise[name] = float(np.interp(amax, ranges, known.curve[::-1]))
    return noise


def _layer_noise(stats: CalibrationStats, name: str, noise: Mapping[str, float]) -> float | None:
    if name not in stats.shares:
        return stats.weight_noise.get(name)
    inputs = sum(share * noise[tensor] for tensor, share in stats.shares[name].items())
    return inputs + stats.weight_noise.get(name, 0.0)
