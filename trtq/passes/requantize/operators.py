"""QLinearConv and its kin, rewritten as DQ, a float operator and Q."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from trtq.graph.constants import is_constant
from trtq.graph.ir import Graph, bodies, constant_at, given, op_of, producer
from trtq.graph.operators import is_integer_operator
from trtq.graph.protos import all_nodes
from trtq.graph.writer import Writer

_BINARY = ("Conv", "MatMul", "Add", "Mul")
_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")


def is_quantized(graph: Graph) -> bool:
    inner = (n.op_type for node in graph.nodes for body in bodies(node) for n in all_nodes(body))
    return any(
        op.endswith(("QuantizeLinear", "DequantizeLinear")) or is_integer_operator(op)
        for op in (*(node.op for node in graph.nodes), *inner)
    )


def expand_integer_operators(graph: Graph) -> int:
    """Constants must be folded. An operator that is not known here stays, for `check` to name."""
    count = 0
    for node in list(graph.nodes):
        if is_integer_operator(node.op) and (result := _expand(Writer(graph, node.name), node)):
            original = node.outputs.pop()
            result.inputs[0].outputs = [original]
            count += 1
    graph.tidy()
    return count


def _expand(write: Writer, node: gs.Node) -> gs.Variable | None:
    op = "Gemm" if node.op == "QGemm" else node.op.removeprefix("QLinear")
    attrs = {k: v for k, v in node.attrs.items() if k not in ("channels_last", "opset")}
    if node.attrs.get("channels_last"):
        return None
    if node.op in ("ConvInteger", "MatMulInteger"):
        return _expand_integer(write, node)

    def real(slot: int, axis: int = 0) -> gs.Variable:
        return write("DequantizeLinear", *node.inputs[slot : slot + 3], axis=axis)

    operands: list[Any]
    if op in (*_BINARY, "Gemm"):
        axis = {"Conv": 0, "Gemm": 1 - attrs.get("transB", 0)}.get(op, -1)
        operands, output = [real(0), real(3, axis)], 7 if op == "Gemm" else 6
        bias = given(node, 6 if op == "Gemm" else 8)
        if bias is not None:
            if not all(is_constant(t) for t in (bias, node.inputs[1], node.inputs[4])):
                return None
            scale = node.inputs[1].values * node.inputs[4].values * attrs.get("alpha", 1.0)
            operands.append(np.asarray(bias.values * scale, node.inputs[1].dtype))
    elif op in _UNARY:
        operands, output = [real(0)], 3
    elif op == "Concat":
        operands, output = [real(slot) for slot in range(2, len(node.inputs), 3)], 0
    elif op == "Where":
        operands, output = [node.inputs[0], real(1), real(4)], 7
    else:
        return None
    result = write(op, *operands, **attrs)
    result.inputs[0].name = node.name
    if given(node, output) is None:
        return result
    return write("QuantizeLinear", result, *node.inputs[output : output + 2])


def _is_static(tensor: gs.Tensor) -> bool:
    return tensor.shape is None or all(isinstance(size, int) for size in tensor.shape)


def _centred(write: Writer, node: gs.Node, slot: int) -> gs.Variable:
    """An operand less its zero points: one for each row of a first, or column of a second."""
    codes, zero = (write("Cast", node.inputs[i], to=TensorProto.FLOAT) for i in (slot, 2 + slot))
    if node.op == "ConvInteger":
        rank = len(node.inputs[1].shape or "MCHW")
        zero = write("Reshape", zero, write.ints(-1, *[1] * (rank - 1)))
    elif slot == 0 and len(node.inputs[2].shape) == 1:
        zero = write("Reshape", zero, write.ints(-1, 1))
    return write("Sub", codes, zero)


def _expand_integer(write: Writer, node: gs.Node) -> gs.Variable:
    """These have no scales. The input takes that of its Q, which is divided out of the result."""
    source = producer(node.inputs[0])
    step = constant_at(source, 1) if op_of(source) == "QuantizeLinear" else None
    steps, operands = (1.0 if step is None else float(step.max()), 1.0), []
    for slot, axis in (0, 0), (1, -1 if node.op == "MatMulInteger" else 0):
        zero = given(node, 2 + slot) or np.zeros((), node.inputs[slot].dtype)
        if isinstance(zero, gs.Variable) and not _is_static(zero):
            operands.append(write("Mul", _centred(write, node, slot), steps[slot]))
            continue
        scale = np.full(zero.shape or (), steps[slot], np.float32)
        operands.append(write("DequantizeLinear", node.inputs[slot], scale, zero, axis=axis))
    result = write(node.op.removesuffix("Integer"), *operands, **node.attrs)
    result.inputs[0].name = node.name
    result = write("Div", result, steps[0])
    if op_of(write.graph.sole_reader(node.outputs[0])) == "Cast":
        node.outputs[0].dtype = None
        return result
    return write("Cast", write("Round", result), to=TensorProto.INT32)
