"""`build --tune`: build a few candidate plans, time them side by side, and keep the fastest."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from trtq.engine import fallbacks, on_gpu, staleness
from trtq.engine.attempts import Attempts, Shipped
from trtq.engine.tuning.candidates import CandidatePlans, Objection, is_fp16
from trtq.engine.tuning.race import lead_of, race
from trtq.engine.tuning.trials import Entrant, as_row, enter, enter_default, withheld_warnings
from trtq.errors import BuildError, CheckError, TrtqError
from trtq.pipeline import result_warnings
from trtq.pipeline.prepare import Prepared
from trtq.results import Accuracy, Candidate, Fallback, Move, Outcome, Timing, Tuning
from trtq.store.fallback_file import find_fallback
from trtq.store.tuning_file import StoredTuning, find_tuning, write_tuning
from trtq.system import files
from trtq.system.progress import log, warn

Timings = Mapping[Path, Sequence[Timing]]


class Tuned(NamedTuple):
    """The engine to keep. Both paths are in the scratch folder."""

    engine: Path
    shipped: Shipped  # with the engine's own accuracy, where that was measured
    tuning: Tuning | None  # None if the engines could not be timed
    fp16_engine: Path | None


def question_of(plans: CandidatePlans) -> str:
    """A digest of all that a choice depends on, but for the GPU and the TensorRT version."""
    request, options = plans.request, replace(plans.options, baseline=False)
    build = staleness.build_digest(
        plans.model.source, request, options, plans.default, plans.precision
    )
    candidates = [
        (each.precision, list(map(asdict, each.moves)), plans.is_possible(each))
        for each in plans.alternatives()
    ]
    data = request.origin.digest if request.origin else None
    targets = [request.settings.min_sqnr, request.settings.metric]
    timed = [options.use_profile, options.cuda_graph]
    return staleness.digest_of([build, candidates, data, targets, timed])


def outdated_warnings(tuning: Tuning, usual: Prepared) -> list[str]:
    """What was said of the default plan's accuracy, if another plan was kept."""
    with withheld_warnings() as warnings:
        if tuning.changes_the_plan:
            result_warnings.warn_of_the_worst_sample(usual.accuracy)
    return warnings


def warn_of_the_choice(tuning: Tuning, accuracy: Accuracy, engine: Path) -> None:
    """`accuracy` is that of the engine that was kept."""
    kept = tuning.winner
    if is_fp16(kept):
        warn(f"FP16 is the fastest on this GPU, so {engine} holds an FP16 engine.")
    elif tuning.fp16_is_faster:
        for row in filter(is_fp16, tuning.candidates):
            warn(f"FP16 is faster on this GPU than {engine}, and was not kept: {row.reason}")
    if tuning.changes_the_plan and accuracy.sqnr_db is None:
        warn(f"the accuracy of {kept.name} was not measured. That takes samples in --calib.")
    if tuning.changes_the_plan:
        result_warnings.warn_of_the_worst_sample(accuracy)


