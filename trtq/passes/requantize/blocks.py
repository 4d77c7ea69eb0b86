"""Weights with a scale for each block, which TensorRT takes only as INT4 codes around zero.

    (code - zero) * scale

The new codes are `code - zero`, with the sign of the scale. Blocks that do not divide their axis
are split into smaller ones that do. A weight that cannot keep its values so becomes float.
"""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.constants import derive
from trtq.graph.ir import Graph
from trtq.graph.quantizers import Quantizer
from trtq.graph.signature import Array
from trtq.passes.checks.blocks import block_size_in_tensorrt, follows_onnx, is_integer_weight
from trtq.passes.checks.rules import quantizer_problems
from trtq.plan.precision import FP16_TINY
from trtq.targets.formats import INT4
from trtq.targets.target import Target

_INT4 = ml_dtypes.iinfo(INT4.dtype)


def repair_blocks(graph: Graph, target: Target) -> tuple[int, int]:
    """Constants must be folded. Returns how many weights stayed INT4, and how many made float."""
    centred = floated = 0
    for dq in map(Quantizer, list(graph.nodes)):
        if not (dq.is_blocked and is_integer_weight(dq)):
            continue
        for node in filter(None, (dq.node, dq.q)):
            node.attrs.setdefault("axis", 1)
        if dq.code_type == INT4.dtype and _is_sound(dq, graph.opset, target):
            continue
        if not _settle_block_size(dq):
            continue  # it has no meaning to keep, and `check` says so
        codes = _stored_codes(graph, dq)
        if INT4.dtype.name in target.types and _centre(graph, dq, codes):
            centred += 1
        else:
            graph.replace(dq.node.outputs[0], _real(graph, dq, codes))
            floated += 1
    graph.tidy()
    return centred, floated


def _is_sound(dq: Quantizer, opset: int, target: Target) -> bool:
    pair = map(Quantizer, filter(None, (dq.node, dq.q)))
    problems = (found for each in pair for found in quantizer_problems(each, opset, target))
    return not any(found.severity == "error" for found in problems)


def _settle_block_size(dq: Quantizer) -> bool:
    """Where `block_size` contradicts the scales, they count, as they do for TensorRT."""
    for each in map(Quantizer, filter(None, (dq.node, dq.q))):
        if each.is_blocked and not follows_onnx(each):
            block = block_size_in_tensorrt(each)
            if block is None:
                return False
            each.node.attrs["block_size"] = block
    return True


def _spread(each: Quantizer, values: Array | None, shape: tuple[int, ...]) -> Array:
    """A scale or a zero point, ready to broadcast."""
    values = np.asarray(values, np.float32)
    return each.layout.spread(values, shape) if values.ndim else values


def _stored_codes(graph: Graph, dq: Quantizer) -> gs.Constant:
    if dq.q is None:
        return dq.node.inputs[0]
    weight, limits = dq.q.inputs[0], ml_dtypes.iinfo(dq.code_type)
    q = _detached(dq.q)

    def codes(values: Array) -> Array:
        scale, zero = (_spread(q, each, values.shape) for each in (q.scale, q.zero))
        with np.errstate(all="ignore"):
            steps = np.nan_to_num(np.rint(values.astype(np.float32) / scale))
        return np.asarray(np.clip(steps + zero, int(limits.min), int(limits.max)))

    return derive(graph.fresh(f"{weight.name}/codes"), weight, codes, dtype=dq.code_type)


def _detached(node: gs.Node) -> Quantizer:
    """Its parameters as they are now, for a constant that is computed after the graph changes."""
    inputs = [tensor.copy() for tensor in node.inputs]
    return Quantizer(gs.Node(node.op, node.name, dict(node.attrs), inputs))


def _centre(graph: Graph, dq: Quantizer, codes: gs.Constant) -> bool:
    old, scale, rank = _detached(dq.node), np.asarray(dq.scale), len(codes.shape)
    length, block = codes.shape[dq.axis], dq.node.attrs["block_size"]
    smaller = math.gcd(length, block)
    if dq.axis % rank < rank - 2 or smaller not in (block, *INT4.block_sizes):
        return False
    magnitudes = np.abs(scale.astype(np.float32))
    is_usable = np.isfinite(magnitudes) & (magnitudes >= np.finfo(np.float32).tiny)
    signs = np.where(is_usable, np.sign(scale.astype(np.float32)), 0)

    def shifted(values: Array) -> Array:
        zero, sign = (_spread(old, each, values.shape) for each in (old.zero, signs))
        return np.asarray((values.astype(np.float32) - zero) * sign, np.int16)

    steps = shifted(codes.values)
    if steps.min() < _INT4.min or steps.max() > _INT4.max:
        return False
    positive = np.where(is_usable, magnitudes, FP16_TINY)
    positive = positive.take(np.arange(0, length, smaller) // block, dq.axis)
    dq.node.inputs = [
        derive(graph.fresh(codes.name), codes, shifted, dtype=INT4.dtype),
        graph.constant(dq.node.inputs[1].name, positive, scale.dtype),
    ]
    dq.node.attrs["block_size"] = smaller
    return True


def _real(graph: Graph, dq: Quantizer, codes: gs.Constant) -> gs.Constant:
    old = _detached(dq.node)

    def real(values: Array) -> Array:
        step, shift = (_spread(old, each, values.shape) for each in (old.scale, old.zero))
        return np.asarray(
            (values.astype(np.float32) - shift) * np.nan_to_num(step, posinf=0, neginf=0)
        )

    return derive(graph.fresh(f"{codes.name}/real"), codes, real, dtype=dq.node.inputs[1].dtype)
