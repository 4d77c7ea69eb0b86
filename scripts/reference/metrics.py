"""A task's metric with its sampling error, from the terms that score.py gives for each sample."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Terms = Sequence[Sequence[float]]
NAMES = {"unet": "Dice", "minilm": "cosine", "yolo": "F1 of boxes"}
NAMES |= dict.fromkeys(("distilgpt2", "smollm2"), "perplexity")
STANDARD_ERRORS = 2  # a difference within so many could be chance


class Estimate(NamedTuple):
    value: float
    error: float  # one standard error

    def __str__(self) -> str:
        digits = max(0, 1 - math.floor(math.log10(self.error))) if self.error else 3
        digits = min(digits, 4)
        return f"{self.value:.{digits}f} ± {self.error:.{digits}f}"


def name_of(model: str) -> str:
    return NAMES.get(model, "top-1")


def _jackknife(model: str, terms: Terms) -> tuple[float, np.ndarray]:
    """The metric, and what it is without each sample."""
    parts = np.array(terms, float)
    totals = np.vstack([parts.sum(0), parts.sum(0) - parts])
    values = totals[:, 0] / totals[:, 1]
    values = np.exp(np.minimum(values, 50)) if name_of(model) == "perplexity" else values
    return float(values[0]), values[1:]


def _error(without_each: np.ndarray) -> float:
    return math.sqrt((len(without_each) - 1) * float(without_each.var()))


def estimate(model: str, terms: Terms) -> Estimate:
    value, without_each = _jackknife(model, terms)
    return Estimate(value, _error(without_each))


def lead(model: str, ours: Terms, theirs: Terms) -> Estimate:
    """Positive if ours is better. Both are of the same samples, so it has a smaller error."""
    (a, without_a), (b, without_b) = _jackknife(model, ours), _jackknife(model, theirs)
    sign = -1 if name_of(model) == "perplexity" else 1
    return Estimate(sign * (a - b), _error(without_a - without_b))
