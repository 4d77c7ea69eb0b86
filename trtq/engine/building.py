"""From a job to an engine and its report."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from trtq.engine import on_gpu, staleness
from trtq.engine.attempts import Attempts, Built
from trtq.engine.compiling import shape_values
from trtq.engine.early_parse import require_parsed
from trtq.engine.engine_report import with_the_engine
from trtq.engine.format_support import require_gpu_runs
from trtq.engine.serving import serve
from trtq.engine.serving.triton import check_triton_entry
from trtq.engine.serving.ultralytics import warn_of_ultralytics
from trtq.engine.tensorrt.compat import Backend
from trtq.engine.tensorrt.cuda import why_cannot_run
from trtq.engine.tuning.candidates import CandidatePlans
from trtq.engine.tuning.tuner import Tuner, tuning_key, warn_of_the_choice
from trtq.graph.quantizers import formats_in
from trtq.graph.save import save_graph
from trtq.pipeline import float_engine
from trtq.pipeline.describe import describe
from trtq.pipeline.finish import fill_the_cache, finish
from trtq.pipeline.importable import require_importable
from trtq.pipeline.job import BuildJob
from trtq.pipeline.prepare import Prepared, prepare_quantized
from trtq.pipeline.request import check_outputs, check_space
from trtq.pipeline.tables import table_beside, with_its_table, write_table
from trtq.report.files import write_report, write_reports
from trtq.results import FLOAT_PRECISIONS, Report, Tuning
from trtq.store.report_file import report_beside
from trtq.system import files
from trtq.system.progress import log, warn
from trtq.targets.target import DEFAULT_TARGET, Target


class Usual(NamedTuple):
    """The model before any fallback or tuning."""

    prepared: Prepared
    kept: Path | None  # the cache entry that this run wrote
    digest: str  # of all that TensorRT is given, or that --tune chooses by


@dataclass(frozen=True, kw_only=True)
class Building:
    """`warnings` is the list that collects them."""

    job: BuildJob
    backend: Backend
    target: Target
    precision: str
    engine: Path
    warnings: list[str]

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        return staleness.fingerprint(self.job, self.backend, self.precision, self.target)

    @property
    def entry(self) -> Path | None:
        """The cache entry that was current at the start."""
        return self.job.request.cached.path if self.job.request.cached else None

    @property
    def can_run(self) -> bool:
        return not self.job.options.skip_inference and why_cannot_run() is None

    def check_outputs(self) -> None:
        source, options = self.job.model.source, self.job.options
        outputs = [self.engine, options.save_onnx, options.timing_cache]
        if options.save_onnx and self.target.by_table:
            outputs.append(table_beside(options.save_onnx))
        if not files.is_device(self.engine) and report_beside(self.engine) not in options.report:
            outputs.append(report_beside(self.engine))
        if entry := serve.triton_entry(source, options):
            check_triton_entry(entry)
            is_its_plan = not options.ultralytics and entry.files()[1] == self.engine
            served = entry.files()[:1] if is_its_plan else entry.files()
            outputs += [path for path in served if path.parent.is_dir()]
        check_outputs(source, options, outputs, [self.entry])
        check_space(source, self.engine, DEFAULT_TARGET, self.precision)

    def plan(self) -> Usual:
        """The cache is filled first, so that a build that fails does not cost the calibration."""
        job, options = self.job, self.job.options
        require_importable(job.model, self.target, options)
        if self._quantizes and job.request.samples is not None:
            profiles, values = job.request.profiles, shape_values(job)
            require_parsed(job.model, self.target, self.backend, options, profiles, values)
        if options.calib is not None and self.precision in FLOAT_PRECISIONS and not options.fp16:
            warn(
                f"--calib is given with no precision, so this is an {self.precision.upper()} "
                "engine and nothing is quantized. Add --int8, --fp8, --int4 or --fp16."
            )
        if options.ultralytics:
            profiles = job.request.profiles
            warn_of_ultralytics(job.model.source, self.engine, profiles, self.backend)
        if options.implicit:
            prepared = float_engine.prepare_implicit(job, replace(self.target, fp16_by_types=False))
        elif self._quantizes:
            prepared = prepare_quantized(job, self.target)
        else:
            prepared = float_engine.prepare_float(job, self._float_target, self.precision)

        is_cached = self._quantizes or self.precision == "fp16"
        kept = fill_the_cache(job, prepared) if is_cached else None
        if options.tune:
            digest = staleness.digest_of([tuning_key(self.candidates(prepared)), options.baseline])
        else:
            digest = staleness.build_digest(job, prepared, self.precision)
        return Usual(prepared, kept, digest)

    def candidates(self, default: Prepared) -> CandidatePlans:
        return CandidatePlans(self.job, self.precision, self._fp16_target, default, None)

    def build(self, usual: Usual, stale: str | None = None) -> Report:
        """`stale` says why --if-stale has to."""
        job, options = self.job, self.job.options
        self.save_onnx(usual.prepared)
        held = formats_in(usual.prepared.graph)  # --plan may bring others than were asked for
        require_gpu_runs(job.model, held, options, self.backend)
        with files.temporary_folder() as folder, files.staged(self.engine) as partial:
            attempts, tuning, fp16_engine = Attempts(job, self.backend, folder), None, None
            if options.tune:
                tuner = Tuner(attempts, self.candidates(usual.prepared), usual.kept or self.entry)
                built, tuning, fp16_engine = tuner.build(partial)
            elif self._quantizes:
                built = attempts.build_quantized(usual.prepared, self.precision, partial)
            else:
                built = attempts.build_float(usual.prepared, self.precision, partial)
            if built.prepared.graph is not usual.prepared.graph:
                self.save_onnx(built.prepared)
            if built.fallback and usual.kept:  # the entry learns its figure
                usual = usual._replace(kept=fill_the_cache(job, usual.prepared))
            if not options.tune:  # which has measured each engine
                built = self.measured_on_the_gpu(built, partial)
            report = replace(self.describe(usual, built, tuning, partial), stale=stale)
            if self.can_run:
                report = self._with_timings(report, attempts, built, partial, fp16_engine)
        report = self.conclude(report, built, is_new=True)
        if not files.is_device(self.engine):
            write_report(report, report_beside(self.engine))
        return report

    def measured_on_the_gpu(self, built: Built, engine: Path) -> Built:
        if not self.can_run:
            return built
        prepared = on_gpu.with_the_engines_accuracy(self.job, built.prepared, engine)
        return built._replace(prepared=prepared)

    def describe(self, usual: Usual, built: Built, tuning: Tuning | None, engine: Path) -> Report:
        """`engine` is the file as it is called for now."""
        fingerprint = self.fingerprint | {
            "cache": staleness.entry_digest(usual.kept or self.entry),
            "build": usual.digest,
            "variant": built.prepared.variant.key,
        }
        report = describe(self.job, built.prepared, usual.kept)
        report = with_its_table(report, self.job, built.prepared)
        report = replace(report, output=str(self.engine), tuning=tuning, fingerprint=fingerprint)
        if tuning is not None:
            warn_of_the_choice(tuning, self.engine)
        implicit = self.job.options.implicit
        return with_the_engine(
            report, built, engine, self.backend, precision=self.precision, implicit=implicit
        )

    def conclude(self, report: Report, built: Built, *, is_new: bool) -> Report:
        report = replace(report, triton_plan=self.serve(report, is_new=is_new))
        report = finish(self.job, built.prepared, report, self.warnings)
        return write_reports(report, self.job.options.report)

    def serve(self, report: Report, *, is_new: bool) -> str | None:
        job = self.job
        return serve.serve(
            job.model.source,
            self.engine,
            job.request.profiles,
            job.options,
            self.backend,
            report.interface,
            tensors=report.engine.tensors if report.engine else (),
            is_new=is_new,
        )

    def save_onnx(self, prepared: Prepared) -> None:
        if path := self.job.options.save_onnx:
            save_graph(prepared.written(), path, self.job.model.source.files)
            if prepared.table is not None:
                write_table(prepared, table_beside(path), self.backend.version)

    @property
    def _quantizes(self) -> bool:
        return self.precision not in FLOAT_PRECISIONS and not self.job.options.implicit

    @property
    def _float_target(self) -> Target:
        if not self.target.by_table:
            return self.target
        return replace(
            self.target,
            by_table=False,
            fp16_by_types=not self.target.on_dla and self.target.strongly_typed,
        )

    @property
    def _fp16_target(self) -> Target:
        """Beside a quantized engine, whose FP32 scales would keep all of it in FP32."""
        return replace(self._float_target, takes_fp16_scales=True)

    def _with_timings(
        self, report: Report, attempts: Attempts, built: Built, engine: Path, fp16: Path | None
    ) -> Report:
        options, ours = self.job.options, {engine: str(self.engine)}
        if options.baseline:
            with on_gpu.warning_on_failure("the engine was not compared with FP16"):
                fp16 = fp16 or self._build_baseline(attempts, built.prepared)
                timing, baseline = on_gpu.engine_timings(ours | {fp16: "FP16 baseline"}, options)
                size = fp16.stat().st_size
                return replace(report, timing=timing, baseline=baseline, baseline_bytes=size)
        with on_gpu.warning_on_failure("the engine was not timed"):
            report = replace(report, timing=on_gpu.engine_timings(ours, options)[0])
        return report

    def _build_baseline(self, attempts: Attempts, ours: Prepared) -> Path:
        log.info("Building the FP16 baseline")
        job, baseline = self.job, attempts.scratch / "baseline.engine"
        planned = float_engine.unguarded(job, "fp16")
        prepared = float_engine.prepare_unmeasured(job, planned, self._fp16_target, ours.interface)
        attempts.build_float(prepared, "fp16", baseline)
        return baseline
