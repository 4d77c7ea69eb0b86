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

import numpy as np

from trtq.accuracy.tasks.boxes import Boxes, Candidates, Decoder
from trtq.graph.signature import Array, Feed

_NEARLY_ALL = 0.99  # of the boxes: an untrained corner may lie on the wrong side
_Layout = tuple[tuple[str, ...], Decoder]


def find_boxes(references: Sequence[Feed], names: Sequence[str], *, is_asked: bool) -> Boxes | None:
    """`references` are the float model's outputs. Unless boxes were asked for, scores that could be
    anything else, as logits could, need an output that is named for boxes beside them."""
    for outputs, decode in _layouts(references, names, is_asked):
        return Boxes.fitted_to(outputs, decode, references)
    return None


def _layouts(references: Sequence[Feed], names: Sequence[str], is_asked: bool) -> Iterator[_Layout]:
    for name in names:
        arrays = [each[name] for each in references]
        if arrays[0].dtype.kind != "f" or arrays[0].ndim not in (2, 3, 4):
            continue
        if arrays[0].shape[-1] == 4:
            yield from _beside_scores(name, references, is_asked)
        if arrays[0].ndim < 4:
            yield from _end_to_end(name, arrays)
        if arrays[0].ndim == 3:
            yield from _dense(name, arrays, is_asked)


def _rows(arrays: Sequence[Array]) -> Array:
    return np.concatenate([each.reshape(-1, each.shape[-1]) for each in arrays]).astype(np.float64)


def _are_probabilities(values: Array) -> bool:
    return bool(values.size and values.min() >= 0 and values.max() <= 1)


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


def _dense(name: str, arrays: Sequence[Array], is_asked: bool) -> Iterator[_Layout]:
    """Every anchor's box and scores in one tensor."""
    first = arrays[0]
    for swapped in (True, False) if first.shape[1] < first.shape[2] else (False, True):
        width = first.shape[1 if swapped else 2]
        if width < 5 or any(each.shape[1 if swapped else 2] != width for each in arrays):
            continue
        rows = _rows([each.swapaxes(1, 2) if swapped else each for each in arrays])
        in_pixels = rows.size and rows[:, :4].max() > 2
        if not (_are_probabilities(rows[:, 4:]) and _are_boxes(rows[:, :4])):
            continue
        if not (is_asked or in_pixels or _has_louder_boxes(rows)):
            continue
        yield (name,), _dense_decoder(name, swapped, rows)


def _has_louder_boxes(rows: Array) -> bool:
    """Boxes from 0 to 1 stand out from class scores, nearly all of which are small."""
    return bool(rows[:, :4].mean() > 4 * rows[:, 4:].mean())


def _dense_decoder(name: str, swapped: bool, rows: Array) -> Decoder:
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

    return decode


def _end_to_end(name: str, arrays: Sequence[Array]) -> Iterator[_Layout]:
    width = arrays[0].shape[-1]
    if width not in (6, 7) or any(each.shape[-1] != width for each in arrays):
        return
    rows, first = _rows(arrays), width - 6  # the column where the corners start
    for score, label in (first + 4, first + 5), (first + 5, first + 4):
        if _are_probabilities(rows[:, score]) and not _are_whole(rows[:, score]):
            numbered = _are_whole(rows[:, label]) and _are_whole(rows[:, :first])
            if numbered and _are_corners(rows[:, first : first + 4]):
                yield (name,), _row_decoder(name, first, score, label)


def _row_decoder(name: str, first: int, score: int, label: int) -> Decoder:
    def decode(outputs: Feed) -> list[Candidates]:
        found = []
        for rows in outputs[name] if outputs[name].ndim == 3 else [outputs[name]]:
            # Rows of several images stay apart by counting as classes of their own.
            classes = rows[:, label] + 1j * rows[:, 0] if first else rows[:, label]
            found.append(_candidates(rows[:, first : first + 4], rows[:, score], classes, True))
        return found

    return decode


def _beside_scores(name: str, references: Sequence[Feed], is_asked: bool) -> Iterator[_Layout]:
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
        if scores not in labels and _are_probabilities(all_of(scores)):
            yield (name, scores, *labels[:1]), _nms_decoder(name, scores, labels[:1], corners)
    for scores, swapped in _by_class(others, leading):
        are_logits = not _are_probabilities(all_of(scores))
        if is_asked or not are_logits or "box" in name.lower():
            reading = _reading_of_logits(references, scores) if are_logits else None
            yield (name, scores), _pair_decoder(name, scores, swapped, corners, reading)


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


def _reading_of_logits(references: Sequence[Feed], name: str) -> Callable[[Array], Array]:
    """DETR has a softmax whose last class, "no object", wins for most queries. Its successors have
    a sigmoid for each class."""
    logits = _rows([each[name] for each in references])
    if logits.shape[1] > 1 and (logits.argmax(1) == logits.shape[1] - 1).mean() > 0.5:
        return _softmax_without_the_last
    return lambda values: np.asarray(0.5 + 0.5 * np.tanh(values / 2))


def _softmax_without_the_last(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))[:, :-1]


def _pair_decoder(
    boxes: str, scores: str, swapped: bool, corners: bool, reading: Callable[[Array], Array] | None
) -> Decoder:
    def decode(outputs: Feed) -> list[Candidates]:
        found = []
        for each, values in zip(_without_class_axis(outputs[boxes]), outputs[scores], strict=True):
            values = (values.T if swapped else values).astype(np.float64)
            found.append(_candidates(each, reading(values) if reading else values, None, corners))
        return found

    return decode
