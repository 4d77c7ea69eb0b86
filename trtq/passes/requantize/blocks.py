"""Weights with a scale for each block, which TensorRT takes only as INT4 codes around zero.

    (code - zero) * scale

The new codes are `code - zero`, and a block's codes and scale may both change sign. Blocks that do
not divide their axis are split into smaller ones that do. A weight that cannot keep its values so
becomes float.

ONNX Runtime's symmetric quantizer gives a block's largest weight the code -8, with a scale of any
sign. Where scales must be positive, such a code becomes 8. If INT4 is asked for it is taken to 7,
which changes one weight in every other block by one step: far less than a new grid would.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.constants import derive
from trtq.graph.ir import Graph
from trtq.graph.quantizers import Quantizer, axes_needed
from trtq.graph.signature import Array
from trtq.passes.checks.blocks import block_size_in_tensorrt, follows_onnx, is_integer_weight
from trtq.passes.checks.rules import quantizer_problems
from trtq.plan.precision import FP16_TINY
from trtq.targets.formats import INT4
from trtq.targets.target import Target

_INT4 = ml_dtypes.iinfo(INT4.dtype)


class BlockRepairs(NamedTuple):
    """Numbers of weights."""

    exact: int = 0
    clipped: int = 0
    floated: int = 0


def repair_blocks(graph: Graph, target: Target, in_int4: Collection[str] | None) -> BlockRepairs:
    """Constants must be folded. `in_int4` are the layers that are asked to be INT4, so the others
    get float weights. With None, each weight stays INT4 if it can do so exactly."""
    counts: Counter[str] = Counter()
    for dq in map(Quantizer, list(graph.nodes)):
        if not (dq.is_blocked and is_integer_weight(dq)):
            continue
        for node in filter(None, (dq.node, dq.q)):
            node.attrs.setdefault("axis", 1)
        layers = {layer.name for layer, _ in axes_needed(dq.node, len(dq.weight_shape))}
        is_asked = in_int4 is not None and not layers.isdisjoint(in_int4)
        may_stay = in_int4 is None or is_asked or bool(in_int4 and not layers)
        if may_stay and dq.code_type == INT4.dtype and _is_sound(dq, graph.opset, target):
            continue
        if not _settle_block_size(dq):
            continue  # it has no meaning to keep, and `check` says so
        codes, excess = _stored_codes(graph, dq), None
        if may_stay and INT4.dtype.name in target.types:
            excess = _centre(graph, dq, codes, target, most_excess=int(is_asked))
        if excess is None:
            graph.replace(dq.node.outputs[0], _real(graph, dq, codes))
        counts["floated" if excess is None else "clipped" if excess else "exact"] += 1
    graph.tidy()
    return BlockRepairs(**counts)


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


def _centre(
    graph: Graph, dq: Quantizer, codes: gs.Constant, target: Target, most_excess: int
) -> int | None:
    """Returns by how many steps a code was clipped. None: too many, and nothing was changed."""
    old, scale, rank = _detached(dq.node), np.asarray(dq.scale), len(codes.shape)
    length, block = codes.shape[dq.axis], dq.node.attrs["block_size"]
    smaller = math.gcd(length, block)
    if dq.axis % rank < rank - 2 or smaller not in (block, *INT4.block_sizes):
        return None
    steps = scale.astype(np.float32)
    is_usable = np.isfinite(steps) & (np.abs(steps) >= np.finfo(np.float32).tiny)
    signs = np.where(is_usable, np.sign(steps), 0)

    def shifted(values: Array) -> Array:
        zero, sign = (_spread(old, each, values.shape) for each in (old.zero, signs))
        return np.asarray((values.astype(np.float32) - zero) * sign, np.int16)

    if target.takes_negative_block_scales:
        highest = np.maximum.reduceat(shifted(codes.values), np.arange(0, length, block), dq.axis)
        signs = np.where(highest > _INT4.max, -signs, signs)
    wide = shifted(codes.values)
    excess = max(_INT4.min - int(wide.min()), int(wide.max()) - _INT4.max, 0)
    if excess > most_excess:
        return None
    steps = np.where(is_usable, steps * signs, FP16_TINY)
    steps = steps.take(np.arange(0, length, smaller) // block, dq.axis)
    name = graph.fresh(codes.name)
    dq.node.inputs = [
        derive(name, codes, lambda each: INT4.nearest_codes(shifted(each)), dtype=INT4.dtype),
        graph.constant(dq.node.inputs[1].name, steps, scale.dtype),
    ]
    dq.node.attrs["block_size"] = smaller
    return excess


def _real(graph: Graph, dq: Quantizer, codes: gs.Constant) -> gs.Constant:
    old = _detached(dq.node)

    def real(values: Array) -> Array:
        step, shift = (_spread(old, each, values.shape) for each in (old.scale, old.zero))
        return np.asarray(
            (values.astype(np.float32) - shift) * np.nan_to_num(step, posinf=0, neginf=0)
        )

    return derive(graph.fresh(f"{codes.name}/real"), codes, real, dtype=dq.node.inputs[1].dtype)
