"""Turning one float type into FP32 throughout a graph, its bodies and its interface."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from trtq.graph import protos
from trtq.graph.constants import cast, derive, is_constant
from trtq.graph.ir import Graph, reroute
from trtq.graph.signature import Array

TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def retype_to_fp32(graph: Graph, dtype: Any) -> None:
    """Every tensor keeps its name. Types must be inferred."""
    code = protos.onnx_type(dtype)
    for name, tensor in graph.all_tensors().items():
        if tensor.dtype is None or tensor.dtype != dtype:
            continue
        if not is_constant(tensor):
            tensor.dtype = np.dtype(np.float32)
            continue
        if dtype == np.float64:
            single = derive(name, tensor, _saturated, dtype=np.float32)
        else:
            single = cast(name, tensor, np.float32)
        reroute(tensor, single, list(tensor.outputs))
        graph.outputs = [single if output is tensor else output for output in graph.outputs]
    for node in graph.nodes:
        for name, value in node.attrs.items():
            if isinstance(value, onnx.AttributeProto):
                copy = onnx.AttributeProto.FromString(value.SerializeToString())  # clones share it
                _retype_attribute(copy, code)
                node.attrs[name] = copy
            elif name in TYPE_ATTRIBUTES and value == code:
                node.attrs[name] = TensorProto.FLOAT


def _saturated(values: Array) -> Array:
    """A mask of float64's lowest value stays finite."""
    values = values.astype(np.float64, copy=False)
    largest = float(np.finfo(np.float32).max)
    return np.where(np.isinf(values), values, values.clip(-largest, largest)).astype(np.float32)


def _retype_attribute(attribute: onnx.AttributeProto, code: int) -> None:
    if attribute.name in TYPE_ATTRIBUTES and attribute.i == code:
        attribute.CopyFrom(helper.make_attribute(attribute.name, TensorProto.FLOAT))
    if attribute.HasField("t"):
        _retype_tensor(attribute.t, code)
    for body in protos.subgraphs([attribute]):
        for tensor in body.initializer:
            _retype_tensor(tensor, code)
        for value in (*body.input, *body.output, *body.value_info):
            if value.type.tensor_type.elem_type == code:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        for node in body.node:
            for each in node.attribute:
                _retype_attribute(each, code)


def _retype_tensor(tensor: TensorProto, code: int) -> None:
    if tensor.data_type == code:
        values = _saturated(numpy_helper.to_array(tensor))
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
