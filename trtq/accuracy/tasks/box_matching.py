"""Agreement between two sets of detections.

Each model's detections, after NMS, are looked for among all of the other's candidates of the same
class. One counts by the share of the IoU levels that its best match reaches, so a box that is found
but loose counts in part. So does one whose score differs by over a fifth, and no less: a detection
that sits at the threshold is not lost by a hair.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trtq.graph.signature import Array

_THRESHOLDS = (0.25, 0.1, 0.05, 0.01)  # the usual one, and those for samples with little in them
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


def fitting_threshold(images: Sequence[Candidates]) -> float:
    """The highest at which the float model finds enough."""
    for threshold in _THRESHOLDS:
        if sum(len(detections(each, threshold).scores) for each in images) >= _ENOUGH_DETECTIONS:
            break
    return threshold


def matches(own: Candidates, other: Candidates, threshold: float) -> list[float]:
    """For each of one model's detections in an image, from 0 to 1, how well the other has it."""
    found, candidates = detections(own, threshold), other.above(_SCORE_SLACK * threshold)
    placed = (_overlaps(found, candidates)[..., None] >= _IOU_LEVELS).mean(-1)
    ratios = found.scores[:, None] / candidates.scores
    confidence = np.minimum(np.minimum(ratios, 1 / ratios) / _SCORE_SLACK, 1)
    return list((placed * confidence).max(1, initial=0))


def detections(image: Candidates, threshold: float) -> Candidates:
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
