"""A histogram of magnitudes that needs no range in advance.

Bins are read off the float's own bits. The two octaves up to the largest value have 1,024 bins
each, and each one below half as many, down to 32, for 24 octaves; bin 0 takes everything smaller.
When a larger value arrives, old bins nest exactly in the new ones. Merging is therefore exact: the
result depends on the values alone, not on their order or on how they were batched.
"""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtq.signature import Array

_SHIFT = 13  # leaves the exponent and 10 bits of the mantissa
_OCTAVE = 1024
_OCTAVES = 24
_THINNED_FROM = 1 << 22
_INFINITY = 0x7F800000
_CHUNK = 1 << 15  # stays in the processor's cache
_STARTS = np.concatenate(
    [[0]]
    + [
        1 + octave * _OCTAVE + np.arange(0, _OCTAVE, min(1 << max(_OCTAVES - 2 - octave, 0), 32))
        for octave in range(_OCTAVES)
    ]
)
_FINE_BINS = 1 + _OCTAVES * _OCTAVE
BINS = len(_STARTS)


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.arrays = np.zeros(1 << (32 - _SHIFT), np.int64), np.empty(_CHUNK, np.intp)


_scratch = _Scratch()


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
        # Count under the sign and all exponents, which takes one shift, and read only the window.
        table, buffer = _scratch.arrays
        start = _floor(largest) + 1
        windows = [table[sign + start :][: _FINE_BINS - 1] for sign in (0, len(table) // 2)]
        for window in windows:
            window[:] = 0
        bits = flat.view(np.uint32)
        for begin in range(0, len(bits), _CHUNK):
            part = bits[begin : begin + _CHUNK]
            index = np.right_shift(part, _SHIFT, out=buffer[: len(part)])
            np.add.at(table, index, 1 if weights is None else weights[begin : begin + _CHUNK])
        counts = np.add.reduceat(windows[0] + windows[1], _STARTS[1:] - 1)
        total = len(flat) if weights is None else weights.sum()
        return Histogram(np.append(total - counts.sum(), counts), abs(largest))

    @staticmethod
    def of_batch(values: Array, samples: int) -> Histogram:
        """Where all `samples` together have millions of values, count only every few of
        them, and each sample's extremes.

        The stride shares no factor with a sample's size, so it visits all rows and columns. Order
        and batching still make no difference.
        """
        size = math.prod(values.shape[1:])
        stride = next((prime for prime in (5, 7, 11, 13) if size % prime), 1)
        if size < _CHUNK or size * samples < _THINNED_FROM or not len(values):
            return Histogram.of(values)
        rows = values.reshape(len(values), size)
        extremes = np.stack([rows.max(1), rows.min(1)])
        if not np.isfinite(extremes).all():
            return Histogram.of(values)
        thinned = Histogram.of(rows[:, ::stride])
        return Histogram(thinned.counts * stride, thinned.largest) + Histogram.of(extremes)

    def __add__(self, other: Histogram) -> Histogram:
        largest = max(self.largest, other.largest)
        counts = self._counts_under(largest) + other._counts_under(largest)
        return Histogram(counts, largest, self.has_infinity or other.has_infinity)

    def _counts_under(self, largest: float) -> Array:
        rise = _floor(largest) - _floor(self.largest)
        if not rise:
            return self.counts
        counts = np.zeros(BINS, np.int64)
        moved = np.searchsorted(_STARTS, np.maximum(_STARTS - rise, 0), side="right") - 1
        np.add.at(counts, moved, self.counts)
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


def _floor(largest: float) -> int:
    """The shifted bits just under the lowest octave that is kept apart."""
    exponent = max(int(np.float32(abs(largest)).view(np.int32)) >> 23, _OCTAVES)
    return (exponent + 1 - _OCTAVES) * _OCTAVE - 1
