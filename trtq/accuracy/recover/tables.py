"""For each channel of a tensor: how often each value occurs, and the sum of g**2 there.

A table is filled before its channels' peaks are known. So each channel counts against a power of
four, in bins that are evenly spaced in the square root. When a larger value arrives the power
rises, and pairs of bins merge exactly. At the end they are shared out among bins that reach just
to the peak, and are never the narrower ones.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from trtq.graph.signature import Array, Shape

BINS = 48
# Bin b holds magnitudes up to (b / 47)**2 of the channel's largest: fine at both ends.
CENTRES = (np.maximum(np.arange(BINS) - 0.5, 0) / (BINS - 1)) ** 2
SIGNED_CENTRES = np.concatenate([-CENTRES[:0:-1], CENTRES])  # a table has the bins of either sign
_FINE = 2 * (BINS - 1)  # bins of each sign, while a table grows
_SIGNED_FINE = np.arange(-_FINE, _FINE + 1)
_HALVINGS = _FINE.bit_length()  # after so many, one bin is left of each sign
_LEAST_PEAK = 1e-30
_EXACT_IN_FP32 = 1 << 14  # values of a channel in one run, which leaves room for all runs
_CHANNELS_AT_ONCE = 128
_CHUNK = 1 << 15  # stays in the processor's cache


class GrowingTable:
    """For a tensor whose runs are of about `shape`, as [before, channel, after].

    Counts are the real part of a cell and sum(g**2) the imaginary, so one pass adds both.
    """

    def __init__(self, shape: Shape) -> None:
        before, channels, after = shape
        dtype = np.complex64 if before * after <= _EXACT_IN_FP32 else np.complex128
        self._cells = np.zeros((channels, len(_SIGNED_FINE)), dtype)
        self._powers: Array | None = None  # of four, by channel

    def add(self, x: Array, g: Array, largest: Array) -> None:
        """Values and their gradients. `largest` has each channel's largest finite magnitude."""
        powers = self._reach(largest)
        squares = np.square(g)
        if not np.isfinite(squares.max(initial=0)):
            np.nan_to_num(squares, copy=False, posinf=0)
        width, cells = len(_SIGNED_FINE), self._cells
        zeros = np.arange(x.shape[1], dtype=np.float32)[:, None] * width + _FINE
        terms = np.ones(min(x.size, _CHUNK), cells.dtype)
        stretch = np.ldexp(np.float32(_FINE**2), -2 * powers)[:, None]
        for chunk in _chunks(x.shape):
            channels = chunk[1]
            bins = np.abs(x[chunk])
            bins *= stretch[channels]
            np.ceil(np.sqrt(bins, out=bins), out=bins)
            np.fmin(bins, _FINE, out=bins)
            np.copysign(bins, x[chunk], out=bins)
            bins += zeros[: bins.shape[1]]
            terms.imag[: bins.size] = squares[chunk].ravel()
            np.add.at(cells[channels].ravel(), bins.astype(np.intp).ravel(), terms[: bins.size])

    def _reach(self, largest: Array) -> Array:
        """Raise the channels' powers until they cover `largest`, and return them."""
        needed = (np.frexp(np.maximum(largest, _LEAST_PEAK))[1] + 1) // 2
        before = needed if self._powers is None else self._powers
        rises = np.clip(needed - before, 0, _HALVINGS)
        for rise in np.unique(rises[rises > 0]).tolist():
            bins, starts = _merging(rise)
            channels = np.flatnonzero(rises == rise)
            sums = np.add.reduceat(self._cells[channels], starts, axis=1)
            self._cells[channels] = 0
            self._cells[channels, _FINE + bins[0] : _FINE + bins[-1] + 1] = sums
        self._powers = np.maximum(before, needed)
        return self._powers

    def finished(self, peaks: Array) -> tuple[Array, Array]:
        """The counts and sum(g**2), as [channel, signed bin], for bins that end at `peaks`. Each
        fine bin is taken as evenly filled."""
        assert self._powers is not None
        reach = _FINE * np.sqrt(np.ldexp(peaks.astype(np.float64), -2 * self._powers))
        edges = np.minimum(reach[:, None] * np.linspace(0, 1, BINS), _FINE)
        edges[:, -1] = _FINE
        whole = np.minimum(edges.astype(np.intp), _FINE - 1)
        fractions, places = edges - whole, whole + np.arange(len(peaks))[:, None] * _FINE

        def shared_out(side: Array) -> Array:
            side = side.astype(np.complex128)
            if not side.any():
                return np.zeros((len(side), BINS - 1))
            below = side.cumsum(1).take(places) - (1 - fractions) * side.take(places)
            np.rint(below.real, out=below.real)
            return np.diff(below)

        with np.errstate(all="ignore"):
            negative = shared_out(self._cells[:, _FINE - 1 :: -1])[:, ::-1]
            positive = shared_out(self._cells[:, _FINE + 1 :])
            table = np.hstack([negative, self._cells[:, _FINE, None], positive], dtype=np.complex64)
        return np.fmax(table.real, 0), np.fmax(np.nan_to_num(table.imag, posinf=0), 0)


@functools.cache
def _merging(rise: int) -> tuple[Array, Array]:
    """The bins that are left when the power rises by so much, and the first old bin of each."""
    merged = np.sign(_SIGNED_FINE) * -(-np.abs(_SIGNED_FINE) // 2**rise)
    return np.unique(merged, return_index=True)


def _chunks(shape: Shape) -> Iterator[tuple[slice, slice, slice]]:
    """Parts of at most `_CHUNK` elements. Each has few channels, so that their cells stay in the
    processor's cache too."""
    before, channels, after = shape
    after_step = max(min(after, _CHUNK), 1)
    before_step = max(min(before, _CHUNK // (after_step * _CHANNELS_AT_ONCE)), 1)
    channel_step = _CHUNK // (before_step * after_step)

    def cut(size: int, step: int) -> list[slice]:
        return [slice(start, start + step) for start in range(0, size, step)]

    for some in cut(channels, channel_step):
        for rows, positions in itertools.product(cut(before, before_step), cut(after, after_step)):
            yield rows, some, positions
