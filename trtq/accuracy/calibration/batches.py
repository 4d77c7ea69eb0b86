"""Short sequences of one length run as a batch. Alone, most of their time is overhead."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from trtq.accuracy.calibration.padding import Counted, Padding, stacked
from trtq.graph.signature import Feed, Shape
from trtq.samples.store import Samples

_MOST_TOKENS = 192  # of a batch


class Batch(NamedTuple):
    position: int  # of its first run. The others are in the same half.
    runs: int
    feed: Feed
    counted: Counted


def lie_by_row(shapes: Iterable[Shape]) -> bool:
    """Whether padding could still be told apart in a batch of tensors that have these shapes for
    one sample."""
    return all(len(shape) == 2 or shape[:1] == (1,) for shape in shapes)


def batches(
    samples: Samples, positions: Mapping[int, int], padding: Padding, *, may_stack: bool
) -> Iterator[Batch]:
    """Of the runs in `positions`, with their padding cut off."""
    waiting: dict[Hashable, list[Batch]] = {}
    for (run, position), whole in zip(positions.items(), samples.feeds(positions), strict=True):
        feed = padding.shortened(whole, position)
        alone = Batch(position, 1, feed, padding.counted(samples, run, feed))
        if not (may_stack and padding.stacks) or feed is whole:
            yield alone
            continue
        key = position % 2, *(values.shape for values in feed.values())
        waiting.setdefault(key, []).append(alone)
        if (len(waiting[key]) + 1) * feed[padding.sequence].shape[1] > _MOST_TOKENS:
            yield _joined(waiting.pop(key), padding)
    for parts in waiting.values():
        yield _joined(parts, padding)


def _joined(parts: list[Batch], padding: Padding) -> Batch:
    feed = stacked([each.feed for each in parts])
    counted = Counted(np.ones(len(parts), bool), padding.real_tokens(feed))
    return Batch(parts[0].position, len(parts), feed, counted)
