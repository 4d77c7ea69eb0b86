"""Run an old Clip or Pad in FP32 if its tensor is of another float type.

Up to opset 10 their bounds and fill value are FP32 attributes. ONNX's converter makes FP32 inputs
of those whatever the tensor's type, and then refuses its own result. The added Casts vanish once
the model is widened or narrowed to FP32.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtq.graph.ir import Graph, is_real
from trtq.graph.protos import onnx_type
from trtq.passes.normalize.expansion import Expansion, expand

_INPUTS_SINCE = 11  # the opset


def retype_bounds(graph: Graph) -> None:
    """Types must be inferred."""
    if graph.opset < _INPUTS_SINCE:
        expand(graph, {"Clip": _in_fp32, "Pad": _in_fp32})


def _in_fp32(write: Expansion, node: gs.Node) -> gs.Tensor | None:
    x = node.inputs[0]
    has_value = node.op == "Clip" or node.attrs.get("mode", "constant") == "constant"
    if not has_value or not is_real(x) or x.dtype == np.float32:
        return None
    result = write.layer(node.op, write("Cast", x, to=TensorProto.FLOAT), **node.attrs)
    return write("Cast", result, to=onnx_type(x.dtype))
