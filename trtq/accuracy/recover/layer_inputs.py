"""What rounding needs of one layer's inputs: their correlations, and rows to check it on."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from trtq.accuracy.recover.gptq import feedback_of
from trtq.accuracy.recover.input_rows import Rows
from trtq.graph.signature import Array

Rotate: TypeAlias = Callable[[Array, int], Array]  # a matrix, along an axis

_WIDEST = 3072  # which bounds the memory: a wider layer has segments that ignore one another
_VALUES_AT_ONCE = 1 << 22


class LayerInputs:
    """A layer's `rows`, less each channel's `mean` and times its gain, and then perhaps rotated.
    `peaks` are the channels' largest magnitudes."""

    def __init__(
        self,
        rows: Rows,
        groups: int,
        mean: Array,
        gains: Array,
        peaks: Array,
        rotate: Rotate | None,
    ) -> None:
        taps, width = rows.fitted.shape[1] // len(mean), rows.fitted.shape[1] // groups
        # A power of two near the largest value, so that no square overflows.
        unit = float(np.ldexp(1.0, np.frexp(max(float((peaks * gains).max()), 1e-30))[1]))
        mean, factors = (
            np.repeat(each, taps).reshape(groups, 1, width).astype(np.float32)
            for each in (mean, gains / unit)
        )

        def prepared(stored: Array, part: slice) -> Array:
            """[group, row, input], in `unit`s"""
            if rotate is not None:  # which mixes the parts
                return rotate((stored.astype(np.float32) - mean[0]) * factors[0], 1)[None, :, part]
            grouped = stored.reshape(-1, groups, width)[:, :, part].swapaxes(0, 1)
            values = grouped.astype(np.float32, order="C")
            values -= mean[..., part]
            values *= factors[..., part]
            return np.asarray(values)

        def covariances(part: slice) -> Array:
            total, count = np.zeros(1, np.float32), max(_VALUES_AT_ONCE // len(peaks) // taps, 256)
            for start in range(0, len(rows.fitted), count):
                values = prepared(rows.fitted[start : start + count], part)
                product = values.swapaxes(1, 2) @ values
                total = np.add(product, total, out=product)
            return total

        self.segments, uncancelled = [], []
        length = math.ceil(width / math.ceil(width / _WIDEST))
        for part in (slice(start, start + length) for start in range(0, width, length)):
            feedback = feedback_of(covariances(part), len(rows.fitted))
            self.segments.append((part, feedback))
            uncancelled.append(feedback.uncancelled * unit**2 / len(rows.fitted))
        # [group, input]: the power of each that the inputs rounded after it do not share
        self.uncancelled = np.concatenate(uncancelled, axis=1)
        self._checked = prepared(rows.checked, slice(None))

    def noise(self, errors: Array) -> float:
        """Of `errors` in the weight, as [group, input, output], on runs that were not fitted to.
        It has no unit, and is for comparing."""
        return float(np.square(self._checked @ errors, dtype=np.float64).sum())
