"""Scales from the cache. The model is not run."""

from __future__ import annotations

from dataclasses import replace

from trtq.accuracy.calibration.stats import CalibrationStats
from trtq.accuracy.recover.draft import draft_plan
from trtq.errors import InputError
from trtq.graph.ir import Graph
from trtq.pipeline.sources.planned import Planned, Source, provenance
from trtq.plan.overrides import Changes, amended, checked_against, starting_decisions
from trtq.plan.placement import candidate_edges
from trtq.plan.plan import Plan
from trtq.plan.protection import protected
from trtq.plan.settings import PlanSettings
from trtq.plan.stored_arrays import check_recovery
from trtq.results import Accuracy, Calibration
from trtq.samples.split import ENOUGH_SAMPLES
from trtq.store import first_release
from trtq.store.cache import Cached, Entry
from trtq.store.plan_file import same_numerics
from trtq.system.progress import warn


def plan_from_cache(
    graph: Graph, cached: Cached, settings: PlanSettings, changes: Changes
) -> Planned:
    """The entry's plan, with this run's `changes`."""
    entry, name = cached.entry, f"the cache entry {cached.path}"
    plan, stats = entry.plan, entry.stats
    if entry.trtq_version == "0.1.0":
        plan, stats = first_release.migrated_calibration(graph, plan, stats, name)
    plan = checked_against(graph, plan, name)
    if entry.settings.full_format != settings.full_format:
        check_stats(graph, stats, name)
        plan, stats = _in_another_format(graph, plan, entry, settings)
    elif changes.method not in (None, plan.method):
        check_stats(graph, stats, name)
        redrawn = draft_plan(graph, plan.model, stats, plan.layers, settings)
        plan = replace(redrawn, residuals=plan.residuals, remainder=plan.remainder, fp32=plan.fp32)
    plan = checked_against(graph, amended(graph, plan, changes), name)
    repeat_warnings(entry)
    return Planned(
        plan=plan,
        provenance=cached_provenance(cached, plan),
        stats=stats,
        accuracy=cached_accuracy(cached, plan),
    )


def _in_another_format(
    graph: Graph, old: Plan, entry: Entry, settings: PlanSettings
) -> tuple[Plan, CalibrationStats]:
    """Ranges and smoothing hold in any format. What was fitted to a weight's codes, and what was
    predicted or measured, does not."""
    known = " and ".join(dict.fromkeys(part.settings.title for part in entry.parts))
    warn(
        f"the cache entry was made for {known}. So {settings.title} gets no fitted "
        "rounding and no guard, which can cost many dB. Run once with --calib, and the entry "
        "serves both."
    )
    stats = replace(entry.stats, shares={}, weight_noise={}, variants=(), attention=None)
    has_ranges = not settings.main_format.is_for_weights_alone  # which are those after smoothing
    smoothing = (each for each in stats.recovery if has_ranges and not each.layer)
    stats = replace(stats, recovery=tuple(smoothing))
    settings = replace(settings, include=())  # attention may have no ranges
    decisions = protected(starting_decisions(graph, settings), stats.macs, stats.exact_layers)
    edges = candidate_edges(graph, decisions)
    unseen = {edge.node for edge in edges if edge.tensor not in stats.histograms}
    for name in unseen & decisions.keys():
        decisions[name] = old.layers[name].in_float(old.layers[name].reason, float_type="fp32")
    plan = draft_plan(graph, old.model, stats, decisions, settings)
    residuals = tuple(name for name in plan.residuals if name not in unseen)
    return replace(plan, residuals=residuals, remainder=old.remainder, fp32=old.fp32), stats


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
    if not entry.warnings and entry.plan.method != "model":
        warn_of_few_samples(entry.origin.samples)  # earlier releases stored no warnings


def warn_of_few_samples(distinct: int) -> None:
    if distinct < ENOUGH_SAMPLES:
        warn(
            f"only {distinct} different samples: the ranges may not hold for other inputs, "
            "and none can be held out to measure accuracy. A hundred or so are usual."
        )


def cached_provenance(cached: Cached, plan: Plan) -> Calibration:
    found = provenance(Source.CACHE, cached.entry.origin, plan.method)
    return replace(found, cache_entry=str(cached.path))


def cached_accuracy(cached: Cached, plan: Plan) -> Accuracy:
    """What was measured of the entry's plan, if `plan` computes the same."""
    accuracy = cached.entry.accuracy
    if accuracy.measured_with is None or not same_numerics(plan, cached.entry.plan):
        return Accuracy()
    return replace(accuracy, measured_with="cache")
