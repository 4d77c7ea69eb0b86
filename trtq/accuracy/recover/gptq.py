"""Rounding in which each error is made up for by the weights not yet rounded.

This is GPTQ (Frantar et al., 2022), in the form that needs no inverse. With the inputs' covariance
factored as U D U', and U unit upper triangular, input j is rounded as

    code_j = nearest(weight_j + sum over i < j of  U_ij (weight_i - code_i)).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from trtq.graph.signature import Array
from trtq.targets.formats import Format

_DAMPING = 0.05  # of each input's variance, added to it
# Of the median variance, for each input per row: few rows show correlations that are only chance.
_SHRINKAGE = 0.6
_MOST_OWED = 4  # of the format's largest steps
_BLOCK = 64  # inputs, whose debts to all earlier ones are one matrix product
_COLUMNS = 96


class Feedback(NamedTuple):
    order: Array  # of the inputs: the liveliest are rounded first
    matrix: Array  # [group, later input, earlier input], in that order, with 1 on the diagonal
    uncancelled: Array  # [group, input]: D, which is what each input's error still counts by


def feedback_of(covariances: Array, rows: int) -> Feedback:
    """`covariances` are [group, input, input], of so many `rows`."""
    variances = np.einsum("gii->gi", covariances).astype(np.float64)
    order = np.argsort(-variances.sum(0), kind="stable")
    typical = np.maximum(np.median(variances, axis=1), 1e-3 * variances.mean(1))[:, None]
    ridge = _DAMPING * variances + _SHRINKAGE * len(order) / rows * typical + 1e-30
    backwards = order[::-1]
    factor = covariances.take(backwards, 1).take(backwards, 2).astype(np.float32, copy=False)
    del covariances
    np.einsum("gii->gi", factor)[...] += ridge[:, backwards]
    _cholesky_in_place(factor)
    factor = factor[:, ::-1, ::-1]
    diagonal = np.einsum("gii->gi", factor).astype(np.float64)
    matrix = np.ascontiguousarray(factor.swapaxes(1, 2))
    matrix /= diagonal[:, :, None].astype(np.float32)
    return Feedback(order, matrix, np.square(diagonal[:, np.argsort(order)]))


def _cholesky_in_place(matrices: Array) -> None:
    """A few columns at a time. NumPy's own makes three copies of the whole, in FP64, and with the
    damping FP32 is enough."""
    for start in range(0, matrices.shape[1], _COLUMNS):
        columns, done = slice(start, start + _COLUMNS), matrices[:, start:, :start]
        panel = matrices[:, start:, columns] - done @ done[:, :_COLUMNS].swapaxes(1, 2)
        corner = np.linalg.cholesky(panel[:, :_COLUMNS])
        matrices[:, :start, columns] = 0
        matrices[:, columns, columns] = corner
        if panel.shape[1] > _COLUMNS:
            below = panel[:, _COLUMNS:] @ np.linalg.inv(corner).swapaxes(1, 2)
            matrices[:, columns.stop :, columns] = below


def compensated(weights: Array, steps: Array, feedback: Feedback, format: Format) -> Array:
    """The codes for `weights` whose scales are `steps`, all three as [group, input, output]."""
    order, matrix, _ = feedback
    weights, steps = weights[:, order], steps[:, order]
    errors, codes = np.empty_like(weights), np.empty_like(weights)
    top = np.full(1, format.largest, np.float32)
    most = _MOST_OWED * (top - format.moved(top, np.full(1, -1)))
    for start in range(0, len(order), _BLOCK):
        block = slice(start, start + _BLOCK)
        own, own_steps, rows = weights[:, block], steps[:, block], matrix[:, block, block]
        lowest, highest = (format.in_range(own / own_steps + each) for each in (-most, most))
        # Until an input is rounded, its row holds its weight and its debts to earlier blocks.
        owed = errors[:, block]
        np.add(own, matrix[:, block, :start] @ errors[:, :start], out=owed)
        for at in range(own.shape[1]):
            step = own_steps[:, at]
            wanted = (rows[:, at, None, : at + 1] @ owed[:, : at + 1])[:, 0]
            wanted /= step
            np.minimum(np.maximum(wanted, lowest[:, at], out=wanted), highest[:, at], out=wanted)
            codes[:, order[start + at]] = chosen = format.rounded(wanted)
            np.subtract(own[:, at], chosen * step, out=owed[:, at])
    return codes
