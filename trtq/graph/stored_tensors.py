"""The ways in which a file holds a tensor: raw or typed data, a Constant node, a sparse tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from trtq.errors import InputError
from trtq.graph import protos
from trtq.graph.signature import Array

# All sparse tensors together may unpack to this, plus a multiple of their size in the file. A value
# and its index take 12 bytes, so the multiple admits any number of weights that are 99% zeros.
SPARSE_BYTES = 64 << 20
SPARSE_RATIO = 40
_NUMBER_TYPES = {"float": np.float32, "int": np.int64}


def numpy_dtype(tensor: TensorProto) -> np.dtype[np.generic]:
    try:
        return protos.numpy_type(tensor.data_type)
    except KeyError:
        raise InputError(
            f"tensor {tensor.name!r} has unknown type {tensor.data_type}. Upgrade onnx."
        ) from None


def inline_values(tensor: TensorProto) -> Array:
    numpy_dtype(tensor)
    if tensor.data_location == TensorProto.EXTERNAL:
        raise InputError(
            f"tensor {tensor.name!r} has external data, which a sparse tensor or a function's "
            "default cannot have here. Save the model with that tensor inside."
        )
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError):
        raise InputError(
            f"tensor {tensor.name!r} is declared as {list(tensor.dims)}, but its data has another "
            "size. Export the model again."
        ) from None


def constant_value(node: onnx.NodeProto) -> TensorProto | None:
    """The numbers that a Constant node holds. None for any other node."""
    if node.op_type != "Constant" or node.domain not in ("", "ai.onnx"):
        return None
    if not node.attribute or not node.output or node.attribute[0].ref_attr_name:
        return None
    attribute = node.attribute[0]
    if attribute.name == "value":
        return attribute.t
    if attribute.name == "sparse_value":
        return dense(attribute.sparse_tensor)
    kind = _NUMBER_TYPES.get(attribute.name.removeprefix("value_").rstrip("s"))
    if kind is None:
        return None
    return numpy_helper.from_array(np.array(onnx.helper.get_attribute_value(attribute), kind))


def dense(sparse: onnx.SparseTensorProto) -> TensorProto:
    name = sparse.values.name
    values, indices = inline_values(sparse.values), inline_values(sparse.indices)
    try:
        result = np.zeros(tuple(sparse.dims), values.dtype)
        if len(values) != len(indices) or indices.min(initial=0) < 0:
            raise IndexError
        if indices.ndim != 1:
            indices = np.ravel_multi_index(tuple(indices.T), result.shape)
        result.flat[indices] = values
    except (IndexError, TypeError, ValueError):
        raise InputError(
            f"the indices of sparse tensor {name!r} do not fit its values or its shape "
            f"{list(sparse.dims)}. Export the model again."
        ) from None
    return numpy_helper.from_array(result, name)


def check_sparse_sizes(model: onnx.ModelProto) -> None:
    """Refuse sparse tensors that would unpack to far more than the file holds."""
    tensors = list(_sparse_tensors(model))
    room = SPARSE_BYTES + SPARSE_RATIO * sum(sparse.ByteSize() for sparse in tensors)
    for sparse in tensors:
        room -= abs(math.prod(sparse.dims)) * numpy_dtype(sparse.values).itemsize
        if room < 0:
            raise InputError(
                f"sparse tensor {sparse.values.name!r} is declared as {list(sparse.dims)}, which "
                f"passes the limit for sparse tensors: {SPARSE_BYTES >> 20} MiB plus "
                f"{SPARSE_RATIO} times their size in the file. Save it as a dense tensor."
            )


def _sparse_tensors(model: onnx.ModelProto) -> Iterator[onnx.SparseTensorProto]:
    attributes = [each for function in model.functions for each in function.attribute_proto]
    attributes += [a for f in model.functions for node in f.node for a in node.attribute]
    for root in (model.graph, *protos.subgraphs(attributes)):
        for graph in protos.all_graphs(root):
            yield from graph.sparse_initializer
            attributes += [each for node in graph.node for each in node.attribute]
    for attribute in attributes:
        yield from attribute.sparse_tensors
        if attribute.HasField("sparse_tensor"):
            yield attribute.sparse_tensor
