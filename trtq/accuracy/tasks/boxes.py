"""Agreement between two sets of detections.

Each model's detections, after NMS, are looked for among all of the other's candidates of the same
class. One counts by the share of the IoU levels that its best match reaches, so a box that is found
but loose counts in part. The other's score may be a little lower: a detection that sits at the
threshold is not lost by a hair.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trtq.accuracy.tasks.agreement import Task
from trtq.graph.signature import Array, Feed

_THRESHOLDS = (
    0.25,
    0.1,
    0.05,
    0.01,
)  # the usual one, and lower ones for samples with little in them
_ENOUGH_DETECTIONS = 10
_SCORE_SLACK = 0.8
_NMS_IOU = 0.45
_IOU_LEVELS = np.array([0.5, 0.75, 0.9])
_MOST_CANDIDATES = 1000  # of one image
_MOST_DETECTIONS = 300


class Candidates(NamedTuple):
    """One image's. `boxes` are [count, 4], as corners."""

    boxes: Array
    scores: Array
    classes: Array

    def above(self, threshold: float) -> Candidates:
        """The best first."""
        chosen = np.flatnonzero((self.scores > threshold) & np.isfinite(self.boxes).all(1))
        chosen = chosen[np.argsort(-self.scores[chosen], kind="stable")][:_MOST_CANDIDATES]
        return Candidates(*(each[chosen] for each in self))


Decoder = Callable[[Feed], list[Candidates]]


@dataclass
class Boxes(Task):
    outputs: tuple[str, ...]
    decode: Decoder
    threshold: float
    kind = "boxes"

    @staticmethod
    def fitted_to(outputs: tuple[str, ...], decode: Decoder, references: Sequence[Feed]) -> Boxes:
        """With the highest threshold at which the float model finds enough."""
        images = [image for each in references for image in decode(each)]
        for threshold in _THRESHOLDS:
            if (
                sum(len(_detections(image, threshold).scores) for image in images)
                >= _ENOUGH_DETECTIONS
            ):
                break
        return Boxes(outputs, decode, threshold)

    def compare(self, want: Feed, got: Feed) -> tuple[float, int]:
        found: list[float] = []
        for first, second in zip(self.decode(want), self.decode(got), strict=True):
            for own, other in (first, second), (second, first):
                candidates = other.above(_SCORE_SLACK * self.threshold)
                best = _overlaps(_detections(own, self.threshold), candidates).max(1, initial=0)
                found += (best[:, None] >= _IOU_LEVELS).mean(1).tolist()
        return sum(found), len(found)


@dataclass
class KeptIndices(Task):
    """NonMaxSuppression's own output: the share of its rows that the other model has too."""

    outputs: tuple[str, ...]
    kind = "boxes"

    def compare(self, want: Feed, got: Feed) -> tuple[float, int]:
        first, second = (set(map(tuple, each[self.outputs[0]].tolist())) for each in (want, got))
        return 2 * len(first & second), len(first) + len(second)


def _detections(image: Candidates, threshold: float) -> Candidates:
    """What is left after NMS within each class."""
    candidates = image.above(threshold)
    overlaps = _overlaps(candidates, candidates)
    kept: list[int] = []
    for index in range(len(overlaps)):
        if len(kept) < _MOST_DETECTIONS and not (overlaps[index, kept] > _NMS_IOU).any():
            kept.append(index)
    return Candidates(*(each[kept] for each in candidates))


def _overlaps(first: Candidates, second: Candidates) -> Array:
    """[first, second]: the IoU, or 0 for different classes. Equal boxes of no area count as 1."""
    a, b = first.boxes[:, None], second.boxes[None]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    both = np.clip(sides, 0, None).prod(-1)
    either = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - both
    iou = np.where((a == b).all(-1), 1, both / np.maximum(either, 1e-30))
    return np.asarray(iou * (first.classes[:, None] == second.classes))
