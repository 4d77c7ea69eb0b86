"""Running totals of how far one tensor is from its reference."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtq.results import OutputAccuracy
from trtq.signature import Array

SQNR_CAP_DB = 200.0
_PARTS_DIFFER = 16.0  # in power: parts closer than this are one quantity


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return SQNR_CAP_DB
    if not (signal > 0 and math.isfinite(noise)):
        return -SQNR_CAP_DB
    return max(-SQNR_CAP_DB, min(SQNR_CAP_DB, 10 * math.log10(signal / noise)))


@dataclass
class Tally:
    count: int = 0
    signal: float = 0.0
    noise: float = 0.0
    product: float = 0.0
    largest_error: float = 0.0
    rows: int = 0
    rows_agreeing: int = 0

    def add(self, want: Array, got: Array) -> None:
        """An infinity or NaN is right only where the reference has the same."""
        if want.shape != got.shape:
            self.noise = self.largest_error = math.inf
            return
        if (axis := _class_axis(want)) is not None:
            agreeing = want.argmax(axis) == got.argmax(axis)
            self.rows += agreeing.size
            self.rows_agreeing += int(agreeing.sum())
        want, got = (np.asarray(each, np.float64).ravel() for each in (want, got))
        if not (finite := np.isfinite(want) & np.isfinite(got)).all():
            if not np.array_equal(want[~finite], got[~finite], equal_nan=True):
                self.noise = self.largest_error = math.inf
            want, got = want[finite], got[finite]
        error = got - want
        self.count += want.size
        self.signal += float(np.einsum("i,i", want, want))
        self.noise += float(np.einsum("i,i", error, error))
        self.product += float(np.einsum("i,i", want, got))
        self.largest_error = max(self.largest_error, float(np.abs(error).max(initial=0)))

    def __add__(self, other: Tally) -> Tally:
        sums: dict[str, Any] = {
            name: value + vars(other)[name] for name, value in vars(self).items()
        }
        sums["largest_error"] = max(self.largest_error, other.largest_error)
        return Tally(**sums)

    @property
    def power(self) -> float:
        return self.signal / max(self.count, 1)

    def result(self, name: str) -> OutputAccuracy:
        got = self.noise + 2 * self.product - self.signal
        norms = math.sqrt(self.signal * got) if 0 < got < math.inf else 0
        return OutputAccuracy(
            name=name,
            sqnr_db=round(decibels(self.signal, self.noise), 2),
            cosine=min(1.0, self.product / norms) if norms else float(self.noise == 0),
            max_error=min(self.largest_error, float(np.finfo(np.float32).max)),
            top1_agreement=self.rows_agreeing / self.rows if self.rows else None,
        )


def _class_axis(values: Array) -> int | None:
    """The last axis of [batch, class] and [batch, token, class]; axis 1 of images."""
    axis = {2: 1, 3: 2, 4: 1, 5: 1}.get(values.ndim)
    return axis if axis and values.size and values.shape[axis] > 1 else None


def merge_alike(parts: list[Tally]) -> list[list[int]]:
    """The indices of `parts`, gathered by like power. An all-zero part joins the faintest."""
    groups: list[list[int]] = []
    for index in sorted(range(len(parts)), key=lambda i: -parts[i].power):
        power = parts[index].power
        if groups and (not power or parts[groups[-1][0]].power < _PARTS_DIFFER * power):
            groups[-1].append(index)
        else:
            groups.append([index])
    return sorted(map(sorted, groups))
