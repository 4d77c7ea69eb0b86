"""Compute a float64 model in FP32, as TensorRT would. Inputs and outputs keep their types.

A float32 model with a few steps in float64 is left alone: their type keeps them out of FP16.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtq.graph.constants import is_constant
from trtq.graph.convert import body_graphs
from trtq.graph.ir import Graph, op_of, reroute
from trtq.graph.operators import WORKING_OPS
from trtq.graph.retype import retype_to_fp32

_DOUBLE, _SINGLE = np.dtype(np.float64), np.dtype(np.float32)


def narrow_doubles(graph: Graph) -> None:
    """Types must be inferred."""
    if not any(map(_is_double, graph.all_tensors().values())) or not _multiplies_doubles(graph):
        return
    inputs = list(filter(_is_double, graph.inputs))
    outputs = [t for t in graph.outputs if _is_double(t) and t.inputs]
    constants = {slot: t for slot, t in enumerate(graph.outputs) if is_constant(t)}
    retype_to_fp32(graph, _DOUBLE)
    for slot, constant in constants.items():
        if graph.outputs[slot] is not constant:
            graph.outputs[slot].name = graph.fresh(constant.name)
            graph.outputs[slot] = constant
    for tensor in inputs:
        readers, tensor.dtype = list(tensor.outputs), _DOUBLE
        single = graph.add("Cast", [tensor], f"{tensor.name}/fp32", _SINGLE, to=TensorProto.FLOAT)
        reroute(tensor, single, readers)
    for tensor in {each.name: each for each in outputs}.values():
        single = gs.Variable(graph.fresh(f"{tensor.name}/fp32"), _SINGLE, tensor.shape)
        maker, tensor.dtype = tensor.inputs[0], _DOUBLE
        maker.outputs = [single if each is tensor else each for each in maker.outputs]
        reroute(tensor, single, list(tensor.outputs))
        graph.add_node("Cast", [single], [tensor], to=TensorProto.DOUBLE)
    graph.tidy()


def _is_double(tensor: gs.Tensor) -> bool:
    return tensor.dtype is not None and tensor.dtype == _DOUBLE


def _multiplies_doubles(graph: Graph) -> bool:
    layers = (node for node in graph.nodes if op_of(node) in WORKING_OPS)
    if any(_is_double(tensor) for node in layers for tensor in node.inputs):
        return True
    return any(map(_multiplies_doubles, body_graphs(graph)))
