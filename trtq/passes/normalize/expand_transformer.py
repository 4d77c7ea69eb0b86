"""Write out the norms, embeddings and epilogues that ONNX Runtime's transformer optimizer fuses.

    EmbedLayerNormalization       LayerNorm(word[ids] + position[0, 1, ...] + segment[segment ids])
    SimplifiedLayerNormalization  x / sqrt(mean(x²) + epsilon) * gamma
    GroupNorm                     InstanceNorm over each group * gamma + beta, then maybe SiLU
    BiasSplitGelu                 a * Gelu(b), for the halves a and b of x + bias

A "Skip" operator first adds a residual and a bias, and gives that sum as another output.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtq.graph.ir import given
from trtq.passes.normalize.expand_fused import gelu
from trtq.passes.normalize.expansion import TO_THE_END, Expansion, Rule

_TO_NCHW, _TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]
_AXES_AS_INPUT = 18  # the opset, for ReduceMean


def _embedding(write: Expansion, node: gs.Node) -> list[gs.Tensor]:
    """The second output is the number of tokens that the mask keeps in each row."""
    ids, segment_ids, words, positions, segments, gamma, beta = node.inputs[:7]
    mask, position_ids = given(node, 7), given(node, 8)
    if position_ids is None:
        position_ids = write.positions(write.size(ids, 1))
    total = write("Add", write("Gather", words, ids), write("Gather", positions, position_ids))
    if segment_ids.name:
        total = write("Add", total, write("Gather", segments, segment_ids))
    epsilon = node.attrs.get("epsilon", 1e-12)
    result = write.layer("LayerNormalization", total, gamma, beta, axis=-1, epsilon=epsilon)
    if mask is None:
        kept = write("Sub", ids, ids)
    else:
        is_kept = write("Equal", write("Cast", mask, to=TensorProto.INT64), 1)
        kept = write("Cast", is_kept, to=TensorProto.INT32)
    return [result, write("ReduceSum", kept, [1], keepdims=0), total]


def _root_mean_square(
    write: Expansion, x: gs.Tensor, gamma: gs.Tensor, axes: list[int], epsilon: float
) -> gs.Tensor:
    """The mean is taken in FP32, as ONNX Runtime does in a model of any type."""
    wide = write("Cast", x, to=TensorProto.FLOAT)
    squares = write("Mul", wide, wide)
    if write.graph.opset >= _AXES_AS_INPUT:
        mean = write("ReduceMean", squares, axes)
    else:
        mean = write("ReduceMean", squares, axes=axes)
    floor = write.graph.constant(f"{write.node.name}/epsilon", epsilon, np.float32)
    normalized = write("Div", wide, write("Sqrt", write("Add", mean, floor)))
    return write.layer("Mul", write("CastLike", normalized, gamma), gamma)


def _simplified_norm(write: Expansion, node: gs.Node) -> gs.Tensor:
    x, gamma = node.inputs
    axis = node.attrs.get("axis", -1)
    if axis >= 0:
        axis = -len(gamma.shape or [1]) if x.shape is None else axis - len(x.shape)
    return _root_mean_square(write, x, gamma, list(range(axis, 0)), node.attrs.get("epsilon", 1e-5))


def _skip_simplified_norm(write: Expansion, node: gs.Node) -> list[gs.Tensor | None]:
    total = write("Add", write.biased(node.inputs[0], 3), node.inputs[1])
    result = _root_mean_square(write, total, node.inputs[2], [-1], node.attrs.get("epsilon", 1e-12))
    return [result, None, None, total]


def _group_norm(write: Expansion, node: gs.Node) -> list[gs.Tensor]:
    total, gamma, beta = node.inputs[:3]
    channels_last = node.attrs.get("channels_last", 1)
    for slot in (3, 4):  # SkipGroupNorm's residual and bias
        if (term := given(node, slot)) is not None:
            if term.shape is not None and len(term.shape) == 2:
                term = write("Unsqueeze", term, [1, 2] if channels_last else [2, 3])
            elif slot == 4 and not channels_last:
                term = write("Unsqueeze", term, [1, 2])
            total = write("Add", total, term)
    x = write("Transpose", total, perm=_TO_NCHW) if channels_last else total
    groups, epsilon = node.attrs["groups"], node.attrs.get("epsilon", 1e-5)
    grouped = write("Reshape", x, [0, groups, -1])
    grouped = write.layer(
        "InstanceNormalization", grouped, np.ones(groups), np.zeros(groups), epsilon=epsilon
    )
    y = write("Reshape", grouped, write("Shape", x))
    for op, vector in ("Mul", gamma), ("Add", beta):
        y = write(op, y, write("Unsqueeze", write("CastLike", vector, x), [1, 2]))
    if node.attrs.get("activation"):
        y = write("Mul", y, write("Sigmoid", y))
    return [write("Transpose", y, perm=_TO_NHWC) if channels_last else y, total]


def _nhwc_conv(write: Expansion, node: gs.Node) -> gs.Tensor:
    """The weight has its channels last too."""
    x, weight = (write("Transpose", tensor, perm=_TO_NCHW) for tensor in node.inputs[:2])
    y = write.layer("Conv", x, weight, *node.inputs[2:], **node.attrs)
    return write("Transpose", y, perm=_TO_NHWC)


def _bias_add(write: Expansion, node: gs.Node) -> gs.Tensor:
    return write.layer("Add", write.biased(node.inputs[0], 1), node.inputs[2])


def _bias_split_gelu(write: Expansion, node: gs.Node) -> gs.Tensor:
    x = write.biased(node.inputs[0], 1)
    half = write("Div", write.size(node.inputs[1], 0), 2)
    value, gate = write("Slice", x, [0], half, [-1]), write("Slice", x, half, [TO_THE_END], [-1])
    return write.layer("Mul", value, gelu(write, gate, approximate=False))


def _gemm_fast_gelu(write: Expansion, node: gs.Node) -> gs.Tensor:
    return gelu(write, write.biased(write.layer("MatMul", *node.inputs[:2]), 2), approximate=True)


def _transposed_matmul(write: Expansion, node: gs.Node) -> gs.Tensor | None:
    """`transBatch` moves an operand's first axis to just before its last."""
    operands = []
    for tensor, letter in zip(node.inputs, "AB", strict=True):
        if tensor.shape is None:
            return None
        order = list(range(len(tensor.shape)))
        if node.attrs.get(f"transBatch{letter}"):
            order = [*order[1:-1], 0, order[-1]]
        if node.attrs.get(f"trans{letter}"):
            order[-2:] = order[-2:][::-1]
        operands.append(
            tensor if order == sorted(order) else write("Transpose", tensor, perm=order)
        )
    result, alpha = write.layer("MatMul", *operands), node.attrs.get("alpha", 1.0)
    return result if math.isclose(alpha, 1) else write("Mul", result, alpha)


RULES: dict[str, Rule] = {
    "com.microsoft.EmbedLayerNormalization": _embedding,
    "SimplifiedLayerNormalization": _simplified_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_simplified_norm,
    "com.microsoft.NhwcConv": _nhwc_conv,
    "com.microsoft.BiasAdd": _bias_add,
    "com.microsoft.BiasSplitGelu": _bias_split_gelu,
    "com.microsoft.GemmFastGelu": _gemm_fast_gelu,
}
TYPED_RULES: dict[str, Rule] = {
    "com.microsoft.GroupNorm": _group_norm,
    "com.microsoft.SkipGroupNorm": _group_norm,
    "com.microsoft.FusedMatMul": _transposed_matmul,
    "com.microsoft.TransposeMatMul": _transposed_matmul,
}
