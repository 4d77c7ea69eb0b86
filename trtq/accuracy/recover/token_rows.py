"""A few tokens of a tensor, drawn by how much a scale of their own would err.

One loud token in a thousand can hold most of the noise, so an even draw would miss it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from trtq.graph.signature import Array

_PER_RUN = 12
_GOLDEN = 0.618034  # spreads the runs' offsets evenly


class TokenRows(NamedTuple):
    """A sum over these rows, by `weights`, estimates that over all tokens by sum(g**2)."""

    values: Array  # [row, channel]
    weights: Array


def draw_rows(values: Array, slopes: Array, position: int) -> TokenRows:
    """Systematic sampling from one run's [token, channel]."""
    with np.errstate(all="ignore"):
        squares = np.nan_to_num(np.einsum("tc,tc->t", slopes, slopes).astype(float), posinf=0)
        sizes = np.nan_to_num(np.einsum("tc,tc->t", values, values).astype(float), posinf=0)
    importance = squares * sizes
    if not importance.any():
        return TokenRows(values[:0].astype(ml_dtypes.bfloat16), squares[:0])
    chances = importance / importance.sum()
    points = (np.arange(_PER_RUN) + (position + 1) * _GOLDEN % 1) / _PER_RUN
    drawn = np.minimum(np.searchsorted(chances.cumsum(), points), np.flatnonzero(chances)[-1])
    rows, times = np.unique(drawn, return_counts=True)
    weights = squares[rows] * times / (_PER_RUN * chances[rows])
    return TokenRows(values[rows].astype(ml_dtypes.bfloat16), weights)


def joined(runs: Sequence[TokenRows]) -> TokenRows:
    return TokenRows(*(np.concatenate(each) for each in zip(*runs, strict=True)))
