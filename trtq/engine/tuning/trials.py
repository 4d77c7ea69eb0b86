"""Taking one candidate of `--tune` from its plan to an engine that runs and meets the targets."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from trtq.engine import on_gpu
from trtq.engine.attempts import Attempts, Built
from trtq.engine.tuning.candidates import CandidatePlans, Objection, is_fp16
from trtq.engine.tuning.race import require_runs
from trtq.errors import BuildError, CheckError, InputError, TrtqError
from trtq.pipeline.prepare import Prepared
from trtq.results import Candidate, Outcome
from trtq.system.progress import log, withheld_warnings

_LONGEST_REASON = 300


@dataclass
class Trial:
    """`built` is set once `engine` is built. Only one with no `objection` may be kept."""

    candidate: Candidate
    engine: Path
    built: Built | None = None
    sqnr_db: float | None = None  # the engine's own, if that is measured
    objection: Objection | None = None
    warnings: list[str] = field(default_factory=list)  # to be given if it is kept


def try_default(attempts: Attempts, usual: Prepared, candidate: Candidate) -> Trial:
    """As without --tune: with the fallbacks, and an error if it fails or misses a goal."""
    trial = Trial(candidate, attempts.scratch / "default.engine")
    with withheld_warnings() as trial.warnings:
        built = attempts.build_quantized(usual, candidate.precision, trial.engine)
        _accept(trial, attempts, built)
    return trial


def try_candidate(
    attempts: Attempts,
    plans: CandidatePlans,
    candidate: Candidate,
    engine: Path,
    prepared: Prepared | None = None,
) -> Trial:
    """What goes wrong is the trial's objection. FP16 is built even if it may not be kept, since
    the user should know whether it is faster."""
    log.info("Tuning: %s", candidate.name)
    trial = Trial(candidate, engine)
    with withheld_warnings() as trial.warnings:
        try:
            prepared = prepared or plans.prepare(candidate)
            trial.sqnr_db = prepared.accuracy.sqnr_db
            trial.objection = plans.objection(candidate, prepared.accuracy)
            if trial.objection and not is_fp16(candidate):
                return trial
            compiled = attempts.compile(prepared, candidate.precision, engine)
            _require_runs(attempts, engine)
            fallback = None if is_fp16(candidate) else plans.fallback
            _accept(trial, attempts, Built(prepared, compiled, fallback))
        except CheckError as error:
            trial.sqnr_db = None
            trial.objection = Objection(Outcome.INACCURATE, _reason(error))
        except (BuildError, InputError) as error:
            trial.objection = Objection(Outcome.FAILED, _reason(error))
    return trial


def _accept(trial: Trial, attempts: Attempts, built: Built) -> None:
    """Raises CheckError if its engine misses a goal."""
    trial.built = built
    if trial.objection is None:
        prepared = on_gpu.with_the_engines_accuracy(attempts.job, built.prepared, trial.engine)
        trial.built, trial.sqnr_db = built._replace(prepared=prepared), prepared.accuracy.sqnr_db


def _require_runs(attempts: Attempts, engine: Path) -> None:
    try:
        require_runs(engine, attempts.job.options)
    except Exception as error:  # TensorRT's and CUDA's bindings raise types of their own
        raise BuildError(f"its engine does not run: {str(error) or type(error).__name__}") from None


def _reason(error: TrtqError) -> str:
    """On one line, without the advice for a run that ends there."""
    log.debug("%s", error)
    text = " ".join(error.problem.split())
    return text if len(text) <= _LONGEST_REASON else f"{text[:_LONGEST_REASON]}..."


def as_row(trial: Trial) -> Candidate:
    """With all that is known before it is timed."""
    row = replace(trial.candidate, sqnr_db=trial.sqnr_db)
    if trial.objection is None:
        return row
    return replace(row, outcome=trial.objection.outcome, reason=trial.objection.reason)
