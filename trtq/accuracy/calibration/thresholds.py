"""Choosing the magnitude at which to clip, from a histogram alone."""

from __future__ import annotations

import numpy as np

from trtq.accuracy.calibration.histogram import Histogram
from trtq.graph.signature import Array
from trtq.targets.formats import INT8, Format

PERCENTILE = 99.99
_ENTROPY_BINS = 2048
_ENTROPY_LEVELS = 128
_CANDIDATES = 2.0 ** -(np.arange(16 * 12) / 16)  # of the largest value


def threshold(histogram: Histogram, method: str, format: Format) -> float:
    """0 for a tensor that was empty or all zero. With only a histogram, `auto` is `mse`."""
    if histogram.largest == 0 or method == "max":
        return histogram.largest
    if method == "percentile":
        return _percentile(histogram)
    if method == "entropy":
        return _entropy(histogram)
    return _least_squares(histogram, format)


def _percentile(histogram: Histogram) -> float:
    below = np.cumsum(histogram.counts)
    index = int(np.searchsorted(below, below[-1] * PERCENTILE / 100))
    return float(histogram.edges[index + 1]) if index else histogram.largest


# Rounding errors cancel in the next layer's sums. Clipping errors all point one way and add up.
CLIP_PENALTY = 4.0


def squared_errors(
    magnitudes: Array, thresholds: Array, format: Format, clip_penalty: float
) -> Array:
    """[threshold, magnitude]: the expected squared error of a value quantized at that threshold."""
    values, limits = magnitudes[None], thresholds[:, None]
    rounding = format.rms_error(values, limits / format.largest) ** 2
    return np.asarray(rounding + clip_penalty * np.maximum(values - limits, 0) ** 2)


def _least_squares(histogram: Histogram, format: Format) -> float:
    edges, used = histogram.edges, np.flatnonzero(histogram.counts[1:]) + 1
    thresholds = histogram.largest * _CANDIDATES
    errors = squared_errors((edges[used] + edges[used + 1]) / 2, thresholds, format, 1.0)
    return float(thresholds[np.argmin((errors * histogram.counts[used]).sum(1))])


def _entropy(histogram: Histogram) -> float:
    """TensorRT's search: the cut that loses least information when merged into 128 levels.

    P is the histogram up to the cut, with the outliers added to its last bin. Q is the same
    without them, each level spread evenly over its bins that are not empty. Within a level Q is
    constant, so the divergence of every cut follows from running sums.
    """
    counts = np.rint(histogram.linear(_ENTROPY_BINS))
    counts[0] = counts[1]  # zeros are exact at any scale
    total = counts.sum()
    if not total:
        return histogram.largest

    def running(values: Array) -> Array:
        return np.append(0, np.cumsum(values))

    def log(values: Array) -> Array:
        return np.log(np.maximum(values, 1e-300))

    mass, filled, own = running(counts), running(counts > 0), running(counts * log(counts))
    cuts = np.arange(_ENTROPY_LEVELS, _ENTROPY_BINS + 1)
    bounds = -(-cuts[:, None] * np.arange(_ENTROPY_LEVELS + 1) // _ENTROPY_LEVELS)
    level_mass = np.diff(mass[bounds])
    log_q = log(level_mass / np.maximum(np.diff(filled[bounds]), 1))
    last, outliers = counts[cuts - 1], total - mass[cuts]
    p_log_p = own[cuts - 1] + (last + outliers) * log(last + outliers)
    p_log_q = (level_mass * log_q).sum(1) + outliers * log_q[:, -1]
    divergence = (p_log_p - p_log_q) / total + log(mass[cuts] / total)
    divergence[(last == 0) & (outliers > 0)] = np.inf  # Q is 0 where P is not
    best = np.flatnonzero(divergence <= divergence.min() + 1e-12)[-1]
    return float(cuts[best] / _ENTROPY_BINS * histogram.largest)


def refitted_step(histogram: Histogram, step: float, reach: float) -> float:
    """The INT8 step for a tensor that another tool quantized with `step`, up to `reach`.

    It stays the same, which rounds nothing twice, unless clipping at 127 steps costs more.
    """
    refitted = min(threshold(histogram, "auto", INT8), reach)
    edges = np.minimum(histogram.edges, reach)
    magnitudes = (edges[:-1] + edges[1:]) / 2
    changed = squared_errors(magnitudes, np.array([refitted]), INT8, CLIP_PENALTY)[0]
    clipped = CLIP_PENALTY * np.maximum(magnitudes - INT8.largest * step, 0) ** 2
    keep = (clipped * histogram.counts).sum() <= (changed * histogram.counts).sum()
    return step if keep else refitted / INT8.largest
