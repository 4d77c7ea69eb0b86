"""Taking one candidate of `--tune` from its plan to an engine that runs and meets the targets."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from trtq.engine import on_gpu
from trtq.engine.attempts import Attempts, Shipped
from trtq.engine.tuning.candidates import CandidatePlans, Objection, is_fp16
from trtq.engine.tuning.race import require_runs
from trtq.errors import BuildError, CheckError, InputError, TrtqError
from trtq.pipeline.prepare import Prepared
from trtq.results import Accuracy, Candidate, Outcome
from trtq.system.progress import collected_warnings, log

_LONGEST_REASON = 300


@dataclass
class Entrant:
    """`shipped` is set once `engine` is built. Only one with no `objection` may be kept."""

    candidate: Candidate
    engine: Path
    shipped: Shipped | None = None
    accuracy: Accuracy = field(default_factory=Accuracy)  # the engine's own, if that is measured
    objection: Objection | None = None
    warnings: list[str] = field(default_factory=list)  # to be given if it is kept


@contextlib.contextmanager
def withheld_warnings() -> Iterator[list[str]]:
    """Yield the warnings of this thread, which reach neither the log nor the report."""
    thread = threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno != logging.WARNING or record.thread != thread

    log.addFilter(is_shown)
    try:
        with collected_warnings() as warnings:
            yield warnings
    finally:
        log.removeFilter(is_shown)


def enter_default(attempts: Attempts, usual: Prepared, candidate: Candidate) -> Entrant:
    """As without --tune: with the ladder, and an error if it cannot be built or misses a target."""
    entrant = Entrant(candidate, attempts.scratch / "default.engine")
    with withheld_warnings() as entrant.warnings:
        entrant.shipped = attempts.build_quantized(usual, candidate.precision, entrant.engine)
        entrant.accuracy = _engines_accuracy(attempts, entrant.engine, entrant.shipped.prepared)
    return entrant


def enter(
    attempts: Attempts,
    plans: CandidatePlans,
    candidate: Candidate,
    engine: Path,
    prepared: Prepared | None = None,
) -> Entrant:
    """What goes wrong is the entrant's objection. FP16 is built even if it may not be kept, since
    the user should know whether it is faster."""
    log.info("Tuning: %s", candidate.name)
    entrant = Entrant(candidate, engine)
    with withheld_warnings() as entrant.warnings:
        try:
            prepared = prepared or plans.prepare(candidate)
            entrant.accuracy = prepared.accuracy
            entrant.objection = plans.objection(candidate, prepared.accuracy)
            if entrant.objection and not is_fp16(candidate):
                return entrant
            compiled = attempts.compile(prepared, candidate.precision, engine)
            _require_runs(attempts, engine)
            fallback = None if is_fp16(candidate) else plans.fallback
            entrant.shipped = Shipped(prepared, compiled, fallback)
            if entrant.objection is None:
                entrant.accuracy = _engines_accuracy(attempts, engine, prepared)
        except CheckError as error:
            entrant.accuracy = Accuracy()
            entrant.objection = Objection(Outcome.INACCURATE, _reason(error))
        except (BuildError, InputError) as error:
            entrant.objection = Objection(Outcome.FAILED, _reason(error))
    return entrant


def _require_runs(attempts: Attempts, engine: Path) -> None:
    try:
        require_runs(engine, attempts.options)
    except Exception as error:  # TensorRT's and CUDA's bindings raise types of their own
        raise BuildError(f"its engine does not run: {str(error) or type(error).__name__}") from None


def _engines_accuracy(attempts: Attempts, engine: Path, prepared: Prepared) -> Accuracy:
    request, accuracy = attempts.request, prepared.accuracy
    with on_gpu.warning_on_failure("the engine's accuracy was not measured"):
        accuracy = on_gpu.engine_accuracy(
            engine,
            attempts.model,
            request.samples,
            accuracy,
            request.settings.min_sqnr,
            attempts.options,
            request.interface,
        )
    return accuracy


def _reason(error: TrtqError) -> str:
    """On one line, without the advice for a run that ends there."""
    log.debug("%s", error)
    text = " ".join(error.problem.split())
    return text if len(text) <= _LONGEST_REASON else f"{text[:_LONGEST_REASON]}..."


def as_row(entrant: Entrant) -> Candidate:
    """With all that is known before it is timed."""
    row = replace(entrant.candidate, sqnr_db=entrant.accuracy.sqnr_db)
    if entrant.objection is None:
        return row
    return replace(row, outcome=entrant.objection.outcome, reason=entrant.objection.reason)
