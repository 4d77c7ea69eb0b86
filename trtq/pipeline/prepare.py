"""The one path from a request to the graph that TensorRT gets: plan, lower, check, measure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from trtq.accuracy.evaluate.adapters import adapted_graph
from trtq.accuracy.evaluate.judge import Judge
from trtq.errors import CheckError, InputError
from trtq.graph.interface import Interface
from trtq.graph.ir import Graph, is_float
from trtq.graph.quantizers import is_dq
from trtq.graph.signature import Profile, envelope, shapes_at
from trtq.options import QuantizeOptions, given_flags
from trtq.ort.survey import tensor_shapes
from trtq.passes.checks.rules import check_quantization
from trtq.passes.lower.dimension_names import drop_untrue_names
from trtq.passes.lower.interface import with_interface
from trtq.passes.lower.lowering import lower
from trtq.passes.lower.rewriter import origin_of
from trtq.passes.normalize.widen_floats import widen_floats
from trtq.pipeline import result_warnings
from trtq.pipeline.goals import goals_for
from trtq.pipeline.model import Model, float_graph
from trtq.pipeline.planning import PASS_DATA, make_plan
from trtq.pipeline.request import Request
from trtq.pipeline.sources.guarding import remeasured
from trtq.pipeline.sources.planned import Planned, Source
from trtq.pipeline.sources.variants import placed_for
from trtq.plan.complete import complete, has_one_scale
from trtq.plan.growth import fp32_at_larger_shapes
from trtq.plan.plan import AS_WRITTEN, TargetPlan
from trtq.results import Accuracy
from trtq.samples.split import judged_runs, split_runs
from trtq.samples.store import Samples
from trtq.system.progress import warn
from trtq.targets.target import DEFAULT_TARGET, Target

_HARDLY_ANY = 0.25  # of the MACs


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """`graph` is ready for TensorRT, but for `with_interface`. `accuracy` is its own, and
    `planned.accuracy` the cache's."""

    source: Graph  # the float graph that was lowered
    profiles: Sequence[Profile]
    graph: Graph
    plan: TargetPlan
    planned: Planned
    accuracy: Accuracy

    @property
    def fp32_nodes(self) -> tuple[str, ...]:
        """For a weakly typed builder to pin. It refuses a node that makes anything but floats."""
        own, pinned = self.source.by_name().keys() | self.plan.fp32.keys(), []
        for node in self.graph.nodes:
            is_float_node = all(map(is_float, node.outputs)) and not is_dq(node)
            if is_float_node and origin_of(node.name, own) in self.plan.fp32:
                pinned.append(node.name)
        return tuple(pinned)


def lowered(
    graph: Graph,
    planned: Planned,
    profiles: Sequence[Profile],
    target: Target,
    *,
    by_types: bool = True,
) -> Prepared:
    if planned.plan.remainder == AS_WRITTEN and not target.takes_fp16_scales:
        graph = graph.clone()
        widen_floats(graph)
    stats, wider = planned.stats, dict[str, str]()
    for profile in profiles:  # one by one, since the largest sizes of all need not fit together
        largest = shapes_at(profile, 2)
        wider = fp32_at_larger_shapes(graph, stats.peaks, stats.input_shapes, largest) | wider
    choices = replace(planned.plan, fp32=wider | planned.plan.fp32) if wider else planned.plan
    plan = complete(graph, choices, target, by_types=by_types)
    result = lower(graph, plan)
    drop_untrue_names(result, profiles)
    return Prepared(
        source=graph,
        profiles=profiles,
        graph=result,
        plan=plan,
        planned=planned,
        accuracy=planned.accuracy,
    )


def prepare_quantized(
    model: Model, request: Request, options: QuantizeOptions, target: Target
) -> Prepared:
    require_fp16_flag(request, target, request.settings.remainder)
    planning = options
    if options.raw_images:  # which has a use for these even without samples
        planning = replace(options, pixel_scale=None, mean=None, std=None, bgr=False)
    graph, planned = make_plan(model, request, planning, target)
    plan, accuracy = planned.plan, planned.accuracy
    if options.plan is None:
        plan, accuracy = placed_for(graph, planned, target, request.profiles)
    prepared = lowered(graph, replace(planned, plan=plan), request.profiles, target)
    prepared = replace(prepared, planned=planned, accuracy=accuracy)
    if not target.strongly_typed and request.source is not Source.MODEL:
        prepared = _measured_with_fp32_types(model, request, prepared, options)
    elif target.strongly_typed and options.fp32_scales:
        prepared = measured_anew(model, request, prepared, options, "FP32 scales")
    require_measured(prepared.accuracy, options)
    _verify(prepared.graph, target)
    _warn_of_the_result(request, options, prepared)
    return prepared


def require_fp16_flag(request: Request, target: Target, remainder: str) -> None:
    """A weakly typed builder refuses an FP16 tensor unless it may use FP16 everywhere."""
    if request.asked_interface.fp16 and not target.strongly_typed and remainder == "fp32":
        raise InputError(
            f"{target.title} has FP16 inputs and outputs only in an engine that computes in FP16. "
            "Drop --io fp16, or build with --fp16, or --int8 and --remainder fp16."
        )


