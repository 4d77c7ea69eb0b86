"""Call the source of scales that a request names."""

from __future__ import annotations

from dataclasses import replace

from trtq.accuracy.calibration.observe import with_known_peaks
from trtq.accuracy.calibration.stats import CalibrationStats
from trtq.errors import InputError
from trtq.graph.ir import Graph
from trtq.options import QuantizeOptions, given_flags
from trtq.ort.survey import custom_operators, require_runnable, tensor_shapes
from trtq.pipeline.goals import goals_for
from trtq.pipeline.model import Model, float_graph, for_target
from trtq.pipeline.planning_quantized import plan_quantized
from trtq.pipeline.request import Request, any_samples, kind_of_calib
from trtq.pipeline.sources.cache import plan_from_cache
from trtq.pipeline.sources.data import plan_from_data
from trtq.pipeline.sources.plan_file import choices_from_file, open_plan, plan_from_file
from trtq.pipeline.sources.planned import Planned, Source
from trtq.pipeline.sources.synthetic import plan_from_synthetic
from trtq.pipeline.sources.table import plan_from_table, table_peaks
from trtq.pipeline.sources.unquantized import float_stats
from trtq.plan.overrides import Changes, warn_of_idle_excludes
from trtq.plan.plan import Plan
from trtq.system.progress import recorded_warnings, warn
from trtq.targets.target import Target

PASS_DATA = "Pass samples with --calib: a folder of images, an .npz or an .npy file."


def default_stem(
    model: Model, request: Request, options: QuantizeOptions, precision: str, *, output_given: bool
) -> str:
    """The output's name without its suffix. Refuses to ship made-up scales under a chosen name."""
    stem = f"{model.source.stem}.{precision}"
    if request.source is not Source.SYNTHETIC:
        return stem
    if output_given and options.calib is None:
        require_runnable(model.standard)
        folders = " or ".join(map(str, request.cache_folders))
        raise InputError(
            f"no calibration for {model.source.name}: it has no Q/DQ nodes, and {folders} has no "
            f"entry for its content. {PASS_DATA} For a result that is good for timing only, add "
            "--calib=synthetic."
        )
    return f"{stem}.uncalibrated"


def make_plan(
    model: Model, request: Request, options: QuantizeOptions, target: Target
) -> tuple[Graph, Planned]:
    """A plan, and the float graph to lower it on."""
    _check_options(model, request, options)
    stored, graph = None, None if model.is_quantized else float_graph(model)
    if options.plan is not None:
        stored = open_plan(
            options.plan, model.source, graph, has_samples=request.samples is not None
        )
    if graph is None:
        with recorded_warnings() as warnings:
            older = for_target(model, target)
            twin, planned = plan_quantized(older, request, options, target, stored)
        return twin, replace(planned, warnings=tuple(warnings))
    planned = _plan_float(model, graph, request, options, stored)
    older = for_target(model, target)
    return graph if older is model else float_graph(older), planned


def _plan_float(
    model: Model, graph: Graph, request: Request, options: QuantizeOptions, stored: Plan | None
) -> Planned:
    digest, settings, cached = model.source.digest, request.settings, request.cached
    known = cached if request.source is Source.CACHE else None
    changes, given, choices = Changes.of(options), None, None
    earlier = stored or (known.entry.plan if known else None)
    warn_of_idle_excludes(graph, changes, earlier, settings.main_format)
    if stored is not None and options.plan is not None:
        if stored.model == digest:
            given = plan_from_file(graph, stored, options.plan, changes, known)
        else:
            choices = choices_from_file(graph, digest, stored, options.plan, changes)

    if request.samples is not None and request.origin is not None:
        require_runnable(graph)
        with recorded_warnings() as warnings:
            planned = plan_from_data(
                graph,
                digest,
                request.samples,
                request.origin,
                settings,
                goals_for(model, options, settings.min_sqnr),
                cached=cached,
                given=given.plan if given else None,
                choices=choices,
            )
        return replace(planned, warnings=tuple(warnings))
    if given is not None:
        return given
    if request.source is Source.CACHE and cached is not None:
        return plan_from_cache(graph, cached, settings, changes)
    if request.table is not None:
        stats = stats_for_fp16(model, graph, request, options.device)
        return plan_from_table(graph, model.source, request.table, stats, settings)
    with any_samples(model.source, request) as samples:
        return plan_from_synthetic(graph, digest, samples, settings, options.device)


def stats_for_fp16(model: Model, graph: Graph, request: Request, device: str) -> CalibrationStats:
    """What FP16 needs to know of the float `graph`: from samples, or else from the cache or made-up
    samples, and from a text cache."""
    if request.samples is None and request.cached and not model.is_quantized:
        for warning in request.cached.entry.origin.warnings:
            warn(warning)
        stats = request.cached.entry.stats
        stats = replace(stats, fp32=stats.fp32 | request.cached.entry.plan.fp32)
    else:
        require_shapes(model, graph, request, device)
        with any_samples(model.source, request) as samples:
            stats = float_stats(graph, samples, device)
    return with_known_peaks(graph, stats, table_peaks(request.table)) if request.table else stats


def require_shapes(model: Model, graph: Graph, request: Request, device: str) -> None:
    """Refuse default shapes that the model rejects, as TensorRT would at greater length."""
    if request.origin is None and request.profile and not custom_operators(graph):
        with any_samples(model.source, request) as samples:
            tensor_shapes(graph, samples, device)


def _check_options(model: Model, request: Request, options: QuantizeOptions) -> None:
    """Refuse the options that the source cannot honour, and warn of those it has no use for."""
    if request.source is Source.MODEL:
        if options.method is not None and request.samples is None:
            raise InputError(
                f"--method does not apply: {model.source.name} is already quantized, and its Q/DQ "
                "nodes decide. Drop the flag, or add --calib to calibrate its float layers."
            )
        if kind_of_calib(options.calib) in (Source.TABLE, Source.SYNTHETIC):
            warn("--calib is not used: the model's own Q/DQ nodes give the scales.")
    if request.samples is not None:
        return

    # Refuse --min-sqnr and --metric without samples, unless the cached plan already met them.
    entry = request.cached.entry if request.cached and options.calib is None else None
    met = entry and entry.accuracy.min_sqnr_db is not None and entry.settings == request.settings
    for flag in () if met else given_flags(options, "min_sqnr", "metric"):
        raise InputError(f"{flag} needs real samples. {PASS_DATA}")

    idle = given_flags(options, "samples", "pixel_scale", "mean", "std", "bgr")
    if request.source is Source.TABLE:
        idle += given_flags(options, "method")
    if idle:
        warn(f"without samples in --calib there is no use for {', '.join(idle)}.")
