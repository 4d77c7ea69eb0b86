"""`build --tune`: build a few candidate plans, time them side by side, and keep the fastest."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from trtq.engine import fallbacks, on_gpu, staleness
from trtq.engine.attempts import Attempts, Built
from trtq.engine.tuning.candidates import CandidatePlans, Objection, is_fp16
from trtq.engine.tuning.race import lead_of, race
from trtq.engine.tuning.trials import Trial, as_row, try_candidate, try_default
from trtq.errors import BuildError, CheckError, TrtqError
from trtq.pipeline.prepare import Prepared
from trtq.results import Candidate, Fallback, Move, Outcome, Timing, Tuning
from trtq.store.remembered import StoredTuning, find_fallback, find_tuning, write_tuning
from trtq.system import files
from trtq.system.progress import log, warn

Timings = Mapping[Path, Sequence[Timing]]


class Tuned(NamedTuple):
    """The engine to keep. Both paths are in the scratch folder."""

    engine: Path
    built: Built  # with the engine's own accuracy, where that was measured
    tuning: Tuning | None  # None if the engines could not be timed
    fp16_engine: Path | None


def tuning_key(plans: CandidatePlans) -> str:
    """A digest of all that a choice depends on, but for the GPU and the TensorRT version."""
    request, options = plans.job.request, replace(plans.job.options, baseline=False)
    build = staleness.build_digest(
        replace(plans.job, options=options), plans.default, plans.precision
    )
    candidates = [
        (each.precision, list(map(asdict, each.moves)), plans.is_possible(each))
        for each in plans.alternatives()
    ]
    data = request.origin.digest if request.origin else None
    targets = [request.settings.min_sqnr, request.settings.metric]
    timed: list[object] = [options.use_profile, options.cuda_graph]
    if plans.default.variant.target.releases.rtx and request.profiles:
        timed.append("specialized kernels")  # a choice without this was timed on the fallback ones
    return staleness.digest_of([build, candidates, data, targets, timed])


def warn_of_the_choice(tuning: Tuning, engine: Path) -> None:
    if is_fp16(tuning.winner):
        warn(f"FP16 is the fastest on this GPU, so {engine} holds an FP16 engine.")
    elif tuning.fp16_is_faster:
        for row in filter(is_fp16, tuning.candidates):
            warn(f"FP16 is faster on this GPU than {engine}, and was not kept: {row.reason}")


class Tuner:
    """`plans` has the usual model as its default, with no fallback yet. `entry` is the cache entry
    that the plan came from or went to."""

    def __init__(self, attempts: Attempts, plans: CandidatePlans, entry: Path | None) -> None:
        self._attempts, self._usual, self._entry = attempts, plans, entry
        self._job, self._question = plans.job, tuning_key(plans)
        self._engines = (attempts.scratch / f"candidate-{n}.engine" for n in itertools.count())

    def build(self, engine: Path) -> tuple[Built, Tuning | None, Path | None]:
        """Write the fastest to `engine`. The path returned is the FP16 engine's, if it is built."""
        found = find_tuning(self._job.request.cache_folders, self._attempts.key, self._question)
        reused = self._reuse(*found) if found else None
        tuned = reused or self._tune()
        try:
            with tuned.engine.open("rb") as source, engine.open("wb") as copy:
                shutil.copyfileobj(source, copy)
        except OSError as error:
            raise files.write_error(engine, error) from None
        return tuned.built, tuned.tuning, tuned.fp16_engine

    def _reuse(self, stored: StoredTuning, path: Path) -> Tuned | None:
        """Build only what was chosen. It is held to the targets again if there are samples."""
        if self._job.evaluator.can_measure and not stored.measured:
            log.info("Tuning again: the choice in %s was made without samples", path)
            return None
        fallback = find_fallback(self._job.request.cache_folders, self._attempts.key)
        if (fallback[0] if fallback else Fallback()) != (stored.fallback or Fallback()):
            log.info("Tuning again: the choice in %s was made with another fallback", path)
            return None
        tuning = replace(stored.tuning, file=str(path), reused=True)
        log.info("Reusing the choice in %s: %s", path, tuning.winner.name)
        if not tuning.changes_the_plan:
            return _kept(self._try_default(), tuning, None)

        plans = self._with_fallback(stored.fallback)
        prepared = self._prepare_stored(plans, stored)
        trial = None
        if prepared is not None:
            trial = try_candidate(
                self._attempts, plans, tuning.winner, next(self._engines), prepared
            )
        if trial is None or trial.objection:
            log.info("Tuning again: the choice in %s no longer builds or meets the targets", path)
            return None
        return _kept(trial, tuning, trial.engine if is_fp16(tuning.winner) else None)

    def _prepare_stored(self, plans: CandidatePlans, stored: StoredTuning) -> Prepared | None:
        prepared = prepare_again(plans, stored.tuning.winner)
        if prepared is None or prepared.accuracy.sqnr_db is not None:
            return prepared
        if staleness.graph_digest(prepared.graph) == stored.graph:
            self._job.evaluator.know(prepared.variant.key, stored.accuracy)
        return plans.with_its_figure(prepared, stored.tuning.winner)

    def _with_fallback(self, fallback: Fallback | None) -> CandidatePlans:
        default = fallbacks.with_fallback(self._job, self._usual.default, fallback or Fallback())
        return replace(self._usual, default=default, fallback=fallback)

    def _try_default(self) -> Trial:
        log.info("Tuning: the default plan")
        return try_default(self._attempts, self._usual.default, self._usual.with_moves())

    def _tune(self) -> Tuned:
        default = self._try_default()
        assert default.built is not None
        plans = replace(
            self._usual, default=default.built.prepared, fallback=default.built.fallback
        )
        trials = [default]
        for candidate in plans.alternatives():
            trials.append(try_candidate(self._attempts, plans, candidate, next(self._engines)))
        fp16 = next((x.engine for x in trials if is_fp16(x.candidate) and x.built), None)

        timings = self._race(trials, "the candidates were not timed, so the default is kept")
        if timings is None:
            return _kept(default, None, fp16)
        if combination := _combination(plans, trials, timings):
            combined = try_candidate(self._attempts, plans, combination, next(self._engines))
            trials.append(combined)
            if combined.objection is None:  # all again, so that the figures are of one race
                timings = self._race(trials, f"{combination.name} was not timed") or timings
                if combined.engine not in timings:
                    combined.objection = Objection(Outcome.FAILED, "it could not be timed")
        kept = next(iter(_faster_than_default(trials, timings)), default)
        tuning = _table(trials, kept, timings)
        return _kept(kept, self._remember(tuning, kept, plans), fp16)

    def _race(self, trials: Sequence[Trial], on_failure: str) -> Timings | None:
        timings = None
        with on_gpu.warning_on_failure(on_failure):
            engines = [each.engine for each in trials if each.built]
            timings = race(engines, self._job.options)
        return timings

    def _remember(self, tuning: Tuning, kept: Trial, plans: CandidatePlans) -> Tuning:
        if not self._job.options.cache:
            return tuning
        assert kept.built is not None
        stored = StoredTuning(
            key=self._attempts.key,
            question=self._question,
            entry=self._entry.name if self._entry else None,
            measured=self._job.evaluator.can_measure,
            fallback=plans.fallback,
            graph=staleness.graph_digest(kept.built.prepared.graph),
            accuracy=self._job.evaluator.scored(kept.built.prepared.variant),
            tuning=tuning,
        )
        try:
            return replace(
                tuning, file=str(write_tuning(self._job.request.cache_folders[0], stored))
            )
        except TrtqError as error:
            warn(f"the next build will have to tune again: {error}")
            return tuning