def require_measured(accuracy: Accuracy, options: QuantizeOptions) -> None:
    """A floor or a metric never passes for want of a figure."""
    for flag in given_flags(options, "min_sqnr", "metric") if accuracy.sqnr_db is None else ():
        raise InputError(
            f"{flag} cannot be held, since the result could not be measured. That takes real "
            "samples in --calib, and a model that ONNX Runtime can run. Nothing was written."
        )


def measured_anew(
    model: Model, request: Request, prepared: Prepared, options: QuantizeOptions, change: str
) -> Prepared:
    """`prepared` has the accuracy that it had before the `change`. Give it its own, or none."""
    earlier = prepared.accuracy
    if earlier.sqnr_db is None:
        return prepared
    if request.samples is None:
        warn(
            f"the cached {earlier.sqnr_db:.1f} dB is not of the model with {change}. Pass --calib "
            "to measure that."
        )
        return replace(prepared, accuracy=Accuracy())
    subject = f"the model with {change}"
    accuracy = _simulated(model, request, request.samples, prepared, options, subject)
    return replace(prepared, accuracy=accuracy)


def _measured_with_fp32_types(
    model: Model, request: Request, prepared: Prepared, options: QuantizeOptions
) -> Prepared:
    """The guard and the cache hold the default target's figure. That one has seen FP16, which
    here the builder's flags bring, and this one sees this target's scales. The worse one counts."""
    plan, samples, earlier = prepared.plan, request.samples, prepared.accuracy
    if earlier.sqnr_db is None:
        return prepared
    if samples is None:
        ops = [plan.choices.layers[name].op for name in plan.choices.quantized_layers]
        if any(has_one_scale(op, plan.target) for op in ops):
            warn(
                f"the cached accuracy is for {DEFAULT_TARGET.name}; {plan.target.name} gives each "
                "ConvTranspose one scale."
            )
            require_measured(Accuracy(), options)
        return prepared
    subject = f"the model for {plan.target.title}"
    again = _simulated(model, request, samples, prepared, options, subject)
    if again.sqnr_db is None or again.sqnr_db >= earlier.sqnr_db:
        return prepared
    return replace(prepared, accuracy=again)


def _simulated(
    model: Model,
    request: Request,
    samples: Samples,
    prepared: Prepared,
    options: QuantizeOptions,
    subject: str,
) -> Accuracy:
    """On the samples that the guard judged, and held to its goals."""
    graph, split = model.standard if model.is_quantized else float_graph(model), split_runs(samples)
    goals = goals_for(model, options, request.settings.min_sqnr)
    shapes = tensor_shapes(graph, samples, options.device, infer=not model.is_quantized)
    is_fitted = prepared.planned.provenance is not None
    runs, held_out = (split.judged, split.held_out) if is_fitted else (judged_runs(samples), None)
    rounding = Interface(fp16=request.interface.fp16)
    written = with_interface(prepared.graph, rounding)
    candidate = adapted_graph(written, rounding, model.source.inputs)
    with Judge(graph, samples, runs, shapes, goals.criteria, held_out=held_out) as judge:
        again = judge.simulate(candidate, f"Measuring {subject}")
    score = goals.metric.score(candidate) if goals.metric else None
    return remeasured(prepared.accuracy, again, goals, score, subject)


def _verify(graph: Graph, target: Target) -> None:
    """Run `check` on our own Q/DQ. What the parser cannot import was said before the work began."""
    findings = check_quantization(graph, target)
    for finding in findings:
        if finding.severity == "error":
            raise CheckError(
                f"TensorRT would mishandle the result, so nothing was written. Node "
                f"{finding.node!r}: {finding.problem}. `trtq check` on the input lists more."
            )
    for rule in dict.fromkeys(finding.rule for finding in findings):
        first, *others = (finding for finding in findings if finding.rule == rule)
        more = f" (and {len(others)} more like it)" if others else ""
        warn(f"node {first.node!r}{more}: {first.problem}. {first.remedy}")


def _warn_of_the_result(request: Request, options: QuantizeOptions, prepared: Prepared) -> None:
    if request.source is Source.SYNTHETIC and options.plan is None:
        cause = "--calib is synthetic" if options.calib else "there is no data and no cache entry"
        warn(
            f"{cause}, so the scales are made up and the result is good for timing only. "
            + PASS_DATA
        )
    elif prepared.accuracy.sqnr_db is None:
        warn("accuracy was not measured. That takes --calib with real samples, and no --fast.")
    result_warnings.warn_of_the_worst_sample(prepared.accuracy)
    if request.origin is not None:
        result_warnings.warn_of_unseen_shapes(envelope(request.profiles), request.origin.shapes)
    plan = prepared.plan.choices
    if request.source is Source.MODEL:
        return
    if not plan.quantized_layers:
        gain = "smaller" if plan.format.is_for_weights_alone else "faster"
        warn(
            f"no layer is in {plan.format}, so the result is a float model and no {gain} than one."
        )
    elif 0 < plan.quantized_share < _HARDLY_ANY:
        gain = "little saving" if plan.format.is_for_weights_alone else "no gain"
        warn(
            f"hardly any {plan.format} is left: {plan.quantized_share:.0%} of the work. Expect "
            f"{gain} over --fp16."
        )
