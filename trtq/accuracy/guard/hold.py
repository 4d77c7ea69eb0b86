"""Holding a variant to the goals: by search while there are samples, and later from its record."""

from __future__ import annotations

from trtq.accuracy.evaluate.evaluator import Evaluator, Figure
from trtq.accuracy.evaluate.goals import ALLOW_IT, MOST_DISAGREEMENT, missed_agreement
from trtq.accuracy.evaluate.variant import Variant
from trtq.accuracy.guard.costs import sparing_costs
from trtq.accuracy.guard.focus import blaming, focused
from trtq.accuracy.guard.guard import Guard, MetricTarget
from trtq.accuracy.guard.measured import Measured
from trtq.accuracy.guard.sparing import Sparing
from trtq.errors import CheckError
from trtq.plan.complete import one_scale_layers
from trtq.plan.moves import to_float
from trtq.plan.plan import Plan
from trtq.plan.token_scales import per_token_layers, with_input
from trtq.results import Accuracy
from trtq.samples.split import split_runs
from trtq.targets.formats import INT8, SCALINGS


def guard_for(variant: Variant, evaluator: Evaluator, metric: MetricTarget | None = None) -> Guard:
    """One that tries other plans on the same graph, target and interface. `metric` is a goal to
    hold if the user set none."""

    def measure(plan: Plan, label: str, needs_db: float) -> Accuracy:
        return evaluator.accuracy(variant.with_plan(plan), label, needs_db)

    def score(measured: Measured) -> float:
        return evaluator.scored(variant.with_plan(measured.plan)).metric or 0.0

    def fp16_nodes(plan: Plan) -> list[str]:
        narrow = variant.with_plan(plan).as_run().completed()[1].fp16
        return [node.name for node in variant.source.nodes if node.name in narrow]

    goals = evaluator.goals
    if goals.max_drop is not None:
        metric = MetricTarget(score, evaluator.float_metric, goals.max_drop)
    rounds_io = bool(variant.interface.fp16)
    return Guard(
        variant.source, measure, evaluator.floor_db, metric, fp16_nodes, rounds_io=rounds_io
    )


def hold(variant: Variant, evaluator: Evaluator, label: str = "Measuring accuracy") -> Variant:
    """`variant`, with the least moved to float that meets the goals. It is recorded in the
    evaluator's `figures`. With no samples and no record, it is returned as it is."""
    accuracy = evaluator.accuracy(variant, label)
    if accuracy.sqnr_db is None:
        return variant
    figures, key = evaluator.figures, variant.key
    if evaluator.can_measure and (key not in figures or figures[key].failure):
        try:
            figures[key] = _searched(variant, evaluator)
        except CheckError as error:
            figures[key] = Figure(accuracy, failure=error.problem)
            raise
    result = _with_moves(variant, figures[key]) if key in figures else variant
    if evaluator.can_measure:
        figures.setdefault(result.key, Figure(evaluator.scored(result)))
    return result


def meeting_the_goals(variant: Variant, evaluator: Evaluator) -> Variant:
    """Like `hold`, for a step on the way to a plan, which needs no record."""
    return _with_moves(variant, _searched(variant, evaluator))


def _searched(variant: Variant, evaluator: Evaluator) -> Figure:
    """Raises CheckError if no move meets the goals."""
    assert evaluator.samples is not None
    graph, plan, guard = variant.source, variant.plan, guard_for(variant, evaluator)
    costs = sparing_costs(graph, plan, evaluator.shapes)
    start = Measured(plan, evaluator.accuracy(variant))
    if coarse := one_scale_layers(plan, variant.target):
        start = Sparing(graph, guard.measure, costs=costs).by_measurement(blaming(start, coarse))
    start = focused(
        graph,
        start,
        evaluator.floor_db,
        evaluator.samples,
        split_runs(evaluator.samples).fitted,
        shapes=evaluator.shapes,
        readout=evaluator.judge().readout,
        deciding=evaluator.judge().tensors.deciding,
        device=evaluator.goals.criteria.device,
    )
    held = guard.hold(start, costs)
    if fp16 := evaluator.agreement_to_reach(variant, held.accuracy):
        target = MetricTarget(_agreement, fp16.value, MOST_DISAGREEMENT, is_default=True)
        held = guard_for(variant, evaluator, target).hold(held, costs)
    found = held.plan
    moved = [name for name in plan.quantized_layers if found.layers[name].spared]
    return Figure(
        evaluator.accuracy(variant),
        spared={n: found.layers[n].reason for n in moved if not found.layers[n].is_quantized},
        widened={name: reason for name, reason in found.fp32.items() if name not in plan.fp32},
        scalings={
            name: spec.scaling
            for name, spec in per_token_layers(found).items()
            if spec != plan.layers[name].activations
        },
    )


def _agreement(measured: Measured) -> float:
    return measured.accuracy.agreement.value if measured.accuracy.agreement else 0.0


def _with_moves(variant: Variant, figure: Figure) -> Variant:
    """A layer that the user has pinned since stays as it is."""
    plan = variant.plan
    spared = {
        name: reason
        for name, reason in figure.spared.items()
        if name in plan.layers and not plan.layers[name].pinned
    }
    if not (spared or figure.widened or figure.scalings):
        return variant
    plan = plan.with_layers(
        {
            name: with_input(plan.layers[name], SCALINGS[scaling])
            for name, scaling in figure.scalings.items()
            if name in plan.layers and scaling in plan.layers[name].noise_by_input
            if plan.layers[name].format is INT8
        }
    )
    plan = to_float(variant.source, plan, spared, spared=True)
    return variant.with_plan(plan.widening(figure.widened))


def require_held(variant: Variant, accuracy: Accuracy, evaluator: Evaluator, subject: str) -> None:
    figure = evaluator.figures.get(variant.key) if evaluator.figures else None
    if figure and figure.failure:
        remedy = "Nothing was written. Calibrate again with --calib and a lower --min-sqnr."
        raise CheckError(f"for {subject}, {figure.failure}", remedy)
    evaluator.goals.require(accuracy, subject)
    if (fp16 := evaluator.agreement_to_reach(variant, accuracy)) and accuracy.agreement:
        missed = missed_agreement(accuracy.agreement.value, fp16.value)
        raise CheckError(
            f"in {subject}, {missed}.", f"It was not written. To accept that, {ALLOW_IT}."
        )
