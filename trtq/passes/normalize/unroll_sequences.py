"""Replace sequences, which TensorRT lacks, by the tensors in them.

    SequenceAt(SplitToSequence(x), i)            output i of a Split
    ConcatFromSequence(SequenceConstruct(a, b))  Concat(a, b)

Insertions and erasures at constant positions are followed. Where the number of parts or the
position is known only at run time, a part of a SplitToSequence is a Slice.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtq.graph.ir import Graph, constant_at, given, op_of, producer
from trtq.graph.operators import SEQUENCE_OPS
from trtq.graph.types import infer_types
from trtq.passes.normalize.expansion import Expansion, everywhere, replace_node, static_size
from trtq.passes.normalize.fold_constants import fold_constants

_Items = list[gs.Tensor]


def unroll_sequences(graph: Graph) -> None:
    everywhere(graph, SEQUENCE_OPS, _unroll)


def _unroll(graph: Graph) -> int:
    """A position may be computed from a sequence's length, which is a constant one round later."""
    total = 0
    while any(op_of(node) in SEQUENCE_OPS for node in graph.nodes):
        fold_constants(graph, feeding=lambda node: op_of(node) in SEQUENCE_OPS)
        infer_types(graph)
        count = _replace_readers(graph)
        graph.tidy()
        if not count:
            break
        total += count
    return total


def _replace_readers(graph: Graph) -> int:
    known: dict[str, _Items] = {}

    def read(write: Expansion, node: gs.Node) -> gs.Tensor | None:
        items = known.get(node.inputs[0].name)
        found = None if items is None else _read_items(write, node, items)
        return _read_split(write, node) if found is None else found

    count = 0
    for node in list(graph.nodes):
        if op_of(node) in ("SequenceAt", "SequenceLength", "ConcatFromSequence"):
            count += replace_node(graph, node, read)
        elif (items := _items(Expansion(graph, node), node, known)) is not None:
            known[node.outputs[0].name] = items
    return count


def _items(write: Expansion, node: gs.Node, known: dict[str, _Items]) -> _Items | None:
    """The tensors in the sequence that `node` makes, if it makes one and they can be told."""
    op = op_of(node)
    if op in ("SequenceEmpty", "SequenceConstruct"):
        return list(node.inputs)
    if op == "SplitToSequence":
        return _parts(write, node)
    if (
        op not in ("SequenceInsert", "SequenceErase", "Identity")
        or node.inputs[0].name not in known
    ):
        return None
    items = list(known[node.inputs[0].name])
    if op == "SequenceInsert":
        position = _position(node, 2, default=len(items))
        if position is None or abs(position) > len(items):
            return None
        items.insert(position, node.inputs[1])
    elif op == "SequenceErase":
        position = _position(node, 1, default=-1)
        if position is None or not -len(items) <= position < len(items):
            return None
        del items[position]
    return items


def _position(node: gs.Node, slot: int, default: int = 0) -> int | None:
    """None if it is computed at run time."""
    if given(node, slot) is None:
        return default
    value = constant_at(node, slot)
    return None if value is None else int(value.item())


def _parts(write: Expansion, node: gs.Node) -> _Items | None:
    x, split, axis = node.inputs[0], given(node, 1), node.attrs.get("axis", 0)
    if split is not None and split.shape is not None and len(split.shape) == 1:
        count = static_size(split, 0)
        if not count:
            return None
        return write.split(x, write("Cast", split, to=TensorProto.INT64), count, axis)
    size, length = _position(node, 1, default=1), static_size(x, axis)
    if not size or not length:
        return None
    sizes = [min(size, length - start) for start in range(0, length, size)]
    parts = write.split(x, sizes, len(sizes), axis)
    return [write("Squeeze", part, [axis]) for part in parts] if _drops_axis(node) else parts


def _drops_axis(split: gs.Node) -> bool:
    return given(split, 1) is None and not split.attrs.get("keepdims", 1)


def _read_items(write: Expansion, node: gs.Node, items: _Items) -> gs.Tensor | None:
    if node.op == "SequenceLength":
        return write.graph.constant(f"{node.name}/length", len(items), np.int64)
    if node.op == "SequenceAt":
        position = _position(node, 1)
        return (
            items[position]
            if position is not None and -len(items) <= position < len(items)
            else None
        )
    axis = node.attrs["axis"]
    if node.attrs.get("new_axis"):
        items = [write("Unsqueeze", item, [axis]) for item in items]
    return write.layer("Concat", *items, axis=axis) if items else None


def _read_split(write: Expansion, node: gs.Node) -> gs.Tensor | None:
    """For parts of one size: part i of n starts at (i mod n) * size."""
    source = producer(node.inputs[0])
    if op_of(source) != "SplitToSequence":
        return None
    x, split, axis = source.inputs[0], given(source, 1), source.attrs.get("axis", 0)
    if node.op == "ConcatFromSequence":
        restores = node.attrs["axis"] == axis and node.attrs.get("new_axis", 0) == _drops_axis(
            source
        )
        return x if restores else None
    if split is not None and (split.shape is None or len(split.shape)):
        return None
    size = 1 if split is None else write("Cast", split, to=TensorProto.INT64)
    count = write("Div", write("Add", write.size(x, axis), write("Sub", size, 1)), size)
    if node.op == "SequenceLength":
        return write("Squeeze", count, [0])
    position = write("Reshape", write("Cast", node.inputs[1], to=TensorProto.INT64), [1])
    position = write("Where", write("Less", position, 0), write("Add", position, count), position)
    if _drops_axis(source):
        return write.layer("Gather", x, write("Squeeze", position, [0]), axis=axis)
    start = write("Mul", position, size)
    return write.layer("Slice", x, start, write("Add", start, size), [axis])
