"""Recognizing a detector's outputs by their shapes and by the float model's values.

| Layout | Outputs |
|---|---|
| YOLOv8, RT-DETR | [batch, 4 + classes, boxes], or with the last two axes swapped |
| YOLOv5 | [batch, boxes, 5 + classes], with an objectness |
| End to end | rows of corners, score and class; or of image, corners, class and score |
| DETR, SSD | boxes [batch, boxes, 4], and scores or logits [batch, boxes, classes] |
| After NMS | boxes [..., 4], a score for each, and perhaps a class for each |
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtq.accuracy.tasks.box_matching import Candidates
from trtq.accuracy.tasks.class_scores import are_probabilities
from trtq.accuracy.tasks.task import Tensors
from trtq.graph.signature import Array, Feed
from trtq.graph.writer import Writer

_NEARLY_ALL = 0.99  # of the boxes: an untrained corner may lie on the wrong side
_END = 2**62

Decoder = Callable[[Feed], list[Candidates]]
Reader = Callable[[Writer, Tensors], dict[str, gs.Tensor]]


class BoxLayout(NamedTuple):
    """`decode` gives each image's candidates. `read` writes the scores and boxes of the outputs
    that it `reads`: those that are not just that already."""

    outputs: tuple[str, ...]
    decode: Decoder
    reads: tuple[str, ...] = ()
    read: Reader = lambda write, tensors: {}


def find_layout(references: Sequence[Feed], *, is_asked: bool) -> BoxLayout | None:
    """`references` are the float model's outputs. Unless boxes were asked for, scores that could be
    anything else, as logits could, need an output that is named for boxes beside them."""
    return next(_layouts(references, is_asked), None)


def _layouts(references: Sequence[Feed], is_asked: bool) -> Iterator[BoxLayout]:
    """An output of boxes alone comes first, since any four scores could pass for a box."""
    floats = {n: x for n, x in references[0].items() if x.dtype.kind == "f" and 2 <= x.ndim <= 4}
    fours = [name for name, values in floats.items() if values.shape[-1] == 4]
    for name in sorted(fours, key=lambda name: "box" not in name.lower()):
        yield from _beside_scores(name, references, is_asked)
    for name, values in floats.items():
        arrays = [each[name] for each in references]
        if values.ndim < 4:
            yield from _end_to_end(name, arrays)
        if values.ndim == 3:
            yield from _dense(name, arrays, is_asked)


def _rows(arrays: Sequence[Array]) -> Array:
    return np.concatenate([each.reshape(-1, each.shape[-1]) for each in arrays]).astype(np.float64)


def _are_whole(values: Array) -> bool:
    return bool((values == np.rint(values)).all())


def _are_corners(boxes: Array) -> bool:
    return bool(boxes.size and (boxes[:, 2:] >= boxes[:, :2]).all(1).mean() >= _NEARLY_ALL)


def _are_boxes(boxes: Array) -> bool:
    """As corners, or as a centre and a size."""
    return _are_corners(boxes) or bool(boxes.size and (boxes[:, 2:] >= 0).mean() >= _NEARLY_ALL)


def _candidates(boxes: Array, scores: Array, classes: Array | None, corners: bool) -> Candidates:
    """`scores` are [box, class] if there are no `classes`."""
    boxes, scores = boxes.astype(np.float64), np.nan_to_num(scores.astype(np.float64))
    if not corners:
        boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    if classes is None:
        return Candidates(boxes, scores.max(1), scores.argmax(1))
    return Candidates(boxes, scores, classes)


def _dense(name: str, arrays: Sequence[Array], is_asked: bool) -> Iterator[BoxLayout]:
    """Every anchor's box and scores in one tensor."""
    first = arrays[0]
    for swapped in (True, False) if first.shape[1] < first.shape[2] else (False, True):
        width = first.shape[1 if swapped else 2]
        if width < 5 or any(each.shape[1 if swapped else 2] != width for each in arrays):
            continue
        rows = _rows([each.swapaxes(1, 2) if swapped else each for each in arrays])
        in_pixels = rows.size and rows[:, :4].max() > 2
        if not (are_probabilities(rows[:, 4:]) and _are_boxes(rows[:, :4])):
            continue
        if not (is_asked or in_pixels or _has_louder_boxes(rows)):
            continue
        yield _dense_layout(name, swapped, rows)


def _has_louder_boxes(rows: Array) -> bool:
    """Boxes from 0 to 1 stand out from class scores, nearly all of which are small."""
    return bool(rows[:, :4].mean() > 4 * rows[:, 4:].mean())


def _dense_layout(name: str, swapped: bool, rows: Array) -> BoxLayout:
    corners = _are_corners(rows[:, :4])
    # Where there is an objectness, most anchors have none and still name a class.
    has_objectness = rows.shape[1] > 5 and not swapped
    if has_objectness:
        classes = rows[:, 5:].max(1)
        has_objectness = bool(
            np.median(classes) > 0.1 or np.median(rows[:, 4]) < np.median(classes) / 100
        )

    def decode(outputs: Feed) -> list[Candidates]:
        images = outputs[name].swapaxes(1, 2) if swapped else outputs[name]
        scores = images[..., 4:5] * images[..., 5:] if has_objectness else images[..., 4:]
        return [
            _candidates(a[:, :4], b, None, corners) for a, b in zip(images, scores, strict=True)
        ]

    def read(write: Writer, tensors: Tensors) -> dict[str, gs.Tensor]:
        def columns(start: int, stop: int) -> gs.Tensor:
            return _slice(write, tensors[name], start, stop, axis=1 if swapped else 2)

        scores = columns(4, _END)
        if has_objectness:
            scores = write("Mul", columns(4, 5), columns(5, _END))
        return {f"{name}, scores": scores, f"{name}, boxes": columns(0, 4)}

    return BoxLayout((name,), decode, (name,), read)


