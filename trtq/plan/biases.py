"""The biases around a quantized tensor: those that can shift it, and those that can undo that."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.constants import is_constant
from trtq.graph.ir import Graph, constant_at, constant_slot, given, op_of, producer
from trtq.graph.layers import Weighted, weighted
from trtq.graph.operators import READ_ONLY_SHAPE
from trtq.graph.signature import Array
from trtq.plan.edits import bias_input
from trtq.plan.placement import residual_branch


class Bias(NamedTuple):
    """Input `slot` of `node`, which is constant or absent, and is added times `factor`."""

    node: gs.Node
    slot: int
    factor: float
    channels: int
    spatial_axes: int  # that follow the channels in the tensor that it is added to

    def add(self, graph: Graph, amounts: Array) -> None:
        """One amount for each channel, or one for all."""
        old, node, slot = given(self.node, self.slot), self.node, self.slot
        if node.op == "Add":
            amounts = spread(amounts, self.spatial_axes)
        start = np.zeros(self.channels) if old is None else old.values
        new = graph.constant(f"{node.name}/bias", start + amounts / self.factor, np.float32)
        node.inputs = [*node.inputs[:slot], new, *node.inputs[slot + 1 :]]


class Making(NamedTuple):
    """How a tensor is made: by adding `bias`, and then perhaps by a `rectifier`."""

    bias: Bias
    rectifier: gs.Node | None
    nodes: tuple[gs.Node, ...]  # all from the bias on


def spread(amounts: Array, spatial_axes: int) -> Array:
    """Shaped to be added to a tensor."""
    return amounts.reshape(-1, *[1] * spatial_axes) if amounts.size > 1 else amounts.reshape(())


def returning_bias(graph: Graph, reader: gs.Node, slot: int) -> Bias | None:
    """The bias that can make up for a shift of an input. Zero padding would not be shifted."""
    if op_of(reader) == "Add":
        branch = residual_branch(reader)
        is_skip = branch is not None and branch[1] == slot
        return _of_layer(graph, producer(reader.inputs[1 - slot])) if is_skip else None
    layer = weighted(reader)
    if layer is None or slot != 0 or reader.op == "ConvTranspose" or _pads(layer):
        return None
    return _of_layer(graph, reader)


def channels_read(reader: gs.Node, bias: Bias) -> int:
    """`bias` is the reader's `returning_bias`."""
    layer = weighted(reader)
    return bias.channels if layer is None else layer.input_channels


def value_readers(tensor: gs.Tensor) -> set[tuple[str, int]]:
    """By node and slot."""
    return {
        (node.name, slot)
        for node in tensor.outputs
        for slot, each in enumerate(node.inputs)
        if each is tensor and op_of(node) not in READ_ONLY_SHAPE
    }


def source_of(graph: Graph, tensor: gs.Tensor, spatial_axes: int) -> Making | None:
    """If a bias along the same channels can shift `tensor`, and changes nothing else."""
    node, rectifier = producer(tensor), None
    if rectifier_bound(node) is not None:
        if graph.sole_reader(node.inputs[0]) is None:
            return None
        node, rectifier = producer(node.inputs[0]), node
    bias = _added_by(graph, node, spatial_axes)
    if bias is None or bias.spatial_axes != spatial_axes:
        return None
    return Making(bias, rectifier, (bias.node, node, rectifier or node))


def rectifier_bound(node: gs.Node | None) -> float | None:
    """For a Relu, or a Clip from 0: the largest value that it lets through."""
    if node is None or op_of(node) != "Clip":
        return np.inf if op_of(node) == "Relu" else None
    low, high = constant_at(node, 1), constant_at(node, 2)
    if low is None or low.item() != 0 or (high is None and given(node, 2) is not None):
        return None
    return np.inf if high is None else float(high.item())


def _added_by(graph: Graph, node: gs.Node | None, spatial_axes: int) -> Bias | None:
    op = op_of(node)
    if node is None or op == "MatMul":  # whose bias comes later
        return None
    if op == "Add":
        if (slot := constant_slot(node)) is not None:
            return Bias(node, slot, 1.0, 1, spatial_axes)
        branch = residual_branch(node)
        return returning_bias(graph, node, branch[1]) if branch else None
    if op in ("BatchNormalization", "InstanceNormalization"):
        shape = node.outputs[0].shape
        return _of_norm(node, len(shape) - 2) if shape else None
    if op == "LayerNormalization":
        return _of_norm(node, 0)
    return _of_layer(graph, node)


def _of_layer(graph: Graph, node: gs.Node) -> Bias | None:
    layer = weighted(node)
    if layer is None or not layer.is_plain or (found := bias_input(graph, node)) is None:
        return None
    return Bias(*found, layer.output_channels, len(layer.weight.shape) - 2)


def _of_norm(node: gs.Node, spatial_axes: int) -> Bias | None:
    bias = given(node, 2)
    if bias is None or not is_constant(bias) or len(bias.shape) != 1:
        return None
    return Bias(node, 2, 1.0, bias.shape[0], spatial_axes)


def _pads(layer: Weighted) -> bool:
    attrs = layer.node.attrs
    is_same = "SAME" in attrs.get("auto_pad", "")
    return any(attrs.get("pads", ())) or (is_same and max(layer.weight.shape[2:]) > 1)
