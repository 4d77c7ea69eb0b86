"""Fold each weight's Q node into a constant of its codes, leaving its DQ.

The codes are computed as ONNX Runtime computes them, along the node's own `axis`, so the result
matches the unfolded graph bit for bit. An axis that disagrees with the number of scales, or with
the layer that reads the weight, is an error: TensorRT would accept it and run the layer in float.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from trtq.errors import CheckError
from trtq.graph.constants import derive, is_constant
from trtq.graph.convert import rewrite_bodies
from trtq.graph.ir import Graph
from trtq.graph.quantizers import Quantizer, is_dq, is_q, wrong_axis, wrong_length
from trtq.graph.signature import Array
from trtq.passes.normalize.fold_constants import fold_constants
from trtq.passes.normalize.move_code_clips import move_code_clips
from trtq.targets.formats import FP8


def fold_everywhere(graph: Graph) -> int:
    """In any tool's model: in subgraphs too, and behind whatever computes a weight or a scale."""
    fold_constants(graph, feeding=lambda node: is_q(node) or is_dq(node))
    move_code_clips(graph)
    return fold_weight_quantizers(graph) + rewrite_bodies(graph, fold_everywhere)


def fold_weight_quantizers(graph: Graph, but_for: Collection[str] = ()) -> int:
    """Returns how many were folded. The weights and scales must be constants already. Those of the
    layers in `but_for` are left."""
    weights = [
        Quantizer(node)
        for node in graph.nodes
        if (is_q(node) or is_dq(node)) and Quantizer(node).constant is not None
    ]
    for quantizer in weights:
        shape = quantizer.weight_shape
        if problem := wrong_axis(quantizer, shape) or wrong_length(quantizer, shape):
            raise CheckError(
                f"{quantizer.node.op} {quantizer.node.name!r}: {problem}. Quantize the weight "
                "along the axis needed; `trtq quantize` repairs such a model."
            )
    folded = 0
    for quantizer in weights:
        node = quantizer.node
        foldable = is_q(node) and all(is_constant(t) for t in node.inputs if t.name)
        readers = (layer for dq in node.outputs[0].outputs for layer in dq.outputs[0].outputs)
        foldable = foldable and not any(layer.name in but_for for layer in readers)
        codes = _codes(graph, quantizer) if foldable else None
        if codes is not None:
            graph.replace(node.outputs[0], codes)
            folded += 1
    graph.tidy()
    return folded


def _codes(graph: Graph, quantizer: Quantizer) -> gs.Constant | None:
    node, dtype = quantizer.node, quantizer.code_type
    weight, scale, zero = node.inputs[0], quantizer.scale, quantizer.zero
    name = graph.fresh(f"{weight.name}/{dtype}")
    is_integer = dtype.kind in "iu" or dtype in (ml_dtypes.int4, ml_dtypes.uint4)
    is_fp8 = dtype == FP8.dtype and node.attrs.get("saturate", 1) and not np.any(zero)
    if not (is_integer or is_fp8) or scale is None or zero is None:
        return None  # TensorRT folds or refuses the other types itself
    _require_whole_blocks(quantizer)
    layout = quantizer.layout

    def quantize(values: Array) -> Array:
        """Divide, round half to even, shift, saturate."""
        divisor = layout.spread(scale.astype(np.float32), values.shape)
        with np.errstate(all="ignore"):
            codes = np.asarray(values.astype(np.float32, copy=False) / divisor)
        if is_fp8:
            return np.clip(codes, -FP8.largest, FP8.largest, out=codes).astype(dtype)
        np.rint(codes, out=codes)
        if np.any(zero):
            codes += layout.spread(zero.astype(np.float32), values.shape)
        limits = ml_dtypes.iinfo(dtype)
        return np.clip(codes, int(limits.min), int(limits.max), out=codes).astype(dtype)

    return derive(name, weight, quantize, dtype=dtype)


def _require_whole_blocks(quantizer: Quantizer) -> None:
    """ONNX allows a short last block, but no other number of scales."""
    if not quantizer.is_blocked:
        return
    shape, block = list(quantizer.weight_shape), quantizer.node.attrs["block_size"]
    needed = shape.copy()
    if -len(shape) <= quantizer.axis < len(shape) and block > 0:
        needed[quantizer.axis] = math.ceil(shape[quantizer.axis] / block)
        if needed == list(np.shape(np.asarray(quantizer.scale))):
            return
    raise CheckError(
        f"{quantizer.node.op} {quantizer.node.name!r}: its scales do not fit blocks of {block} "
        f"along axis {quantizer.axis} of a weight of shape {shape}. Quantize the model again."
    )
