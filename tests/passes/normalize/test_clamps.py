"""The Relu that a Q's clamp stands for is found again from the graph alone."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

from tests.nets import IMAGE, Net, Result, quantize, worst_sqnr


def mlp(net):
    x = net.op("Relu", net.linear(net.input("x", (8, 32))))
    return net.linear(x, name="last")


def relu6(net):
    x = net.conv(net.input("x", IMAGE, 8 * net.normal(net.runs, *IMAGE[1:])))
    return net.conv(net.op("Clip", x, 0.0, 6.0), size=1, name="last")


def residual(net):
    skip = net.block(net.input(), size=1)
    x = net.op("Relu", net.op("Add", net.conv(net.block(skip, size=1), size=1), skip))
    return net.conv(x, size=1, name="last")


def norm(net):
    x = net.op("InstanceNormalization", net.conv(net.input()), np.ones(16), net.normal(16) / 4)
    return net.conv(net.op("Relu", x), size=1, name="last")


def upsampled(net):
    weight = net.weight(16, 16, 4, 4, axis=1)
    x = net.op("ConvTranspose", net.input(), weight, strides=[2, 2], pads=[1] * 4)
    return net.conv(net.op("Relu", x), size=1, name="last")


def through_another_tool(path):
    """Only the layer to exclude keeps its name."""
    graph = gs.import_onnx(onnx.load(path))
    for index, node in enumerate(graph.nodes):
        node.name = node.name if node.name == "last" else f"n{index}"
    for index, tensor in enumerate(graph.tensors().values()):
        tensor.name = tensor.name if tensor in graph.inputs else f"t{index}"
    model = gs.export_onnx(graph)
    model.ir_version = onnx.load(path).ir_version
    onnx.save(model, "edited.onnx")
    return "edited.onnx"


@pytest.mark.parametrize(
    ("make", "target"),
    [(mlp, "trt10"), (relu6, "trt8"), (residual, "trt10"), (norm, "trt10"), (upsampled, "rtx")],
)
def test_excluding_a_layer_after_a_round_trip_keeps_the_relu(make, target):
    net = Net(runs=32, spread=3)
    net.save(make(net))
    quantize(target=target)
    assert not {"Relu", "Clip"} & set(Result().ops)
    edited = through_another_tool("int8.onnx")
    quantize(edited, "same.onnx", target=target, calib=None)
    assert not {"Relu", "Clip"} & set(Result("same.onnx").ops)
    quantize(edited, "excluded.onnx", target=target, calib=None, exclude="last")
    assert "last" not in Result("excluded.onnx").int8
    assert worst_sqnr(result="excluded.onnx") > worst_sqnr() - 1


def test_a_pair_after_a_plain_norm_leaves_no_clip():
    net = Net(spread=1)
    x = net.op("LayerNormalization", net.input("x", (8, 32)), np.ones(32), net.normal(32) / 4)
    weight = net.weight_pair(net.weight(32, 32), 1)
    net.save(net.op("MatMul", net.pair(x, 0.03), weight, name="last"))
    quantize(calib=None, exclude="last")
    assert "Clip" not in Result().ops
