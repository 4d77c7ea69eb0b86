"""Scales from a plan that the user saved, and perhaps edited."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from trtq.accuracy.evaluate.evaluator import Evaluator
from trtq.errors import InputError
from trtq.graph.ir import Graph
from trtq.graph.source import ModelSource
from trtq.pipeline.sources.cache import plan_from_cache, repeat_warnings
from trtq.pipeline.sources.planned import Planned, Source
from trtq.plan.overrides import Changes, amended, checked_against
from trtq.plan.plan import Plan
from trtq.plan.retrained import carried_over
from trtq.plan.settings import METHODS, PlanSettings
from trtq.results import Calibration
from trtq.store.cache import Cached
from trtq.store.plan_file import read_plan
from trtq.system.progress import log


def open_plan(path: Path, source: ModelSource, graph: Graph | None, *, has_samples: bool) -> Plan:
    """Its `model` differs from the source's digest if it was made for other weights."""
    plan = read_plan(path, source, graph)
    if plan.model != source.digest and not has_samples:
        raise InputError(
            f"the plan {path} is for another model, or for other weights of this one, so its "
            "ranges do not hold. Add --calib with samples, which keeps its precisions and refits "
            "the ranges, and --save-plan to keep the result."
        )
    return plan


def choices_from_file(graph: Graph, digest: str, old: Plan, path: Path, changes: Changes) -> Plan:
    """What a plan chose whose ranges are made up or for other weights, with this run's `changes`.
    It has no ranges."""
    log.info("The ranges in %s do not hold: keeping its choices, and refitting", path)
    plan = amended(graph, carried_over(graph, old, digest, f"the plan {path}"), changes)
    method = changes.method or (old.method if old.method in METHODS else PlanSettings.method)
    return replace(plan, method=method)


def followed(graph: Graph, plan: Plan, path: Path, changes: Changes) -> Plan:
    """With this run's `changes`, and every layer pinned."""
    if changes.method:
        raise InputError(
            "--plan holds the ranges already, so --method has nothing to do. Drop one."
        )
    name = f"the plan {path}"
    plan = checked_against(graph, plan, name)
    plan = plan.with_layers({n: replace(each, pinned=True) for n, each in plan.layers.items()})
    return checked_against(graph, amended(graph, plan, changes), name)


def plan_from_file(
    graph: Graph, plan: Plan, path: Path, cached: Cached | None, evaluator: Evaluator
) -> Planned:
    """`plan` is `followed`. The entry adds what it knows of the data, and any figure of `plan`."""
    if cached is None or plan.made_up:
        source = Source.SYNTHETIC if plan.made_up else Source.CACHE
        origin = Calibration(source=source.value, data=str(path))
        return Planned(graph=graph, plan=plan, provenance=origin)
    known = plan_from_cache(graph, cached, Changes(method=plan.method), evaluator)
    if plan.groups == known.plan.groups:
        repeat_warnings(cached.entry)
    return replace(known, plan=plan, changes=Changes())
