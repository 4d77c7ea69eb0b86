"""COCO's mAP, by pycocotools, in the pixels of the original images."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtq.accuracy.tasks.box_matching import Candidates
from trtq.accuracy.tasks.label_score import Estimate, LabelScorer
from trtq.errors import InputError
from trtq.graph.signature import Array, Feed
from trtq.samples.labels import CocoLabels
from trtq.samples.provenance import ImagePlacement
from trtq.samples.store import Samples

_GROUPS = 10  # of images, for the sampling error
_MOST_DETECTIONS = 100  # of one class in one image, as COCO has it


class _Detected(NamedTuple):
    image_id: int
    detections: Candidates


class BoxPrecision(LabelScorer):
    """`detect(feed, outputs, rows)` gives each image's boxes, in fractions of the input."""

    name = "mAP"
    chance = 0.005

    def __init__(
        self,
        labels: CocoLabels,
        samples: Samples,
        class_names: Mapping[int, str],
        detect: Callable[[Feed, Feed, int], list[Candidates]],
    ) -> None:
        self._labels, self._samples, self._detect = labels, samples, detect
        self._numberings = _numberings(labels.dataset["categories"], class_names)

    def answers(self, run: int, feed: Feed, outputs: Feed) -> list[_Detected]:
        ids, placements = self._labels.image_ids_in(run), self._samples.placements_in(run)
        found = []
        for image_id, placement, each in zip(
            ids, placements, self._detect(feed, outputs, len(ids)), strict=True
        ):
            if image_id is None:
                continue
            if placement is None:
                raise InputError(
                    "--labels with a COCO file needs the image files as samples, since its boxes "
                    "are in their pixels. Give the folder of images."
                )
            found.append(_Detected(image_id, each._replace(boxes=_unplaced(each.boxes, placement))))
        return found

    def estimate(self, answers: Sequence[_Detected]) -> Estimate:
        """Of the ways to number the classes, the float model's best is kept."""
        by_image = {each.image_id: each for each in answers}
        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress
            tried = [(self._matched(by_image, each), each) for each in self._numberings]
            matched, numbering = max(tried, key=lambda each: _mean_precision(each[0]))
            self._numberings = [numbering]
            images = sorted(by_image)
            groups = [images[first::_GROUPS] for first in range(min(_GROUPS, len(images)))]
            without_each = [_mean_precision(matched, set(group)) for group in groups]
            return Estimate(_mean_precision(matched), np.array(without_each), len(images))

    def _matched(self, found: Mapping[int, _Detected], numbering: Mapping[int, int]) -> Any:
        from pycocotools.cocoeval import COCOeval

        truths = [each for each in self._labels.dataset["annotations"] if each["image_id"] in found]
        results = [
            {"image_id": image, "category_id": numbering[number], "bbox": box, "score": score}
            for image, each in found.values()
            for box, score, number in zip(*(column.tolist() for column in each), strict=True)
            if number in numbering
        ]
        categories = self._labels.dataset["categories"]
        matched = COCOeval(*(_coco(found, categories, x) for x in (truths, results)), "bbox")
        matched.params.maxDets = [_MOST_DETECTIONS]
        matched.params.areaRng = matched.params.areaRng[:1]  # all sizes
        matched.evaluate()
        return matched


def _numberings(
    categories: Sequence[Mapping[str, Any]], class_names: Mapping[int, str]
) -> list[dict[int, int]]:
    """Each maps the model's classes to COCO's ids: by name, in order, or by number."""
    ids = sorted(each["id"] for each in categories)
    named = {str(each.get("name", "")).casefold(): each["id"] for each in categories}
    found = [
        {n: named[x.casefold()] for n, x in class_names.items() if x.casefold() in named},
        dict(enumerate(ids)),
        {each: each for each in ids},
        {each - 1: each for each in ids},
    ]
    if len(found[0]) == len(ids):
        return found[:1]
    return [each for index, each in enumerate(found) if each and each not in found[:index]]


def _unplaced(corners: Array, at: ImagePlacement) -> Array:
    """From fractions of the input to COCO's x, y, width and height."""
    points = corners.reshape(-1, 2, 2) * [at.input_width, at.input_height]
    points = (points - [at.offset_x, at.offset_y]) / [at.scale_x, at.scale_y]
    points = np.clip(points, 0, [at.original_width, at.original_height])
    return np.hstack([points[:, 0], points[:, 1] - points[:, 0]])


def _coco(images: Mapping[int, Any], categories: Any, boxes: Sequence[Mapping[str, Any]]) -> Any:
    from pycocotools.coco import COCO

    coco = COCO()
    annotations = [  # to pycocotools, an id of 0 means no match
        {"iscrowd": 0, **each, "area": abs(each["bbox"][2] * each["bbox"][3]), "id": number}
        for number, each in enumerate(boxes, 1)
    ]
    listed = [{"id": each} for each in images]
    coco.dataset = {"images": listed, "categories": categories, "annotations": annotations}
    coco.createIndex()
    return coco


def _mean_precision(matched: Any, left_out: frozenset[int] | set[int] = frozenset()) -> float:
    everything = matched.evalImgs
    matched.evalImgs = [x if x and x["image_id"] not in left_out else None for x in everything]
    matched.accumulate()
    matched.evalImgs = everything
    precision = matched.eval["precision"]
    return float(precision[precision >= 0].mean()) if (precision >= 0).any() else 0.0
