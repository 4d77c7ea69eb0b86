"""A task's real metric, against the user's labels."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from trtq.graph.signature import Array, Feed
from trtq.results import TaskScore


class Estimate(NamedTuple):
    """A score, and what it is with each of some groups of samples left out: the jackknife."""

    value: float
    without_each: Array
    samples: int


class LabelScorer(abc.ABC):
    name: ClassVar[str]  # of the metric
    chance: float = 0.0  # what guessing would score

    @abc.abstractmethod
    def answers(self, run: int, feed: Feed, outputs: Feed) -> list[Any]:
        """One for each sample of the run that has a label."""

    @abc.abstractmethod
    def estimate(self, answers: Sequence[Any]) -> Estimate:
        """It is first called with the float model's."""

    def compare(self, before: Estimate, after: Estimate) -> TaskScore:
        return TaskScore(
            name=self.name,
            float=before.value,
            quantized=after.value,
            count=after.samples,
            standard_error=_jackknife_error(after.without_each),
            error_of_change=_jackknife_error(after.without_each - before.without_each),
        )


def _jackknife_error(estimates: Array) -> float:
    return math.sqrt((len(estimates) - 1) * float(np.var(estimates))) if len(estimates) else 0.0
