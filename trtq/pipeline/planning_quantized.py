"""The plan for a model that came with Q/DQ: its own, and with samples one for its float rest."""

from __future__ import annotations

from dataclasses import replace

from trtq.errors import CheckError
from trtq.graph.ir import Graph
from trtq.options import QuantizeOptions
from trtq.pipeline.goals import criteria_for, goals_for
from trtq.pipeline.model import Model
from trtq.pipeline.request import Request, any_samples
from trtq.pipeline.sources.cache import cached_accuracy, repeat_warnings
from trtq.pipeline.sources.data import plan_from_data
from trtq.pipeline.sources.guarding import Goals
from trtq.pipeline.sources.partly_quantized import (
    has_rest,
    remainder_for,
    with_own_weights,
    with_rest_open,
)
from trtq.pipeline.sources.plan_file import plan_from_file
from trtq.pipeline.sources.planned import Planned, Source, provenance
from trtq.pipeline.sources.quantized_model import (
    measure_conversion,
    plan_from_model,
    runnable_shapes,
)
from trtq.plan.overrides import Changes, amended, checked_against
from trtq.plan.plan import Plan
from trtq.plan.retrained import carried_over_to_quantized
from trtq.results import Calibration
from trtq.samples.store import Samples
from trtq.system.progress import warn
from trtq.targets.target import Target


def plan_quantized(
    model: Model, request: Request, options: QuantizeOptions, target: Target, stored: Plan | None
) -> tuple[Graph, Planned]:
    """The model's float twin, and the plan. `stored` is that of --plan."""
    with any_samples(model.source, request) as samples:
        planning = _Planning(model, request, options, target, samples)
        twin, planned = planning.follow(stored) if stored else planning.choose()
    if request.origin is None or planned.provenance is None:
        return twin, planned
    known = replace(
        provenance(Source.MODEL, request.origin, None),
        recovery=planned.provenance.recovery,
        cache_entry=str(planning.cached.path) if planning.cached else None,
    )
    return twin, replace(planned, provenance=known)


class _Planning:
    """`samples` are made up if the user gave none."""

    def __init__(
        self,
        model: Model,
        request: Request,
        options: QuantizeOptions,
        target: Target,
        samples: Samples,
    ) -> None:
        self._model, self._request, self._options = model, request, options
        self._target, self._samples = target, samples
        self._shapes = runnable_shapes(model.standard, samples, options.device)
        self.cached = request.cached if options.calib is None else None
        if self.cached:
            repeat_warnings(self.cached.entry)

    def choose(self) -> tuple[Graph, Planned]:
        settings, changes = self._request.settings, Changes.of(self._options)
        # Its float layers would become INT8, which is not what --fp8 or --int4 alone asks for.
        is_as_asked = self._options.format in ("fp8", "int4") and not self._options.include
        if self.cached and self.cached.entry.plan.groups and not is_as_asked:
            remainder = changes.remainder or self.cached.entry.plan.remainder
            twin, planned = self._convert(remainder, with_rest=True)
            plan = with_own_weights(twin, self.cached.entry.plan, planned.plan)
            plan = checked_against(twin, plan, f"the cache entry {self.cached.path}")
            planned = replace(planned, plan=plan, stats=self.cached.entry.stats)
        else:
            twin, planned = self._convert(settings.remainder)
            changes = replace(changes, exclude=settings.exclude)
            goes_on = not is_as_asked and has_rest(twin, planned.plan, settings)
            if goes_on and (whole := self._with_the_rest(planned)):
                return whole
        if changes.exclude or changes.include:
            planned = replace(planned, plan=self._amended(twin, planned.plan, changes))
        return twin, self._measured(twin, planned)

    def follow(self, stored: Plan) -> tuple[Graph, Planned]:
        assert self._options.plan is not None
        is_retrained = stored.model != self._model.source.digest
        remainder = self._request.settings.remainder
        if is_retrained or stored.groups:
            remainder = self._options.remainder or stored.remainder
        twin, planned = self._convert(remainder, with_rest=bool(stored.groups))
        if is_retrained:
            name = f"the plan {self._options.plan}"
            plan = carried_over_to_quantized(twin, planned.plan, stored, name)
        else:
            plan = plan_from_file(twin, stored, self._options.plan, Changes.of(self._options)).plan
        return twin, self._measured(twin, replace(planned, plan=plan))

    def _convert(self, remainder: str, *, with_rest: bool = False) -> tuple[Graph, Planned]:
        return plan_from_model(
            self._model.standard,
            self._model.source.digest,
            self._samples,
            self._shapes,
            remainder=remainder,
            target=self._target,
            cached=self.cached.entry.stats if self.cached else None,
            device=self._options.device,
            keep_lone_weights=with_rest,
        )

    def _amended(self, twin: Graph, plan: Plan, changes: Changes) -> Plan:
        """A layer that turns float keeps the float type that it computed in."""
        result = amended(twin, plan, changes)
        floated = {
            name: replace(result.layers[name], float_type=plan.layers[name].float_type)
            for name in plan.quantized_layers
            if not result.layers[name].is_quantized
        }
        return checked_against(twin, result.with_layers(floated), self._model.source.name)

    def _with_the_rest(self, converted: Planned) -> tuple[Graph, Planned] | None:
        """None if that cannot be done, and the model's own Q/DQ are all that it gets."""
        request, share = self._request, converted.plan.quantized_share
        if request.samples is None or request.origin is None or not self._shapes:
            warn(
                f"the model's own Q/DQ cover {share:.0%} of its work. Samples in --calib would "
                "quantize the rest to INT8."
            )
            return None
        settings = replace(request.settings, remainder=remainder_for(converted.plan))
        twin, own = self._convert(settings.remainder, with_rest=True)
        goals = goals_for(self._model, self._options, settings.min_sqnr)
        try:
            planned = plan_from_data(
                twin,
                self._model.source.digest,
                request.samples,
                request.origin,
                settings,
                goals,
                own=with_rest_open(twin, own.plan, settings),
                target=self._target,
            )
        except CheckError as error:
            if goals.criteria.is_required:
                raise
            warn(f"the model's float layers stay float, since {error.problem}")
            return None
        assert own.provenance is not None
        added = len(set(planned.plan.quantized_layers) - set(own.plan.quantized_layers))
        notes = (*own.provenance.recovery, f"float layers quantized: {added}")
        return twin, replace(
            planned,
            provenance=Calibration(source=Source.MODEL.value, recovery=notes),
            accuracy=replace(planned.accuracy, reference="original quantized model"),
        )

    def _measured(self, twin: Graph, planned: Planned) -> Planned:
        assert planned.provenance is not None
        was_changed = bool(planned.provenance.recovery)
        model, options, has_data = self._model, self._options, self._request.samples is not None
        if self.cached:
            planned = replace(planned, accuracy=cached_accuracy(self.cached, planned.plan))
        is_unknown = was_changed and planned.accuracy.sqnr_db is None
        if not self._shapes or options.fast or not (has_data or is_unknown):
            return planned
        goals = Goals(criteria=criteria_for(model, options.device))
        if has_data:
            goals = goals_for(model, options, self._request.settings.min_sqnr)
        return measure_conversion(
            model.standard, twin, planned, self._samples, self._shapes, goals, self._target
        )
