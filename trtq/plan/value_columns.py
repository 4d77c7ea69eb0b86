"""Which output of attention's V layer each input of its projection is a mean of.

Attention mixes tokens, and never the channels within a head. So a rotation within each head can be
folded into V's weight, if nothing else reads V: a cache does, and so do grouped queries.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph import rotation
from trtq.graph.ir import Graph, constant_at, given, op_of, producer
from trtq.graph.layers import weighted
from trtq.graph.operators import READ_ONLY_SHAPE, RESHAPES
from trtq.graph.signature import Array, Shape
from trtq.plan.attention import Block
from trtq.plan.edits import bias_input

_LAYOUT = RESHAPES | {"Transpose", "Split", "Gather"}
_SMALLEST_BLOCK = 16  # a smaller one spreads too little


class ValueColumns(NamedTuple):
    layer: str
    columns: Array  # [block, channel], in the order of the projection's inputs


def value_columns(graph: Graph, block: Block, shapes: Mapping[str, Shape]) -> ValueColumns | None:
    """Found by moving each column's number as the graph moves its values, at these `shapes`."""
    nodes = graph.by_name()
    mix, projection = nodes[block.mix], nodes[block.projection or block.mix]
    to_mix = list(_way_back(mix.inputs[1], None))[::-1]
    to_projection = list(_way_back(projection.inputs[0], block.zeroing))[::-1]
    layer = _layer_of(graph, to_mix[0])
    ways = [*to_mix, *to_projection]
    if layer is None or to_projection[0] is not mix.outputs[0]:
        return None
    if not all(each.name in shapes and _has_one_use(graph, each) for each in ways):
        return None

    first = shapes[to_mix[0].name]
    values = _moved(np.broadcast_to(np.arange(first[-1], dtype=np.int32), first), to_mix, shapes)
    if not values.size or values.ndim < 2 or (values != values[..., :1, :]).any():
        return None
    mixed = np.broadcast_to(values[..., :1, :], shapes[mix.outputs[0].name])
    rows = _moved(mixed, to_projection, shapes)
    rows, head = rows.reshape(-1, rows.shape[-1]), values.shape[-1]
    size = rotation.block_size(head)
    if not rows.size or size < _SMALLEST_BLOCK or rows.shape[1] % head or (rows != rows[0]).any():
        return None
    heads = rows[0].reshape(-1, head)
    are_whole = np.array_equal(
        np.unique(heads, axis=0), np.unique(values.reshape(-1, head), axis=0)
    )
    if not are_whole or len(np.unique(heads)) < heads.size:
        return None
    return ValueColumns(layer, heads.reshape(-1, size))


def _way_back(tensor: gs.Tensor, also: str | None) -> Iterator[gs.Tensor]:
    """Through the nodes that only move values, and the one called `also`."""
    yield tensor
    while (node := producer(tensor)) and (op_of(node) in _LAYOUT or node.name == also):
        if node.op == "Gather" and constant_at(node, 1) is None:
            return
        tensor = node.inputs[0]
        yield tensor


def _layer_of(graph: Graph, result: gs.Tensor) -> str | None:
    """The MatMul or Gemm that makes `result`, with its constant bias."""
    node = producer(result)
    makers = [producer(each) for each in node.inputs] if op_of(node) == "Add" else [node]
    for maker in filter(None, makers):
        layer, bias = weighted(maker), bias_input(graph, maker)
        if layer is None or layer.is_convolution or not layer.is_plain:
            continue
        if (bias[0] is node) if bias else (maker is node and given(maker, 2) is None):
            return str(maker.name)
    return None


def _has_one_use(graph: Graph, tensor: gs.Tensor) -> bool:
    """Or several Gathers each take another part of it."""
    readers = [node for node in tensor.outputs if op_of(node) not in READ_ONLY_SHAPE]
    if len(readers) == 1:
        return not graph.is_output(tensor)
    indices = [constant_at(node, 1) if op_of(node) == "Gather" else None for node in readers]
    parts = {each.item() for each in indices if each is not None and each.size == 1}
    axes = {node.attrs.get("axis", 0) for node in readers}
    are_apart = len(parts) == len(readers) and len(axes) == 1 and min(parts, default=0) >= 0
    return are_apart and not graph.is_output(tensor)


def _moved(values: Array, way: list[gs.Tensor], shapes: Mapping[str, Shape]) -> Array:
    for tensor in way[1:]:
        node = producer(tensor)
        axis = node.attrs.get("axis", 0)
        if node.op == "Transpose":
            values = values.transpose(node.attrs.get("perm"))
        elif node.op == "Gather":
            values = values.take(node.inputs[1].values, axis)
        elif node.op == "Split":
            before = node.outputs[: [each.name for each in node.outputs].index(tensor.name)]
            start = sum(shapes[each.name][axis] for each in before)
            values = values.take(range(start, start + shapes[tensor.name][axis]), axis)
        values = values.reshape(shapes[tensor.name])
    return values