class Tuner:
    """`plans` has the usual model as its default, with no fallback yet. `entry` is the cache entry
    that the plan came from or went to."""

    def __init__(self, attempts: Attempts, plans: CandidatePlans, entry: Path | None) -> None:
        self._attempts, self._usual, self._entry = attempts, plans, entry
        self._question = question_of(plans)
        self._engines = (attempts.scratch / f"candidate-{n}.engine" for n in itertools.count())

    def build(self, engine: Path) -> tuple[Shipped, Tuning | None, Path | None]:
        """Write the fastest to `engine`. The path returned is the FP16 engine's, if it is built."""
        found = find_tuning(self._usual.request.cache_folders, self._attempts.key, self._question)
        reused = self._reuse(*found) if found else None
        tuned = reused or self._tune()
        try:
            with tuned.engine.open("rb") as source, engine.open("wb") as copy:
                shutil.copyfileobj(source, copy)
        except OSError as error:
            raise files.write_error(engine, error) from None
        return tuned.shipped, tuned.tuning, tuned.fp16_engine

    def _reuse(self, stored: StoredTuning, path: Path) -> Tuned | None:
        """Build only what was chosen. It is held to the targets again if there are samples."""
        if self._usual.can_measure and not stored.measured:
            log.info("Tuning again: the choice in %s was made without samples", path)
            return None
        fallback = find_fallback(self._usual.request.cache_folders, self._attempts.key)
        if (fallback[0] if fallback else Fallback()) != (stored.fallback or Fallback()):
            log.info("Tuning again: the choice in %s was made with another fallback", path)
            return None
        tuning = replace(stored.tuning, file=str(path), reused=True)
        log.info("Reusing the choice in %s: %s", path, tuning.winner.name)
        if not tuning.changes_the_plan:
            return _kept(self._enter_default(), tuning, None)

        plans = self._with_fallback(stored.fallback)
        prepared = self._prepare_stored(plans, stored)
        entrant = None
        if prepared is not None:
            entrant = enter(self._attempts, plans, tuning.winner, next(self._engines), prepared)
        if entrant is None or entrant.objection:
            log.info("Tuning again: the choice in %s no longer builds or meets the targets", path)
            return None
        return _kept(entrant, tuning, entrant.engine if is_fp16(tuning.winner) else None)

    def _prepare_stored(self, plans: CandidatePlans, stored: StoredTuning) -> Prepared | None:
        prepared = prepare_again(plans, stored.tuning.winner)
        if prepared is None or prepared.accuracy.sqnr_db is not None:
            return prepared
        is_same_model = staleness.graph_digest(prepared.graph) == stored.graph
        if is_same_model and stored.accuracy.sqnr_db is not None:
            return replace(prepared, accuracy=replace(stored.accuracy, measured_with="cache"))
        return prepared

    def _with_fallback(self, fallback: Fallback | None) -> CandidatePlans:
        default = fallbacks.with_fallback(self._usual.default, fallback or Fallback())
        return replace(self._usual, default=default, fallback=fallback)

    def _enter_default(self) -> Entrant:
        log.info("Tuning: the default plan")
        return enter_default(self._attempts, self._usual.default, self._usual.with_moves())

    def _tune(self) -> Tuned:
        default = self._enter_default()
        assert default.shipped is not None
        plans = replace(
            self._usual, default=default.shipped.prepared, fallback=default.shipped.fallback
        )
        entrants = [default]
        for candidate in plans.alternatives():
            entrants.append(enter(self._attempts, plans, candidate, next(self._engines)))
        fp16 = next((x.engine for x in entrants if is_fp16(x.candidate) and x.shipped), None)

        timings = self._race(entrants, "the candidates were not timed, so the default is kept")
        if timings is None:
            return _kept(default, None, fp16)
        if combination := _combination(plans, entrants, timings):
            combined = enter(self._attempts, plans, combination, next(self._engines))
            entrants.append(combined)
            if combined.objection is None:  # all again, so that the figures are of one race
                timings = self._race(entrants, f"{combination.name} was not timed") or timings
                if combined.engine not in timings:
                    combined.objection = Objection(Outcome.FAILED, "it could not be timed")
        kept = next(iter(_faster_than_default(entrants, timings)), default)
        tuning = _table(entrants, kept, timings)
        return _kept(kept, self._remember(tuning, kept, plans), fp16)

    def _race(self, entrants: Sequence[Entrant], on_failure: str) -> Timings | None:
        timings = None
        with on_gpu.warning_on_failure(on_failure):
            engines = [each.engine for each in entrants if each.shipped]
            timings = race(engines, self._attempts.options)
        return timings

    def _remember(self, tuning: Tuning, kept: Entrant, plans: CandidatePlans) -> Tuning:
        if not plans.options.cache:
            return tuning
        assert kept.shipped is not None
        stored = StoredTuning(
            key=self._attempts.key,
            question=self._question,
            entry=self._entry.name if self._entry else None,
            measured=plans.can_measure,
            fallback=plans.fallback,
            graph=staleness.graph_digest(kept.shipped.prepared.graph),
            accuracy=kept.shipped.prepared.accuracy,
            tuning=tuning,
        )
        try:
            return replace(tuning, file=str(write_tuning(plans.request.cache_folders[0], stored)))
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


def _kept(entrant: Entrant, tuning: Tuning | None, fp16_engine: Path | None) -> Tuned:
    shipped = entrant.shipped
    assert shipped is not None
    for warning in entrant.warnings:
        warn(warning)
    if shipped.fallback and entrant.candidate.moves:
        change = str(shipped.fallback)
        warn(f"TensorRT refused the usual model, so the engine has {change}.")
    prepared = replace(shipped.prepared, accuracy=entrant.accuracy)
    return Tuned(entrant.engine, shipped._replace(prepared=prepared), tuning, fp16_engine)


def _faster_than_default(entrants: Sequence[Entrant], timings: Timings) -> list[Entrant]:
    """Those that may be kept and win by more than the noise, the fastest first."""
    default, *others = entrants
    allowed = [each for each in others if each.objection is None]
    leads = {x.engine: lead_of(timings[x.engine], timings[default.engine]) for x in allowed}
    winners = [each for each in allowed if leads[each.engine].outcome is Outcome.FASTER]
    return sorted(winners, key=lambda each: -leads[each.engine].speedup)


def _combination(
    plans: CandidatePlans, entrants: Sequence[Entrant], timings: Timings
) -> Candidate | None:
    """Of the moves that each won alone, if that is a new plan."""
    won = [x.candidate.moves for x in _faster_than_default(entrants, timings)]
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


def _table(entrants: Sequence[Entrant], kept: Entrant, timings: Timings) -> Tuning:
    default, rows, fp16_is_faster = timings[entrants[0].engine], [], False
    for entrant in entrants:
        row = as_row(entrant)
        if own := timings.get(entrant.engine):
            lead = lead_of(own, default)
            outcome = Outcome.SLOWER if entrant is entrants[0] else row.outcome or lead.outcome
            row = replace(
                row,
                outcome=Outcome.KEPT if entrant is kept else outcome,
                median_ms=tuple(each.median_ms for each in own),
                speedup=lead.speedup,
                noise=lead.noise,
            )
            if is_fp16(row):
                is_faster = lead_of(own, timings[kept.engine]).outcome is Outcome.FASTER
                fp16_is_faster = entrant is kept or (is_faster and entrant.objection is not None)
        rows.append(row)
    return Tuning(
        kept=kept.candidate.name,
        candidates=tuple(rows),
        profiles=tuple(each.profile for each in default),
        fp16_is_faster=fp16_is_faster,
    )
