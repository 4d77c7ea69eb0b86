"""`trtq build`."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtq.engine.building import Building
from trtq.engine.format_support import require_backend_runs, require_gpu_runs
from trtq.engine.if_stale import build_if_stale
from trtq.engine.serving.ultralytics import profiles_for_ultralytics
from trtq.engine.tensorrt import cuda
from trtq.engine.tensorrt.build.builder import check_request
from trtq.engine.tensorrt.compat import Backend, find_backend
from trtq.errors import InputError
from trtq.options import BuildOptions, given_flags
from trtq.pipeline import float_engine
from trtq.pipeline.formats import (
    following_plan,
    model_as_asked,
    require_target_runs,
    result_formats,
)
from trtq.pipeline.job import open_job
from trtq.pipeline.planning import default_stem
from trtq.pipeline.request import (
    open_source,
)
from trtq.pipeline.tables import require_float_model, table_flag
from trtq.pipeline.user_operators import working_on
from trtq.results import Report
from trtq.targets.target import Target


def run_build(given: object, output: Path | None, options: BuildOptions) -> Report:
    source, backend = open_source(given, options), find_backend(options.backend, options)
    check_request(backend, options)
    for flag in given_flags(options, "tune", "baseline"):
        cuda.require_gpu(flag)
    target = _target(backend, options)
    with contextlib.ExitStack() as stack:
        warnings = stack.enter_context(working_on(source, options))
        if options.target is not None:
            require_target_runs(options, target)
        model = model_as_asked(source, options, target)
        if target.by_table:
            require_float_model(model, table_flag(options))
        options = following_plan(model, options)
        formats: tuple[str, ...] = ()
        if options.format or model.is_quantized:
            formats = result_formats(model, options, target)
            require_backend_runs(model, options, backend)
            require_gpu_runs(model, formats, options, backend)
        if options.implicit:
            float_engine.check_implicit(model, options)
        has_fp16 = any(weight.dtype == np.float16 for weight in source.weights.values())
        precision = formats[0] if formats else "fp16" if options.fp16 or has_fp16 else "fp32"
        job = stack.enter_context(open_job(model, options, quantizes=bool(formats)))
        if options.ultralytics:
            profiles = profiles_for_ultralytics(model, job.request.profiles)
            job = replace(job, request=replace(job.request, profiles=profiles))

        stem = f"{source.stem}.{precision}"
        if formats:
            stem = default_stem(job, precision, output_given=bool(output or options.triton_repo))
        building = Building(
            job=job,
            backend=backend,
            target=target,
            precision=precision,
            engine=output or Path(f"{stem}.engine"),
            warnings=warnings,
        )
        if options.if_stale:
            return build_if_stale(building)
        building.check_outputs()
        return building.build(building.plan())


def _target(backend: Backend, options: BuildOptions) -> Target:
    target = options.chosen_target(default=backend.target)
    if target.by_table:
        (backend.target.for_dla() if target.on_dla else backend.target).for_table()  # or it raises
    if target.strongly_typed and not backend.strongly_typed:
        raise InputError(f"{backend} cannot build --target {target.name}. Drop the flag.")
    return target.on_card(cuda.ask_driver().capability)
