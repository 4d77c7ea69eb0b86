"""A plan with its simulated accuracy."""

from __future__ import annotations

import math
import statistics
from typing import NamedTuple

from trtq.accuracy.evaluate.metrics import decibels
from trtq.accuracy.guard import search
from trtq.plan.plan import Plan
from trtq.results import Accuracy

FAR_OFF_DB = 4.0  # between a plan's noise and its prediction
NOISE_DB = 1.0  # a smaller difference between two plans could be chance
ENOUGH_IF_IT_AGREES_DB = 30.0
_AGREES = 0.99


class Measured(NamedTuple):
    plan: Plan
    accuracy: Accuracy

    @property
    def sqnr_db(self) -> float:
        return -math.inf if self.accuracy.sqnr_db is None else self.accuracy.sqnr_db

    @property
    def low_db(self) -> float:
        """The figure that the floor is on."""
        return -math.inf if self.accuracy.low_db is None else self.accuracy.low_db

    @property
    def noise(self) -> float:
        """The mean over the readouts, which is what the gradient pass predicts."""
        figures = [each.sqnr_db for each in self.accuracy.readouts] or [self.sqnr_db]
        return statistics.fmean(10 ** (-each / 10) for each in figures)

    @property
    def excess_db(self) -> float:
        """Of its noise over what was predicted."""
        return -decibels(predicted_noise(self.plan), self.noise)

    @property
    def keeps_the_task(self) -> bool:
        """So that sparing would cost work for nothing."""
        agrees = self.accuracy.agreement is not None and self.accuracy.agreement.value >= _AGREES
        return self.sqnr_db >= (ENOUGH_IF_IT_AGREES_DB if agrees else search.GOOD_ENOUGH_DB)


def predicted_noise(plan: Plan) -> float:
    return sum(plan.layers[name].noise or 0.0 for name in plan.quantized_layers)
