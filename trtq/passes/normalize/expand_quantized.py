"""Write other tools' own quantized operators as standard Q and DQ around a float operator.

    QAttention(x, w)             Attention(DQ(x), DQ(w))
    MatMulIntegerToFloat(a, b)   MatMul(DQ(a), DQ(b))
    DynamicQuantizeMatMul(a, b)  MatMul(DQ(DynamicQuantizeLinear(a)), DQ(b))
    QEmbedLayerNormalization     EmbedLayerNormalization on DQ of each table
    TRT_FP8QuantizeLinear        QuantizeLinear with an FP8 zero point, and its DQ likewise

The float operators are written out in turn. `requantize` deals with the scales.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.constants import is_constant
from trtq.graph.ir import Graph, given, op_of
from trtq.graph.opset import WORKING_OPSET
from trtq.passes.normalize.expansion import Expansion, Rule, expand
from trtq.passes.normalize.fold_constants import fold_constants

_MICROSOFT = "com.microsoft"


def _real(write: Expansion, codes: int, scale: int, zero: int) -> gs.Tensor:
    """The arguments are slots. Scales that are several are one for each column."""
    node = write.node
    if given(node, codes) is None:
        return gs.Variable.empty()
    parameters = [each for each in (node.inputs[scale], given(node, zero)) if each is not None]
    return write("DequantizeLinear", node.inputs[codes], *parameters, axis=-1)


def _fused(write: Expansion, op: str, inputs: list[gs.Tensor | None]) -> list[gs.Tensor]:
    """ONNX Runtime's float operator `op`, with the node's name and attributes."""
    graph, node = write.graph, write.node
    results = [gs.Variable(graph.fresh(f"{node.name}/{op}")) for _ in node.outputs]
    operands = [gs.Variable.empty() if each is None else each for each in inputs]
    graph.nodes.append(gs.Node(op, node.name, node.attrs, operands, results, _MICROSOFT))
    return results


def _attention(write: Expansion, node: gs.Node) -> list[gs.Tensor]:
    x, weight = _real(write, 0, 3, 6), _real(write, 1, 4, 7)
    return _fused(write, "Attention", [x, weight, node.inputs[2], given(node, 5), given(node, 8)])


def _embedding(write: Expansion, node: gs.Node) -> list[gs.Tensor]:
    tables = [_real(write, slot, slot + 6, slot + 11) for slot in range(2, 7)]
    return _fused(write, "EmbedLayerNormalization", [*node.inputs[:2], *tables, given(node, 7)])


def _integer_matmul(write: Expansion, node: gs.Node) -> gs.Tensor:
    return write.biased(write.layer("MatMul", _real(write, 0, 2, 4), _real(write, 1, 3, 5)), 6)


def _dynamic_matmul(write: Expansion, node: gs.Node) -> gs.Tensor:
    graph = write.graph
    parts = [gs.Variable(graph.fresh(f"{node.name}/{part}")) for part in ("codes", "scale", "zero")]
    graph.add_node("DynamicQuantizeLinear", node.inputs[:1], parts)
    x = write("DequantizeLinear", *parts)
    return write.biased(write.layer("MatMul", x, _real(write, 1, 2, 3)), 4)


def _is_fp8(node: gs.Node | None) -> bool:
    return op_of(node) in _FP8_RULES


def _fp8(write: Expansion, node: gs.Node) -> gs.Tensor | None:
    """TensorRT's parser takes an omitted axis for 0."""
    source, scale = node.inputs[:2]
    if not is_constant(scale):
        return None
    zeros = np.zeros(scale.shape, ml_dtypes.float8_e4m3fn)
    zero = write.graph.constant(f"{node.name}/zero", zeros)
    op = node.op.removeprefix("TRT_FP8")
    return write.layer(op, source, scale, zero, axis=node.attrs.get("axis", 0))


_RULES: dict[str, Rule] = {
    "com.microsoft.QAttention": _attention,
    "com.microsoft.QEmbedLayerNormalization": _embedding,
    "com.microsoft.MatMulIntegerToFloat": _integer_matmul,
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_matmul,
}
_FP8_RULES: dict[str, Rule] = {
    f"{domain}TRT_FP8{op}": _fp8
    for domain in ("", "trt.")
    for op in ("QuantizeLinear", "DequantizeLinear")
}


def expand_quantized(graph: Graph) -> None:
    expand(graph, _RULES)
    if graph.opset >= WORKING_OPSET:  # the first with FP8
        if any(map(_is_fp8, graph.nodes)):
            fold_constants(graph, feeding=_is_fp8)
        expand(graph, _FP8_RULES)
