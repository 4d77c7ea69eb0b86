"""A histogram of magnitudes that needs no range in advance.

Bins are read off the float's own bits. The two octaves up to the largest value have 1,024 bins
each, and each one below half as many, down to 32, for 24 octaves; bin 0 takes everything smaller.
When a larger value arrives, old bins nest exactly in the new ones. Merging is therefore exact: the
result depends on the values alone, not on their order or on how they were batched.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtq.graph.signature import Array
from trtq.ort.on_device import Values, on_host, picked

_SHIFT = 13  # leaves the exponent and 10 bits of the mantissa
_OCTAVE = 1024
_OCTAVES = 24
_ENOUGH_VALUES = 800_000  # in all samples: 80 of them lie past the 99.99th percentile
LEAST_THINNED = 1 << 13  # values of one sample
_FEWEST_PICKED = 1 << 11
_INFINITY = 0x7F800000
_CHUNK = 1 << 15  # stays in the processor's cache
_MAGNITUDE = 0x7FFFFFFF  # all bits but the sign
_STARTS = np.concatenate(
    [[0]]
    + [
        1 + octave * _OCTAVE + np.arange(0, _OCTAVE, min(1 << max(_OCTAVES - 2 - octave, 0), 32))
        for octave in range(_OCTAVES)
    ]
)
_FINE_BINS = 1 + _OCTAVES * _OCTAVE
BINS = len(_STARTS)
_BIN_OF_FINE = np.searchsorted(_STARTS, np.arange(_FINE_BINS), side="right") - 1


@dataclass(frozen=True)
class Histogram:
    """`largest` is the largest finite magnitude. Infinities are noted, and left out of `counts`."""

    counts: np.ndarray[Any, Any]
    largest: float
    has_infinity: bool = False

    def __post_init__(self) -> None:
        if self.counts.shape != (BINS,):
            raise ValueError(f"a histogram has {self.counts.size} bins, not {BINS}")

    @staticmethod
    def of(values: Array, weights: Array | None = None) -> Histogram:
        """`weights` are whole numbers. Raises ValueError for NaN."""
        flat = np.ascontiguousarray(values, np.float32).reshape(-1)
        largest = float(np.maximum(flat.max(initial=0), -flat.min(initial=0)))
        if np.isnan(largest):
            raise ValueError("NaN")
        if np.isinf(largest):
            finite = Histogram.of(flat[np.isfinite(flat)])
            return Histogram(finite.counts, finite.largest, True)
        return Histogram(_counts(flat, largest, weights), abs(largest))

    @staticmethod
    def of_batch(values: Values, extremes: Array, rows: float) -> Histogram:
        """Where all runs' `rows` together have millions of values, count only one in every few,
        and each row's `extremes`. Order and batching still make no difference."""
        size, largest = math.prod(values.shape[1:]), float(np.abs(extremes).max(initial=0))
        stride = int(size * rows / _ENOUGH_VALUES)
        if stride < 2 or size < LEAST_THINNED or not math.isfinite(largest):
            return Histogram.of(on_host(values))
        stride = min(stride, size // _FEWEST_PICKED)
        some = picked(values, (values.shape[0], size), _one_in_every(stride, size))
        thinned = _counts(some.astype(np.float32, copy=False).ravel(), largest)
        return Histogram(stride * thinned + _counts(extremes.astype(np.float32), largest), largest)

    def __add__(self, other: Histogram) -> Histogram:
        largest = max(self.largest, other.largest)
        counts = self._counts_under(largest) + other._counts_under(largest)
        return Histogram(counts, largest, self.has_infinity or other.has_infinity)

    def _counts_under(self, largest: float) -> Array:
        rise = _floor(largest) - _floor(self.largest)
        if not rise:
            return self.counts
        counts = np.zeros(BINS, np.int64)
        np.add.at(counts, _bins_after(rise), self.counts)
        return counts

    @property
    def edges(self) -> Array:
        """One more than there are bins, from 0 to `largest`."""
        bits = (np.append(_STARTS, _FINE_BINS) + _floor(self.largest)) << _SHIFT
        edges = np.clip(bits, 0, _INFINITY).astype(np.int32).view(np.float32).astype(np.float64)
        edges[0] = 0
        return np.minimum(edges, self.largest)

    def linear(self, bins: int) -> Array:
        """Counts in equal bins from 0 to `largest`, taking each of our bins as evenly filled."""
        below = np.append(0, np.cumsum(self.counts)).astype(np.float64)
        points = np.interp(np.linspace(0, self.largest, bins + 1), self.edges, below)
        points[0], points[-1] = 0, below[-1]
        return np.diff(points)


def _counts(values: Array, largest: float, weights: Array | None = None) -> Array:
    """Of a vector of FP32 values, none of them above `largest` in magnitude."""
    counts, bits, floor = np.zeros(BINS, np.int64), values.view(np.int32), _floor(largest)
    for start in range(0, len(bits), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        fine = bits[chunk] & _MAGNITUDE
        fine >>= _SHIFT
        fine -= floor
        bins = _BIN_OF_FINE.take(fine, mode="clip")
        found = np.bincount(bins, None if weights is None else weights[chunk], BINS)
        counts += found.astype(np.int64, copy=False)
    return counts


@functools.lru_cache(64)
def _one_in_every(stride: int, size: int) -> Array:
    """Each at random within its stretch, so that no row or column is passed over."""
    starts = np.arange(0, size - stride + 1, stride)
    return starts + np.random.default_rng(0).integers(stride, size=len(starts))


@functools.cache
def _bins_after(rise: int) -> Array:
    """Where each bin goes when the largest value rises by so many fine bins."""
    return np.asarray(_BIN_OF_FINE[np.maximum(_STARTS - rise, 0)])


def _floor(largest: float) -> int:
    """The shifted bits just under the lowest octave that is kept apart."""
    exponent = max(int(np.float32(abs(largest)).view(np.int32)) >> 23, _OCTAVES)
    return (exponent + 1 - _OCTAVES) * _OCTAVE - 1
