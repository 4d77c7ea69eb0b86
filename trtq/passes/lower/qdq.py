"""Insert Q/DQ pairs.

Readers of one tensor at one scale share one pair, so tied weights stay tied. Each branch of an If
has pairs of its own, since TensorRT fuses no activation's pair across it. Scales take the type of
the tensor. Zero points and axes are always written, since TensorRT's versions disagree on the
defaults. Only blocks have no zero point, which would take a quarter as much room as their scales.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.branches import scopes_of
from trtq.graph.constants import derive
from trtq.graph.ir import Graph
from trtq.graph.protos import onnx_type
from trtq.graph.signature import Array
from trtq.plan.plan import Pair
from trtq.plan.scales import rounded_weight
from trtq.targets.formats import QuantSpec


def insert_pairs(graph: Graph, pairs: Iterable[Pair], fp16_nodes: Collection[str]) -> None:
    """A weight is quantized from its own type, and dequantized to its reader's."""
    nodes, scopes = graph.by_name(), scopes_of(graph)[0]
    made: dict[tuple[Any, ...], gs.Variable] = {}
    for pair in pairs:
        node = nodes[pair.node]
        tensor = node.inputs[pair.slot]
        dtype = np.dtype(np.float16 if pair.node in fp16_nodes else tensor.dtype)
        key = tensor.name, pair.spec, dtype, pair.scale.tobytes(), scopes.get(node.name)
        if key not in made:
            made[key] = add_pair(graph, tensor, pair.spec, pair.scale, dtype)
        node.inputs[pair.slot] = made[key]
    graph.tidy()


def narrow_weights(graph: Graph, pairs: Iterable[Pair]) -> None:
    """Store each weight in FP16, so that its Q and its DQ have one type. It is first rounded to
    its codes' values, from which FP16's own rounding is too small to change a code."""
    nodes = graph.by_name()
    made: dict[tuple[Any, ...], gs.Constant] = {}
    for pair in pairs:
        weight = nodes[pair.node].inputs[pair.slot]
        key = weight.name, pair.spec, pair.scale.tobytes()
        if key not in made:
            change = functools.partial(rounded_weight, spec=pair.spec, scales=pair.scale)
            made[key] = derive(graph.fresh(f"{weight.name}/fp16"), weight, change, dtype=np.float16)
        nodes[pair.node].inputs[pair.slot] = made[key]


def add_pair(
    graph: Graph, tensor: gs.Tensor, spec: QuantSpec, scale: Array, dtype: Any = None
) -> gs.Variable:
    """`tensor` through Q and DQ. The result has type `dtype`, by default the tensor's own."""
    dtype = tensor.dtype if dtype is None else dtype
    code_type = spec.format.dtype
    inward = graph.constant(f"{tensor.name}/scale", scale, tensor.dtype)
    outward = inward if dtype == tensor.dtype else graph.constant(inward.name, scale, dtype)
    granularity = {"axis": spec.axis, "block_size": spec.block_size}
    attrs = {name: value for name, value in granularity.items() if value is not None}
    zero, typed = [], {"output_dtype": onnx_type(code_type)}
    if not spec.block_size:
        zeros = np.zeros(np.shape(scale), code_type)
        zero, typed = [graph.constant(f"{tensor.name}/zero_point", zeros)], {}
    codes = graph.add(
        "QuantizeLinear", [tensor, inward, *zero], f"{tensor.name}/q", code_type, **attrs, **typed
    )
    result = graph.add(
        "DequantizeLinear", [codes, outward, *zero], f"{tensor.name}/dq", dtype, **attrs
    )
    codes.shape = result.shape = tensor.shape
    return result
