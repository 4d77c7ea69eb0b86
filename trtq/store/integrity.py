"""What types cannot say of a stored value: that its numbers are usable."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np

from trtq.plan.checksum import INT64, leaves
from trtq.store.codec import Malformed


def check_numbers(value: object, *, unbounded: Collection[str] = ()) -> None:
    """Raises Malformed for NaN, an infinity, or a whole number past 64 bits, and names its place.

    In the fields that are named `unbounded`, infinity is a value like any other.
    """
    checked: set[int] = set()
    for place, field, item in leaves(value):
        if isinstance(item, int) and item not in INT64:
            raise Malformed(f"a number does not fit in 64 bits - at `{place}`")
        if isinstance(item, np.ndarray) and id(item) not in checked:
            checked.add(id(item))  # one array may be named any number of times
            numbers = [item.min(initial=0), item.max(initial=0)]
        else:
            numbers = [item] if isinstance(item, float) else []
        for number in numbers:
            if not math.isfinite(number) and not (number > 0 and field in unbounded):
                raise Malformed(f"a number is {number} - at `{place}`")
