"""What rounding needs of one layer's inputs: their correlations, and rows to check it on."""

from __future__ import annotations

import math

import numpy as np

from trtq.recover.gptq import feedback_of
from trtq.recover.input_rows import Rows
from trtq.signature import Array

_WIDEST = 3072  # which bounds the memory: a wider layer has segments that ignore one another


class LayerInputs:
    """A layer's `rows`, less each channel's `mean` and times its gain."""

    def __init__(self, rows: Rows, groups: int, mean: Array, gains: Array) -> None:
        taps, width = rows.fitted.shape[1] // len(mean), rows.fitted.shape[1] // groups
        mean, gains = (np.repeat(each, taps).reshape(groups, width) for each in (mean, gains))

        def prepared(stored: Array, part: slice) -> Array:
            """[group, row, input]"""
            grouped = stored.reshape(-1, groups, width)[:, :, part].swapaxes(0, 1)
            values = grouped.astype(np.float32, order="C")
            values -= mean[:, None, part].astype(np.float32)
            values *= gains[:, None, part].astype(np.float32)
            return np.asarray(values)

        self.segments, uncancelled = [], []
        length = math.ceil(width / math.ceil(width / _WIDEST))
        for part in (slice(start, start + length) for start in range(0, width, length)):
            values = prepared(rows.fitted, part)
            unit = float(max(values.max(), -values.min(), 1e-30))  # so that no square overflows
            values /= unit
            covariances = values.swapaxes(1, 2) @ values
            del values  # before the factors take as much memory again
            feedback = feedback_of(covariances, len(rows.fitted))
            self.segments.append((part, feedback))
            uncancelled.append(feedback.uncancelled * unit**2 / len(rows.fitted))
        # [group, input]: the power of each that the inputs rounded after it do not share
        self.uncancelled = np.concatenate(uncancelled, axis=1)
        self._checked = prepared(rows.checked, slice(None))

    def noise(self, errors: Array) -> float:
        """Of `errors` in the weight, as [group, input, output], on runs that were not fitted to."""
        return float(np.square(self._checked @ errors, dtype=np.float64).sum())
