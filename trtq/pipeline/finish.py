"""What a command leaves beside its main output: the cache entry, the plan file, the warnings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trtq.errors import TrtqError
from trtq.pipeline.class_names import namer_for
from trtq.pipeline.job import Job
from trtq.pipeline.prepare import Prepared
from trtq.pipeline.request import shape_options
from trtq.pipeline.result_warnings import warn_of_the_result
from trtq.results import Report
from trtq.samples.pixel_shapes import in_model_layout
from trtq.store.cache import Entry
from trtq.store.current_entry import keep_entry
from trtq.store.plan_file import write_plan
from trtq.store.report_file import is_a_page
from trtq.system.progress import warn


def fill_the_cache(job: Job, prepared: Prepared, *, required: bool = False) -> Path | None:
    """Keep what the samples showed, if there were any. Returns the entry's file."""
    request, source, planned = job.request, job.model.source, prepared.planned
    if request.samples is None or request.origin is None or not job.options.cache:
        return None
    entry = Entry(
        origin=request.origin,
        settings=request.settings,
        shape_options=shape_options(in_model_layout(job.options, source.inputs)),
        warnings=planned.warnings,
        plan=planned.plan,
        stats=planned.stats,
        figures=dict(job.evaluator.figures),
    )
    try:
        return keep_entry(source, job.options.cache_dir, entry)
    except TrtqError as error:
        if required:
            raise
        warn(f"the calibration was not cached: {error}")
        return None


def finish(job: Job, kept: Prepared, report: Report, warnings: Sequence[str]) -> Report:
    """Warn of the model that is `kept`, write its --save-plan, and return the final report.

    `warnings` is the list that collects them.
    """
    warn_of_the_result(job, kept.plan.choices, report.accuracy, kept.findings)
    if job.options.save_plan:
        write_plan(job.options.save_plan, kept.plan, job.model.source.content_digest)
    if any(is_a_page(path) for path in job.options.report):
        namer = namer_for(job.model.source, job.options)
        report = replace(report, examples=job.evaluator.examples(kept.variant, namer))
    return replace(report, warnings=tuple(warnings))
