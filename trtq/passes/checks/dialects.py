"""TensorRT's own quantizing operators, which ModelOpt writes. The parser looks at no domain."""

from __future__ import annotations

import ml_dtypes
import numpy as np
from onnx import TensorProto

from trtq.graph.ir import Graph
from trtq.graph.quantizers import Quantizer, is_dq
from trtq.targets.formats import FP8

FP4_CODES = np.dtype(ml_dtypes.float4_e2m1fn)
FP4_QUANTIZE = "TRT_FP4DynamicQuantize"
MXFP8_QUANTIZE = "TRT_MXFP8DynamicQuantize"
MXFP8_DEQUANTIZE = "TRT_MXFP8DequantizeLinear"
_FP8_OPS = ("TRT_FP8QuantizeLinear", "TRT_FP8DequantizeLinear")


def type_fp4_codes(graph: Graph) -> None:
    """ONNX infers no type for NVFP4's codes and block scales, so they would pass for UINT8."""
    for node in graph.nodes:
        if node.op == FP4_QUANTIZE:
            for tensor, dtype in zip(node.outputs, (FP4_CODES, FP8.dtype), strict=False):
                tensor.dtype = dtype


def standardize_fp8(graph: Graph) -> set[int]:
    """Make the FP8 operators plain Q and DQ, for the rules to read. Returns the ids of those nodes,
    which are right at any opset. Constants must be folded."""
    nodes = [node for node in graph.nodes if node.op in _FP8_OPS and len(node.inputs) == 2]
    for node in nodes:
        node.op, node.domain = node.op.removeprefix("TRT_FP8"), None
        node.attrs.setdefault("axis", 0)
        zeros = np.zeros(np.shape(getattr(node.inputs[1], "values", 0)), FP8.dtype)
        node.inputs.append(graph.constant(f"{node.name}/zero", zeros))
    return set(map(id, nodes))


def beyond_simulation(graph: Graph) -> str | None:
    """The format of the model's that ONNX Runtime has no kernels for, if any."""
    for node in graph.nodes:
        if node.op in (MXFP8_QUANTIZE, MXFP8_DEQUANTIZE):
            return "MXFP8"
        if node.op == FP4_QUANTIZE or (is_dq(node) and Quantizer(node).code_type == FP4_CODES):
            return "NVFP4"
    return None


def with_stand_ins(graph: Graph) -> Graph:
    """For inferring shapes, which stops at these operators: a copy that has Casts for them."""
    copy = graph.clone()
    for node in copy.nodes:
        if is_dq(node) or node.op in (FP4_QUANTIZE, MXFP8_QUANTIZE, MXFP8_DEQUANTIZE):
            node.op, node.domain, node.attrs = "Cast", None, {"to": TensorProto.FLOAT}
            node.inputs, node.outputs = node.inputs[:1], node.outputs[:1]
    return copy.tidy()
