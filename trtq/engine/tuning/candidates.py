"""The models that `--tune` may build, each with its own accuracy or with none."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from trtq.errors import BuildError
from trtq.options import DEFAULT_MIN_SQNR_DB, BuildOptions, given_flags
from trtq.passes.checks.rules import check_quantization
from trtq.pipeline import float_engine
from trtq.pipeline.fp16_interface import measured_with_interface
from trtq.pipeline.model import Model
from trtq.pipeline.prepare import Prepared, lowered, measured_anew
from trtq.pipeline.request import Request
from trtq.pipeline.sources.cache import cached_accuracy
from trtq.pipeline.sources.planned import Source
from trtq.pipeline.sources.variants import as_placed
from trtq.plan.candidates import FLOAT, Mover
from trtq.plan.complete import has_one_scale
from trtq.plan.plan import Plan
from trtq.results import Accuracy, Candidate, Fallback, Move, Outcome

FP16 = Candidate(name="FP16", precision="fp16")


class Objection(NamedTuple):
    """Why a candidate may not be kept, however fast it is."""

    outcome: Outcome
    reason: str


def is_fp16(candidate: Candidate) -> bool:
    return candidate.precision == FP16.precision


@dataclass(frozen=True)
class CandidatePlans:
    """`default` is what is built without --tune, in `precision` and with its `fallback`. Every
    quantized candidate has that fallback too."""

    model: Model
    request: Request
    options: BuildOptions
    precision: str
    by_types: bool
    default: Prepared
    fallback: Fallback | None

    def alternatives(self) -> list[Candidate]:
        """Those that apply to the model, and differ from the default and from each other."""
        moves = [] if self.options.plan else self._mover.moves()
        found = list(filter(self.differs_from_fp16, map(self.with_moves, moves)))
        return [*found, FP16] if self.differs_from_fp16(self.with_moves()) else found

    def with_moves(self, *moves: Move) -> Candidate:
        """With none, the default."""
        phrases = [
            f"{move.kind} in {FLOAT if move.precision == FLOAT else move.precision.upper()}"
            for move in moves
        ]
        name = ", ".join(phrases) or "default"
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
        return bool(plan.quantized_layers) or plan.remainder == "fp32" or self.model.is_quantized

    @property
    def can_measure(self) -> bool:
        return self.request.samples is not None and not self.options.fast

    def prepare(self, candidate: Candidate) -> Prepared:
        """Raises CheckError if it misses an accuracy target, and BuildError if TensorRT would
        mishandle it."""
        if is_fp16(candidate):
            return self._with_the_interface(self._in_fp16())
        default = self.default
        if not candidate.moves:
            return default
        plan, target = self._mover.moved(candidate.moves), default.plan.target
        prepared = lowered(
            default.source, replace(default.planned, plan=plan), default.profiles, target
        )
        for finding in check_quantization(prepared.graph, target):
            if finding.severity == "error":
                raise BuildError(f"node {finding.node!r}: {finding.problem}")
        if self.request.samples is None:
            cached = replace(prepared, accuracy=self._from_calibration(plan))
            return self._with_the_interface(cached)
        # Only the targets carry over. The default's worst sample is not this model's.
        targets = replace(default.accuracy, worst_sample_db=None, worst_sample=None)
        prepared = replace(prepared, accuracy=targets)
        return measured_anew(self.model, self.request, prepared, self.options, candidate.name)

    def objection(self, candidate: Candidate, accuracy: Accuracy) -> Objection | None:
        """With no figure, a candidate may only take quantization away, and only if the user set no
        target. Made-up scales have no accuracy to lose."""
        if is_fp16(candidate) and (pins := self._pins()):
            return Objection(Outcome.PINNED, pins)
        if accuracy.sqnr_db is not None or not (candidate.moves or is_fp16(candidate)):
            return None
        settings = self.request.settings
        has_target = settings.metric or settings.min_sqnr != DEFAULT_MIN_SQNR_DB
        remedy = "That takes samples in --calib, and no --fast."
        if has_target or given_flags(self.options, "min_sqnr"):
            return Objection(Outcome.UNMEASURED, f"it cannot be held to the target. {remedy}")
        quantizes_more = any(move.precision != FLOAT for move in candidate.moves)
        if quantizes_more and self.request.source is not Source.SYNTHETIC:
            return Objection(Outcome.UNMEASURED, f"it quantizes more than the default. {remedy}")
        return None

    @cached_property
    def _mover(self) -> Mover:
        default = self.default
        refused = self.fallback.float_nodes if self.fallback else ()
        return Mover(
            default.source,
            default.plan.choices,
            default.planned.plan,
            self.request.settings,
            refused,
        )

    def _pins(self) -> str | None:
        """What the user chose that an FP16 engine would undo."""
        if self.model.is_quantized:
            return "the model's own Q/DQ decide"
        if self.options.plan is not None:
            return "--plan decides"
        if self.options.int4:
            return "--int4 is for size, which FP16 would give up"
        if self._mover.has_pinned_quantization:
            return "some layers are pinned, as by --include"
        if self.request.settings.remainder == "fp32":
            return "--remainder fp32 rules it out"
        return None

    def _with_the_interface(self, prepared: Prepared) -> Prepared:
        return measured_with_interface(self.model, self.request, prepared, self.options)

    def _in_fp16(self) -> Prepared:
        model, request, options = self.model, self.request, self.options
        # With FP32 scales, all of it would stay FP32.
        target = replace(self.default.plan.target, takes_fp16_scales=True)
        if self._pins() or not self.can_measure:
            return float_engine.prepare_baseline(
                model, request, target, by_types=self.by_types, device=options.device
            )
        return float_engine.prepare_float(
            model, request, options, target, FP16.precision, by_types=self.by_types
        )

    def _from_calibration(self, plan: Plan) -> Accuracy:
        """The figure of a placement that calibration measured, if `plan` is one in that form."""
        cached, target = self.request.cached, self.default.plan.target
        if cached is None or self.request.source is not Source.CACHE:
            return Accuracy()
        has_fp32_scales = target.strongly_typed and not target.takes_fp16_scales
        ops = [plan.layers[name].op for name in plan.quantized_layers]
        if has_fp32_scales or any(has_one_scale(op, target) for op in ops):
            return Accuracy()
        plan = replace(plan, fp32=self.default.planned.plan.fp32)  # at the samples' shapes
        return cached_accuracy(as_placed(self.default.source, cached, plan), plan)
