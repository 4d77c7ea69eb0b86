"""How much a figure would scatter on other samples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np


def ratio_error(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """The standard error of r = sum(numerators) / sum(denominators), over n independent samples:

    sqrt(n / (n - 1) * sum((numerator - r * denominator)²)) / sum(denominators)
    """
    top, bottom, count = np.asarray(numerators), np.asarray(denominators), len(numerators)
    if count < 2 or not bottom.sum():
        return 0.0
    residuals = top - top.sum() / bottom.sum() * bottom
    return float(math.sqrt(count / (count - 1) * np.square(residuals).sum()) / bottom.sum())


@dataclass
class Ratio:
    """A mean over things that come in groups, such as the tokens of a sentence."""

    totals: list[float] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)

    def add(self, total: float, count: int) -> None:
        self.totals.append(total)
        self.counts.append(count)

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def value(self) -> float:
        return sum(self.totals) / self.count

    @property
    def standard_error(self) -> float:
        return ratio_error(self.totals, self.counts)
