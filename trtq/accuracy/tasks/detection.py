"""Detection: each candidate's scores as a user thresholds them, and its box."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from trtq.accuracy.tasks.box_layouts import BoxLayout, find_layout
from trtq.accuracy.tasks.box_matching import Candidates, detections, fitting_threshold, matches
from trtq.accuracy.tasks.box_precision import BoxPrecision
from trtq.accuracy.tasks.heads import maker_of
from trtq.accuracy.tasks.label_score import LabelScorer
from trtq.accuracy.tasks.pictures import image_input, input_image, picture, with_boxes
from trtq.accuracy.tasks.task import Case, Clues, Labels, Namer, Task, Tensors
from trtq.graph.ir import op_of
from trtq.graph.signature import Array, Feed
from trtq.graph.writer import Writer
from trtq.results import Example
from trtq.samples.labels import CocoLabels
from trtq.samples.store import Samples

_BOX_COLUMNS = 4
_BOXES_SHOWN = 20
_LOWEST_SCORE = 0.001  # that counts towards mAP


@dataclass(kw_only=True)
class Detection(Task):
    """Its boxes are `in_pixels` of the input, or else in fractions of it."""

    kind = "boxes"
    rank = 10
    form = "a detector's boxes and scores, in a layout of YOLO, DETR or NMS"
    # Nearly all scores are near 0, and neighbours trade the rest without changing what is found.
    floor_db = 5.0
    needs_equal_shapes = False

    outputs: tuple[str, ...]
    reads: tuple[str, ...]
    layout: BoxLayout
    threshold: float
    in_pixels: bool
    description: str = "a detector's scores and boxes"

    @classmethod
    def find(cls, clues: Clues, name: str, *, is_asked: bool) -> Task | None:
        if not _may_hold_boxes(clues.values[name]):
            return None
        references = list(clues.runs())
        layout = find_layout(references, is_asked=is_asked)
        if layout is None or name not in layout.outputs:
            return None
        images = [image for each in references for image in layout.decode(each)]
        return cls(
            outputs=layout.outputs,
            reads=layout.reads,
            layout=layout,
            threshold=fitting_threshold(images),
            in_pixels=any(np.abs(each.boxes).max(initial=0) > 2 for each in images),
        )

    def read(self, write: Writer, tensors: Tensors) -> dict[str, gs.Tensor]:
        return self.layout.read(write, tensors)

    def compare(self, case: Case) -> tuple[float, int]:
        found: list[float] = []
        want, got = (self.layout.decode(case.rows_of(each)) for each in (case.want, case.got))
        for first, second in zip(want, got, strict=True):
            found += matches(first, second, self.threshold) + matches(second, first, self.threshold)
        return sum(found), len(found)

    def words(self, value: float, count: int) -> str:
        return _words(value, count)

    def scorer(
        self, labels: Labels, samples: Samples, class_names: Mapping[int, str]
    ) -> LabelScorer | None:
        if not isinstance(labels, CocoLabels):
            return None
        return BoxPrecision(labels, samples, class_names, self._all_detections)

    def _all_detections(self, feed: Feed, outputs: Feed, rows: int) -> list[Candidates]:
        """Of each of the batch's images, in fractions of the input."""
        found = [detections(each, _LOWEST_SCORE) for each in self.layout.decode(outputs)]
        if len(found) < rows:  # one list for the batch, in which the class says which image
            numbers = found[0].classes.imag
            found = [Candidates(*(x[numbers == row] for x in found[0])) for row in range(rows)]
        return [
            Candidates(self.in_fractions(each, feed), each.scores, each.classes.real.astype(int))
            for each in found[:rows]
        ]

    def show(self, case: Case, row: int, namer: Namer) -> Example:
        image, pictures = input_image(case.feed, row), []
        for title, outputs in ("Float model", case.want), ("Quantized", case.got):
            images = self.layout.decode(outputs)
            found = detections(images[min(row, len(images) - 1)], self.threshold)
            corners, classes = self.in_fractions(found, case.feed), found.classes.real.astype(int)
            labels = [
                f"{namer.of_class(n)} {x:.2f}" for n, x in zip(classes, found.scores, strict=True)
            ]
            boxes = list(zip(corners, classes, labels, strict=True))[:_BOXES_SHOWN]
            pictures.append(picture(f"{title}: {len(labels)} found", with_boxes(image, boxes)))
        return Example(pictures=tuple(pictures))

    def in_fractions(self, found: Candidates, feed: Feed) -> Array:
        """The corners, from 0 to 1 across the input."""
        images = image_input(feed)
        if not self.in_pixels:
            return found.boxes
        if images is None:
            return np.asarray(found.boxes / np.abs(found.boxes).max(initial=1))
        height, width = (
            images.shape[2:] if images.shape[1] <= images.shape[3] else images.shape[1:3]
        )
        return np.asarray(found.boxes / [width, height, width, height])


@dataclass(kw_only=True)
class KeptIndices(Task):
    """NonMaxSuppression's own output: the share of its rows that the other model has too."""

    kind = Detection.kind
    rank = 11
    form = Detection.form
    floor_db = Detection.floor_db
    needs_equal_shapes = False

    outputs: tuple[str, ...]
    description: str = Detection.description

    @classmethod
    def find(cls, clues: Clues, name: str, *, is_asked: bool) -> Task | None:
        is_its_result = op_of(maker_of(clues.output(name))) == "NonMaxSuppression"
        return cls(outputs=(name,)) if is_its_result else None

    def compare(self, case: Case) -> tuple[float, int]:
        want, got = (set(map(tuple, x[self.outputs[0]].tolist())) for x in (case.want, case.got))
        return 2 * len(want & got), len(want) + len(got)

    def words(self, value: float, count: int) -> str:
        return _words(value, count)


def _words(value: float, count: int) -> str:
    return f"{value:.1%} with the float model's boxes, over {count:,} found by either"


def _may_hold_boxes(values: Array) -> bool:
    """A cheap test on one run, which spares most models the reading of all."""
    if values.dtype.kind != "f" or values.ndim not in (2, 3, 4):
        return False
    if values.shape[-1] in (4, 6, 7):
        return True
    scores = values[:, _BOX_COLUMNS:, _BOX_COLUMNS:] if values.ndim == 3 else None
    return scores is not None and bool(((scores >= 0) & (scores <= 1)).all())
