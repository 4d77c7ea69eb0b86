"""Rounding in which each error is made up for by the weights not yet rounded.

This is GPTQ (Frantar et al., 2022), in the form that needs no inverse. With the inputs' covariance
factored as U D U', and U unit upper triangular, input j is rounded as

    code_j = nearest(weight_j + sum over i < j of  U_ij (weight_i - code_i)).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from trtq.formats import Format
from trtq.signature import Array

_DAMPING = 0.05  # of each input's variance, added to it
# Of the median variance, for each input per row: few rows show correlations that are only chance.
_SHRINKAGE = 0.6
_MOST_OWED = 4  # of the format's largest steps
_BLOCK = 64  # inputs, whose debts to all earlier ones are one matrix product


class Feedback(NamedTuple):
    order: Array  # of the inputs: the liveliest are rounded first
    matrix: Array  # [group, later input, earlier input], in that order
    uncancelled: Array  # [group, input]: D, which is what each input's error still counts by


def feedback_of(covariances: Array, rows: int) -> Feedback:
    """`covariances` are [group, input, input], of so many `rows`."""
    variances = np.einsum("gii->gi", covariances).astype(np.float64)
    order = np.argsort(-variances.sum(0), kind="stable")
    typical = np.maximum(np.median(variances, axis=1), 1e-3 * variances.mean(1))[:, None]
    ridge = _DAMPING * variances + _SHRINKAGE * len(order) / rows * typical + 1e-30
    backwards = order[::-1]
    damped = covariances.take(backwards, 1).take(backwards, 2).astype(np.float64)
    np.einsum("gii->gi", damped)[...] += ridge[:, backwards]
    del covariances
    factor = np.linalg.cholesky(damped)[:, ::-1, ::-1]
    del damped
    diagonal = np.einsum("gii->gi", factor).copy()
    factor /= diagonal[:, None]
    matrix = np.ascontiguousarray(factor.swapaxes(1, 2), np.float32)
    return Feedback(order, matrix, np.square(diagonal[:, np.argsort(order)]))


def compensated(weights: Array, steps: Array, feedback: Feedback, format: Format) -> Array:
    """The codes for `weights` whose scales are `steps`, all three as [group, input, output]."""
    order, matrix, _ = feedback
    weights, steps = weights[:, order], steps[:, order]
    errors, codes = np.zeros_like(weights), np.empty_like(weights)
    top = np.full(1, format.largest, np.float32)
    most = _MOST_OWED * (top - format.moved(top, np.full(1, -1)))
    for start in range(0, len(order), _BLOCK):
        end = min(start + _BLOCK, len(order))
        earlier = matrix[:, start:end, :start] @ errors[:, :start]
        for at in range(start, end):
            owed = (matrix[:, at, None, start:at] @ errors[:, start:at])[:, 0]
            owed += earlier[:, at - start]
            limit = most * steps[:, at]
            np.minimum(np.maximum(owed, -limit, out=owed), limit, out=owed)
            chosen = format.usable_codes((weights[:, at] + owed) / steps[:, at])
            codes[:, order[at]] = chosen
            errors[:, at] = weights[:, at] - chosen * steps[:, at]
    return codes
