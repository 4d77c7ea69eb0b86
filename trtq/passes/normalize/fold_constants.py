"""Compute what depends on constants alone, and drop nodes that do nothing.

Weights behind Transpose, Cast, Reshape or arithmetic become plain constants. Q/DQ, random and
custom operators are kept, and so is a node whose result would dwarf its inputs.

A few nodes can make gigabytes of a small constant, here or later in ONNX Runtime. So the results
held at one time, with any one constant that is left to be computed, must fit an allowance.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import numpy_helper

from trtq.errors import InputError
from trtq.graph import constants
from trtq.graph.constants import LazyConstant, bytes_of, is_constant, size_of
from trtq.graph.convert import can_be_lent, declare_as_inputs, to_proto
from trtq.graph.ir import Graph, constant_at, given, is_opaque, op_of, producer, producers
from trtq.graph.protos import numpy_type, onnx_type, spec_of
from trtq.graph.quantizers import is_dq, is_q
from trtq.graph.signature import Array, TensorSpec
from trtq.graph.types import infer_types
from trtq.ort.runtime import evaluate_once

_NEVER = ("Quantize", "Dequantize", "Random", "Bernoulli", "Multinomial", "Dropout")
_GROWTH_ELEMENTS = 1 << 16
# Their inputs' values decide their size, so they are run only if inference can tell it.
_SIZED_BY_VALUES = {
    *("AffineGrid", "BlackmanWindow", "CenterCropPad", "Col2Im", "ConstantOfShape", "DFT"),
    *("Expand", "HammingWindow", "HannWindow", "MaxUnpool", "MelWeightMatrix", "OneHot", "Pad"),
    *("Range", "Resize", "STFT", "Tile", "Upsample"),
}
# The allowance: a mask of 8,192 by 8,192 floats, and the model's own constants widened from four
# bits to 32, twice over.
FOLDED_BYTES = 256 << 20
FOLDED_RATIO = 16


class _Allowance:
    """Counts the bytes of the results that are still in use."""

    def __init__(self, graph: Graph) -> None:
        own = sum(bytes_of(t) for t in graph.all_tensors().values() if is_constant(t))
        self._limit = FOLDED_BYTES + FOLDED_RATIO * own
        self._held: dict[str, int] = {}
        self._total = 0

    def require(self, node: gs.Node, size: int) -> None:
        if self._total + size > self._limit:
            raise InputError(
                f"node {node.name!r} ({node.op}) needs {size >> 20:,} MiB for a constant, which "
                f"passes the limit for computed constants: {FOLDED_BYTES >> 20} MiB plus "
                f"{FOLDED_RATIO} times the model's own. Export it with smaller fixed shapes."
            )

    def exchange(self, inputs: Iterable[gs.Tensor], results: Iterable[gs.Constant]) -> None:
        """Count `results`, and no longer those `inputs` that nothing reads."""
        for result in results:
            if isinstance(result, LazyConstant):  # it takes no memory, and keeps its input alive
                return
            self._held[result.name] = bytes_of(result)
            self._total += bytes_of(result)
        for tensor in inputs:
            if not tensor.outputs:
                self._total -= self._held.pop(tensor.name, 0)


def fold_constants(graph: Graph, feeding: Callable[[gs.Node], bool] | None = None) -> None:
    """With `feeding`, only what leads to such a node from constants alone."""
    allowance = _Allowance(graph)
    for node in _constant_sources(graph, feeding) if feeding else list(graph.nodes):
        if op_of(node) == "CastLike" and node.inputs[1].dtype is not None:
            node.op, node.attrs["to"] = "Cast", onnx_type(node.inputs.pop().dtype)
        if is_opaque(node) or any(map(graph.is_output, node.outputs)):
            continue
        if _does_nothing(node):
            graph.replace(node.outputs[0], node.inputs[0])
        elif _can_fold(node) and (results := _fold(graph, node, allowance)):
            for output, result in zip(node.outputs, results, strict=False):
                graph.replace(output, result)
            inputs = list(node.inputs)
            if len(results) == len(node.outputs):
                node.inputs.clear()  # frees what only this node read
            allowance.exchange(inputs, results)
    graph.tidy()
    _check_what_stays(graph, allowance)


def _can_fold(node: gs.Node) -> bool:
    is_kept = any(word in node.op for word in _NEVER)
    return not is_kept and all(is_constant(t) or not t.name for t in node.inputs)


def _check_what_stays(graph: Graph, allowance: _Allowance) -> None:
    """Whatever runs the model computes the constants that were not folded."""
    sources = _constant_sources(graph, lambda node: True)
    if all(is_opaque(node) or is_q(node) or is_dq(node) for node in sources):
        return
    typed = graph.clone()
    infer_types(typed)
    for node in _constant_sources(typed, lambda node: True):
        for tensor in node.outputs:
            if tensor.dtype is not None:
                spec = TensorSpec(tensor.name, np.dtype(tensor.dtype), tensor.shape)
                allowance.require(node, (_element_count(spec) or 0) * spec.dtype.itemsize)


def _element_count(spec: TensorSpec | None) -> int | None:
    if spec is None or spec.shape is None or spec.is_dynamic:
        return None
    return math.prod(map(int, spec.shape))


def _constant_sources(graph: Graph, feeding: Callable[[gs.Node], bool]) -> list[gs.Node]:
    fixed: set[int] = set()
    for node in graph.nodes:
        if all(is_constant(t) or not t.name or id(producer(t)) in fixed for t in node.inputs):
            fixed.add(id(node))
    wanted: set[int] = set()
    for node in reversed(graph.nodes):
        if id(node) in wanted or feeding(node):
            wanted.update(id(maker) for maker in producers(node) if id(maker) in fixed)
    return [node for node in graph.nodes if id(node) in wanted]


def _does_nothing(node: gs.Node) -> bool:
    if node.op == "Cast":
        dtype = node.inputs[0].dtype
        return dtype is not None and onnx_type(dtype) == node.attrs["to"]
    if node.op == "Dropout":
        training = constant_at(node, 2)
        inference = given(node, 2) is None or (training is not None and not training)
        return inference and not any(tensor.outputs for tensor in node.outputs[1:])
    return bool(node.op == "Identity")


def _fold(graph: Graph, node: gs.Node, allowance: _Allowance) -> list[gs.Constant]:
    """The node's results, or nothing if it stays."""
    name = node.outputs[0].name
    if node.op == "Constant" and "value" in node.attrs:
        return [gs.Constant(name, numpy_helper.to_array(node.attrs["value"].t))]
    if not node.inputs:
        return [gs.Constant(name, values) for values in evaluate_node(graph, node, allowance)]
    first = node.inputs[0]
    if node.op == "Cast" and numpy_type(node.attrs["to"]).kind in "fiub":
        return [constants.cast(name, first, numpy_type(node.attrs["to"]))]
    if node.op == "Transpose":
        order = node.attrs.get("perm", list(range(len(first.shape)))[::-1])
        shape = [first.shape[axis] for axis in order]
        return [constants.derive(name, first, lambda w: w.transpose(order), shape=shape)]
    if node.op == "Unsqueeze" and len(node.inputs) == 2:
        axes = tuple(np.ravel(node.inputs[1].values))
        shape = list(np.expand_dims(np.broadcast_to(0, first.shape), axes).shape)
        return [constants.derive(name, first, lambda w: w.reshape(shape), shape=shape)]
    results = evaluate_node(graph, node, allowance)
    return [gs.Constant(t.name, values) for t, values in zip(node.outputs, results, strict=False)]


def evaluate_node(graph: Graph, node: gs.Node, allowance: _Allowance | None = None) -> list[Array]:
    alone = Graph(onnx.ModelProto(), graph.opset)
    inputs = [tensor.copy() for tensor in node.inputs]
    outputs = [gs.Variable(tensor.name) for tensor in node.outputs]
    alone.nodes = [gs.Node(node.op, node.name, node.attrs, inputs, outputs)]
    alone.outputs = outputs
    model, weights = to_proto(alone, can_be_lent)
    declare_as_inputs(model, weights)
    room = max(_GROWTH_ELEMENTS, sum(size_of(t) for t in inputs if t.name))
    for value in onnx.shape_inference.infer_shapes(model).graph.output:
        spec = spec_of(value)
        count = _element_count(spec)
        if (count or 0) > room or (count is None and node.op in _SIZED_BY_VALUES):
            return []
        if allowance and spec and count:
            unread = sum(bytes_of(t) for t in weights.values() if isinstance(t, LazyConstant))
            allowance.require(node, count * spec.dtype.itemsize + unread)
    return evaluate_once(model, {name: weight.values for name, weight in weights.items()})
