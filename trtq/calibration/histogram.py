"""A histogram of magnitudes that needs no range in advance.

Bins are read off the float's own bits. The octave that holds the largest value has 1,024 bins,
each one below it half as many, down to 32, for 24 octaves; bin 0 takes everything smaller. When a
larger value arrives, old bins nest exactly in the new ones. Merging is therefore exact: the result
depends on the values alone, not on their order or on how they were batched.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from trtq.signature import Array

_SHIFT = 13  # leaves the exponent and 10 bits of the mantissa
_OCTAVE = 1024
_OCTAVES = 24
_INFINITY = 0x7F800000
_CHUNK = 1 << 17  # stays in the processor's cache
_STARTS = np.concatenate(
    [[0]]
    + [
        1 + octave * _OCTAVE + np.arange(0, _OCTAVE, min(1 << (_OCTAVES - 1 - octave), 32))
        for octave in range(_OCTAVES)
    ]
)
_FINE_BINS = 1 + _OCTAVES * _OCTAVE
BINS = len(_STARTS)


@dataclass(frozen=True)
class Histogram:
    """`largest` is the largest finite magnitude. Infinities are noted, and left out of `counts`."""

    counts: Array
    largest: float
    has_infinity: bool = False

    @staticmethod
    def of(values: Array, weights: Array | None = None) -> Histogram:
        """Raises ValueError for NaN."""
        flat = np.ascontiguousarray(values, np.float32).reshape(-1)
        largest = float(np.maximum(flat.max(initial=0), -flat.min(initial=0)))
        if np.isnan(largest):
            raise ValueError("NaN")
        if np.isinf(largest):
            finite = Histogram.of(flat[np.isfinite(flat)])
            return Histogram(finite.counts, finite.largest, True)
        floor, fine = _floor(largest), np.zeros(_FINE_BINS, np.int64)
        for start in range(0, len(flat), _CHUNK):
            part = slice(start, start + _CHUNK)
            index = flat[part].view(np.int32) & 0x7FFFFFFF
            index >>= _SHIFT
            index -= floor
            np.clip(index, 0, _FINE_BINS, out=index)
            counts = np.bincount(index, None if weights is None else weights[part], _FINE_BINS)
            fine += counts.astype(np.int64, copy=False)
        return Histogram(np.add.reduceat(fine, _STARTS), abs(largest))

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