def prepare_again(plans: CandidatePlans, chosen: Candidate) -> Prepared | None:
    """The model of an earlier choice, unless that no longer applies or meets the targets."""
    if not plans.is_possible(chosen):
        return None
    try:
        return plans.prepare(chosen)
    except (BuildError, CheckError) as error:
        log.info("%s: %s", chosen.name, error)
        return None


def _kept(trial: Trial, tuning: Tuning | None, fp16_engine: Path | None) -> Tuned:
    built = trial.built
    assert built is not None
    for warning in trial.warnings:
        warn(warning)
    if built.fallback and trial.candidate.moves:
        warn(f"TensorRT {built.fallback.cause}, so the engine has {built.fallback}.")
    return Tuned(trial.engine, built, tuning, fp16_engine)


def _faster_than_default(trials: Sequence[Trial], timings: Timings) -> list[Trial]:
    """Those that may be kept and win by more than the noise, the fastest first."""
    default, *others = trials
    allowed = [each for each in others if each.objection is None]
    leads = {x.engine: lead_of(timings[x.engine], timings[default.engine]) for x in allowed}
    winners = [each for each in allowed if leads[each.engine].outcome is Outcome.FASTER]
    return sorted(winners, key=lambda each: -leads[each.engine].speedup)


def _combination(
    plans: CandidatePlans, trials: Sequence[Trial], timings: Timings
) -> Candidate | None:
    """Of the moves that each won alone, if that is a new plan."""
    won = [x.candidate.moves for x in _faster_than_default(trials, timings)]
    moves: list[Move] = []
    moved: set[str] = set()
    for move in itertools.chain.from_iterable(won):
        if not moved.issuperset(move.layers):
            moves.append(move)
            moved.update(move.layers)
    if len(moves) < 2:
        return None
    combination = plans.with_moves(*moves)
    return combination if plans.differs_from_fp16(combination) else None


def _table(trials: Sequence[Trial], kept: Trial, timings: Timings) -> Tuning:
    default, rows, fp16_is_faster = timings[trials[0].engine], [], False
    for trial in trials:
        row = as_row(trial)
        if own := timings.get(trial.engine):
            lead = lead_of(own, default)
            outcome = Outcome.SLOWER if trial is trials[0] else row.outcome or lead.outcome
            row = replace(
                row,
                outcome=Outcome.KEPT if trial is kept else outcome,
                median_ms=tuple(each.median_ms for each in own),
                speedup=lead.speedup,
                noise=lead.noise,
            )
            if is_fp16(row):
                is_faster = lead_of(own, timings[kept.engine]).outcome is Outcome.FASTER
                fp16_is_faster = trial is kept or (is_faster and trial.objection is not None)
        rows.append(row)
    return Tuning(
        kept=kept.candidate.name,
        candidates=tuple(rows),
        profiles=tuple(each.profile for each in default),
        fp16_is_faster=fp16_is_faster,
    )
