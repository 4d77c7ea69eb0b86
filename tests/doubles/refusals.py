"""Builds that TensorRT is reported to refuse. DOUBLE_REFUSES lists them, with commas."""

import os

from onnx import TensorProto

from tests.doubles.checked import real

MIXED_FORMATS = (  # mainline's words, before Blackwell
    "9: API Usage Error (INT8 and FP8 mixed precision is allowed only when building network with "
    "kSTRONGLY_TYPED mode on Blackwell+ platforms.)"
)


def refusal(model):
    """What the builder logs if it refuses `model`, or None."""
    refused = os.environ.get("DOUBLE_REFUSES", "").split(",")
    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    dequantizers = [node for node in model.graph.node if node.op_type == "DequantizeLinear"]
    dequantized = {node.output[0] for node in dequantizers}
    if "int8 constants" in refused and any(node.input[0] in types for node in dequantizers):
        return "10: Assertion failed: a constant of type Int8 has no consumer"
    if "fp16 scales" in refused and any(
        types.get(node.input[1]) == TensorProto.FLOAT16 for node in dequantizers
    ):
        return "9: Could not infer output types for operation: dequantize"
    codes = {types.get(name) for node in dequantizers for name in node.input}
    is_mixed = {TensorProto.INT8, TensorProto.FLOAT8E4M3FN} <= codes
    if is_mixed and ("mixed formats" in refused or _is_mainline_before_blackwell()):
        return MIXED_FORMATS
    if "anything quantized" in refused and dequantizers:
        return "2: Internal Error (unexplained)"
    for node in model.graph.node:
        if f"layer {node.name}" in refused and dequantized.intersection(node.input):
            fused = f"{node.input[1]} + {node.name} + PWN(activation)"
            return f"10: Could not find any implementation for node {fused}."
    return None


def _is_mainline_before_blackwell():
    is_blackwell = int(os.environ.get("DOUBLE_CAPABILITY_MAJOR", 8)) >= 10
    return "rtx" not in real.__name__ and not is_blackwell
