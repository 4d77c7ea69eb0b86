"""Element types and static shapes, from ONNX's inference and never from stale annotations."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import onnx
from onnx import helper

from trtq.graph import protos
from trtq.graph.constants import is_constant
from trtq.graph.convert import declare_as_inputs, to_proto
from trtq.graph.ir import Graph, op_of
from trtq.graph.operators import LAYER_OPS
from trtq.graph.signature import Shape, TensorSpec


def infer_types(graph: Graph, *, through_values: bool = False) -> None:
    """Set `dtype` and `shape` on every variable, to None where they cannot be known.

    An output keeps its declared shape unless the graph contradicts it. `through_values` also
    follows the sizes that are computed from a Shape.
    """
    model, weights = to_proto(graph)
    declare_as_inputs(model, weights)
    for value in model.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    specs = _inferred(model, through_values)
    hints = {  # past a custom operator, only a layer's weight tells the type
        tensor.name: node.inputs[1].dtype
        for node in graph.nodes
        if op_of(node) in LAYER_OPS and len(node.inputs) > 1 and is_constant(node.inputs[1])
        for tensor in (node.inputs[0], node.outputs[0])
        if tensor.inputs and specs.get(tensor.name) is None
    }
    if hints:
        model.graph.value_info.extend(
            helper.make_tensor_value_info(name, protos.onnx_type(dtype), None)
            for name, dtype in hints.items()
        )
        specs = _inferred(model, through_values)
    for node in graph.nodes:
        for tensor in node.outputs:
            spec = specs.get(tensor.name)
            if spec is not None:
                tensor.dtype = spec.dtype
            inferred = None if spec is None else spec.shape
            if not (graph.is_output(tensor) and _agrees(tensor.shape, inferred)):
                tensor.shape = inferred


def static_shapes(graph: Graph) -> dict[str, Shape]:
    """What is known without running the model."""
    tensors = (t for t in graph.all_tensors().values() if t.shape is not None)
    return {t.name: tuple(t.shape) for t in tensors if all(isinstance(s, int) for s in t.shape)}


def shapes_for_inputs(graph: Graph, inputs: Mapping[str, Shape]) -> dict[str, Shape]:
    """Of the tensors that inference reaches, given the shape of every input."""
    pinned = graph.clone()
    for tensor in (*pinned.outputs, *pinned.inputs):
        if not is_constant(tensor):
            tensor.shape = inputs.get(tensor.name)
    infer_types(pinned)
    return static_shapes(pinned)


def _inferred(model: onnx.ModelProto, through_values: bool) -> dict[str, TensorSpec | None]:
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=through_values)
    graphs = list(protos.all_graphs(model.graph))[::-1]  # so that no body hides an outer name
    return {v.name: protos.spec_of(v) for each in graphs for v in (*each.value_info, *each.output)}


def _agrees(declared: tuple[int | str, ...] | None, inferred: tuple[int | str, ...] | None) -> bool:
    if declared is None or inferred is None:
        return inferred is None
    return len(declared) == len(inferred) and all(
        a == b or isinstance(a, str) or isinstance(b, str)
        for a, b in zip(declared, inferred, strict=True)
    )
