"""A plan as each target places it. All are measured while there are samples, so that a build from
the cache can print the figure of the model that it makes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from trtq.accuracy.calibration.stats import Variant
from trtq.accuracy.guard.guard import NOISE_DB, Guard, Measured
from trtq.graph.ir import Graph
from trtq.graph.signature import Profile
from trtq.pipeline.sources.planned import Planned
from trtq.plan.attention import stays_fused
from trtq.plan.by_target import better_in_float, with_floats
from trtq.plan.plan import Plan
from trtq.results import Accuracy
from trtq.store.cache import Cached
from trtq.store.plan_file import same_numerics
from trtq.targets.target import DEFAULT_TARGET, RTX, Target


def measure_variants(
    graph: Graph, plan: Plan, guard: Guard, known: Measured
) -> tuple[Variant, ...]:
    """Those that differ from `plan`, and meet the guard's targets as it does. `known` is one that
    has met them."""
    found: dict[tuple[str, ...], Accuracy | None] = {(): None}
    for target, fuses in itertools.product((DEFAULT_TARGET, RTX), (True, False)):
        floats = better_in_float(graph, plan, target, fuses=fuses)
        placed = with_floats(graph, plan, floats)
        if tuple(floats) in found:
            continue
        if same_numerics(placed, known.plan):
            found[tuple(floats)] = known.accuracy
        else:
            found[tuple(floats)] = guard.passed(placed, f"Measuring for {target.title}")
    return tuple(Variant(floats, accuracy) for floats, accuracy in found.items() if accuracy)


def placed_for(
    graph: Graph, planned: Planned, target: Target, profiles: Sequence[Profile]
) -> tuple[Plan, Accuracy]:
    """A plan that has a figure, and none for this target, is built as it was measured."""
    fuses = stays_fused(planned.stats.attention, profiles, planned.plan.format)
    floats, own = better_in_float(graph, planned.plan, target, fuses=fuses), planned.accuracy
    if floats and own.sqnr_db is None:
        return with_floats(graph, planned.plan, floats), own
    for variant in planned.stats.variants:
        if variant.floats == tuple(floats):
            return with_floats(graph, planned.plan, floats), _beside(variant.accuracy, own)
    return planned.plan, own


def as_placed(graph: Graph, cached: Cached, plan: Plan) -> Cached:
    """`cached`, with the variant of its plan that `plan` is, if it is one."""
    entry = cached.entry
    for variant in entry.stats.variants:
        placed = with_floats(graph, entry.plan, dict.fromkeys(variant.floats, ""))
        if same_numerics(plan, placed):
            accuracy = _beside(variant.accuracy, entry.accuracy)
            return cached._replace(entry=replace(entry, plan=placed, accuracy=accuracy))
    return cached


def _beside(accuracy: Accuracy, own: Accuracy) -> Accuracy:
    """Only the plan itself was tried on the fitted samples that may fare worst."""
    accuracy = replace(accuracy, measured_with=own.measured_with, reference=own.reference)
    worst, margin = own.worst_sample_db, (accuracy.sqnr_db or 0) - (own.sqnr_db or 0) + NOISE_DB
    if worst is not None and worst + margin < (accuracy.worst_sample_db or 0):
        return replace(accuracy, worst_sample_db=worst, worst_sample=own.worst_sample)
    return accuracy
