"""`build --if-stale`: keep an engine that still holds, and update all that goes with it."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

from trtq.engine import fallbacks, staleness
from trtq.engine.attempts import Built
from trtq.engine.building import Building, Usual
from trtq.engine.tensorrt.build.builder import Compiled
from trtq.engine.tuning.tuner import prepare_again
from trtq.errors import InputError
from trtq.pipeline.planning import PASS_DATA
from trtq.pipeline.request import check_outputs
from trtq.report.files import write_report
from trtq.results import Fallback, Report
from trtq.store.current_entry import find_current
from trtq.store.report_file import read_report, report_beside
from trtq.system import files
from trtq.system.progress import log, warn, withheld_warnings


def build_if_stale(building: Building) -> Report:
    """An engine that holds may lie in a folder that cannot be written."""
    engine, source, options = building.engine, building.job.model.source, building.job.options
    check_outputs(source, options, [options.save_onnx], [engine, building.entry])
    earlier = staleness.stored_report(engine, building.fingerprint)
    if isinstance(earlier, Report) and _needs_no_plan(building, earlier, building.entry):
        return _keep(building, earlier)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(InputError):  # a build will say so
            files.check_outputs([engine], source.files)
            stack.enter_context(files.locked(engine.with_name(f".{engine.name}.lock")))
        stored = staleness.stored_report(engine, building.fingerprint)
        if isinstance(stored, str):
            building.check_outputs()
            return _rebuild(building, building.plan(), stored)
        if stored != earlier:  # another replica built it, and may have filled the cache
            cached = find_current(source, options.cache_dir, is_used=False)
            if _needs_no_plan(building, stored, cached.path if cached else None):
                return _keep(building, stored)
        return _compare(building, stored)


def _needs_no_plan(building: Building, stored: Report, entry: Path | None) -> bool:
    """Whether a plan could neither differ from the engine's, nor is wanted for itself."""
    options = building.job.options
    if options.save_onnx or options.save_plan or _lacks_its_measurement(building, stored):
        return False
    if options.calib is not None and (
        options.custom_ops or callable(options.metric) or isinstance(options.metric, Path)
    ):
        return False  # the user's code may have changed in ways that no digest shows
    now = building.fingerprint | {"cache": staleness.entry_digest(entry)}
    return all(stored.fingerprint.get(key) == value for key, value in now.items())


def _lacks_its_measurement(building: Building, stored: Report) -> bool:
    can_measure = building.job.request.samples is not None and not building.job.options.fast
    return can_measure and stored.accuracy.sqnr_db is None


def _keep(building: Building, stored: Report) -> Report:
    report = replace(
        stored,
        output=str(building.engine),
        triton_plan=building.serve(stored, is_new=False),
        stale=None,
        up_to_date=True,
    )
    for path in building.job.options.report:
        write_report(report, path)
    return report


def _compare(building: Building, stored: Report) -> Report:
    """Plan, and then build, or else bring all that goes with the engine up to date."""
    usual, built = building.plan(), None
    if stored.fingerprint.get("build") != usual.digest:
        stale = staleness.what_changed(stored, building.fingerprint)
    elif _lacks_its_measurement(building, stored) and usual.prepared.accuracy.sqnr_db is not None:
        stale = "it was not measured"
    else:
        stale, built = "the plan that was kept changed", _as_built(building, usual, stored)
    if built is None:
        building.check_outputs()
        return _rebuild(building, usual, stale)

    building.save_onnx(built.prepared)
    built = building.measured_on_the_gpu(built, building.engine)
    report = replace(
        building.describe(usual, built, stored.tuning, building.engine),
        timing=stored.timing,
        baseline=stored.baseline,
        baseline_bytes=stored.baseline_bytes,
        up_to_date=True,
    )
    report = building.conclude(report, built, is_new=False)
    try:
        write_report(replace(report, up_to_date=False), report_beside(building.engine))
    except InputError as error:
        log.info("The report beside the engine stays as it was: %s", error)
    return report


def _rebuild(building: Building, usual: Usual, stale: str) -> Report:
    """Never with a guess in place of an FP16 engine that was guarded."""
    is_guess = usual.prepared.accuracy.sqnr_db is None and building.job.options.calib is None
    if is_guess and building.precision == "fp16" and building.engine.is_file():
        earlier = read_report(report_beside(building.engine))
        if earlier and earlier.calibration is None and earlier.accuracy.sqnr_db is not None:
            raise InputError(
                f"{building.engine} is stale, since {stale}. It was measured on samples, and the "
                "cache has no FP16 result to build it from again, so it was left as it is.",
                f"{PASS_DATA} To build it unmeasured, drop --if-stale.",
            )
    log.info("Building %s: %s", building.engine, stale)
    return building.build(usual, stale)


def _as_built(building: Building, usual: Usual, stored: Report) -> Built | None:
    """`usual`, with the fallback and the tuning of the `stored` engine, and the compiler's view of
    it. None if those no longer give the variant that was built."""
    job, engine, key = building.job, stored.engine, stored.fingerprint.get("variant")
    assert engine is not None
    with withheld_warnings() as warnings:  # they are of an engine that may not hold
        prepared = fallbacks.with_fallback(job, usual.prepared, stored.fallback or Fallback())
        if stored.tuning and stored.tuning.changes_the_plan:
            plans = replace(building.candidates(prepared), fallback=stored.fallback)
            tuned = prepare_again(plans, stored.tuning.winner)
            if tuned is None:
                return None
            prepared = tuned
    is_that_variant = prepared.variant.key == key
    if prepared is not usual.prepared and not is_that_variant:
        return None
    is_better_known = prepared.accuracy.sqnr_db is None or stored.accuracy.measured_with == "engine"
    if is_that_variant and is_better_known and not job.evaluator.can_measure:
        prepared = replace(prepared, accuracy=stored.accuracy)

    if stored.fallback is not None:
        warn(f"TensorRT refused the usual model, so the engine has {stored.fallback}.")
    for warning in (*warnings, *engine.warnings):
        warn(warning)
    compiled = Compiled(
        mac_share=engine.shares,
        precisions={each.name: each.compiled for each in stored.layers if each.compiled},
        macs={each.name: each.macs for each in stored.layers if each.macs is not None},
        reformatted=engine.reformatted,
        warnings=engine.warnings,
        capabilities=engine.compute_capabilities,
        tensors=engine.tensors,
    )
    return Built(prepared, compiled, stored.fallback)
