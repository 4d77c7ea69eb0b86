"""`trtq calibrate`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from trtq.engine.tensorrt.compat import mainline_version
from trtq.errors import InputError
from trtq.options import QuantizeOptions
from trtq.pipeline.describe import describe
from trtq.pipeline.finish import fill_the_cache, finish
from trtq.pipeline.formats import (
    following_plan,
    model_as_asked,
    require_own_format,
    require_target_runs,
)
from trtq.pipeline.importable import warn_of_unimportable
from trtq.pipeline.job import Job, open_job
from trtq.pipeline.prepare import prepare_quantized
from trtq.pipeline.request import check_outputs, kind_of_calib, open_source
from trtq.pipeline.sources.planned import Source
from trtq.pipeline.sources.table import require_int8
from trtq.pipeline.tables import bare_table, require_float_model, table_flag, with_its_table
from trtq.pipeline.user_operators import working_on
from trtq.report.files import write_reports
from trtq.results import Report
from trtq.store.cache import cache_folders
from trtq.store.table import format_table, table_header
from trtq.system import files
from trtq.targets.target import DEFAULT_TARGET


def run_calibrate(
    given: object, options: QuantizeOptions, table: Path | None, version: str | None
) -> Report:
    if table is not None:
        require_int8("--export-table", options)
    version = _table_version(table, version)
    source = open_source(given, options)
    if kind_of_calib(options.calib) is not Source.DATA:
        raise InputError("calibrate needs real samples. Pass them with --calib DATA.")
    check_outputs(source, options, [table])
    if options.cache:
        folder = cache_folders(options.cache_dir, source.path)[0]
        files.check_outputs([files.first_missing(folder / "entry")])
    with working_on(source, options) as warnings:
        require_target_runs(options, options.chosen_target())
        model = model_as_asked(source, options, options.chosen_target())
        options = following_plan(model, options)
        require_own_format(model, options)
        if table is not None or options.wants_table:
            require_float_model(model, "--export-table" if table else table_flag(options))
        with open_job(model, options) as job:
            warn_of_unimportable(model, options.chosen_target())
            prepared = prepare_quantized(job, options.chosen_target())
            entry = fill_the_cache(job, prepared, required=True)
            report = replace(describe(job, prepared, entry), output=str(entry) if entry else None)
            report = with_its_table(report, job, prepared)
            if table is not None and version is not None:
                report = _export(job, report, table, version)
            return write_reports(finish(job, prepared, report, warnings), options.report)


def _export(job: Job, report: Report, table: Path, version: str) -> Report:
    """Write the table. It has no recovery, so it is guarded apart, and has a figure of its own."""
    target = DEFAULT_TARGET.for_dla() if job.options.on_dla else DEFAULT_TARGET
    scales, accuracy = bare_table(job, target.for_table())
    files.write_whole(table, format_table(scales, version))
    report = replace(report, output=str(table), output_bytes=table.stat().st_size)
    return replace(report, accuracy=replace(report.accuracy, table_sqnr_db=accuracy.sqnr_db))


def _table_version(table: Path | None, version: str | None) -> str | None:
    if table is None:
        if version is not None:
            raise InputError("--table-version is the version for --export-table FILE. Give both.")
        return None
    version = version or mainline_version()
    if version is None:
        raise InputError(
            "--export-table: TensorRT takes only a table of its own version, and none is "
            "installed to ask. Add --table-version, as in --table-version 10.3.0."
        )
    table_header(version)  # refuses a malformed one
    return version
