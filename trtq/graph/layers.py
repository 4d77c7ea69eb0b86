"""The geometry of Conv, ConvTranspose, Gemm and MatMul: which axis of what holds which channels."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.body_work import macs_in_bodies
from trtq.graph.constants import along, derive, is_constant
from trtq.graph.ir import Graph, given, op_of
from trtq.graph.operators import LAYER_OPS
from trtq.graph.signature import Array, Shape
from trtq.graph.windows import transposed_windows
from trtq.graph.work import count_macs, does_work

_FEWEST_CHANNELS = 4


def weight_axis(node: gs.Node, slot: int, rank: int) -> int | None:
    """The axis of operand `slot` that lists output channels: the one TensorRT can scale along."""
    if node.op in ("Conv", "ConvTranspose"):
        return None if slot != 1 else int(node.op == "ConvTranspose")
    if node.op == "Gemm":
        return slot ^ bool(node.attrs.get("transB" if slot else "transA"))
    return None if rank < 2 else rank - 2 + slot


@dataclass(frozen=True)
class Weighted:
    """A layer with one constant FP32 operand, at `slot`."""

    node: gs.Node
    slot: int

    @property
    def weight(self) -> gs.Constant:
        return self.node.inputs[self.slot]

    @property
    def data(self) -> gs.Variable:
        return self.node.inputs[1 - self.slot]

    @property
    def axis(self) -> int | None:
        return weight_axis(self.node, self.slot, len(self.weight.shape))

    @property
    def scale_axis(self) -> int | None:
        """None where one scale serves: TensorRT fails on a vector of one."""
        return None if self.axis is None or self.weight.shape[self.axis] == 1 else self.axis

    @property
    def is_convolution(self) -> bool:
        return self.node.op in ("Conv", "ConvTranspose")

    @property
    def groups(self) -> int:
        return int(self.node.attrs.get("group", 1))

    @property
    def is_depthwise(self) -> bool:
        """Or as good as: its groups have fewer input channels than an INT8 kernel takes."""
        return (
            self.node.op == "Conv" and self.groups > 1 and self.weight.shape[1] < _FEWEST_CHANNELS
        )

    @property
    def output_channels(self) -> int:
        count = 1 if self.axis is None else int(self.weight.shape[self.axis])
        return count * self.groups if self.node.op == "ConvTranspose" else count

    @property
    def input_channels(self) -> int:
        """Of a plain layer."""
        return int(self.weight.shape[0] if self.axis else self.weight.shape[1] * self.groups)

    @property
    def inputs_per_output(self) -> int:
        return math.prod(self.weight.shape) // self.output_channels

    @property
    def is_plain(self) -> bool:
        """Whether each input channel meets each output channel in one kernel of the weight."""
        if self.is_convolution:
            return True
        return self.slot == 1 and len(self.weight.shape) == 2 and not self.node.attrs.get("transA")

    @property
    def channel_axis(self) -> int:
        """Where a plain layer's input and output have their channels."""
        return 1 if self.is_convolution else -1

    def kernels(self, values: Array) -> Array:
        """A plain layer's weight as [group, output in group, input in group, tap]."""
        if not self.is_convolution:
            return (values.T if self.axis else values)[None, :, :, None]
        grouped = values.reshape(self.groups, len(values) // self.groups, values.shape[1], -1)
        return grouped.swapaxes(1, 2) if self.axis else grouped

    def response(self, weight: Array, channels: Array) -> Array:
        """What a plain layer with `weight`, no bias and no padding makes of constant `channels`."""
        inputs = np.broadcast_to(channels, self.input_channels).reshape(self.groups, -1)
        outputs = np.einsum("goit,gi->go", self.kernels(weight), inputs.astype(np.float32))
        return np.asarray(outputs.ravel() * self.node.attrs.get("alpha", 1.0))

    def factor(self, vector: Array, *, of_outputs: bool) -> Array:
        """One value per input or output channel of a plain layer, shaped to multiply the weight."""
        shape, leading = self.weight.shape, of_outputs == (self.axis == 0)
        if leading:
            return along(vector, 0, len(shape))
        rows = np.repeat(vector.reshape(self.groups, -1), shape[0] // self.groups, axis=0)
        rows = rows if self.groups > 1 else vector[None]
        return rows.reshape(*rows.shape, *[1] * (len(shape) - 2))


def weighted(node: gs.Node) -> Weighted | None:
    if op_of(node) not in LAYER_OPS or len(node.inputs) < 2:
        return None
    slots = [slot for slot in (0, 1) if is_constant(node.inputs[slot])]
    if len(slots) != 1 or (slots == [0] and node.op.startswith("Conv")):
        return None
    weight = node.inputs[slots[0]]
    return Weighted(node, slots[0]) if weight.dtype == np.float32 and all(weight.shape) else None


def is_pruned(weight: Array) -> bool:
    """TensorRT's sparse kernels need such a weight's zeros where they are."""
    return bool(2 * np.count_nonzero(weight) <= weight.size)


def upsampling_factor(layer: Weighted) -> int | None:
    """How many outputs a ConvTranspose makes of each input, if its padding is known. It can then be
    written as a Conv with so many times the channels."""
    windows = transposed_windows(layer.node) if layer.node.op == "ConvTranspose" else None
    return None if windows is None else math.prod(window.stride for window in windows)


def multiply(graph: Graph, node: gs.Node, slot: int, factor: Array) -> None:
    """Give `node` its own copy of a constant input, times `factor`."""
    old, factor = node.inputs[slot], factor.astype(np.float32)
    shape = np.broadcast_shapes(tuple(old.shape), factor.shape)
    node.inputs[slot] = derive(graph.fresh(old.name), old, lambda w: w * factor, shape=shape)


def scale_outputs(graph: Graph, layer: Weighted, vector: Array) -> None:
    """Multiply a plain layer's output channels by `vector`. A bias must be constant."""
    multiply(graph, layer.node, layer.slot, layer.factor(vector, of_outputs=True))
    if given(layer.node, 2) is not None:
        multiply(graph, layer.node, 2, vector)


def layer_macs(graph: Graph, shapes: Mapping[str, Shape]) -> dict[str, int]:
    """`count_macs` of each layer, Einsum and recurrent layer that has a count, in bodies too."""
    counts = {node.name: count_macs(node, shapes) for node in graph.nodes if does_work(node)}
    known = {name: count for name, count in counts.items() if count is not None}
    return known | macs_in_bodies(graph, shapes)