def _slice(write: Writer, tensor: gs.Tensor, start: int, stop: int, axis: int) -> gs.Tensor:
    return write("Slice", tensor, write.ints(start), write.ints(stop), write.ints(axis))


def _end_to_end(name: str, arrays: Sequence[Array]) -> Iterator[BoxLayout]:
    width = arrays[0].shape[-1]
    if width not in (6, 7) or any(each.shape[-1] != width for each in arrays):
        return
    rows, first = _rows(arrays), width - 6  # the column where the corners start
    for score, label in (first + 4, first + 5), (first + 5, first + 4):
        if are_probabilities(rows[:, score]) and not _are_whole(rows[:, score]):
            numbered = _are_whole(rows[:, label]) and _are_whole(rows[:, :first])
            if numbered and _are_corners(rows[:, first : first + 4]):
                yield BoxLayout((name,), _row_decoder(name, first, score, label))


def _row_decoder(name: str, first: int, score: int, label: int) -> Decoder:
    def decode(outputs: Feed) -> list[Candidates]:
        found = []
        for rows in outputs[name] if outputs[name].ndim == 3 else [outputs[name]]:
            # Rows of several images stay apart by counting as classes of their own.
            classes = rows[:, label] + 1j * rows[:, 0] if first else rows[:, label]
            found.append(_candidates(rows[:, first : first + 4], rows[:, score], classes, True))
        return found

    return decode


def _beside_scores(name: str, references: Sequence[Feed], is_asked: bool) -> Iterator[BoxLayout]:
    """Boxes in one output, and their scores in another."""
    rows, first = _rows([each[name] for each in references]), references[0]
    if not _are_boxes(rows):
        return
    corners, leading = _are_corners(rows), _without_class_axis(first[name]).shape[:-1]
    others = {other: values for other, values in first.items() if other != name}

    def all_of(other: str) -> Array:
        return np.concatenate([each[other].ravel() for each in references])

    one_each = [other for other, values in others.items() if values.shape == leading]
    labels = [other for other in one_each if _are_whole(all_of(other))]
    for scores in one_each:
        if scores not in labels and are_probabilities(all_of(scores)):
            decode = _nms_decoder(name, scores, labels[:1], corners)
            yield BoxLayout((name, scores, *labels[:1]), decode)
    for scores, swapped in _by_class(others, leading):
        are_logits = not are_probabilities(all_of(scores))
        if is_asked or not are_logits or "box" in name.lower():
            by_class = [
                each[scores].swapaxes(1, 2) if swapped else each[scores] for each in references
            ]
            yield _pair_layout(name, scores, swapped, corners, _rows(by_class))


def _without_class_axis(boxes: Array) -> Array:
    """[batch, boxes, 1, 4], as NMS plugins take them, without the 1."""
    return boxes[:, :, 0] if boxes.ndim == 4 and boxes.shape[2] == 1 else boxes


def _by_class(others: Mapping[str, Array], leading: tuple[int, ...]) -> Iterator[tuple[str, bool]]:
    """The outputs that have a score for each box and class, and whether classes come first."""
    for name, values in others.items():
        if values.ndim == 3 and values.dtype.kind == "f" and len(leading) == 2:
            if values.shape[:2] == leading:
                yield name, False
            elif values.shape[::2] == leading:
                yield name, True


def _nms_decoder(boxes: str, scores: str, labels: Sequence[str], corners: bool) -> Decoder:
    def decode(outputs: Feed) -> list[Candidates]:
        arrays = [_without_class_axis(outputs[boxes]), outputs[scores]]
        arrays.append(outputs[labels[0]] if labels else np.zeros(outputs[scores].shape))
        images = zip(*arrays, strict=True) if arrays[0].ndim == 3 else [arrays]
        return [_candidates(a, b, c, corners) for a, b, c in images]

    return decode


def _pair_layout(boxes: str, scores: str, swapped: bool, corners: bool, rows: Array) -> BoxLayout:
    """DETR and SSD have a softmax with a class for "no object", which is the last or the first and
    wins in most `rows`. Their successors have a sigmoid for each class."""
    are_logits, best, count = not are_probabilities(rows), rows.argmax(1), rows.shape[1]
    may_be_softmax = count > 1 and (are_logits or np.allclose(rows.sum(1), 1, atol=0.01))
    start = int(may_be_softmax and (best == 0).mean() > 0.5 and rows[:, 0].mean() > 0)
    stop = count - int(may_be_softmax and (best == count - 1).mean() > 0.5)
    is_softmax, axis = stop - start < count, 1 if swapped else 2

    def chances(values: Array) -> Array:
        if are_logits and is_softmax:
            values = np.exp(values - values.max(1, keepdims=True))
            values /= values.sum(1, keepdims=True)
        elif are_logits:
            values = 0.5 + 0.5 * np.tanh(values / 2)
        return values[:, start:stop]

    def decode(outputs: Feed) -> list[Candidates]:
        found = []
        for each, values in zip(_without_class_axis(outputs[boxes]), outputs[scores], strict=True):
            values = (values.T if swapped else values).astype(np.float64)
            found.append(_candidates(each, chances(values), None, corners))
        return found

    def read(write: Writer, tensors: Tensors) -> dict[str, gs.Tensor]:
        values = tensors[scores]
        if are_logits:
            values = write("Softmax", values, axis=axis) if is_softmax else write("Sigmoid", values)
        return {f"{scores}, scores": _slice(write, values, start, stop, axis)}

    return BoxLayout((boxes, scores), decode, (scores,), read)
