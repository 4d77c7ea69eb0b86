"""`trtq quantize`."""

from __future__ import annotations

from pathlib import Path

from trtq.graph.save import save_graph
from trtq.options import QuantizeOptions
from trtq.pipeline.job import Job
from trtq.pipeline.outcome import conclude
from trtq.pipeline.prepare import default_stem, prepare_int8
from trtq.results import Report


def run_quantize(model: Path, output: Path | None, options: QuantizeOptions) -> Report:
    with Job(model, options) as job:
        job.check_outputs([output])
        stem = default_stem(job, output_given=output is not None)
        output = output or Path(f"{stem}.onnx")
        job.check_outputs([output])
        job.check_space(output, options.target or "trt10")
        outcome = prepare_int8(job, options.target or "trt10")
        written = save_graph(outcome.graph, output, job.source.files)
        size = sum(file.stat().st_size for file in written)
        return conclude(job, outcome, output=str(output), output_bytes=size)
