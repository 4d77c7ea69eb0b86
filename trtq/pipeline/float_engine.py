"""The graph for an engine that trtq does not quantize: FP32, FP16, or TensorRT's own INT8."""

from __future__ import annotations

from dataclasses import replace

from trtq.accuracy.calibration.stats import CalibrationStats
from trtq.accuracy.evaluate.variant import Variant
from trtq.accuracy.guard.hold import guard_for, meeting_the_goals
from trtq.errors import InputError
from trtq.graph.interface import Interface
from trtq.graph.operators import LAYER_OPS
from trtq.options import BuildOptions
from trtq.ort.survey import custom_operators
from trtq.pipeline.fp16_interface import require_fp16_flag
from trtq.pipeline.job import Job
from trtq.pipeline.model import Model
from trtq.pipeline.pins import PINNED, pins_of
from trtq.pipeline.planning import (
    PASS_DATA,
    require_samples_for_goals,
    require_shapes,
    stats_for_fp16,
)
from trtq.pipeline.prepare import Prepared, lowered, measured
from trtq.pipeline.sources.cache import has_same_result, plan_from_cache, repeat_warnings
from trtq.pipeline.sources.planned import Planned, Source, provenance
from trtq.pipeline.sources.unquantized import float_plan
from trtq.pipeline.variants import Variants
from trtq.plan.overrides import Changes
from trtq.plan.settings import UNQUANTIZED
from trtq.results import Accuracy, Calibration, Layer
from trtq.system.progress import recorded_warnings, warn
from trtq.targets.target import Target


def prepare_float(job: Job, target: Target, precision: str) -> Prepared:
    """`precision` is fp16 or fp32."""
    require_fp16_flag(job, target, precision)
    if precision == "fp32":
        job.evaluator.goals.require(Accuracy(), "an FP32 engine")
        return prepare_unmeasured(job, unguarded(job, precision), target)
    require_samples_for_goals(job)
    planned = guarded_fp16(job)
    variant = Variants(job, planned).held(target)
    return measured(job, lowered(job, planned, variant), "the FP16 model")


def prepare_unmeasured(
    job: Job, planned: Planned, target: Target, interface: Interface | None = None
) -> Prepared:
    return lowered(job, planned, Variants(job, planned, interface).as_planned(target))


def unguarded(job: Job, precision: str, reason: str = "float engine") -> Planned:
    if precision == "fp16":
        stats = stats_for_fp16(job)
    else:
        require_shapes(job)
        stats = CalibrationStats()
    plan = float_plan(job.graph, job.model.source.digest, stats, precision, reason)
    return Planned(graph=job.graph, plan=plan, provenance=None, stats=stats)


def guarded_fp16(job: Job) -> Planned:
    """With FP32 where FP16 does harm, as far as samples or the cache show."""
    request, evaluator, cached = job.request, job.evaluator, job.request.cached
    if cached and cached.entry.settings.format == UNQUANTIZED:
        origin = request.origin if request.samples else None
        if origin is None or has_same_result(cached, origin, request.settings):
            repeat_warnings(cached.entry)
            known = plan_from_cache(job.graph, cached, Changes(), evaluator)
            return replace(known, provenance=None, warnings=cached.entry.warnings)
    with recorded_warnings() as warnings:
        planned = unguarded(job, "fp16")
        _warn_of_unknown_ranges(job)
        if evaluator.can_measure:
            variant = Variant(job.graph, planned.plan)
            guard = guard_for(variant, evaluator)
            widened = variant.with_plan(guard.widen(guard.measure(variant.plan)).plan)
            planned = replace(planned, plan=meeting_the_goals(widened, evaluator).plan)
    return replace(planned, warnings=tuple(warnings))


def _warn_of_unknown_ranges(job: Job) -> None:
    request = job.request
    if request.samples is None and request.cached is None and request.table is None:
        warn(
            "with no samples, the ranges that decide what stays FP32 are made up, and real "
            f"inputs may overflow FP16. {PASS_DATA}"
        )
    elif request.samples is not None and (custom := custom_operators(job.graph)):
        warn(
            f"FP16 is not measured after {custom[0]}, and its ranges there are unknown. Supply "
            "that operator with --custom-ops."
        )


def check_implicit(model: Model, options: BuildOptions) -> None:
    if model.is_quantized:
        raise InputError(
            f"{model.source.name} is already quantized, and TensorRT would ignore its calibrator. "
            "Drop --implicit."
        )
    if options.calib is None:
        raise InputError(
            "--implicit needs --calib: samples, TensorRT's text cache, or --calib=synthetic for "
            "an engine that is good for timing only."
        )


def prepare_implicit(job: Job, target: Target) -> Prepared:
    request, remainder = job.request, job.request.settings.remainder
    require_fp16_flag(job, target, remainder)
    if request.origin is not None:
        calibration = provenance(Source.DATA, request.origin, "TensorRT's entropy")
    else:
        table = str(request.table) if request.table else None
        calibration = Calibration(source=request.source.value, data=table)
    planned = unguarded(job, remainder, "left to TensorRT's own calibration")
    prepared = prepare_unmeasured(job, replace(planned, provenance=calibration), target)
    pins = [name for name in pins_of(job.model.source) if name not in prepared.plan.fp32]
    if remainder == "fp32":
        fp32 = dict.fromkeys(pins, PINNED) | prepared.plan.fp32
        return replace(prepared, plan=replace(prepared.plan, fp32=fp32))
    return replace(prepared, fp16_nodes=tuple(pins))


def as_implicit(layers: tuple[Layer, ...], prepared: Prepared) -> tuple[Layer, ...]:
    """TensorRT may quantize every layer that is not pinned."""
    plan = prepared.plan
    free = {name for name, each in plan.choices.layers.items() if each.float_type == "fp16"}
    free -= {*plan.fp32, *prepared.fp16_nodes}
    free -= {layer.name for layer in layers if layer.op not in LAYER_OPS}
    return tuple(replace(x, precision="int8") if x.name in free else x for x in layers)
