"""Compute in FP32 whatever the model computes in FP16 or BF16. Inputs and outputs keep their types.

Calibration then sees ranges that FP16 cannot hold, and one later pass decides what is narrow.
Operators with bodies and custom operators keep their types, behind casts.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto, helper, numpy_helper

from trtq.graph.constants import cast, is_constant
from trtq.graph.ir import Graph, is_opaque, reroute
from trtq.graph.protos import numpy_type, onnx_type
from trtq.graph.retype import TYPE_ATTRIBUTES

_NARROW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def _is_narrow(dtype: Any) -> bool:
    return dtype is not None and any(dtype == numpy_type(code) for code in _NARROW)


def widen_floats(graph: Graph) -> None:
    for tensor in list(graph.all_tensors().values()):
        if _is_narrow(tensor.dtype):
            _widen(graph, tensor)
    graph.tidy()


def _widen(graph: Graph, tensor: gs.Tensor) -> None:
    readers = [node for node in tensor.outputs if not is_opaque(node)]
    maker = tensor.inputs[0] if tensor.inputs else None
    stem = f"{tensor.name}/fp32"
    if is_constant(tensor):
        reroute(tensor, cast(graph.fresh(stem), tensor, np.float32), readers)
        return
    if maker is None or is_opaque(maker):
        wide = graph.add("Cast", [tensor], stem, np.float32, to=TensorProto.FLOAT)
    elif len(readers) < len(tensor.outputs) or graph.is_output(tensor):
        wide = gs.Variable(graph.fresh(stem), np.dtype(np.float32), tensor.shape)
        maker.outputs = [wide if t is tensor else t for t in maker.outputs]
        graph.add_node("Cast", [wide], [tensor], to=onnx_type(tensor.dtype))
    else:
        wide, tensor.dtype = tensor, np.dtype(np.float32)
    if wide is not tensor:
        reroute(tensor, wide, readers)
    if maker is not None and not is_opaque(maker):
        for name in TYPE_ATTRIBUTES:
            if maker.attrs.get(name) in _NARROW:
                maker.attrs[name] = TensorProto.FLOAT
        if maker.op == "ConstantOfShape":
            value = numpy_helper.to_array(maker.attrs["value"].t).astype(np.float32)
            maker.attrs["value"] = helper.make_attribute("value", numpy_helper.from_array(value))
