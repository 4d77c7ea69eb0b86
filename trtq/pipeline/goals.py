"""What a run's result is judged against, and what it must reach."""

from __future__ import annotations

from dataclasses import replace

from trtq.accuracy.evaluate.judge import Criteria
from trtq.accuracy.evaluate.user_metric import UserMetric, load_metric
from trtq.options import QuantizeOptions, given_flags
from trtq.pipeline.model import Model, users_graph
from trtq.pipeline.sources.guarding import Goals


def criteria_for(model: Model, device: str) -> Criteria:
    return Criteria(original=users_graph(model), is_quantized=model.is_quantized, device=device)


def goals_for(model: Model, options: QuantizeOptions, floor_db: float) -> Goals:
    """Loads the user's metric, and runs it on the model if it has data of its own."""
    criteria = criteria_for(model, options.device)
    criteria = replace(criteria, is_required=bool(given_flags(options, "min_sqnr", "metric")))
    goals = Goals(criteria=criteria, floor_db=floor_db, max_drop=options.max_drop)
    if options.metric is None:
        return goals
    if isinstance(options.metric, str):
        return replace(goals, criteria=replace(criteria, task=options.metric))
    models = [criteria.original or model.standard, model.standard]
    metric = load_metric(options.metric, models, model.is_quantized, options.device)
    if isinstance(metric, UserMetric):
        return replace(goals, metric=metric)
    return replace(goals, criteria=replace(criteria, task=metric))
