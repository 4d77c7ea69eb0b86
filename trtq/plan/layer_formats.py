"""Which format TensorRT runs a layer in, and how its weight is then scaled.

TensorRT accepts most other forms without a word, and runs them in float.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.constants import is_constant
from trtq.graph.ir import op_of
from trtq.graph.layers import Weighted, weighted
from trtq.graph.operators import LAYER_OPS
from trtq.graph.windows import kernel_of
from trtq.plan.plan import Decision
from trtq.targets.formats import FP8, INT8, Format, QuantSpec

MOST_FP8_TAPS = 32


def can_be_quantized(node: gs.Node, format: Format = INT8) -> bool:
    """To `format`, or to the one that stands in for it. A computed kernel is an activation."""
    if op_of(node) not in LAYER_OPS:
        return False
    operands = node.inputs[:2]
    is_product = not any(map(is_constant, operands))
    is_float = weighted(node) or (is_product and all(t.dtype == np.float32 for t in operands))
    return bool(is_float) and (format is FP8 or why_not(node, format) is None)


def why_not(node: gs.Node, format: Format) -> str | None:
    """Why a layer that INT8 could take has no kernel in `format`."""
    if format is FP8:
        return _against_fp8(node) if node.op.startswith("Conv") else None
    return _against_blocks(weighted(node), format) if format.is_for_weights_alone else None


def _against_fp8(convolution: gs.Node) -> str | None:
    if convolution.op == "ConvTranspose":
        return "FP8 has no ConvTranspose"
    kernel = kernel_of(convolution)
    if kernel is None or math.prod(kernel) > MOST_FP8_TAPS:
        return f"FP8 takes kernels of up to {MOST_FP8_TAPS} taps"
    is_grouped = convolution.attrs.get("group", 1) > 1
    return "FP8 has no fast grouped convolution" if is_grouped else None


def _against_blocks(layer: Weighted | None, format: Format) -> str | None:
    if layer is None or layer.is_convolution or not layer.is_plain:
        return f"{format} is for the constant matrix that a MatMul or Gemm multiplies by"
    if layer.output_channels % 2:
        return f"{format} needs an even number of outputs, and it has {layer.output_channels}"
    if _fitting_block(layer, format, None) is None:
        return (
            f"its {layer.inputs_per_output} inputs are not two or more whole blocks of "
            f"{min(format.block_sizes)}"
        )
    return None


def _fitting_block(layer: Weighted, format: Format, asked: int | None) -> int | None:
    """TensorRT ignores `block_size`, and divides the inputs by the number of scales. With only
    one, it expands the weight on every run."""
    inputs = layer.inputs_per_output
    sizes = (asked, *format.block_sizes) if asked in format.block_sizes else format.block_sizes
    return next((size for size in sizes if size and inputs > size and not inputs % size), None)


def weight_spec(layer: Weighted, format: Format, block_size: int | None = None) -> QuantSpec:
    """A scale for each output channel, or for each block of its inputs. A `block_size` that does
    not fit the layer gives way to one that does."""
    if format.is_for_weights_alone and layer.axis is not None:
        return QuantSpec(format, 1 - layer.axis, _fitting_block(layer, format, block_size))
    return QuantSpec(format, axis=layer.scale_axis)


def quantized_decision(
    decision: Decision, node: gs.Node, format: Format, block_size: int | None = None
) -> Decision:
    """`decision`, with the specs that quantize `node`. INT8 stands in where FP8 has no kernel."""
    layer, reason = weighted(node), decision.reason
    if format is FP8 and (objection := why_not(node, format)):
        format, reason = INT8, f"{reason}; INT8 since {objection}"
    activations = decision.activations if decision.format is format else None
    return replace(
        decision,
        reason=reason,
        activations=None if format.is_for_weights_alone else activations or QuantSpec(format),
        weight=weight_spec(layer, format, block_size) if layer else None,
        float_type="fp16",
        spared=False,
    )
