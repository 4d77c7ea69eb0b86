"""A model is its graph and its weights, so that is all that its digest covers.

It has the opsets in use, the interface, the nodes in order with their names and attributes, the
functions, and each constant's name, type, shape and values. It leaves out the producer, the IR
version, the graph's name, doc strings, metadata and `value_info`, and how or in what order the
constants are stored. Cache entries and plans hold this digest, so it must never change.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, numpy_helper

from trtq.graph import protos
from trtq.graph.signature import Array
from trtq.graph.stored_tensors import constant_value, dense, inline_values

_BLOCK_BYTES = 1 << 22


class WeightDigest(NamedTuple):
    data_type: int
    shape: tuple[int, ...]
    values: str  # the SHA-256 of what `raw_data` would hold


def digest_of_array(values: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data).hexdigest()


def digest_of_range(file: Path, offset: int, length: int) -> str:
    """Of external data, a block at a time."""
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        stream.seek(offset)
        for start in range(0, length, _BLOCK_BYTES):
            digest.update(stream.read(min(_BLOCK_BYTES, length - start)))
    return digest.hexdigest()


def content_digest(model: onnx.ModelProto, weights: Mapping[str, WeightDigest]) -> str:
    """`weights` are the main graph's constants that were taken out of `model`."""
    functions = sorted(model.functions, key=lambda f: (f.domain, f.name, f.overload))
    content = [
        _opsets(model.opset_import, model.graph.node),
        _graph(model.graph, weights),
        [_function(function) for function in functions],
    ]
    # Protobuf gives bytes for a name that is not UTF-8.
    return hashlib.sha256(json.dumps(content, default=bytes.hex).encode()).hexdigest()


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Iterable[onnx.OperatorSetIdProto], nodes: Iterable[onnx.NodeProto]) -> object:
    used = {""}
    for node in nodes:
        used.add(node.domain)
        for body in protos.subgraphs(node.attribute):
            used.update(inner.domain for inner in protos.all_nodes(body))
    versions = {(_domain(entry.domain), entry.version) for entry in imports}
    return sorted(entry for entry in versions if entry[0] in used)


def _graph(graph: onnx.GraphProto, weights: Mapping[str, WeightDigest]) -> object:
    constants = dict(weights)
    for tensor in (*graph.initializer, *map(dense, graph.sparse_initializer)):
        constants[tensor.name] = _tensor(tensor)
    inputs = [_value(value) for value in graph.input if value.name not in constants]
    return [inputs, [_value(value) for value in graph.output], _body(graph.node, constants)]


def _function(function: onnx.FunctionProto) -> object:
    return [
        [function.domain, function.name, function.overload],
        [list(function.input), list(function.output), sorted(function.attribute)],
        _attributes(function.attribute_proto),
        _opsets(function.opset_import, function.node),
        _body(function.node, {}),
    ]


def _body(nodes: Iterable[onnx.NodeProto], initializers: Mapping[str, WeightDigest]) -> object:
    constants, steps = dict(initializers), []
    for node in nodes:
        value = constant_value(node)
        if value is not None:
            constants[node.output[0]] = _tensor(value)
            continue
        operator = [_domain(node.domain), node.op_type, node.overload]
        wiring = [node.name, list(node.input), list(node.output)]
        steps.append([operator, wiring, _attributes(node.attribute)])
    return [steps, sorted(constants.items(), key=lambda item: str(item[0]))]


def _value(value: onnx.ValueInfoProto) -> object:
    spec = protos.spec_of(value)
    if spec is None:
        return [value.name, value.type.SerializeToString()]
    return [value.name, value.type.tensor_type.elem_type, spec.shape]


def _tensor(tensor: TensorProto) -> WeightDigest:
    values = inline_values(tensor)
    if tensor.data_type == TensorProto.STRING:
        content = json.dumps([text.hex() for text in tensor.string_data]).encode()
    else:
        content = tensor.raw_data or numpy_helper.from_array(values).raw_data
    return WeightDigest(tensor.data_type, tuple(tensor.dims), hashlib.sha256(content).hexdigest())


def _attributes(attributes: Iterable[AttributeProto]) -> object:
    return [_attribute(each) for each in sorted(attributes, key=lambda each: str(each.name))]


def _attribute(attribute: AttributeProto) -> object:
    tensors = [attribute.t] if attribute.HasField("t") else list(attribute.tensors)
    if attribute.HasField("sparse_tensor"):
        tensors.append(dense(attribute.sparse_tensor))
    tensors += map(dense, attribute.sparse_tensors)
    types = [attribute.tp] if attribute.HasField("tp") else attribute.type_protos
    return [
        [attribute.name, attribute.type, attribute.ref_attr_name],
        [attribute.i, attribute.f.hex(), attribute.s],
        [list(attribute.ints), [each.hex() for each in attribute.floats], list(attribute.strings)],
        [_tensor(tensor) for tensor in tensors],
        [_graph(graph, {}) for graph in protos.subgraphs([attribute])],
        [each.SerializeToString() for each in types],
    ]
