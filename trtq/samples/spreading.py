"""Which samples `--samples N` takes."""

from __future__ import annotations

from collections.abc import Sequence

_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples fall in step with no period


def spread(total: int, count: int | None) -> Sequence[int]:
    """`count` rising places below `total`: one in each of as many equal stretches.

    The place within a stretch varies, or data whose classes take turns would give only one.
    """
    if count is None or count >= total:
        return range(total)
    places = []
    for stretch in range(count):
        start, end = stretch * total // count, (stretch + 1) * total // count
        places.append(start + int(stretch * _GOLDEN_RATIO % 1 * (end - start)))
    return places
