"""Turning a detector's outputs into detections, and pairing two models' detections."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

SUPPRESSING_IOU = 0.45
MATCHING_IOU = 0.5
YOLO_LEAST_SCORE = 0.25


class Detection(NamedTuple):
    box: np.ndarray  # centre x, centre y, width, height
    label: int


def iou(a: Detection, b: Detection) -> float:
    """Intersection over union; 0 for detections of different classes."""
    if a.label != b.label:
        return 0.0
    low = np.maximum(a.box[:2] - a.box[2:] / 2, b.box[:2] - b.box[2:] / 2)
    high = np.minimum(a.box[:2] + a.box[2:] / 2, b.box[:2] + b.box[2:] / 2)
    both = np.clip(high - low, 0, None).prod()
    if both == 0:
        return 0.0
    return float(both / (a.box[2:].prod() + b.box[2:].prod() - both))


def confident(boxes: np.ndarray, scores: np.ndarray, least_score: float) -> list[Detection]:
    """The rows whose best class passes `least_score`, best first."""
    best = scores.max(1)
    rows = [row for row in np.argsort(-best) if best[row] > least_score]
    return [Detection(boxes[row], int(scores[row].argmax())) for row in rows]


def suppressed(detections: list[Detection]) -> list[Detection]:
    """Non-maximum suppression, of detections that come best first."""
    kept: list[Detection] = []
    for detection in detections:
        if all(iou(detection, other) <= SUPPRESSING_IOU for other in kept):
            kept.append(detection)
    return kept


def matched_ious(want: list[Detection], got: list[Detection]) -> list[float]:
    """The IoU of each of `want` that has a match in `got`. No detection is matched twice."""
    free, found = list(got), []
    for detection in want:
        overlaps = [iou(detection, other) for other in free]
        if overlaps and max(overlaps) >= MATCHING_IOU:
            found.append(max(overlaps))
            del free[int(np.argmax(overlaps))]
    return found
