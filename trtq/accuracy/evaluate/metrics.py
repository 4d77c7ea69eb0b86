"""How far one tensor is from its reference, and how sure that figure is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtq.accuracy.tasks.sampling_error import ratio_error
from trtq.graph.signature import Array
from trtq.results import OutputAccuracy

SQNR_CAP_DB = 200.0
# Student's t at 90%, one-sided, by degrees of freedom. It falls to 1.28 for many.
_T90 = {1: 3.08, 2: 1.89, 3: 1.64, 4: 1.53, 6: 1.44, 10: 1.37, 30: 1.31}
# The spread of a few samples misses the rare ones that cause much of the error. On the reference
# models, evaluation data fell short by up to about this, over the root of the number of samples.
_UNSEEN_TAIL_DB = 8.0
_FITTED_DB = 2.0  # no sample that the ranges were fitted to exceeds them, and fresh ones do


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return SQNR_CAP_DB
    if not (signal > 0 and math.isfinite(noise)):
        return -SQNR_CAP_DB
    return max(-SQNR_CAP_DB, min(SQNR_CAP_DB, 10 * math.log10(signal / noise)))


@dataclass
class Tally:
    """Sums over elements. `signal` is the reference's `energy` without its constants."""

    count: int = 0
    signal: float = 0.0
    noise: float = 0.0
    energy: float = 0.0
    product: float = 0.0
    largest_error: float = 0.0

    @staticmethod
    def of(want: Array, got: Array, constant: Array | None = None) -> Tally:
        """An infinity or NaN is right only where the reference has the same."""
        want, got = (np.asarray(each, np.float64).ravel() for each in (want, got))
        varying = want if constant is None else want - constant.ravel()
        finite, is_broken = np.isfinite(want) & np.isfinite(got), False
        if not finite.all():
            is_broken = not np.array_equal(want[~finite], got[~finite], equal_nan=True)
            want, got, varying = want[finite], got[finite], varying[finite]
        error = got - want
        return Tally(
            count=want.size,
            signal=float(np.einsum("i,i", varying, varying)),
            noise=math.inf if is_broken else float(np.einsum("i,i", error, error)),
            energy=float(np.einsum("i,i", want, want)),
            product=float(np.einsum("i,i", want, got)),
            largest_error=math.inf if is_broken else float(np.abs(error).max(initial=0)),
        )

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
        energy_of_got = self.noise + 2 * self.product - self.energy
        norms = math.sqrt(self.energy * energy_of_got) if 0 < energy_of_got < math.inf else 0
        return OutputAccuracy(
            name=name,
            sqnr_db=round(decibels(self.signal, self.noise), 2),
            cosine=min(1.0, self.product / norms) if norms else float(self.noise == 0),
            max_error=min(self.largest_error, float(np.finfo(np.float32).max)),
        )


def low_end_db(samples: Sequence[Tally], *, held_out: bool) -> float:
    """The SQNR that fresh data of the same kind should reach nine times in ten.

    It is the lower end of a t-interval on noise / signal, less an allowance for the tail.
    """
    total = sum(samples, Tally())
    figure = decibels(total.signal, total.noise)
    if abs(figure) == SQNR_CAP_DB:
        return figure
    error = ratio_error([each.noise for each in samples], [each.signal for each in samples])
    t = float(np.interp(len(samples) - 1, list(_T90), list(_T90.values())))
    spread_db = 10 * math.log10(1 + t * error * total.signal / total.noise)
    allowance_db = _UNSEEN_TAIL_DB / math.sqrt(len(samples)) + (0 if held_out else _FITTED_DB)
    return max(figure - spread_db - allowance_db, -SQNR_CAP_DB)
