"""Reading the Q and DQ nodes of any tool's model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.constants import along, is_constant
from trtq.graph.ir import Graph, constant_at, given, made_by, op_of, producer
from trtq.graph.layers import weight_axis
from trtq.graph.operators import LAYER_OPS, MOVES
from trtq.graph.protos import numpy_type
from trtq.graph.signature import Array

_VIEWS = ("Cast", "Identity", "Transpose")
_OTHER_FORMATS = {
    **dict.fromkeys(("float8", "FP8"), "fp8"),
    **dict.fromkeys(("int4", "INT4"), "int4"),
    **dict.fromkeys(("float4", "FP4"), "fp4"),
}


def is_q(node: gs.Node | None) -> bool:
    return op_of(node) in ("QuantizeLinear", "com.microsoft.QuantizeLinear")


def is_dq(node: gs.Node | None) -> bool:
    return op_of(node) in ("DequantizeLinear", "com.microsoft.DequantizeLinear")


class ScaleLayout(NamedTuple):
    """Which values share a scale. Unlike a node, it keeps no graph alive."""

    axis: int
    block_size: int  # or 0

    def spread(self, values: Array, shape: tuple[int, ...]) -> Array:
        """A scale or a zero point, ready to broadcast to `shape`."""
        if self.block_size:
            return values.take(np.arange(shape[self.axis]) // self.block_size, self.axis)
        if values.size == 1:
            return values.reshape(())
        return along(values, self.axis, len(shape))


@dataclass(frozen=True)
class Quantizer:
    """A Q or DQ node in a graph whose constants are folded."""

    node: gs.Node

    @property
    def scale(self) -> Array | None:
        """None if it is computed at run time."""
        return constant_at(self.node, 1)

    @property
    def zero(self) -> Array | None:
        return np.zeros((), np.int8) if given(self.node, 2) is None else constant_at(self.node, 2)

    @property
    def axis(self) -> int:
        return int(self.node.attrs.get("axis", 1))

    @property
    def is_blocked(self) -> bool:
        return bool(self.node.attrs.get("block_size"))

    @property
    def is_per_axis(self) -> bool:
        scale = self.scale
        return scale is not None and scale.size != 1 and not self.is_blocked

    @property
    def code_type(self) -> np.dtype[Any]:
        typed = given(self.node, 2)
        typed = self.node.inputs[0] if typed is None and is_dq(self.node) else typed
        if typed is not None and typed.dtype is not None:
            return np.dtype(typed.dtype)
        declared = self.node.attrs.get("output_dtype") if is_q(self.node) else None
        return numpy_type(declared) if declared else np.dtype(np.uint8)

    @property
    def q(self) -> gs.Node | None:
        """The Q node of this pair."""
        if is_q(self.node):
            return self.node
        source = behind_views(self.node.inputs[0])
        return source.inputs[0] if source.inputs and is_q(source.inputs[0]) else None

    @property
    def constant(self) -> gs.Constant | None:
        """The weight that this node stands for, as floats or as codes."""
        source = behind_views((self.q or self.node).inputs[0])
        return source if is_constant(source) else None

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """The shape of `constant` as this node sees it."""
        return tuple(self.node.inputs[0].shape or self.constant.shape)  # type: ignore[union-attr]

    def shaped(self, values: Array, rank: int) -> Array:
        """A scale or a zero point, ready to broadcast."""
        if values.size == 1:
            return values.reshape(())
        return values.reshape(-1, *[1] * (rank - 1 - self.axis % rank))

    @property
    def layout(self) -> ScaleLayout:
        return ScaleLayout(self.axis, int(self.node.attrs.get("block_size", 0)))


def behind_views(tensor: gs.Tensor) -> gs.Tensor:
    while made_by(tensor) in _VIEWS:
        tensor = tensor.inputs[0].inputs[0]
    return tensor


def dequantizer_of(tensor: gs.Tensor) -> gs.Node | None:
    """The DQ behind `tensor`, through the nodes that TensorRT moves a DQ across."""
    while made_by(tensor) in MOVES | {"Cast", "MaxPool"}:
        tensor = producer(tensor).inputs[0]
    node = producer(tensor)
    return node if is_dq(node) else None


def other_format(tensor: gs.Tensor) -> str | None:
    """The format that `tensor` is dequantized from, if that is FP8, INT4 or FP4."""
    while made_by(tensor) in MOVES | {"Cast", "MaxPool"}:
        tensor = producer(tensor).inputs[0]
    node = producer(tensor)
    if node is None or not node.op.endswith("DequantizeLinear"):
        return None
    spelling = f"{node.op.upper()} {Quantizer(node).code_type.name}"  # ModelOpt's are TRT_FP8...
    return next((name for word, name in _OTHER_FORMATS.items() if word in spelling), None)


def formats_in(graph: Graph) -> tuple[str, ...]:
    """Those that its DQ nodes read, the narrowest first. Other integers count as INT8."""
    dequantizers = (node for node in graph.nodes if node.op.endswith("DequantizeLinear"))
    found = {other_format(node.outputs[0]) or "int8" for node in dequantizers}
    return tuple(name for name in ("fp4", "int4", "fp8", "int8") if name in found)


def axes_needed(node: gs.Node, rank: int) -> Iterator[tuple[gs.Node, int | None]]:
    """Each layer that the weight behind Q or DQ `node` reaches, and the axis of `node` it needs."""
    stack = [(node.outputs[0], list(range(rank)))]
    while stack:
        tensor, order = stack.pop()
        for reader in tensor.outputs:
            slots = [slot for slot, each in enumerate(reader.inputs[:2]) if each is tensor]
            if op_of(reader) in LAYER_OPS:
                for slot in slots:
                    axis = weight_axis(reader, slot, rank)
                    yield reader, None if axis is None else order[axis]
            elif op_of(reader) == "Transpose":
                permutation = reader.attrs.get("perm", range(rank)[::-1])
                stack.append((reader.outputs[0], [order[axis] for axis in permutation]))
            elif 0 in slots and (op_of(reader) in _VIEWS or is_dq(reader)):
                stack.append((reader.outputs[0], order))


def wrong_axis(quantizer: Quantizer, shape: tuple[int, ...]) -> str | None:
    """Says so, if a weight's per-channel scales are not on the axis that a layer needs."""
    axis, rank = quantizer.axis, len(shape)
    if not quantizer.is_per_axis:
        return None
    for reader, needed in axes_needed(quantizer.node, rank):
        if not -rank <= axis < rank or needed != axis % rank:
            wanted = "one scale" if needed is None else f"axis {needed}"
            return (
                f"its scales lie on axis {axis} of a weight of shape {list(shape)}, but "
                f"{reader.op} {reader.name!r} needs {wanted}"
            )
    return None


def wrong_length(quantizer: Quantizer, shape: tuple[int, ...]) -> str | None:
    """Says so, if a weight has another number of per-channel scales than its axis is long."""
    axis, rank, scale = quantizer.axis, len(shape), np.asarray(quantizer.scale)
    if not quantizer.is_per_axis or (-rank <= axis < rank and scale.shape == (shape[axis],)):
        return None
    problem = f"it has {scale.size} scales for axis {axis} of a weight of shape {list(shape)}"
    for reader, needed in axes_needed(quantizer.node, rank):
        return f"{problem}; {reader.op} {reader.name!r} needs axis {needed}"
    if scale.size in shape:
        return f"{problem}; that length needs axis {shape.index(scale.size)}"
    return problem
