"""The rules for FP8: of one Q or DQ, and of a layer whose operands are both FP8.

Each was seen in the kernels that TensorRT-RTX 1.7 plans. Those for mainline alone come from its
release notes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.quantizers import Quantizer, is_q
from trtq.passes.checks.dialects import FP4_CODES
from trtq.passes.checks.operands import QuantizedOperand
from trtq.passes.checks.parser import label_of
from trtq.passes.checks.problem import FROM_FLOAT, Problem, error, repair_for, warning
from trtq.targets.format_support import SUPPORT
from trtq.targets.formats import FP8, INT8
from trtq.targets.target import Target

_MOST_TAPS = 32
_WHOLE_FROM = f"{SUPPORT[FP8.name].releases} run FP8."
_USE_INT8 = "Quantize this layer to INT8, or leave it float."


def fp8_code_problems(each: Quantizer, target: Target) -> Iterator[Problem]:
    """For codes of any 8-bit float type."""
    if each.code_type != FP8.dtype:
        problem = f"TensorRT refuses {each.code_type}; its only FP8 is {FP8.dtype}"
        yield error("code-type", problem, FROM_FLOAT)
        return
    if FP8.dtype.name not in target.types:
        remedy = f"{_WHOLE_FROM} Otherwise quantize the float model to INT8."
        yield error("code-type", f"{target.title} has no FP8", remedy)
        return
    if np.asarray(each.zero, np.float32).any():
        yield error("zero-point", "its zero point is not 0, and TensorRT silently drops it")
    if is_q(each.node) and not each.node.attrs.get("saturate", 1):
        problem = "saturate=0 makes NaN of a value out of range, but TensorRT clips it"
        yield error("fp8-saturate", problem)


def fp8_layer_problems(
    node: gs.Node, operands: Sequence[QuantizedOperand], target: Target
) -> Iterator[Problem]:
    has_part_of_fp8 = FP8.name not in target.formats and FP8.dtype.name in target.types
    is_basic = node.op != "Conv" and not any(each.dq.is_per_axis for each in operands)
    if node.op == "ConvTranspose":
        problem = "TensorRT has no FP8 ConvTranspose, so it runs in float"
        yield warning("fp8-convtranspose", problem, "Leave this layer float.")
    elif node.op == "Conv" and (taps := _taps(node, operands[1])) > _MOST_TAPS:
        problem = f"its kernel has {taps} taps, and above {_MOST_TAPS} an FP8 Conv runs in float"
        yield warning("fp8-kernel-size", problem, _USE_INT8)
    elif node.op == "Conv" and node.attrs.get("group", 1) > 1 and target.releases.first:
        problem = f"{target.title} has no optimized FP8 kernel for a grouped or depthwise Conv"
        yield warning("fp8-grouped", problem, _USE_INT8)
    elif has_part_of_fp8 and not is_basic:
        problem = f"{target.title} may lack its FP8 kernel, and run it in float or fail"
        remedy = f"{_WHOLE_FROM} Otherwise quantize this layer to INT8."
        yield warning("fp8-release", problem, remedy)


def _taps(node: gs.Node, weight: QuantizedOperand) -> int:
    """0 if the kernel's size is unknown."""
    shape = node.inputs[1].shape
    if shape is None and weight.is_weight and not weight.path:
        shape = weight.dq.weight_shape
    kernel = node.attrs.get("kernel_shape") or (shape or ())[2:]
    return math.prod(kernel) if all(isinstance(size, int) for size in kernel) else 0


def mix_problems(
    dequantizers: Sequence[Quantizer], target: Target
) -> Iterator[tuple[str, Problem]]:
    """Of a whole network's DQ nodes, with the name of the first in INT8. One that has FP4 is for
    Blackwell anyway."""
    types = {each.code_type for each in dequantizers}
    is_refused = FP8.dtype.name in target.types and not target.mixes_fp8_with_int8
    if is_refused and {FP8.dtype, INT8.dtype} <= types and FP4_CODES not in types:
        first = next(each.node for each in dequantizers if each.code_type == INT8.dtype)
        problem = f"it is INT8 and others are FP8, which {target.title} refuses before Blackwell"
        remedy = f"{repair_for(target)} For such a GPU, give --target blackwell."
        yield label_of(first), error("fp8-with-int8", problem, remedy)
