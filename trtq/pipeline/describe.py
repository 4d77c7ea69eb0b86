"""The report's account of a model that was prepared."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtq.accuracy.calibration.histogram import Histogram
from trtq.accuracy.evaluate.metrics import decibels
from trtq.accuracy.recover.recovery import summarize
from trtq.graph.modules import modules_of
from trtq.graph.quantizers import formats_in
from trtq.graph.signature import declared_shapes
from trtq.graph.source import metadata_of
from trtq.graph.weight_bytes import weight_bytes
from trtq.passes.lower.interface import preprocessing_nodes
from trtq.pipeline.job import Job
from trtq.pipeline.model import Model
from trtq.pipeline.prepare import Prepared
from trtq.pipeline.request import Request
from trtq.plan.plan import Decision, TargetPlan
from trtq.results import Layer, Range, Report

_DRAWN_BINS = 48


def describe(job: Job, prepared: Prepared, kept: Path | None = None) -> Report:
    """`kept` is the cache entry that this run wrote."""
    model, request = job.model, job.request
    source, plan, calibration = model.source, prepared.plan, prepared.planned.provenance
    if calibration is not None and kept is not None:
        size = kept.stat().st_size
        calibration = replace(calibration, cache_entry=str(kept), cache_entry_bytes=size)
    if calibration is not None:
        calibration = replace(
            calibration,
            format=_format(model, request, prepared),
            recovery=calibration.recovery + summarize(plan.recovery),
        )
    histograms = prepared.planned.stats.histograms
    interface, profiles = prepared.interface, prepared.interface.profiles(request.profiles)
    pins: tuple[str, ...] = ()
    if not plan.target.strongly_typed:
        pins = (*preprocessing_nodes(prepared.graph, interface), *prepared.fp32_nodes)
    return Report(
        model=source.name,
        model_weight_bytes=weight_bytes(model.standard),
        weight_bytes=weight_bytes(prepared.graph),
        target=plan.target.name,
        remainder=plan.choices.remainder,
        calibration=calibration,
        layers=_layers(plan, modules_of(model.standard)),
        planned_mac_share=_planned_share(plan) if calibration else None,
        fp32_pins=pins,
        ranges=tuple(
            _range(name, clip, histograms.get(name)) for name, clip in plan.ranges.items()
        ),
        accuracy=prepared.accuracy,
        profile=profiles[0] if profiles else {},
        profiles=profiles,
        dimensions=declared_shapes(interface.specs(source.inputs)),
        interface=interface,
        metadata=metadata_of(source),
    )


def _format(model: Model, request: Request, prepared: Prepared) -> str:
    if not model.is_quantized:
        return request.settings.format
    precisions = {each.precision for each in prepared.plan.choices.layers.values()}
    held = [name for name in formats_in(prepared.graph) if name in precisions]
    return "+".join(held) or request.settings.format


def _planned_share(plan: TargetPlan) -> float | None:
    is_counted = any(decision.macs for decision in plan.choices.layers.values())
    return plan.choices.quantized_share if is_counted else None


def _layers(plan: TargetPlan, modules: Mapping[str, str]) -> tuple[Layer, ...]:
    layers = []
    for name, decision in plan.choices.layers.items():
        layer = replace(reported_layer(name, decision), module=modules.get(name))
        if layer.precision == "fp16" and name in plan.fp32:
            reason = f"{layer.reason}; FP32 as {plan.fp32[name]}"
            layer = replace(layer, precision="fp32", reason=reason)
        elif layer.precision == "fp16" and plan.choices.remainder == "fp32":
            layer = replace(layer, precision="fp32")
        layers.append(layer)
    return tuple(layers)


def reported_layer(name: str, decision: Decision) -> Layer:
    noise, spec = decision.noise, decision.activations
    is_ranked = noise is not None and not math.isnan(noise)
    return Layer(
        name=name,
        op=decision.op,
        precision=decision.precision,
        activation_scale=None if spec is None else "per_token" if spec.per_token else "static",
        rotated=bool(spec and spec.rotated),
        reason=decision.reason,
        macs=decision.macs,
        sqnr_db=round(decibels(1, noise or 0), 1) if is_ranked else None,
        spared=decision.spared,
    )


def _range(name: str, clip: float, histogram: Histogram | None) -> Range:
    if histogram is None or not histogram.largest:
        return Range(tensor=name, clip=clip, largest=clip)
    counts = np.ceil(histogram.linear(_DRAWN_BINS) - 1e-6).astype(np.int64)
    return Range(tensor=name, clip=clip, largest=histogram.largest, counts=tuple(counts.tolist()))
