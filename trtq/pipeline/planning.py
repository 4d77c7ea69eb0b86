"""Call the source of scales that a request names."""

from __future__ import annotations

from dataclasses import replace

from trtq.accuracy.calibration.observe import with_known_peaks
from trtq.accuracy.calibration.stats import CalibrationStats
from trtq.errors import InputError
from trtq.options import given_flags
from trtq.ort.survey import custom_operators, require_runnable, tensor_shapes
from trtq.pipeline.job import Job
from trtq.pipeline.request import any_samples, kind_of_calib
from trtq.pipeline.sources.cache import plan_from_cache, repeat_warnings
from trtq.pipeline.sources.data import Start, Use, plan_from_data
from trtq.pipeline.sources.every_range import with_every_range
from trtq.pipeline.sources.plan_file import choices_from_file, followed, open_plan, plan_from_file
from trtq.pipeline.sources.planned import Planned, Source
from trtq.pipeline.sources.quantized_model import plan_quantized
from trtq.pipeline.sources.synthetic import plan_from_synthetic
from trtq.pipeline.sources.table import plan_from_table, table_peaks
from trtq.pipeline.sources.unquantized import float_stats
from trtq.plan.overrides import Changes, warn_of_idle_excludes
from trtq.plan.plan import Plan
from trtq.system.progress import recorded_warnings, warn
from trtq.targets.target import Target

PASS_DATA = "Pass samples with --calib: a folder of images, an .npz or an .npy file."


def default_stem(job: Job, precision: str, *, output_given: bool) -> str:
    """The output's name without its suffix. Refuses to ship made-up scales under a chosen name,
    unless the user asked for those."""
    model, request = job.model, job.request
    stem = f"{model.source.stem}.{precision}"
    if output_given and request.source is Source.SYNTHETIC and job.options.calib is None:
        require_runnable(model.standard)
        folders = " or ".join(map(str, request.cache_folders))
        raise InputError(
            f"no calibration for {model.source.name}: it has no Q/DQ nodes to keep, and {folders} "
            f"has no entry for its content. {PASS_DATA} For a result that is good for timing only, "
            "add --calib=synthetic."
        )
    return f"{stem}.uncalibrated" if request.made_up else stem


def make_plan(job: Job, target: Target) -> Planned:
    """That of a float model serves any target."""
    _check_options(job)
    model, options, stored = job.model, job.options, None
    if options.plan is not None:
        graph, has_samples = None if model.is_quantized else job.graph, bool(job.request.samples)
        stored = open_plan(options.plan, model.source, graph, has_samples=has_samples)
    if not model.is_quantized:
        planned = _plan_float(job, stored)
        return with_every_range(job, planned) if target.by_table else planned
    with recorded_warnings() as warnings:
        planned = plan_quantized(job, target, stored)
    return replace(planned, warnings=tuple(warnings))


def _plan_float(job: Job, stored: Plan | None) -> Planned:
    graph, request, options = job.graph, job.request, job.options
    digest, settings, changes = job.model.source.digest, request.settings, Changes.of(options)
    known = request.cached if request.source is Source.CACHE else None
    earlier = stored or (known.entry.plan if known else None)
    warn_of_idle_excludes(graph, changes, earlier, settings.main_format)

    start = None
    if stored is not None and options.plan is not None:
        if request.samples is None:
            plan = followed(graph, stored, options.plan, changes)
            return plan_from_file(graph, plan, options.plan, known, job.evaluator)
        if stored.model == digest and not stored.made_up:
            start = Start(followed(graph, stored, options.plan, changes), Use.MEASURE)
        else:
            start = Start(
                choices_from_file(graph, digest, stored, options.plan, changes), Use.REFIT
            )

    if request.samples is not None and request.origin is not None:
        require_runnable(graph)
        origin, cached = request.origin, request.cached
        with recorded_warnings() as warnings:
            planned = plan_from_data(
                graph, digest, origin, settings, job.evaluator, cached=cached, start=start
            )
        return replace(planned, warnings=tuple(warnings))
    if known is not None:
        repeat_warnings(known.entry)
        return plan_from_cache(graph, known, changes, job.evaluator)
    if request.table is not None:
        return plan_from_table(
            graph, job.model.source, request.table, stats_for_fp16(job), settings
        )
    with any_samples(job.model.source, request) as samples:
        return plan_from_synthetic(graph, digest, samples, settings, options.device)


def stats_for_fp16(job: Job) -> CalibrationStats:
    """What FP16 needs to know of the float graph: from samples, or else from the cache or made-up
    samples, and from a text cache."""
    graph, request = job.graph, job.request
    if request.samples is None and request.cached and not job.model.is_quantized:
        for warning in request.cached.entry.origin.warnings:
            warn(warning)
        plan, stats = request.cached.for_graph(graph)
        stats = replace(stats, fp32=stats.fp32 | plan.fp32)
    else:
        require_shapes(job)
        with any_samples(job.model.source, request) as samples:
            stats = float_stats(graph, samples, job.options.device)
    return with_known_peaks(graph, stats, table_peaks(request.table)) if request.table else stats


def require_shapes(job: Job) -> None:
    """Refuse default shapes that the model rejects, as TensorRT would at greater length."""
    request = job.request
    if request.origin is None and request.profile and not custom_operators(job.graph):
        with any_samples(job.model.source, request) as samples:
            tensor_shapes(job.graph, samples, job.options.device)


def require_samples_for_goals(job: Job) -> None:
    """Without samples, only those goals can be given that the cache entry was held to."""
    request, options = job.request, job.options
    if request.samples is not None:
        return
    entry = request.cached.entry if request.cached and options.calib is None else None
    goals = request.settings.min_sqnr, request.settings.metric
    if entry is None or (entry.settings.min_sqnr, entry.settings.metric) != goals:
        for flag in given_flags(options, "min_sqnr", "metric"):
            raise InputError(f"{flag} needs real samples. {PASS_DATA}")


def _check_options(job: Job) -> None:
    """Refuse the options that the source cannot honour, and warn of those it has no use for."""
    model, request, options = job.model, job.request, job.options
    if request.source is Source.MODEL:
        if options.method is not None and request.samples is None:
            raise InputError(
                f"--method does not apply: {model.source.name} is already quantized, and its Q/DQ "
                "nodes decide. Drop the flag, or add --calib to calibrate its float layers."
            )
        if kind_of_calib(options.calib) in (Source.TABLE, Source.SYNTHETIC):
            warn("--calib is not used: the model's own Q/DQ nodes give the scales.")
    require_samples_for_goals(job)
    if request.samples is not None:
        return
    # --raw-images has a use for the preprocessing even without samples.
    pixel_flags = () if options.raw_images else ("pixel_scale", "mean", "std", "bgr")
    idle = given_flags(options, "samples", *pixel_flags)
    if request.source is Source.TABLE:
        idle += given_flags(options, "method")
    if idle:
        warn(f"without samples in --calib there is no use for {', '.join(idle)}.")
