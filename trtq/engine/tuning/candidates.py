"""The models that `--tune` may build, each with its own accuracy or with none."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from trtq.errors import BuildError, CheckError
from trtq.options import DEFAULT_MIN_SQNR_DB, given_flags
from trtq.pipeline import float_engine
from trtq.pipeline.job import BuildJob
from trtq.pipeline.prepare import Prepared, checked, lowered, measured
from trtq.plan.candidates import FLOAT, Mover
from trtq.plan.unmixed import in_the_other_format
from trtq.results import Accuracy, Candidate, Fallback, Move, Outcome
from trtq.targets.target import Target

FP16 = Candidate(name="FP16", precision="fp16")
_SCALINGS = {"rotations": "no rotations", "scales": "static scales"}


class Objection(NamedTuple):
    """Why a candidate may not be kept, however fast it is."""

    outcome: Outcome
    reason: str


def is_fp16(candidate: Candidate) -> bool:
    return candidate.precision == FP16.precision


def _phrase(move: Move) -> str:
    form = FLOAT if move.precision == FLOAT else move.precision.upper()
    return _SCALINGS.get(move.kind, f"{move.kind} in {form}")


@dataclass(frozen=True)
class CandidatePlans:
    """`default` is what is built without --tune, in `precision` and with its `fallback`. Every
    quantized candidate has that fallback too."""

    job: BuildJob
    precision: str
    float_target: Target  # of an FP16 engine
    default: Prepared
    fallback: Fallback | None

    def alternatives(self) -> list[Candidate]:
        """Those that apply to the model, and differ from the default and from each other."""
        moves = [] if self.job.options.plan else self._mover.moves()
        moves = [move for move in moves if not self._mixes_formats(move)]
        found = list(filter(self.differs_from_fp16, map(self.with_moves, moves)))
        return [*found, FP16] if self.differs_from_fp16(self.with_moves()) else found

    def with_moves(self, *moves: Move) -> Candidate:
        """With none, the default."""
        name = ", ".join(map(_phrase, moves)) or "default"
        return Candidate(name=name, precision=self.precision, moves=moves)

    def is_possible(self, candidate: Candidate) -> bool:
        """Whether a candidate from a stored file is one of these, or a combination of them."""
        alternatives = self.alternatives()
        if is_fp16(candidate):
            return FP16 in alternatives and not self._pins()
        known = {move for each in alternatives for move in each.moves}
        return candidate.precision == self.precision and known.issuperset(candidate.moves)

    def differs_from_fp16(self, candidate: Candidate) -> bool:
        plan = self._mover.moved(candidate.moves)
        return (
            bool(plan.quantized_layers) or plan.remainder == "fp32" or self.job.model.is_quantized
        )

    def prepare(self, candidate: Candidate) -> Prepared:
        """Raises CheckError if it misses an accuracy target, and BuildError if TensorRT would
        mishandle it."""
        job, default = self.job, self.default
        if is_fp16(candidate):
            prepared = self._in_fp16()
        elif candidate.moves:
            variant = default.variant.with_plan(self._mover.moved(candidate.moves))
            try:
                prepared = checked(lowered(job, default.planned, variant))
            except CheckError as error:
                raise BuildError(error.problem) from None
        else:
            return default
        return self.with_its_figure(prepared, candidate)

    def with_its_figure(self, prepared: Prepared, candidate: Candidate) -> Prepared:
        evaluator = self.job.evaluator
        if is_fp16(candidate) and self._pins():  # it is only timed
            return prepared
        if evaluator.accuracy(prepared.variant, f"Measuring {candidate.name}").sqnr_db is None:
            return prepared
        return measured(self.job, prepared, f"the model with {candidate.name}")

    def objection(self, candidate: Candidate, accuracy: Accuracy) -> Objection | None:
        """With no figure, a candidate may only take quantization away, and only if the user set no
        target. Made-up scales have no accuracy to lose."""
        if is_fp16(candidate) and (pins := self._pins()):
            return Objection(Outcome.PINNED, pins)
        if accuracy.sqnr_db is not None or not (candidate.moves or is_fp16(candidate)):
            return None
        settings = self.job.request.settings
        has_target = settings.metric or settings.min_sqnr not in (None, DEFAULT_MIN_SQNR_DB)
        remedy = "That takes samples in --calib, and no --fast."
        if has_target or given_flags(self.job.options, "min_sqnr"):
            return Objection(Outcome.UNMEASURED, f"it cannot be held to the target. {remedy}")
        quantizes_more = any(move.precision != FLOAT for move in candidate.moves)
        if quantizes_more and not self.job.request.made_up:
            return Objection(Outcome.UNMEASURED, f"it quantizes more than the default. {remedy}")
        return None

    def _mixes_formats(self, move: Move) -> bool:
        variant = self.default.variant
        return bool(in_the_other_format(variant.source, self._mover.moved([move]), variant.target))

    @cached_property
    def _mover(self) -> Mover:
        default = self.default
        refused = self.fallback.float_nodes if self.fallback else ()
        return Mover(
            default.variant.source,
            default.variant.plan,
            default.planned.plan,
            self.job.request.settings,
            refused,
        )

    def _pins(self) -> str | None:
        """What the user chose that an FP16 engine would undo."""
        if self.job.model.is_quantized:
            return "the model's own Q/DQ decide"
        if self.job.options.plan is not None:
            return "--plan decides"
        if self.job.options.int4:
            return "--int4 is for size, which FP16 would give up"
        if self._mover.has_pinned_quantization:
            return "some layers are pinned, as by --include"
        if self.job.request.settings.remainder == "fp32":
            return "--remainder fp32 rules it out"
        return None

    def _in_fp16(self) -> Prepared:
        job = self.job
        if self._pins() or not job.evaluator.can_measure:
            planned = float_engine.unguarded(job, FP16.precision)
        else:
            planned = float_engine.guarded_fp16(job)
        interface = self.default.interface
        return float_engine.prepare_unmeasured(job, planned, self.float_target, interface)
