"""Write the fused operators of ONNX Runtime's optimizer, which TensorRT lacks, as standard ones."""

from __future__ import annotations

import math

import onnx_graphsurgeon as gs

from trtq.graph.ir import Graph, op_of
from trtq.passes.normalize.expansion import Expansion, Rule, expand

_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}


def _with_activation(write: Expansion, node: gs.Node) -> gs.Tensor:
    attrs = {k: v for k, v in node.attrs.items() if not k.startswith("activation")}
    result = write.layer(node.op.removeprefix("Fused"), *node.inputs[:3], **attrs)
    result = write.biased(result, 3)
    kind = node.attrs.get("activation")
    listed = node.attrs.get("activation_params")
    if not isinstance(listed, list):
        listed = [node.attrs[k] for k in ("activation_alpha", "activation_beta") if k in node.attrs]
    if kind == "Clip":
        return write("Clip", result, *listed)
    names = _PARAMETERS.get(kind, ())
    return write(kind, result, **dict(zip(names, listed, strict=False))) if kind else result


def _matmul(write: Expansion, node: gs.Node) -> gs.Tensor | None:
    if node.attrs.get("transBatchA") or node.attrs.get("transBatchB"):
        return None
    operands = []
    for tensor, flag in zip(node.inputs, ("transA", "transB"), strict=True):
        if node.attrs.get(flag) and tensor.shape is None:
            tensor = write("Einsum", tensor, equation="...ij->...ji")
        elif node.attrs.get(flag):
            *batch, rows, columns = range(len(tensor.shape))
            tensor = write("Transpose", tensor, perm=[*batch, columns, rows])
        operands.append(tensor)
    result, alpha = write.layer("MatMul", *operands), node.attrs.get("alpha", 1.0)
    return result if alpha == 1 else write("Mul", result, alpha)


def _gelu(write: Expansion, node: gs.Node) -> gs.Tensor:
    return gelu(write, write.biased(node.inputs[0], 1), approximate=node.op == "FastGelu")


def gelu(write: Expansion, x: gs.Tensor, *, approximate: bool) -> gs.Tensor:
    if approximate:
        cubic = write("Add", x, write("Mul", write("Pow", x, 3.0), 0.044715))
        gate = write("Tanh", write("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        gate = write("Erf", write("Div", x, math.sqrt(2)))
    return write("Mul", write("Mul", x, write("Add", gate, 1.0)), 0.5)


def _quick_gelu(write: Expansion, node: gs.Node) -> gs.Tensor:
    x = node.inputs[0]
    return write("Mul", x, write("Sigmoid", write("Mul", x, node.attrs.get("alpha", 1.702))))


def _skip_norm(write: Expansion, node: gs.Node) -> gs.Tensor:
    total = write("Add", write.biased(node.inputs[0], 4), node.inputs[1])
    if len(node.outputs) > 3 and node.outputs[3].name:
        write.graph.replace(node.outputs[3], total)
    epsilon = node.attrs.get("epsilon", 1e-12)
    return write("LayerNormalization", total, *node.inputs[2:4], axis=-1, epsilon=epsilon)


_RULES: dict[str, Rule] = {
    "com.microsoft.FusedConv": _with_activation,
    "com.microsoft.FusedGemm": _with_activation,
    "com.microsoft.FusedMatMul": _matmul,
    "com.microsoft.Gelu": _gelu,
    "com.microsoft.BiasGelu": _gelu,
    "com.microsoft.FastGelu": _gelu,
    "com.microsoft.QuickGelu": _quick_gelu,
    "com.microsoft.SkipLayerNormalization": _skip_norm,
}


def expand_fused(graph: Graph) -> None:
    for node in graph.nodes:
        if op_of(node) in ("com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear"):
            node.domain = None
    expand(graph, _RULES)
