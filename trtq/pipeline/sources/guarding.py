"""A guard that measures plans by simulating them, and the targets that it holds."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from trtq.accuracy.evaluate.judge import Criteria, Judge
from trtq.accuracy.evaluate.user_metric import UserMetric
from trtq.accuracy.guard.guard import (
    NOISE_DB,
    Guard,
    Measured,
    MetricTarget,
    exceeds,
    missed_metric,
    require_floor,
)
from trtq.errors import CheckError, InputError
from trtq.graph.ir import Graph
from trtq.options import DEFAULT_MIN_SQNR_DB
from trtq.passes.lower.lowering import lower
from trtq.plan.complete import complete
from trtq.plan.plan import Plan
from trtq.results import Accuracy
from trtq.system.progress import warn
from trtq.targets.target import DEFAULT_TARGET, Target


@dataclass(frozen=True, kw_only=True)
class Goals:
    """`max_drop` is on `metric`, or if there is none on the agreement that `criteria` ask for."""

    criteria: Criteria = field(default_factory=Criteria)
    floor_db: float = DEFAULT_MIN_SQNR_DB
    metric: UserMetric | None = None
    max_drop: float | None = None


def simulating_guard(
    graph: Graph, judge: Judge, goals: Goals, target: Target = DEFAULT_TARGET
) -> Guard:
    def lowered(plan: Plan) -> Graph:
        return lower(graph, complete(graph, plan, target))

    def measure(plan: Plan, label: str) -> Accuracy:
        return judge.simulate(lowered(plan), label, resume=True)

    def fp16_nodes(plan: Plan) -> list[str]:
        narrow = complete(graph, plan, target).fp16
        return [node.name for node in graph.nodes if node.name in narrow]

    wanted, metric = None, goals.metric
    if metric is not None and goals.max_drop is not None:
        wanted = MetricTarget(
            lambda each: metric.score(lowered(each.plan)), metric.reference, goals.max_drop
        )
    elif goals.max_drop is not None:
        wanted = _agreement_target(judge, goals.max_drop)
    return Guard(graph, measure, goals.floor_db, wanted, fp16_nodes)


def _agreement_target(judge: Judge, max_drop: float) -> MetricTarget:
    perfect = judge.agreement_with_itself()
    if perfect is None:
        raise InputError(
            "--metric cannot be measured: the float model finds nothing in the samples that are "
            "judged. Give samples with something in them."
        )
    if 0 < max_drop * perfect.count < 1 and perfect.kind in ("top1", "boxes"):
        warn(
            f"--max-drop {max_drop:g} is finer than the {perfect.count} results that are judged "
            "can show, so it allows no disagreement at all. More samples would help."
        )

    def score(measured: Measured) -> float:
        return measured.accuracy.agreement.value if measured.accuracy.agreement else 0.0

    return MetricTarget(score, perfect.value, max_drop)


def remeasured(
    earlier: Accuracy, again: Accuracy, goals: Goals, score: float | None, subject: str
) -> Accuracy:
    """`again`, of what was made of a plan that the guard measured as `earlier`. It is held to the
    same goals. `score` is that of the user's metric, if there is one."""
    accuracy = replace(
        again,
        reference=earlier.reference,
        min_sqnr_db=earlier.min_sqnr_db,
        float_metric=earlier.float_metric,
    )
    worst = earlier.worst_sample_db
    if worst is not None and worst < (again.worst_sample_db or 0) - NOISE_DB:  # of a fitted sample
        accuracy = replace(accuracy, worst_sample_db=worst, worst_sample=earlier.worst_sample)
    require_floor(accuracy, goals.floor_db, subject)
    if goals.max_drop is None or accuracy.float_metric is None:
        return accuracy
    if score is None:
        score = again.agreement.value if again.agreement else 0.0
    accuracy = replace(accuracy, metric=score)
    if exceeds((earlier.float_metric or 0) - score, goals.max_drop):
        raise CheckError(
            f"in {subject}, {missed_metric(accuracy, goals.max_drop)}.",
            "It was not written. Raise --max-drop, or keep more in float with --exclude.",
        )
    return accuracy
