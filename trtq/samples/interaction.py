"""Whether axis 0 is a batch, or its rows interact as the points of a cloud do.

The model is run on rows [a, b, a] and on [b, b, b]. In a batch, the middle row's results are the
same both times. The shapes are equal, so neither rounding nor a seeded random number differs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np

from trtq.graph.signature import Array, Feed

_MOST_COMPARED = 1 << 20  # values of one output


def rows_interact(
    run: Callable[[Feed], Feed | None], rows: Sequence[Feed], joined: Collection[str]
) -> bool:
    """`rows` are the first samples of one file, and the `joined` inputs have a row in each.

    `run` returns None where the model fails.
    """

    def run_on(*parts: Feed) -> Feed | None:
        return run(parts[0] | {name: np.concatenate([x[name] for x in parts]) for name in joined})

    a = rows[0]
    b = next((x for x in rows if any(not np.array_equal(x[n], a[n]) for n in joined)), None)
    if b is None:
        return False
    mixed, same = run_on(a, b, a), run_on(b, b, b)
    if mixed is None or same is None:  # it may need more rows, to find each one's neighbours
        return run_on(a) is None and run_on(*rows) is not None
    changed = [
        (mixed[name], same[name])
        for name in mixed
        if mixed[name].shape == same[name].shape and not _are_close(mixed[name], same[name])
    ]
    shared = [one for one, other in changed if not _middle_is_close(one, other)]
    # Beside outputs that are each row's own, a loss or a table of pairs leaves the rows a batch.
    is_pooled = any(each.size > 1 and 3 not in each.shape[:1] for each in shared)
    return is_pooled or (bool(shared) and len(shared) == len(changed))


def _middle_is_close(one: Array, other: Array) -> bool:
    """The rows may lie along any axis, or be merged with another one."""
    for axis, size in enumerate(one.shape):
        if size == 3 or (size % 3 == 0 and axis == 0):
            for middle in (range(size // 3, 2 * size // 3), range(1, size, 3)):
                if _are_close(one.take(middle, axis), other.take(middle, axis)):
                    return True
    return False


def _are_close(one: Array, other: Array) -> bool:
    if np.array_equal(one, other):
        return True
    step = one.size // _MOST_COMPARED | 1
    one, other = (each.reshape(-1)[::step].astype(np.float64) for each in (one, other))
    typical = float(np.median(np.abs(one[np.isfinite(one)]))) if np.isfinite(one).any() else 0.0
    return bool(np.allclose(one, other, rtol=1e-3, atol=1e-3 * typical + 1e-7, equal_nan=True))
