"""`trtq build`."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtq.engine import engine_report, on_gpu, refresh, staleness
from trtq.engine.attempts import Attempts, Shipped
from trtq.engine.format_support import require_backend_runs, require_gpu_runs
from trtq.engine.serving import serve
from trtq.engine.serving.triton import check_triton_entry
from trtq.engine.tensorrt.build.builder import check_request
from trtq.engine.tensorrt.compat import Backend, find_backend
from trtq.engine.tensorrt.cuda import require_gpu, why_cannot_run
from trtq.engine.tuning.candidates import CandidatePlans
from trtq.engine.tuning.trials import withheld_warnings
from trtq.engine.tuning.tuner import Tuner, outdated_warnings, question_of, warn_of_the_choice
from trtq.errors import InputError
from trtq.graph.quantizers import formats_in
from trtq.graph.save import save_graph
from trtq.graph.signature import declared_shapes
from trtq.graph.source import metadata_of
from trtq.options import BuildOptions, given_flags
from trtq.passes.lower.interface import with_interface
from trtq.pipeline import describe, float_engine
from trtq.pipeline.formats import (
    following_plan,
    require_target_runs,
    result_formats,
)
from trtq.pipeline.fp16_interface import settle_interface
from trtq.pipeline.importable import require_importable
from trtq.pipeline.model import Model, load_model
from trtq.pipeline.planning import default_stem
from trtq.pipeline.prepare import Prepared, prepare_quantized
from trtq.pipeline.request import (
    Request,
    check_outputs,
    check_space,
    open_request,
    open_source,
)
from trtq.pipeline.sources.planned import Source
from trtq.pipeline.user_operators import working_on
from trtq.report.files import write_report, write_reports
from trtq.results import FLOAT_PRECISIONS, Report, Tuning
from trtq.store.current_entry import find_current
from trtq.store.report_file import report_beside
from trtq.system import files
from trtq.system.progress import log, warn
from trtq.targets.target import DEFAULT_TARGET, Target


def run_build(given: object, output: Path | None, options: BuildOptions) -> Report:
    source, backend = open_source(given, options), find_backend(options.backend, options)
    check_request(backend, options)
    for flag in given_flags(options, "tune", "baseline"):
        require_gpu(flag)
    target = _target(backend, options)
    with contextlib.ExitStack() as stack:
        warnings = stack.enter_context(working_on(source, options))
        if options.target is not None:
            require_target_runs(options, target)
        model = load_model(source)
        options = following_plan(model, options)
        formats: tuple[str, ...] = ()
        if options.format or model.is_quantized:
            formats = result_formats(model, options, target)
            require_backend_runs(model, options, backend)
            require_gpu_runs(model, formats, options, backend)
        if options.implicit:
            float_engine.check_implicit(model, options)
        request = stack.enter_context(open_request(model, options))
        build = _BuildCommand(model, request, options, backend, target, formats, output, warnings)
        return build.run_if_stale() if options.if_stale else build.run()


def _target(backend: Backend, options: BuildOptions) -> Target:
    target = options.chosen_target(default=backend.target)
    if target.strongly_typed and not backend.strongly_typed:
        raise InputError(f"{backend} cannot build --target {target.name}. Drop the flag.")
    return target


class _BuildCommand:
    def __init__(
        self,
        model: Model,
        request: Request,
        options: BuildOptions,
        backend: Backend,
        target: Target,
        formats: tuple[str, ...],
        output: Path | None,
        warnings: list[str],
    ) -> None:
        self._model, self._request, self._options = model, request, options
        self._backend, self._target, self._warnings = backend, target, warnings
        has_fp16 = any(weight.dtype == np.float16 for weight in model.source.weights.values())
        if formats:
            self._precision = formats[0]
        else:
            self._precision = "fp16" if options.fp16 or has_fp16 else "fp32"
        self._quantizes = bool(formats) and not options.implicit

        stem = f"{model.source.stem}.{self._precision}"
        if self._quantizes:
            is_named = bool(output or options.triton_repo)
            stem = default_stem(model, request, options, self._precision, output_given=is_named)
        elif options.implicit and request.source is Source.SYNTHETIC:
            stem += ".uncalibrated"
        self.engine = output or Path(f"{stem}.engine")
        self._fingerprint = staleness.fingerprint(
            model.source.content_digest, request, options, backend, self._precision, target
        )

    def run(self, stale: str | None = None) -> Report:
        self._check_outputs()
        return self._build(*self._plan(), stale)

    def run_if_stale(self) -> Report:
        """An engine that holds may lie in a folder that cannot be written."""
        source, options = self._model.source, self._options
        check_outputs(source, options, [options.save_onnx], [self.engine, self._entry])
        stored = staleness.stored_report(self.engine, self._fingerprint, source)
        if isinstance(stored, Report) and self._needs_no_plan(stored):
            return self._keep(stored)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(InputError):  # a build will say so
                files.check_outputs([self.engine], source.files)
                lock = self.engine.with_name(f".{self.engine.name}.lock")
                stack.enter_context(files.locked(lock))
            earlier, stored = (
                stored,
                staleness.stored_report(self.engine, self._fingerprint, source),
            )
            if isinstance(stored, str):
                log.info("Building %s: %s", self.engine, stored)
                return self.run(stale=stored)
            if stored != earlier and self._request.samples is not None:  # another replica built it
                cached = find_current(source, options.cache_dir, is_used=False)
                if cached:
                    entry = cached.entry.for_format(*self._request.settings.full_format)
                    cached = cached._replace(entry=entry)
                self._request = replace(self._request, cached=cached)
            return self._keep(stored) if self._needs_no_plan(stored) else self._compare(stored)

    @property
    def _entry(self) -> Path | None:
        return self._request.cached.path if self._request.cached else None

    def _needs_no_plan(self, stored: Report) -> bool:
        """Whether a plan could neither differ from the engine's, nor is wanted for itself."""
        request, options = self._request, self._options
        if options.save_onnx or options.save_plan or self._lacks_its_measurement(stored):
            return False
        if "build" in stored.fingerprint:
            now = self._fingerprint | self._request_keys(self._entry)
            return all(stored.fingerprint.get(key) == value for key, value in now.items())
        if request.samples is None or not self._quantizes:
            return True
        cached = request.cached.entry.origin.digest if request.cached else None
        return cached == request.samples.digest

    def _lacks_its_measurement(self, stored: Report) -> bool:
        can_measure = self._request.samples is not None and not self._options.fast
        return can_measure and stored.accuracy.sqnr_db is None

    def _request_keys(self, entry: Path | None) -> dict[str, str]:
        digest = staleness.request_digest(self._model.source, self._request, self._options)
        return {"request": digest, "cache": staleness.entry_digest(entry)}

    def _keep(self, stored: Report) -> Report:
        source = self._model.source
        report = replace(
            stored,
            output=str(self.engine),
            dimensions=declared_shapes(stored.interface.specs(source.inputs)),
            metadata=metadata_of(source),
            triton_plan=self._serve(stored, is_new=False),
            stale=None,
            up_to_date=True,
        )
        for path in self._options.report:
            write_report(report, path)
        return report

    def _compare(self, stored: Report) -> Report:
        """Plan, and then build, or else bring all that goes with the engine up to date."""
        prepared, report = self._plan()
        stale = None
        if not staleness.is_same_build(stored, report, report.fingerprint["build"]):
            stale = staleness.what_changed(stored, self._fingerprint)
        elif self._lacks_its_measurement(stored) and report.accuracy.sqnr_db is not None:
            stale = "it was not measured"
        shipped = None if stale else self._as_built(prepared, stored)
        if shipped is None:
            stale = stale or "the plan that --tune chose changed"
            log.info("Building %s: %s", self.engine, stale)
            self._check_outputs()
            return self._build(prepared, report, stale)

        self._save_onnx(shipped.prepared)
        report = self._describe(report, shipped, stored.tuning, self.engine)
        report = refresh.with_measurements(report, stored)
        self._warn_of_the_tuning(report, prepared)
        if self._can_run:
            report = self._with_the_engines_accuracy(report, self.engine)
        if "build" not in stored.fingerprint:  # its graph is not known to be this one
            report = replace(report, fingerprint=stored.fingerprint)
        report = self._conclude(replace(report, up_to_date=True), shipped, is_new=False)
        try:
            write_report(replace(report, up_to_date=False), report_beside(self.engine))
        except InputError as error:
            log.info("The report beside the engine stays as it was: %s", error)
        return report

    def _as_built(self, usual: Prepared, stored: Report) -> Shipped | None:
        with withheld_warnings() as warnings:  # they are of an engine that may not hold
            default = refresh.as_shipped(self._model, self._request, self._options, usual, stored)
            shipped = refresh.as_tuned(self._candidates(usual), default, stored)
        for warning in warnings if shipped else ():
            warn(warning)
        return shipped

    def _candidates(self, usual: Prepared) -> CandidatePlans:
        model, request, options = self._model, self._request, self._options
        return CandidatePlans(model, request, options, self._precision, self._by_types, usual, None)

    def _plan(self) -> tuple[Prepared, Report]:
        """The cache is filled first, so that a build that fails does not cost the calibration."""
        source, request, options = self._model.source, self._request, self._options
        require_importable(self._model, self._target, options)
        if options.calib is not None and self._precision in FLOAT_PRECISIONS and not options.fp16:
            warn(
                f"--calib is given with no precision, so this is an {self._precision.upper()} "
                "engine and nothing is quantized. Add --int8, --fp8, --int4 or --fp16."
            )
        if options.ultralytics:
            serve.warn_of_ultralytics(source, self.engine, request.profiles, self._backend)
        request, prepared = settle_interface(self._model, request, self._prepare(), options)
        self._request = request
        report, entry = describe.describe(self._model, request, prepared), self._entry
        if self._quantizes:
            report = describe.cache(report, source, request, prepared, options)
        if report.calibration is not None and report.calibration.cache_entry:
            entry = Path(report.calibration.cache_entry)
        if options.tune:
            digest = staleness.digest_of(
                [question_of(self._candidates(prepared)), options.baseline]
            )
        else:
            digest = staleness.build_digest(source, request, options, prepared, self._precision)
        keys = self._fingerprint | self._request_keys(entry) | {"build": digest}
        return prepared, replace(report, fingerprint=keys)

    def _build(self, prepared: Prepared, report: Report, stale: str | None) -> Report:
        self._save_onnx(prepared)
        held = formats_in(prepared.graph)  # --plan may bring others than were asked for
        require_gpu_runs(self._model, held, self._options, self._backend)
        with files.temporary_folder() as folder, files.staged(self.engine) as partial:
            attempts = Attempts(self._model, self._request, self._options, self._backend, folder)
            tuning = fp16_engine = None
            if self._options.tune:
                entry = report.calibration.cache_entry if report.calibration else None
                tuner = Tuner(attempts, self._candidates(prepared), Path(entry) if entry else None)
                shipped, tuning, fp16_engine = tuner.build(partial)
            elif self._quantizes:
                shipped = attempts.build_quantized(prepared, self._precision, partial)
            else:
                shipped = attempts.build_float(prepared, self._precision, partial)
            if shipped.prepared.graph is not prepared.graph:
                self._save_onnx(shipped.prepared)
            report = replace(self._describe(report, shipped, tuning, partial), stale=stale)
            self._warn_of_the_tuning(report, prepared)
            if self._can_run:
                if not self._options.tune:  # which has measured each engine
                    report = self._with_the_engines_accuracy(report, partial)
                report = self._with_timings(report, attempts, partial, fp16_engine)
        report = self._conclude(report, shipped, is_new=True)
        if not files.is_device(self.engine):
            write_report(report, report_beside(self.engine))
        return report

    def _conclude(self, report: Report, shipped: Shipped, *, is_new: bool) -> Report:
        report = replace(report, triton_plan=self._serve(report, is_new=is_new))
        plan = shipped.prepared.plan
        report = describe.write_side_files(
            report, self._model.source, plan, self._options, self._warnings
        )
        return write_reports(report, self._options.report)

    def _serve(self, report: Report, *, is_new: bool) -> str | None:
        source, profiles = self._model.source, self._request.profiles
        return serve.serve(
            source,
            self.engine,
            profiles,
            self._options,
            self._backend,
            report.interface,
            is_new=is_new,
        )

    @property
    def _can_run(self) -> bool:
        return not self._options.skip_inference and why_cannot_run() is None

    def _check_outputs(self) -> None:
        source, options = self._model.source, self._options
        outputs = [self.engine, options.save_onnx, options.timing_cache]
        if not files.is_device(self.engine) and report_beside(self.engine) not in options.report:
            outputs.append(report_beside(self.engine))
        if entry := serve.triton_entry(source, options):
            check_triton_entry(entry)
            is_its_plan = not options.ultralytics and entry.files()[1] == self.engine
            served = entry.files()[:1] if is_its_plan else entry.files()
            outputs += [path for path in served if path.parent.is_dir()]
        check_outputs(source, options, outputs, [self._entry])
        check_space(source, self.engine, DEFAULT_TARGET, self._precision)

    def _prepare(self) -> Prepared:
        model, request, options = self._model, self._request, self._options
        if self._quantizes:
            return prepare_quantized(model, request, options, self._target)
        if options.implicit:
            return float_engine.prepare_implicit(model, request, self._target, options.device)
        return float_engine.prepare_float(
            model, request, options, self._target, self._precision, by_types=self._by_types
        )

    @property
    def _by_types(self) -> bool:
        """Whether a float engine gets FP16 from its graph, and not from the builder's flags."""
        return self._backend.takes_types(on_dla=self._options.use_dla_core is not None)

    def _save_onnx(self, prepared: Prepared) -> None:
        if self._options.save_onnx:
            graph = with_interface(prepared.graph, self._request.interface)
            save_graph(graph, self._options.save_onnx, self._model.source.files)

    def _describe(
        self, report: Report, shipped: Shipped, tuning: Tuning | None, engine: Path
    ) -> Report:
        model, options = self._model, self._options
        if shipped.fallback or options.tune:
            report = engine_report.as_shipped(report, model, self._request, shipped, tuning)
        return engine_report.with_the_engine(
            replace(report, output=str(self.engine)),
            shipped,
            engine,
            self._backend,
            precision=self._precision,
            implicit=options.implicit,
        )

    def _warn_of_the_tuning(self, report: Report, usual: Prepared) -> None:
        if report.tuning is None:
            return
        outdated = outdated_warnings(report.tuning, usual)
        self._warnings[:] = [each for each in self._warnings if each not in outdated]
        warn_of_the_choice(report.tuning, report.accuracy, self.engine)

    def _with_the_engines_accuracy(self, report: Report, engine: Path) -> Report:
        request, options = self._request, self._options
        with on_gpu.warning_on_failure("the engine's accuracy was not measured"):
            accuracy = on_gpu.engine_accuracy(
                engine,
                self._model,
                request.samples,
                report.accuracy,
                request.settings.min_sqnr,
                options,
                request.interface,
            )
            report = replace(report, accuracy=accuracy)
        return report

    def _with_timings(
        self, report: Report, attempts: Attempts, engine: Path, fp16_engine: Path | None
    ) -> Report:
        options, ours = self._options, {engine: str(self.engine)}
        if options.baseline:
            with on_gpu.warning_on_failure("the engine was not compared with FP16"):
                fp16 = fp16_engine or self._build_baseline(attempts)
                timing, baseline = on_gpu.engine_timings(ours | {fp16: "FP16 baseline"}, options)
                size = fp16.stat().st_size
                return replace(report, timing=timing, baseline=baseline, baseline_bytes=size)
        with on_gpu.warning_on_failure("the engine was not timed"):
            report = replace(report, timing=on_gpu.engine_timings(ours, options)[0])
        return report

    def _build_baseline(self, attempts: Attempts) -> Path:
        log.info("Building the FP16 baseline")
        prepared = float_engine.prepare_baseline(
            self._model,
            self._request,
            replace(self._target, takes_fp16_scales=True),  # or all of it would stay FP32
            by_types=self._by_types,
            device=self._options.device,
        )
        baseline = attempts.scratch / "baseline.engine"
        attempts.build_float(prepared, "fp16", baseline)
        return baseline
