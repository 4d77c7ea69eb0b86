"""Keep a few cheap, harmful layers in float, where that gains enough."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from trtq.accuracy.evaluate.metrics import decibels
from trtq.accuracy.guard import search
from trtq.accuracy.guard.costs import SparingCosts
from trtq.accuracy.guard.measured import (
    ENOUGH_IF_IT_AGREES_DB,
    NOISE_DB,
    Measured,
    predicted_noise,
)
from trtq.graph.ir import Graph
from trtq.plan.moves import to_float
from trtq.plan.plan import Plan

_POOR_DB = 25.0  # below it a task's answers change, so any gain beyond chance is worth sparing for
_WORTH_THE_BYTES_DB = 0.5
# A poor result may give up this much of the MACs, where that gains this much more than the usual.
_MOST_MACS_IF_POOR, _WORTH_MORE_MACS_DB = 0.09, 4.0
_BORNE_OUT_DB = 2.5  # between a measurement and its prediction
_SURE_DB = 1.5  # by which a prediction must clear a threshold, to stand in for a simulation


class _Trial(NamedTuple):
    layers: list[str]
    least_gain_db: float
    reason: str = "spared: it causes much error for little work"


class Sparing:
    """`measure` is the guard's. `other_noise` is predicted noise that no layer answers for."""

    def __init__(
        self,
        graph: Graph,
        measure: Callable[[Plan, str, float], Measured],
        other_noise: float = 0.0,
        costs: SparingCosts = search.UNKNOWN_COSTS,
    ) -> None:
        self._graph, self._measure = graph, measure
        self._other_noise, self._costs = other_noise, costs

    def by_measurement(self, start: Measured) -> Measured:
        """`start`, or a plan with some of its layers spared that measures better."""
        if start.keeps_the_task:
            return start
        usual = self._first_that_gains(start.plan, start, self._usual_trials(start))
        return self._first_that_gains(start.plan, usual, self._wider_trials(start.plan, usual))

    def by_prediction(self, plan: Plan) -> Measured | None:
        """Where sparing plainly pays, `plan` itself need not be simulated. None if it is not plain,
        or if the simulation of the spared plan does not bear the predictions out."""
        layers = search.cheap_and_harmful(plan, self._other_noise, self._costs, search.MOST_MACS)
        if self._costs.growth or not layers:
            return None
        trial = _Trial(layers, search.WORTHWHILE_DB)
        before, after = self._predicted_db(plan), self._predicted_db(self._spared(plan, trial))
        is_needed = before + _BORNE_OUT_DB < ENOUGH_IF_IT_AGREES_DB
        if not (is_needed and after - before >= _least_gain_db(before) + _SURE_DB):
            return None
        usual = self._measured(plan, trial)
        if abs(decibels(1.0, usual.noise) - after) > _BORNE_OUT_DB:
            return None
        return self._first_that_gains(plan, usual, self._wider_trials(plan, usual))

    def _first_that_gains(self, plan: Plan, best: Measured, trials: list[_Trial]) -> Measured:
        for trial in trials:
            measured = self._measured(plan, trial, best.sqnr_db + trial.least_gain_db)
            if measured.sqnr_db - best.sqnr_db >= trial.least_gain_db:
                return measured
        return best

    def _spared(self, plan: Plan, trial: _Trial) -> Plan:
        return to_float(self._graph, plan, dict.fromkeys(trial.layers, trial.reason), spared=True)

    def _measured(self, plan: Plan, trial: _Trial, needs_db: float = -math.inf) -> Measured:
        label = f"Trying {len(trial.layers)} of the layers in float"
        return self._measure(self._spared(plan, trial), label, needs_db)

    def _predicted_db(self, plan: Plan) -> float:
        return decibels(1.0, predicted_noise(plan) + self._other_noise)

    def _usual_trials(self, start: Measured) -> list[_Trial]:
        plan, costs = start.plan, self._costs
        if costs.growth:
            layers = search.harmful_for_their_size(plan, costs)
            budget = f"{search.MOST_GROWTH:.0%} more bytes in all"
            reason = f"spared: it causes much error for its size, within a budget of {budget}"
            return [_Trial(layers, _WORTH_THE_BYTES_DB, reason)] if layers else []
        harmful = search.cheap_and_harmful(plan, self._other_noise, costs, search.MOST_MACS)
        costless = search.without_work(plan, harmful, costs)
        least_gain_db, trials = _least_gain_db(start.sqnr_db), []
        if harmful != costless and self._may_gain(start, harmful, least_gain_db):
            trials.append(_Trial(harmful, least_gain_db))
        if costless:
            trials.append(_Trial(costless, least_gain_db=0.0))
        return trials

    def _wider_trials(self, plan: Plan, usual: Measured) -> list[_Trial]:
        """For a result that is still poor with the `usual` layers of `plan` spared."""
        if usual.sqnr_db >= _POOR_DB or self._costs.growth:
            return []
        layers = search.cheap_and_harmful(plan, self._other_noise, self._costs, _MOST_MACS_IF_POOR)
        trial = _Trial(layers, _WORTH_MORE_MACS_DB)
        gain_db = self._predicted_db(self._spared(plan, trial)) - self._predicted_db(usual.plan)
        return [trial] if gain_db > trial.least_gain_db else []

    def _may_gain(self, start: Measured, layers: list[str], gain_db: float) -> bool:
        """Whether sparing `layers` would gain that much at best: if they cause twice what is
        predicted of them, and all the noise that nothing predicted."""
        measured, predicted = start.noise, predicted_noise(start.plan) + self._other_noise
        theirs = sum(start.plan.layers[name].noise or 0.0 for name in layers)
        left = min(predicted, measured) * (1 - 2 * theirs / predicted)
        return left <= measured * 10 ** (-gain_db / 10)


def _least_gain_db(sqnr_db: float) -> float:
    return NOISE_DB if sqnr_db < _POOR_DB else search.WORTHWHILE_DB
