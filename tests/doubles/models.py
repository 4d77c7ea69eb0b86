"""Tiny ONNX models for the builder's and the runtime's tests."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.doubles.plans import pack

FLOAT, HALF, INT64 = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT64


def node(op, inputs, output, **attributes):
    """The node is named after its output."""
    return helper.make_node(op, inputs.split(), [output], f"{output}_node", **attributes)


def model(nodes, inputs, outputs, weights=None, name="graph"):
    """`inputs` maps a name to a type and a shape, and `outputs` to a type."""
    graph = helper.make_graph(
        nodes,
        name,
        [helper.make_tensor_value_info(key, *declared) for key, declared in inputs.items()],
        [helper.make_tensor_value_info(key, kind, None) for key, kind in outputs.items()],
        [numpy_helper.from_array(np.asarray(v), key) for key, v in (weights or {}).items()],
    )
    opsets = [helper.make_opsetid(d, 1) for d in {each.domain for each in nodes} - {""}]
    return helper.make_model(
        graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17), *opsets]
    )


def save(proto, path="model.onnx"):
    onnx.save(proto, path)
    return Path(path)


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def two_convs(shape=(1, 16, 8, 8), quantized=False, source="x"):
    """`a_node` is 3x3 and `b_node` 1x1, so the first has 90% of the MACs. Only it is quantized."""
    weights = {"wa": random(16, 16, 3, 3), "wb": random(16, 16, 1, 1)}
    nodes, operands = [], f"{source} wa"
    if quantized:
        weights |= {"scale": np.float32(0.05), "zero": np.int8(0)}
        for index, name in enumerate(operands.split()):
            nodes.append(node("QuantizeLinear", f"{name} scale zero", f"q{index}"))
            nodes.append(node("DequantizeLinear", f"q{index} scale zero", f"dq{index}"))
        operands = "dq0 dq1"
    nodes += [node("Conv", operands, "a", pads=[1] * 4), node("Relu", "a", "r")]
    nodes.append(node("Conv", "r wb", "b"))
    return model(nodes, {source: (FLOAT, shape)}, {"b": FLOAT}, weights)


def adder(shape=(2, 3), name="graph"):
    inputs = {"x": (FLOAT, shape), "y": (FLOAT, shape)}
    return model([node("Add", "x y", "sum")], inputs, {"sum": FLOAT}, name=name)


def reshaper():
    """`size` is a shape tensor."""
    inputs = {"x": (FLOAT, [12]), "size": (INT64, [2])}
    return model([node("Reshape", "x size", "y")], inputs, {"y": FLOAT})


def finder():
    """The size of `where` depends on the data."""
    nodes = [node("NonZero", "x", "where"), node("Neg", "x", "minus")]
    return model(nodes, {"x": (FLOAT, [2, 3])}, {"where": INT64, "minus": FLOAT})


def unsupported():
    nodes = [node("Mystery", "x", "y", domain="nobody")]
    return model(nodes, {"x": (FLOAT, [1, 4])}, {"y": FLOAT})


def save_plan(proto, path="model.engine", **record):
    """A plan that the double of the running version loads."""
    from tests.doubles.checked import VERSION

    Path(path).write_bytes(pack({"version": VERSION, **record}, proto))
    return Path(path)
