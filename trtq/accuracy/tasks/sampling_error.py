"""How much a figure would scatter on other samples."""

from __future__ import annotations

import math
from collections.abc import Sequence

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
