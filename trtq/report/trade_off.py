"""Accuracy against the quantized share of the work, with the flags that take each point.

Only the result is measured. The other points scale its noise by each layer's predicted share.
"""

from __future__ import annotations

import math
import shlex
from typing import NamedTuple

from trtq.results import FLOAT_PRECISIONS, Layer, Report

_STEP_DB = 3.0
_MOST_STEPS = 5


class Point(NamedTuple):
    share: float
    sqnr_db: float
    flags: str  # none for the result itself


def trade_off(report: Report) -> list[Point]:
    """From the most quantized to the least. Empty if nothing was measured or predicted."""
    accuracy, work = report.accuracy, sum(layer.macs or 0 for layer in report.layers)
    ranked = [layer for layer in report.layers if layer.sqnr_db is not None and layer.macs]
    ranked.sort(key=lambda layer: _noise(layer) / (layer.macs or 1))
    quantized = [layer for layer in ranked if layer.precision not in FLOAT_PRECISIONS]
    if accuracy.sqnr_db is None or accuracy.low_db is None or not quantized:
        return []
    measured_db, predicted = accuracy.sqnr_db, sum(map(_noise, quantized))

    def point(layers: list[Layer], flags: str = "") -> Point:
        gain_db = 10 * math.log10(predicted / sum(map(_noise, layers)))
        return Point(sum(layer.macs or 0 for layer in layers) / work, measured_db + gain_db, flags)

    spared, points = [layer for layer in ranked if layer.spared], [point(quantized)]
    for count in range(1, min(len(spared), _MOST_STEPS) + 1):
        flags = " ".join(f"--include {shlex.quote(layer.name)}" for layer in spared[:count])
        points.insert(0, point([*quantized, *spared[:count]], flags))
    steps = 0
    for count in range(len(quantized) - 1, 0, -1):
        fewer = point(quantized[:count])
        if steps < _MOST_STEPS and fewer.sqnr_db >= points[-1].sqnr_db + _STEP_DB:
            floor_db = math.floor(accuracy.low_db + fewer.sqnr_db - measured_db)
            points.append(fewer._replace(flags=f"--min-sqnr {floor_db}"))
            steps += 1
    return points


def _noise(layer: Layer) -> float:
    return float(10 ** (-(layer.sqnr_db or 0.0) / 10))
