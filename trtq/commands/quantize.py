"""`trtq quantize`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from trtq.engine.tensorrt.table_version import table_version
from trtq.graph.save import save_graph
from trtq.options import QuantizeOptions
from trtq.pipeline.describe import describe
from trtq.pipeline.finish import fill_the_cache, finish
from trtq.pipeline.formats import (
    following_plan,
    model_as_asked,
    require_target_runs,
    result_formats,
)
from trtq.pipeline.importable import require_importable
from trtq.pipeline.job import open_job
from trtq.pipeline.planning import default_stem
from trtq.pipeline.prepare import prepare_quantized
from trtq.pipeline.request import check_outputs, check_space, open_source
from trtq.pipeline.tables import (
    require_float_model,
    table_beside,
    table_flag,
    with_its_table,
    write_table,
)
from trtq.pipeline.user_operators import working_on
from trtq.report.files import write_reports
from trtq.results import Report


def run_quantize(given: object, output: Path | None, options: QuantizeOptions) -> Report:
    source, target = open_source(given, options), options.chosen_target()
    check_outputs(source, options, [output])
    with working_on(source, options) as warnings:
        require_target_runs(options, target)
        model = model_as_asked(source, options, target)
        if target.by_table:
            require_float_model(model, table_flag(options))
        options = following_plan(model, options)
        precision = result_formats(model, options, target)[0]
        with open_job(model, options) as job:
            stem = default_stem(job, precision, output_given=output is not None)
            output = output or Path(f"{stem}.onnx")
            entry = job.request.cached.path if job.request.cached else None
            table = table_beside(output) if target.by_table else None
            check_outputs(source, options, [output, table], [entry])
            check_space(source, output, target, precision)
            require_importable(model, target, options)
            prepared = prepare_quantized(job, target)
            written = save_graph(prepared.written(), output, source.files)
            size = sum(file.stat().st_size for file in written)
            report = describe(job, prepared, fill_the_cache(job, prepared))
            report = replace(report, output=str(output), output_bytes=size)
            if table is not None:
                version = table_version(options.target, target)
                write_table(prepared, table, version)
                report = with_its_table(report, job, prepared, table, version)
            return write_reports(finish(job, prepared, report, warnings), options.report)
