"""The graph for an engine that trtq does not quantize: FP32, FP16, or TensorRT's own INT8."""

from __future__ import annotations

from dataclasses import replace

from trtq.accuracy.calibration.stats import CalibrationStats
from trtq.errors import InputError
from trtq.graph.ir import Graph
from trtq.graph.operators import LAYER_OPS
from trtq.options import BuildOptions
from trtq.ort.survey import custom_operators, has_runnable_layer
from trtq.pipeline import result_warnings
from trtq.pipeline.goals import goals_for
from trtq.pipeline.model import Model, float_graph, for_target
from trtq.pipeline.planning import PASS_DATA, require_shapes, stats_for_fp16
from trtq.pipeline.prepare import Prepared, lowered, require_measured
from trtq.pipeline.request import Request
from trtq.pipeline.sources.planned import Planned, Source, provenance
from trtq.pipeline.sources.unquantized import float_plan, guard_fp16
from trtq.results import Calibration, Layer
from trtq.system.progress import warn
from trtq.targets.target import Target


def prepare_float(
    model: Model,
    request: Request,
    options: BuildOptions,
    target: Target,
    precision: str,
    *,
    by_types: bool,
) -> Prepared:
    """`precision` is fp16 or fp32. Without `by_types`, FP16 is left to the builder."""
    graph = float_graph(model)
    planned = _float_plan(model, graph, request, precision, "float engine", options.device)
    if precision == "fp16":
        planned = _guarded(model, graph, request, options, planned)
    require_measured(planned.accuracy, options)
    return _lowered(model, graph, planned, request, target, by_types)


def prepare_baseline(
    model: Model, request: Request, target: Target, *, by_types: bool, device: str
) -> Prepared:
    """The FP16 engine that is only timed."""
    graph = float_graph(model)
    planned = _float_plan(model, graph, request, "fp16", "float engine", device)
    return _lowered(model, graph, planned, request, target, by_types)


def _float_plan(
    model: Model, graph: Graph, request: Request, precision: str, reason: str, device: str
) -> Planned:
    if precision == "fp16":
        stats = stats_for_fp16(model, graph, request, device)
    else:
        require_shapes(model, graph, request, device)
        stats = CalibrationStats()
    plan = float_plan(graph, model.source.digest, stats, precision, reason)
    return Planned(plan=plan, provenance=None, stats=stats)


def _guarded(
    model: Model, graph: Graph, request: Request, options: BuildOptions, planned: Planned
) -> Planned:
    if request.samples is None:
        if request.cached is None and request.table is None:
            warn(
                "with no samples, the ranges that decide what stays FP32 are made up, and real "
                f"inputs may overflow FP16. {PASS_DATA}"
            )
        return planned
    if custom := custom_operators(graph):
        warn(
            f"FP16 is not measured after {custom[0]}, and its ranges there are unknown. Supply "
            "that operator with --custom-ops."
        )
    if not has_runnable_layer(graph):
        return planned
    if options.fast:
        return planned
    goals = goals_for(model, options, request.settings.min_sqnr)
    plan, accuracy = guard_fp16(graph, planned.plan, request.samples, goals)
    result_warnings.warn_of_the_worst_sample(accuracy)
    return replace(planned, plan=plan, accuracy=accuracy)


def _lowered(
    model: Model, graph: Graph, planned: Planned, request: Request, target: Target, by_types: bool
) -> Prepared:
    older = for_target(model, target)
    graph = graph if older is model else float_graph(older)
    return lowered(graph, planned, request.profiles, target, by_types=by_types)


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


def prepare_implicit(model: Model, request: Request, target: Target, device: str) -> Prepared:
    if request.origin is not None:
        calibration = provenance(Source.DATA, request.origin, "TensorRT's entropy")
    else:
        table = str(request.table) if request.table else None
        calibration = Calibration(source=request.source.value, data=table)
    graph, reason = float_graph(model), "left to TensorRT's own calibration"
    planned = _float_plan(model, graph, request, request.settings.remainder, reason, device)
    planned = replace(planned, provenance=calibration)
    return _lowered(model, graph, planned, request, target, by_types=False)


def as_implicit(layers: tuple[Layer, ...], prepared: Prepared) -> tuple[Layer, ...]:
    """TensorRT may quantize every layer that is not pinned to FP32."""
    plan = prepared.plan
    free = {name for name, each in plan.choices.layers.items() if each.float_type == "fp16"}
    free -= plan.fp32.keys()
    free -= {layer.name for layer in layers if layer.op not in LAYER_OPS}
    return tuple(replace(x, precision="int8") if x.name in free else x for x in layers)
