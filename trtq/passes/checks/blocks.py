"""The rules for scales by block and for four bits: INT4 weights, NVFP4 and MXFP8.

TensorRT's parser never reads a DQ's `block_size`. It divides the tensor's shape by the scales'.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import onnx_graphsurgeon as gs

from trtq.graph.layers import weight_axis
from trtq.graph.quantizers import Quantizer
from trtq.passes.checks.dialects import FP4_QUANTIZE
from trtq.passes.checks.operands import QuantizedOperand, is_known_weight
from trtq.passes.checks.problem import FROM_FLOAT, REPAIR, Problem, error, warning

_NVFP4_BLOCK = 16
_EXPANDED = "so TensorRT expands the weight to float on every run"
_IN_BLOCKS = "Give it two or more blocks of 64 or 128 along its input axis, or use INT8."


def is_integer_weight(dq: Quantizer) -> bool:
    return "int" in dq.code_type.name and is_known_weight(dq)


def block_size_in_tensorrt(dq: Quantizer) -> int | None:
    """For a weight. None where its scales divide it along no one axis, or not along `axis`."""
    shape, scales = list(dq.weight_shape), list(dq.node.inputs[1].shape)
    if len(shape) != len(scales) or not -len(shape) <= dq.axis < len(shape):
        return None
    length, count = shape.pop(dq.axis), scales.pop(dq.axis)
    return length // count if shape == scales and count and length % count == 0 else None


def follows_onnx(dq: Quantizer) -> bool:
    """Whether a weight has the scales that `block_size` asks for. A last block may be short."""
    needed, block = list(dq.weight_shape), dq.node.attrs["block_size"]
    if block < 1 or not -len(needed) <= dq.axis < len(needed):
        return False
    needed[dq.axis] = math.ceil(needed[dq.axis] / block)
    return needed == list(dq.node.inputs[1].shape)


def block_problems(dq: Quantizer) -> Iterator[Problem]:
    """Of the DQ of a weight in blocks."""
    if dq.node.inputs[1].shape is None:
        return
    shape, block = list(dq.weight_shape), dq.node.attrs["block_size"]
    remedy = REPAIR if is_integer_weight(dq) else FROM_FLOAT
    used = block_size_in_tensorrt(dq)
    if not follows_onnx(dq):
        problem = (
            f"scales of shape {list(dq.node.inputs[1].shape)} do not fit blocks of {block} along "
            f"axis {dq.axis} of a weight of shape {shape}"
        )
        if used is None:
            yield error("block-size", problem, FROM_FLOAT)
        else:
            yield error("block-size", f"{problem}; TensorRT takes blocks of {used}", remedy)
    elif used != min(block, shape[dq.axis]):
        outcome = "refuses that" if used is None else f"silently takes blocks of {used}"
        problem = (
            f"blocks of {block} do not divide axis {dq.axis}, whose size is {shape[dq.axis]}, and "
            f"TensorRT {outcome}"
        )
        yield error("block-uneven", problem, remedy)
    elif dq.axis % len(shape) < len(shape) - 2:
        problem = (
            f"its blocks lie on axis {dq.axis} of a weight of shape {shape}, and TensorRT refuses "
            "any but the last two"
        )
        yield error("block-axis", problem, remedy)


def dynamic_block_problems(node: gs.Node) -> Iterator[Problem]:
    block = node.attrs.get("block_size", _NVFP4_BLOCK)
    if node.op == FP4_QUANTIZE and block != _NVFP4_BLOCK:
        problem = f"its blocks hold {block} values, and TensorRT refuses any but {_NVFP4_BLOCK}"
        yield error("block-size", problem, f"Quantize again, in blocks of {_NVFP4_BLOCK}.")


def mxfp8_problem() -> Problem:
    problem = "TensorRT-RTX multiplies MXFP8 in float, and needs more memory than for FP16"
    return warning("mxfp8-float", problem, "Use FP8 with a scale for each channel.")


def lone_weight_problems(node: gs.Node, slot: int, weight: QuantizedOperand) -> Iterator[Problem]:
    """Of a layer whose other operand is float. Only INT4 has a kernel that reads it packed."""
    dq = weight.dq
    if weight.format == "FP4":
        problem = f"its weight is FP4 and its input is not, {_EXPANDED}"
        yield warning("fp4-weight-only", problem, "Use INT4 for weights alone, or NVFP4 for both.")
    elif weight.format != "INT4":
        problem = f"its weight is {weight.format} in blocks, {_EXPANDED}"
        yield warning("block-type", problem, "Use INT4 blocks, or a scale for each channel.")
    elif node.op in ("Conv", "ConvTranspose"):
        problem = f"a {node.op} has no INT4 kernel, {_EXPANDED}"
        yield warning("int4-conv", problem, "Quantize this layer to INT8, or leave it float.")
    elif not dq.is_blocked:
        problem = f"its INT4 weight is not scaled by block, {_EXPANDED}"
        yield warning("int4-unblocked", problem, _IN_BLOCKS)
    elif follows_onnx(dq) and dq.node.inputs[1].shape[dq.axis] == 1:
        problem = f"one block covers axis {dq.axis} of its INT4 weight, {_EXPANDED}"
        yield warning("int4-one-block", problem, _IN_BLOCKS)
    elif "Cast" in weight.path:
        problem = f"a Cast stands between it and its INT4 weight's DQ, {_EXPANDED}"
        yield warning("int4-cast", problem, "Give the scales the layer's type, and drop the Cast.")
    elif (width := _width(node, slot)) % 2:
        problem = f"its INT4 weight has an odd number of outputs ({width}), {_EXPANDED}"
        yield warning("int4-odd-width", problem, "Pad the weight by one output, or use INT8.")


def _width(node: gs.Node, slot: int) -> int:
    """The number of output channels, or 0 if it is unknown."""
    shape: Sequence[int | str] = node.inputs[slot].shape or ()
    axis = weight_axis(node, slot, len(shape))
    size = shape[axis] if shape and axis is not None else 0
    return size if isinstance(size, int) else 0
