"""Scales from the cache. The model is not run."""

from __future__ import annotations

from dataclasses import replace

from trtq.accuracy.calibration.stats import CalibrationStats
from trtq.accuracy.evaluate.evaluator import Evaluator
from trtq.accuracy.evaluate.variant import Variant
from trtq.accuracy.recover.draft import draft_plan
from trtq.errors import InputError
from trtq.graph.ir import Graph
from trtq.pipeline.sources.planned import Planned, Source, provenance
from trtq.plan.overrides import Changes, amended, checked_against
from trtq.plan.plan import Plan
from trtq.plan.settings import LABELS, PlanSettings
from trtq.plan.stored_arrays import check_recovery
from trtq.samples.split import ENOUGH_SAMPLES
from trtq.store.cache import Cached, Entry, Origin
from trtq.system.progress import warn
from trtq.version import __version__


def plan_from_cache(
    graph: Graph, cached: Cached, changes: Changes, evaluator: Evaluator
) -> Planned:
    """The entry's plan, whose figures `evaluator` then knows."""
    plan, stats = cached.for_graph(graph)
    plan = checked_against(graph, plan, str(cached))
    evaluator.recall(cached.figures(Variant(graph, plan)))
    found = provenance(Source.CACHE, cached.entry.origin, changes.method or plan.method)
    found = replace(found, cache_entry=str(cached.path), converged_on=stats.converged_on)
    return Planned(graph=graph, plan=plan, provenance=found, stats=stats, changes=changes)


def with_changes(planned: Planned, plan: Plan, cached: Cached) -> Plan:
    """`plan`, which was made of the entry's, with what the user's flags overrule in it."""
    graph, changes = planned.graph, planned.changes
    if changes.method not in (None, plan.method):
        check_stats(graph, planned.stats, str(cached))
        settings = replace(cached.entry.settings, method=changes.method or plan.method)
        redrawn = draft_plan(graph, plan.model, planned.stats, plan.layers, settings)
        plan = replace(plan, method=redrawn.method, groups=redrawn.groups, layers=redrawn.layers)
    return checked_against(graph, amended(graph, plan, changes), str(cached))


def has_same_stats(cached: Cached, origin: Origin, settings: PlanSettings) -> bool:
    """Whether a run on these samples would gather the entry's statistics again. The user's own
    operators may have changed in ways that nothing shows."""

    def gathered_by(origin: Origin, settings: PlanSettings) -> tuple[object, ...]:
        how = (
            settings.fast,
            settings.static_scales,
            settings.disabled,
            settings.custom_ops,
            settings.task,
        )
        return origin.digest, origin.device, how, settings.full_format

    entry = cached.entry
    is_same = gathered_by(entry.origin, entry.settings) == gathered_by(origin, settings)
    return is_same and entry.trtq_version == __version__ and not settings.custom_ops


def has_same_result(cached: Cached, origin: Origin, settings: PlanSettings) -> bool:
    """And its plan and figures. The user's metric or labels may have changed, and samples are
    named."""
    entry = cached.entry
    is_alike = entry.settings == settings and entry.origin.names == origin.names
    metric = settings.metric
    is_ours = metric is None or (settings.task is not None and not metric.startswith(LABELS))
    return is_alike and is_ours and has_same_stats(cached, origin, settings)


def check_stats(graph: Graph, stats: CalibrationStats, origin: str) -> None:
    """Refuse stored statistics that no plan for `graph` can be drawn from."""
    tensors = graph.all_tensors()
    for name in (name for name in stats.histograms if name not in tensors):
        raise InputError(f"{origin} names {name!r}, which the model does not have.")
    check_recovery(graph, stats.recovery, origin)


def repeat_warnings(entry: Entry) -> None:
    """What was said when the entry was made holds for all that is built from it."""
    for warning in (*entry.origin.warnings, *entry.warnings):
        warn(warning)
    if entry.plan.method not in ("model", "none") and not entry.warnings:
        warn_of_few_samples(entry.origin.samples)


def warn_of_few_samples(distinct: int) -> None:
    if distinct < ENOUGH_SAMPLES:
        warn(
            f"only {distinct} different samples: the ranges may not hold for other inputs, "
            "and none can be held out to measure accuracy. A hundred or so are usual."
        )
