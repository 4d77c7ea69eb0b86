"""From a source's plan to the variant that is written, held to the goals at each step."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from trtq.accuracy.evaluate.variant import Variant
from trtq.accuracy.guard.hold import hold
from trtq.errors import CheckError
from trtq.graph.interface import Interface
from trtq.graph.signature import shapes_at
from trtq.passes.requantize.other_formats import strip_other_formats
from trtq.pipeline.fp16_interface import settled_interface
from trtq.pipeline.job import Job
from trtq.pipeline.sources.cache import with_changes
from trtq.pipeline.sources.planned import Planned, Source
from trtq.pipeline.table_variant import TableVariant
from trtq.plan.attention import stays_fused
from trtq.plan.by_target import better_in_float, crushed_by_one_scale, fp8_heads
from trtq.plan.growth import fp32_at_larger_shapes
from trtq.plan.moves import to_float
from trtq.plan.overrides import Changes
from trtq.plan.unmixed import in_the_other_format, only_stands_in
from trtq.system.progress import log, warn
from trtq.targets.target import BLACKWELL, DEFAULT_TARGET, RTX, TRT8, Target


class Variants:
    """Those of one plan, at the job's shapes, with `interface` or else the one that suits it."""

    def __init__(self, job: Job, planned: Planned, interface: Interface | None = None) -> None:
        self._job, self._planned = job, planned
        self._wider: dict[str, str] = {}
        stats = planned.stats
        for profile in job.request.profiles:  # the largest sizes of all need not fit together
            largest = shapes_at(profile, 2)
            found = fp32_at_larger_shapes(planned.graph, stats.peaks, stats.input_shapes, largest)
            self._wider = found | self._wider
        if interface is None:
            interface = settled_interface(job, planned, self._wider | planned.plan.fp32)
        self._interface = interface

    def as_planned(self, target: Target) -> Variant:
        """Not placed for the target, and not guarded."""
        return self._as_asked(Variant(self._planned.graph, self._planned.plan), target)

    def held(self, target: Target) -> Variant:
        """A run that fills the cache guards the other targets' too, so its entry serves all."""
        job, planned = self._job, self._planned
        own = self._unplaced(target)
        if not (job.request.source is Source.MODEL or target.by_table):  # planned for it already
            own = replace(own, target=DEFAULT_TARGET)
        if job.evaluator.can_measure:
            hold(own, job.evaluator)
            if job.options.cache and job.request.source is Source.DATA:
                self._hold_the_others(target)
        fuses = stays_fused(planned.stats.attention, job.request.profiles, planned.plan.format)
        self._warn_of_a_mix(target)
        return self._held(target, fuses=fuses)

    def _warn_of_a_mix(self, target: Target) -> None:
        """Of one that the user or the model chose."""
        graph, plan = self._planned.graph, self._planned.plan
        floats = in_the_other_format(graph, plan, target)
        layers = [name for name in floats if name in plan.layers]
        is_chosen = any(plan.layers[name].pinned for name in layers)
        if layers and (is_chosen or not only_stands_in(graph, plan)):
            more = f" and {len(layers) - 1} more" if layers[1:] else ""
            warn(
                f"{floats[layers[0]]}, so it gets {layers[0]!r}{more} in float. --target "
                "blackwell and --target rtx keep both formats."
            )

    def _unplaced(self, target: Target) -> Variant:
        kind = TableVariant if target.by_table else Variant
        return kind(self._planned.graph, self._planned.plan, target.in_usual_form())

    def _hold_the_others(self, own: Target) -> None:
        targets = [DEFAULT_TARGET, BLACKWELL, RTX, TRT8]
        if own.by_table:
            targets = [DEFAULT_TARGET.for_table(), DEFAULT_TARGET.for_dla().for_table()]
        for target, fuses in itertools.product(targets, (True, False)):
            if self._planned.plan.format.name in target.formats:
                try:
                    self._held(target, fuses=fuses)
                except CheckError as error:  # the entry says so to whoever builds for it
                    log.info("For %s, %s", target.title, error.problem)

    def _held(self, target: Target, *, fuses: bool) -> Variant:
        """What the user overrules in a cached plan comes last, so that the guard's moves stay."""
        job, planned, label = self._job, self._planned, f"Measuring for {target.title}"
        variant = _unmixed(self._unplaced(target))
        if job.options.plan is None:
            variant = self._placed(variant, fuses=fuses)
        variant = hold(variant, job.evaluator, label)
        if job.request.cached and planned.changes != Changes():
            variant = variant.with_plan(with_changes(planned, variant.plan, job.request.cached))
            variant = _unmixed(variant)
        return hold(self._as_asked(variant, target), job.evaluator, label)

    def _placed(self, variant: Variant, *, fuses: bool) -> Variant:
        """With the layers in float that the target runs better so. A plan that has a figure, and
        none in that placement, is built as it was measured."""
        graph, plan, evaluator = variant.source, variant.plan, self._job.evaluator
        floats = better_in_float(graph, plan, variant.target, fuses=fuses, heads=self._heads)
        placed = variant.with_plan(to_float(graph, plan, floats)) if floats else variant
        for each in (placed, variant):
            if evaluator.has_figure(each):
                return each
        if plan.made_up:
            return placed
        crushed = crushed_by_one_scale(graph, placed.plan, variant.target)
        return placed.with_plan(to_float(graph, placed.plan, crushed))

    @cached_property
    def _heads(self) -> dict[str, int]:
        planned = self._planned
        seen = planned.stats.attention
        return fp8_heads(planned.graph, planned.plan, seen.inputs if seen else {})

    def _as_asked(self, variant: Variant, target: Target) -> Variant:
        plan = variant.plan.widening(self._wider)
        return replace(variant, plan=plan, target=target, interface=self._interface)


def with_floats(variant: Variant, reasons: Mapping[str, str]) -> Variant:
    """Like `to_float`. The graph changes too where a model's Q/DQ stayed in it as nodes."""
    source = variant.source
    plan = to_float(source, variant.plan, reasons)
    kept = {
        name: replace(each, reason=reasons[name], kept_format=None)
        for name, each in plan.layers.items()
        if each.kept_format and name in reasons
    }
    if kept:
        source = source.clone()
        strip_other_formats(source, kept)
    return replace(variant, source=source, plan=plan.with_layers(kept))


def _unmixed(variant: Variant) -> Variant:
    floats = in_the_other_format(variant.source, variant.plan, variant.target)
    return with_floats(variant, floats) if floats else variant
