"""What TensorRT does with a model's quantization, which a successful build does not tell.

Errors: it would crash, refuse the model or compute something else. Warnings: it would run a layer
in float, expand a weight on every run or lose a fusion, and say nothing.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.branches import weights_shared_by_branches
from trtq.graph.convert import body_graphs
from trtq.graph.ir import Graph, given, op_of
from trtq.graph.operators import LAYER_OPS, is_integer_operator
from trtq.graph.quantizers import (
    Quantizer,
    axes_needed,
    is_dq,
    is_q,
    wrong_axis,
    wrong_length,
)
from trtq.graph.types import infer_types
from trtq.passes.checks.attention import attention_problems
from trtq.passes.checks.blocks import block_problems, dynamic_block_problems, is_integer_weight
from trtq.passes.checks.dialects import FP4_CODES, standardize_fp8, type_fp4_codes
from trtq.passes.checks.fp8 import fp8_code_problems, mix_problems
from trtq.passes.checks.layers import layer_problems
from trtq.passes.checks.operands import is_known_weight
from trtq.passes.checks.parser import label_of
from trtq.passes.checks.problem import FROM_FLOAT, Problem, error, repair_for, warning
from trtq.passes.normalize.fold_constants import fold_constants
from trtq.passes.normalize.lift_branches import lift_branches
from trtq.passes.normalize.move_code_clips import clips_codes
from trtq.plan.precision import FP16_TINY
from trtq.results import Finding
from trtq.targets.formats import FP8, INT4
from trtq.targets.target import Target

# What `trtq quantize` repairs in an FP8 activation's pair. It has no other range to put there.
_REPAIRED_IN_FP8_ACTIVATIONS = ("zero-point", "fp8-saturate", "activation-scale-shape")
_LOWEST_OPSETS = {each.dtype: each.lowest_opset for each in (FP8, INT4)}


def check_quantization(graph: Graph, target: Target) -> list[Finding]:
    """`graph` is left as it is."""
    findings = list(_duplicate_names(graph))
    graphs, dequantizers = [graph.clone()], []
    while graphs:
        current = graphs.pop()
        lift_branches(current)  # a layer in a branch may read a DQ that stands before the If
        fold_constants(current)
        type_fp4_codes(current)
        at_any_opset = standardize_fp8(current)
        for node in current.nodes:
            opset = FP8.lowest_opset if id(node) in at_any_opset else graph.opset
            problems = _problems(node, opset, target)
            findings += [_finding(label_of(node), each) for each in problems]
        findings += [_finding(*each) for each in attention_problems(current, target)]
        findings += _codes_shared_by_branches(current)
        dequantizers += [Quantizer(node) for node in current.nodes if is_dq(node)]
        for body in body_graphs(current):
            infer_types(body)  # codes with no zero point have no other type
            graphs.append(body)
    if all(each.rule != "mixed-formats" for each in findings):  # whose repair may end the mix
        findings += [_finding(*each) for each in mix_problems(dequantizers, target)]
    return findings


def _duplicate_names(graph: Graph) -> Iterator[Finding]:
    for name, count in Counter(node.name for node in graph.nodes if node.name).items():
        if count > 1:
            problem = f"{count} nodes have this name, and TensorRT refuses that"
            yield _finding(name, error("duplicate-name", problem))
    for body in body_graphs(graph):
        yield from _duplicate_names(body)


def _codes_shared_by_branches(graph: Graph) -> Iterator[Finding]:
    shared = weights_shared_by_branches(graph)
    readers = {node.inputs[0].name: node for node in graph.nodes if is_dq(node)}
    for name in sorted(shared & readers.keys()):
        problem = f"another branch of an If reads the codes {name!r} too, and TensorRT refuses that"
        yield _finding(label_of(readers[name]), error("shared-codes", problem))


def _finding(node: str, found: Problem) -> Finding:
    return Finding(node=node, **found._asdict())


def _problems(node: gs.Node, opset: int, target: Target) -> Iterator[Problem]:
    if is_integer_operator(node.op):
        yield error("operator", f"TensorRT has no {node.op}; it needs Q/DQ nodes")
    elif clips_codes(node):
        yield error("operator", "TensorRT takes no Clip between a Q and its DQ")
    elif is_q(node) or is_dq(node):
        if node.domain:
            yield error("operator", f"TensorRT has no {op_of(node)}")
        yield from quantizer_problems(Quantizer(node), opset, target)
    elif op_of(node) in LAYER_OPS:
        yield from layer_problems(node, target)
    else:
        yield from dynamic_block_problems(node)


def quantizer_problems(each: Quantizer, opset: int, target: Target) -> Iterator[Problem]:
    if each.is_blocked and not target.strongly_typed:
        yield error("code-type", f"{target.title} has no scales by block", FROM_FLOAT)
        return
    if each.code_type.name.startswith("float8") and not target.strongly_typed:
        yield from fp8_code_problems(each, target)
        return
    if each.is_blocked and is_dq(each.node) and each.constant is not None:
        yield from block_problems(each)
    if each.is_blocked and each.code_type == FP4_CODES and each.scale is None:
        return  # NVFP4's block scales are themselves dequantized
    if each.scale is None or each.zero is None:
        problem = "its scale or zero point is computed at run time, which can crash TensorRT"
        remedy = "Quantize statically: `trtq quantize --calib`."
        yield error("dynamic-scale", problem, remedy if _is_plain_integer(each) else FROM_FLOAT)
        return
    for found in _static_problems(each, opset, target):
        is_beyond_repair = found.severity == "error" and not _is_repaired(each, found.rule)
        yield found._replace(remedy=FROM_FLOAT) if is_beyond_repair else found
    needed = _LOWEST_OPSETS.get(each.code_type, 0)
    if opset < needed and is_dq(each.node) and each.code_type.name in target.types:
        problem = (
            f"{each.code_type} codes need opset {needed}, and the model is opset {opset}. TensorRT "
            "builds it, but ONNX Runtime cannot run it"
        )
        yield warning("code-opset", problem, f"Export the model at opset {needed} or later.")


def _is_plain_integer(each: Quantizer) -> bool:
    return "int" in each.code_type.name and not each.is_blocked


def is_fp8_weight(dq: Quantizer) -> bool:
    """Whether it is the DQ of an E4M3 weight, not in blocks, that can be computed from the file."""
    return dq.code_type == FP8.dtype and not dq.is_blocked and is_known_weight(dq)


def _is_repaired(each: Quantizer, rule: str) -> bool:
    """Whether the remedy that the rule gives for INT8 also holds for this node."""
    if _is_plain_integer(each) or rule == "scale-type":
        return True
    if rule == "code-type" and "int" not in each.code_type.name:
        return True  # it has a remedy of its own
    readers = each.node.outputs[0].outputs if is_q(each.node) else [each.node]
    dequantizers = [Quantizer(node) for node in readers if is_dq(node)]
    if each.is_blocked:
        return all(map(is_integer_weight, dequantizers))
    if each.code_type != FP8.dtype:
        return False
    if each.constant is not None:
        return all(map(is_fp8_weight, dequantizers))
    return each.q is not None and rule in _REPAIRED_IN_FP8_ACTIVATIONS


def _static_problems(each: Quantizer, opset: int, target: Target) -> Iterator[Problem]:
    yield from _scale_problems(each, opset, target)
    if each.code_type.name.startswith("float8"):
        yield from fp8_code_problems(each, target)
    else:
        yield from _zero_problems(each, target)
    if each.constant is None:
        yield from _activation_problems(each)
    elif each.code_type != np.int32:
        yield from _weight_problems(each, target)
    if is_dq(each.node) and each.q is not None:
        before = Quantizer(each.q)
        if before.scale is not None and not _same(before, each):
            problem = f"its scale or axis differs from that of {each.q.name!r}, and one is ignored"
            yield error("scale-mismatch", problem)


def _same(first: Quantizer, second: Quantizer) -> bool:
    a, b = (np.ravel(each.scale).astype(np.float32) for each in (first, second))  # type: ignore[arg-type]
    shape = first.node.inputs[0].shape
    aligned = a.size == 1 or first.axis == second.axis
    aligned = aligned or bool(shape and first.axis % len(shape) == second.axis % len(shape))
    return aligned and a.shape == b.shape and np.allclose(a, b, 1e-3, 0, equal_nan=True)


def _scale_problems(each: Quantizer, opset: int, target: Target) -> Iterator[Problem]:
    dtype, scale = each.node.inputs[1].dtype, np.asarray(each.scale, np.float64)
    if each.is_blocked and target.takes_negative_block_scales:  # and 0
        scale = np.abs(scale[scale != 0])
    if not (scale > 0).all():
        cause = ", perhaps by underflow in FP16" if dtype == np.float16 and 0 in scale else ""
        problem = f"a scale is {scale[~(scale > 0)].flat[0]:g}{cause}; TensorRT needs it positive"
        yield error("scale-not-positive", problem)
    elif np.isinf(scale).any():
        yield error("scale-infinite", "a scale is infinite, and TensorRT accepts it")
    elif (scale < np.finfo(np.float32).tiny).any():
        problem = f"a scale is denormal ({scale.min():.3g}), which a GPU may take for 0"
        yield error("scale-denormal", problem)
    elif dtype == np.float16 and (scale < FP16_TINY).any():
        problem = f"a scale is denormal in FP16 ({scale.min():.3g}) and has lost digits"
        yield warning("scale-denormal", problem, "Floor it at 6.1e-5, or keep the layer FP32.")
    if dtype != np.float32 and not target.strongly_typed:
        problem = f"{target.title} reads {dtype} scales as FP32"
        yield error("scale-type", problem, repair_for(target))
    elif dtype != np.float32 and opset < 19:
        problem = f"{dtype} scales need opset 19, and the model is opset {opset}"
        yield error("scale-type", problem)


def _zero_problems(each: Quantizer, target: Target) -> Iterator[Problem]:
    dtype, omitted = each.code_type, given(each.node, 2) is None
    if dtype == np.int32:
        problem = "TensorRT refuses an INT32 bias behind a DequantizeLinear; it needs a float one"
        yield error("int32-bias", problem)
    elif np.asarray(each.zero, np.float32).any():
        yield error("zero-point", "its zero point is not 0, and TensorRT refuses that")
    elif omitted and dtype == np.uint8:
        problem = "with no zero point it means UINT8 in ONNX, but TensorRT computes INT8"
        yield error("zero-point-omitted", problem)
    elif dtype == np.uint8:
        problem = "TensorRT treats UINT8 as INT8: it clips at 127 and lets negative values through"
        yield error("uint8", problem)
    elif dtype.itemsize > 1 or dtype == ml_dtypes.uint4:
        yield error("code-type", f"this TensorRT cannot quantize to {dtype}")
    elif dtype != np.int8 and not target.strongly_typed:
        remedy = FROM_FLOAT if dtype == FP4_CODES else repair_for(target)
        yield error("code-type", f"this TensorRT cannot quantize to {dtype}", remedy)
    elif omitted and target.needs_zero_point:
        yield error("zero-point-omitted", f"{target.title} needs a zero point", repair_for(target))
    elif not omitted and np.size(each.zero) != np.size(each.scale):  # type: ignore[arg-type]
        yield error("scale-length", "its scales and zero points differ in number")


def _activation_problems(each: Quantizer) -> Iterator[Problem]:
    scale, shape = np.asarray(each.scale), each.node.inputs[0].shape
    if scale.size > 1 and not each.is_blocked:
        size = shape[each.axis] if shape and -len(shape) <= each.axis < len(shape) else None
        if isinstance(size, int) and size != scale.size:
            problem = f"it has {scale.size} scales for axis {each.axis}, whose size is {size}"
            yield error("scale-length", problem, "Give an activation one scale.")
        else:
            problem = "it scales an activation per channel, so the layer after it runs in float"
            yield warning("activation-per-channel", problem, "Give an activation one scale.")
    elif scale.ndim and is_dq(each.node) and "Conv" in {r.op for r in each.node.outputs[0].outputs}:
        problem = "its scale has shape [1], not [], so the Conv after it runs in float"
        yield warning("activation-scale-shape", problem)


def _weight_problems(each: Quantizer, target: Target) -> Iterator[Problem]:
    scale, shape = np.asarray(each.scale), each.weight_shape
    readers = {reader.op for reader, _ in axes_needed(each.node, len(shape))}
    if is_q(each.node) and any(map(is_dq, each.node.outputs[0].outputs)):
        dq = Quantizer(next(filter(is_dq, each.node.outputs[0].outputs)))
        if dq.scale is not None and _same(each, dq):
            return  # said once, at the DQ
    if problem := wrong_axis(each, shape):
        yield error("weight-axis", problem)
    elif problem := wrong_length(each, shape):
        yield error("scale-length", problem)
    elif scale.shape == (1,) and "Conv" in readers:
        problem = "a Conv weight's scale has shape [1], on which TensorRT fails; it needs []"
        yield error("weight-scale-shape", problem)
    elif (
        scale.size > 1 and "ConvTranspose" in readers and not target.scales_convtranspose_by_channel
    ):
        problem = f"{target.title} misreads per-channel scales of a ConvTranspose; it needs one"
        yield error("convtranspose-scales", problem, repair_for(target))
    elif scale.size > 1 and len(shape) > 1 and "axis" not in each.node.attrs:
        problem = "it has no axis attribute, which means 1 in ONNX but 0 up to TensorRT 10.1"
        yield (error if target.needs_axis else warning)("axis-omitted", problem)
    is_int8 = each.code_type.kind in "iu"  # other codes have their `code-type`
    if is_dq(each.node) and each.q is None and is_int8 and not target.takes_quantized_constants:
        problem = f"{target.title} needs a float weight through Q and DQ, not an INT8 constant"
        yield error("int8-constant", problem, repair_for(target))
