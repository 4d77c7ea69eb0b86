"""Which task a model's outputs make plain. A tensor that could be anything suggests none."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtq.accuracy.tasks.agreement import Cosine, Mask, Task, Top1
from trtq.accuracy.tasks.box_layouts import find_boxes
from trtq.accuracy.tasks.boxes import KeptIndices
from trtq.errors import InputError
from trtq.graph.constants import is_constant
from trtq.graph.ir import Graph, constant_slot, op_of, producer
from trtq.graph.operators import GLOBAL_POOLS, RESHAPES
from trtq.graph.signature import Array, Feed

_CLASS_NAME = re.compile(r"logit|prob|class|(?<![a-z])cls|label|softmax")
_MASK_NAME = re.compile(r"mask|seg(?:ment|map|_|$)")
_EMBEDDING_NAME = re.compile(r"embed|hidden|feat|pooler|descriptor")
_EMBEDDING_WIDTH = 64  # widths of embeddings are multiples of it, and counts of classes seldom
_LEAST_BOX_ROW = 4
_FORMS = {
    "top1": "[batch, classes] or [batch, tokens, classes]",
    "boxes": "a detector's boxes and scores, in a layout of YOLO, DETR or NMS",
    "mask": "[batch, channels, height, width]",
    "cosine": "vectors along the last axis",
}


def find_task(
    graph: Graph, references: Callable[[], Iterable[Feed]], asked: Task | str | None
) -> Task | None:
    """`references()` gives the float model's outputs, run by run. A kind that is `asked` for needs
    only an output of the right form."""
    if isinstance(asked, Task):
        return asked
    first = next(iter(references()))
    kinds = list(_FORMS) if asked is None else [asked]
    if "boxes" in kinds:
        boxes = _boxes(graph, first, references, asked is not None)
        if boxes is not None:
            return boxes
    for is_asked in (False, True) if asked else (False,):
        for tensor in graph.outputs:
            values = first[tensor.name]
            for kind in kinds:
                task = _FINDERS[kind](tensor, values, is_asked) if kind in _FINDERS else None
                if task is not None and values.size:
                    return task
    if asked is not None:
        shapes = ", ".join(f"{name} {list(values.shape)}" for name, values in first.items())
        raise InputError(
            f"--metric {asked} needs an output of {_FORMS[asked]}, and the model has "
            f"{shapes[:300]}. Choose another kind, or define agreement(want, got) in a file."
        )
    return None


def _boxes(
    graph: Graph, first: Feed, references: Callable[[], Iterable[Feed]], is_asked: bool
) -> Task | None:
    names = [name for name, values in first.items() if _may_hold_boxes(values)]
    found = find_boxes(list(references()), names, is_asked=is_asked) if names else None
    for tensor in graph.outputs if found is None else ():
        if op_of(_maker(tensor)) == "NonMaxSuppression":
            return KeptIndices((tensor.name,))
    return found


def _may_hold_boxes(values: Array) -> bool:
    """A cheap test on one run, which spares most models the reading of all."""
    if values.dtype.kind != "f" or values.ndim not in (2, 3, 4):
        return False
    if values.shape[-1] in (4, 6, 7):
        return True
    scores = values[:, _LEAST_BOX_ROW:, _LEAST_BOX_ROW:] if values.ndim == 3 else None
    return scores is not None and bool(((scores >= 0) & (scores <= 1)).all())


def _maker(tensor: gs.Tensor) -> Any:
    """The last node that computed anything, or None."""
    while op_of(producer(tensor)) in RESHAPES | {"Cast"}:
        tensor = producer(tensor).inputs[0]
    return producer(tensor)


def _top1(tensor: gs.Tensor, values: Array, is_asked: bool) -> Task | None:
    op, name = op_of(_maker(tensor)), tensor.name.lower()
    if values.dtype.kind in "iu":
        is_class = (is_asked or op == "ArgMax") and values.ndim <= 2
        return Top1((tensor.name,), None) if is_class else None
    is_pooled = values.ndim == 4 and values.shape[2:] == (1, 1)
    axis = 1 if is_pooled else -1
    if not (values.ndim in (2, 3) or is_pooled) or values.shape[axis] < 2:
        return None
    is_plain = op in ("Softmax", "LogSoftmax") or bool(_CLASS_NAME.search(name))
    if values.ndim != 3 and not _EMBEDDING_NAME.search(name):
        is_plain |= bool(values.shape[1] % _EMBEDDING_WIDTH) and _is_a_head_on_a_pool(tensor)
    return Top1((tensor.name,), axis) if is_asked or is_plain else None


def _is_a_head_on_a_pool(tensor: gs.Tensor) -> bool:
    """Whether one layer makes it of an image's pooled features, as in any image classifier."""
    node = _maker(tensor)
    if op_of(node) == "Add" and (slot := constant_slot(node)) is not None:
        node = _maker(node.inputs[1 - slot])
    if op_of(node) not in ("Gemm", "MatMul", "Conv") or is_constant(node.inputs[0]):
        return False
    return op_of(_maker(node.inputs[0])) in GLOBAL_POOLS | {"AveragePool"}


def _mask(tensor: gs.Tensor, values: Array, is_asked: bool) -> Task | None:
    node, name = _maker(tensor), tensor.name.lower()
    op, is_named = op_of(node), bool(_MASK_NAME.search(name))
    if values.ndim < 3 or min(values.shape[-2:]) < 2:
        return None
    if values.dtype.kind != "f":
        is_plain = is_named or op in ("ArgMax", "Greater")
        threshold = 0.5 if values.dtype.kind == "b" else None
        return Mask((tensor.name,), threshold) if is_asked or is_plain else None
    channels = values.shape[1] if values.ndim > 3 else 1
    is_plain = is_named
    if values.ndim > 3:
        is_plain |= bool(_CLASS_NAME.search(name)) or (op == "Sigmoid" and channels == 1)
        is_plain |= op in ("Softmax", "LogSoftmax") and node.attrs.get("axis") == 1
    if not (is_asked or is_plain):
        return None
    if channels > 1 and op != "Sigmoid":
        return Mask((tensor.name,), None)
    are_probabilities = values.min() >= 0 and values.max() <= 1
    return Mask((tensor.name,), 0.5 if are_probabilities else 0.0)


def _cosine(tensor: gs.Tensor, values: Array, is_asked: bool) -> Task | None:
    if values.dtype.kind != "f" or not values.ndim or values.shape[-1] < 2:
        return None
    is_plain = False
    if values.ndim in (2, 3):
        lengths = np.linalg.norm(values.astype(np.float64), axis=-1)
        is_unit = bool(np.allclose(lengths, 1, atol=1e-3)) and values.min() < 0
        is_plain = is_unit or bool(_EMBEDDING_NAME.search(tensor.name.lower()))
    return Cosine((tensor.name,)) if is_asked or is_plain else None


_FINDERS: dict[str, Callable[[gs.Tensor, Array, bool], Task | None]] = {
    "top1": _top1,
    "mask": _mask,
    "cosine": _cosine,
}
