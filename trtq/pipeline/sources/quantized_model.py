"""The plan for a model that came with Q/DQ: its own, and with samples one for its float rest."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from trtq.accuracy.evaluate.evaluator import Evaluator
from trtq.accuracy.evaluate.goals import Goals
from trtq.accuracy.evaluate.variant import Variant
from trtq.accuracy.guard.hold import guard_for
from trtq.errors import CheckError, InputError
from trtq.passes.checks.dialects import beyond_simulation
from trtq.pipeline.formats import asked_in_int4, leaves_int4
from trtq.pipeline.job import Job, criteria_for
from trtq.pipeline.model import for_target
from trtq.pipeline.request import any_samples
from trtq.pipeline.sources.cache import repeat_warnings
from trtq.pipeline.sources.conversion import plan_from_model
from trtq.pipeline.sources.data import Start, Use, plan_from_data
from trtq.pipeline.sources.partly_quantized import (
    has_rest,
    remainder_for,
    with_own_weights,
    with_rest_open,
)
from trtq.pipeline.sources.plan_file import followed
from trtq.pipeline.sources.planned import Planned, Source, provenance
from trtq.pipeline.stamps import with_stamps_of
from trtq.plan.overrides import Changes, amended, checked_against
from trtq.plan.plan import Plan
from trtq.plan.retrained import carried_over_to_quantized
from trtq.results import Calibration
from trtq.samples.split import split_runs
from trtq.store.plan_file import read_plan
from trtq.system.progress import warn
from trtq.targets.formats import INT4
from trtq.targets.target import Target


def plan_quantized(job: Job, target: Target, stored: Plan | None) -> Planned:
    """`stored` is the plan of --plan."""
    with contextlib.ExitStack() as stack:
        evaluator = job.evaluator
        if evaluator.samples is None:
            samples = stack.enter_context(any_samples(job.model.source, job.request))
            goals = Goals(criteria=criteria_for(job.model, job.options.device))
            runs, fast = split_runs(samples).judged, job.options.fast
            evaluator = Evaluator(job.model.standard, goals, samples, runs, fast=fast)
            stack.callback(evaluator.close)
        planning = _Planning(job, target, evaluator)
        planned = planning.follow(stored) if stored else planning.choose()

    assert planned.provenance is not None
    found, origin = planned.provenance, job.request.origin
    if origin is not None:
        entry = str(planning.cached.path) if planning.cached else None
        known = provenance(Source.MODEL, origin, None)
        found = replace(known, recovery=found.recovery, cache_entry=entry)
    if planned.plan.made_up:
        found = replace(found, source=Source.SYNTHETIC.value, data=job.model.source.name)
    return replace(planned, provenance=found)


class _Planning:
    """`evaluator` is the job's, or if that has no samples one on made-up ones."""

    def __init__(self, job: Job, target: Target, evaluator: Evaluator) -> None:
        self._job, self._target, self._evaluator = job, target, evaluator
        self._model, self._options = for_target(job.model, target), job.options
        self.cached = job.request.cached if job.options.calib is None else None
        if self.cached:
            repeat_warnings(self.cached.entry)
        self._in_int4 = asked_in_int4(self._model, self._options)
        self._needs_int8 = leaves_int4(self._model, self._options)

    def choose(self) -> Planned:
        settings, changes = self._job.request.settings, Changes.of(self._options)
        # Its float layers would become INT8, which is not what --fp8 or --int4 alone asks for.
        is_as_asked = self._options.format in ("fp8", "int4") and not self._options.include
        entry = self.cached.entry if self.cached and self.cached.entry.plan.groups else None
        if entry and self._needs_int8 and _int4_layers(entry.plan):
            entry = None
        if self.cached and entry and not is_as_asked:
            self._in_int4 = _int4_layers(entry.plan)
            planned = self._convert(changes.remainder or entry.plan.remainder, with_rest=True)
            plan, stats = self.cached.for_graph(planned.graph)
            plan = with_own_weights(planned.graph, plan, planned.plan)
            plan = checked_against(planned.graph, plan, str(self.cached))
            planned = replace(planned, plan=plan, stats=stats)
        else:
            planned = self._convert(settings.remainder)
            changes = replace(changes, exclude=settings.exclude)
            goes_on = not is_as_asked and has_rest(planned.graph, planned.plan, settings)
            if (goes_on or self._needs_int8) and (whole := self._with_the_rest(planned)):
                return whole
        if changes.exclude or changes.include:
            planned = replace(planned, plan=self._amended(planned, changes))
        return self._measured(planned)

    def follow(self, stored: Plan) -> Planned:
        path = self._options.plan
        assert path is not None
        self._in_int4 = _int4_layers(stored)
        is_retrained = stored.model != self._model.source.digest
        remainder = self._job.request.settings.remainder
        if is_retrained or stored.groups:
            remainder = self._options.remainder or stored.remainder
        planned = self._convert(remainder, with_rest=bool(stored.groups))
        if is_retrained:
            plan = carried_over_to_quantized(
                planned.graph, planned.plan, stored, f"the plan {path.name}"
            )
        else:
            stored = read_plan(path, self._model.source, planned.graph)
            plan = followed(planned.graph, stored, path, Changes.of(self._options))
        return self._measured(replace(planned, plan=plan))

    def _convert(self, remainder: str, *, with_rest: bool = False) -> Planned:
        planned = plan_from_model(
            self._model.standard,
            self._model.source.digest,
            self._evaluator,
            remainder=remainder,
            target=self._target,
            cached=self.cached.entry.stats if self.cached else None,
            keep_lone_weights=with_rest,
            in_int4=self._in_int4,
        )
        return replace(planned, plan=with_stamps_of(self._model.source, planned.plan))

    def _amended(self, planned: Planned, changes: Changes) -> Plan:
        """A layer that turns float keeps the float type that it computed in."""
        plan, result = planned.plan, amended(planned.graph, planned.plan, changes)
        floated = {
            name: replace(result.layers[name], float_type=plan.layers[name].float_type)
            for name in plan.quantized_layers
            if not result.layers[name].is_quantized
        }
        return checked_against(planned.graph, result.with_layers(floated), self._model.source.name)

    def _with_the_rest(self, converted: Planned) -> Planned | None:
        """None if that cannot be done, and the model's own Q/DQ are all that it gets."""
        request, share = self._job.request, converted.plan.quantized_share
        if request.samples is None or request.origin is None or not self._evaluator.shapes:
            remedy = "Samples in --calib would quantize the rest to INT8."
            if request.samples is not None or beyond_simulation(self._model.standard):
                remedy = (
                    "ONNX Runtime cannot run it, so the rest is not calibrated and stays float."
                )
            if self._needs_int8:
                raise InputError(
                    f"--int8: {self._model.source.name} has INT4 weights, and INT8 needs the range "
                    "of each layer's input. Pass samples that ONNX Runtime can run it on with "
                    "--calib, or drop --int8 to keep its weights."
                )
            warn(f"the model's own Q/DQ cover {share:.0%} of its work. {remedy}")
            return None
        settings = replace(request.settings, remainder=remainder_for(converted.plan))
        own = self._convert(settings.remainder, with_rest=True)
        try:
            planned = plan_from_data(
                own.graph,
                self._model.source.digest,
                request.origin,
                settings,
                self._evaluator,
                start=Start(with_rest_open(own.graph, own.plan, settings), Use.EXTEND),
                target=self._target,
            )
        except CheckError as error:
            if self._evaluator.goals.flags or self._needs_int8:
                raise
            warn(f"the model's float layers stay float, since {error.problem}")
            return None
        added = len(set(planned.plan.quantized_layers) - set(own.plan.quantized_layers))
        planned = replace(planned, plan=replace(planned.plan, made_up=own.plan.made_up))
        return replace(planned, provenance=_noted(own, f"float layers quantized: {added}"))

    def _measured(self, planned: Planned) -> Planned:
        """With what a conversion cost, and with FP32 where FP16 does harm."""
        assert planned.provenance is not None
        variant, evaluator = Variant(planned.graph, planned.plan, self._target), self._evaluator
        was_converted = bool(planned.provenance.recovery)
        if self.cached:
            measured = Variant(planned.graph, self.cached.entry.plan)
            self._job.evaluator.recall(self.cached.figures(measured))
        if evaluator is self._job.evaluator:
            data = "your samples"
            if evaluator.accuracy(variant, "Measuring the conversion").sqnr_db is not None:
                guard = guard_for(variant, evaluator)
                variant = variant.with_plan(guard.widen(guard.measure(variant.plan)).plan)
        elif was_converted and not self._job.evaluator.has_figure(variant):
            data = "synthetic input, so only a rough guide"
        else:
            return planned
        sqnr_db = evaluator.accuracy(variant, "Measuring the conversion").sqnr_db
        planned = replace(planned, plan=variant.plan)
        if sqnr_db is None or not was_converted:
            return planned
        cost = f"the result is {sqnr_db:.1f} dB from the original on {data}"
        return replace(planned, provenance=_noted(planned, cost))


def _int4_layers(plan: Plan) -> list[str]:
    return [name for name, each in plan.layers.items() if each.kept_format == INT4.name]


def _noted(planned: Planned, note: str) -> Calibration:
    assert planned.provenance is not None
    return replace(planned.provenance, recovery=(*planned.provenance.recovery, note))
