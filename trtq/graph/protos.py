"""Walking ONNX messages, subgraphs included."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from trtq.graph.signature import TensorSpec


def subgraphs(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node.attribute):
            yield from all_graphs(inner)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for each in all_graphs(graph):
        yield from each.node


def defined_names(graph: onnx.GraphProto) -> set[str]:
    names = {value.name for value in graph.input} | {t.name for t in graph.initializer}
    return names | {name for node in graph.node for name in node.output}


def captured_names(graph: onnx.GraphProto) -> list[str]:
    """The tensors that `graph` reads from the graphs around it, in order of first use."""
    used: list[str] = []
    for node in graph.node:
        used += node.input
        for inner in subgraphs(node.attribute):
            used += captured_names(inner)
    used += [value.name for value in graph.output]
    own = defined_names(graph) | {""}
    return [name for name in dict.fromkeys(used) if name not in own]


def rename_captures(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    own = defined_names(graph)
    names = {old: new for old, new in names.items() if old not in own}
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        for inner in subgraphs(node.attribute):
            rename_captures(inner, names)
    for value in graph.output:
        value.name = names.get(value.name, value.name)


def default_opset(model: onnx.ModelProto) -> int | None:
    return next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), None)


def numpy_type(code: int) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))


def has_plain_bytes(dtype: Any) -> bool:
    """Whether NumPy lays the type out as ONNX does, and ONNX Runtime can be lent it."""
    return np.dtype(dtype).kind in "fiub" or dtype == numpy_type(onnx.TensorProto.BFLOAT16)


def is_four_bits(dtype: Any) -> bool:
    """ONNX packs two such elements in a byte, where NumPy gives each its own."""
    return np.dtype(dtype).name in ("int4", "uint4", "float4_e2m1fn")


def onnx_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def spec_of(value: onnx.ValueInfoProto) -> TensorSpec | None:
    """None for what is not a tensor of a known type. Exporters write -1 for a dynamic size."""
    kind = value.type.tensor_type
    if kind.elem_type not in helper.get_all_tensor_dtypes():
        return None
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in kind.shape.dim
    )
    return TensorSpec(
        value.name, numpy_type(kind.elem_type), shape if kind.HasField("shape") else None
    )
