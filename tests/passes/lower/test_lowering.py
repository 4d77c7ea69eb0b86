"""Where Q/DQ and FP32 end up."""

import json
from pathlib import Path

import numpy as np
import pytest

import trtq
from tests import zoo
from tests.nets import IMAGE, TOKENS, Net, Result, interface, quantize, small_cnn, worst_sqnr


def test_max_scales_are_the_largest_values_over_127():
    small_cnn()
    quantize(method="max", fast=True, remainder="fp32")
    result, original = Result(), Result("model.onnx")
    assert result.scale("first") == pytest.approx(np.abs(np.load("calib.npz")["x"]).max() / 127)
    weight = original.constants[original.nodes["first"].input[1]]
    assert result.scale("first", 1) == pytest.approx(np.abs(weight).max((1, 2, 3)) / 127, rel=1e-3)
    assert result.constants[result.dq("first", 1).input[0]].dtype == np.int8
    assert result.constants[result.nodes["first"].input[2]].dtype == np.float32


def test_a_residual_input_shares_its_pair_and_outputs_get_none():
    net = Net()
    skip = net.block(net.input())
    total = net.op("Add", net.conv(net.block(skip, name="enter")), skip, name="add")
    net.save(net.conv(net.op("Relu", total)))
    quantize(fast=True)
    result = Result()
    assert result.dq("add", 1).name == result.dq("enter", 0).name
    assert result.dq("add", 0) is None
    for calib in None, "calib.npz":
        quantize(calib=calib, fast=True, exclude="Add")
        assert Result().dq("add", 1) is None
        assert len(Result().int8) == 4


def test_a_transformers_residual_stream_stays_float():
    net = Net()
    x = net.linear(net.input("x", TOKENS))
    net.save(net.linear(net.op("Add", net.linear(x), x, name="add")))
    quantize(fast=True)
    assert Result().dq("add", 0) is Result().dq("add", 1) is None


@pytest.mark.parametrize("fast", [True, False])
def test_concat_and_maxpool_share_a_scale(fast):
    net = Net()
    skip = net.block(net.input())
    pooled = net.op("MaxPool", skip, kernel_shape=[2, 2], strides=[2, 2])
    up = net.up(net.block(pooled, name="down"), name="up")
    net.save(net.conv(net.op("Concat", skip, up, axis=1), 32, name="merge"))
    quantize(fast=fast)
    assert Result().scale("down") == Result().scale("merge")
    assert Result().axis("up") == 1


def test_tensorrt_8_gets_float_weights_fp32_scales_and_one_scale_for_convtranspose():
    net = Net()
    net.save(net.up(net.block(net.input(), name="conv"), name="up"))
    quantize(target="trt8")
    result = Result()
    assert result.scale("up", 1).shape == ()
    assert result.scale("conv", 1).dtype == np.float32
    assert result.makers[result.dq("conv", 1).input[0]].op_type == "QuantizeLinear"


def test_a_model_that_tensorrt_8_parses_is_never_raised_past_it(monkeypatch):
    monkeypatch.setattr("trtq.graph.opset._restate", lambda *_: pytest.fail("lowered"))
    net = Net()
    x = net.op("Softmax", net.op("Mul", net.conv(net.input()), 1e5), axis=1)
    net.save(net.conv(net.op("ReduceMean", x, axes=[2])), opset=11)
    quantize(target="trt8", fast=True, save_plan="plan.json")
    assert Result().model.opset_import[0].version == 17
    pinned = json.loads(Path("plan.json").read_text())["fp32"]
    assert "Flatten" in {Result().nodes[name].op_type for name in pinned}


def test_gates_and_attention_products_stay_float_with_a_reason():
    net = Net()
    x = net.block(net.input())
    gate = net.conv(net.block(net.op("GlobalAveragePool", x), size=1), size=1)
    net.save(net.conv(net.op("Mul", x, net.op("Sigmoid", gate))))
    assert ["gate" in layer.reason for layer in quantize().layers] == [False, True, True, False]
    zoo.write("infinite_mask")
    assert sum("two activations" in layer.reason for layer in quantize().layers) == 2
    assert len(Result().int8) == 4
    quantize(include="MatMul")
    assert len(Result().int8) == 6


def types_by_op(*ops):
    result = Result()
    return {result.type_of(name).name for name, node in result.nodes.items() if node.op_type in ops}


def test_a_written_out_norm_and_a_mask_stay_fp32():
    net = Net()
    x = net.linear(net.input("x", TOKENS))
    variance = net.op("ReduceMean", net.op("Pow", x, 2.0), axes=[-1])
    x = net.op("Div", x, net.op("Sqrt", net.op("Add", variance, 1e-12)))
    net.save(net.op("Softmax", net.op("Add", net.op("Tanh", net.linear(x)), [0] * 31 + [-1e9])))
    quantize()
    assert types_by_op("Pow", "ReduceMean", "Sqrt", "Div", "Softmax") == {"float32"}
    assert types_by_op("MatMul", "Tanh") == {"float16"}


@pytest.mark.parametrize(("size", "expected"), [(4, "float16"), (128, "float32")])
def test_a_long_reduction_stays_fp32(size, expected):
    net = Net(runs=2)
    net.save(net.op("ReduceSum", net.block(net.input("x", (1, 16, size, size))), net.ints(2, 3)))
    quantize(fast=True)
    assert types_by_op("ReduceSum") == {expected}


def test_an_overflow_in_one_sample_is_enough():
    net = Net(runs=24)
    data = net.normal(24, 16, 8, 8)
    data[17] *= 300
    x = net.conv(net.input("x", IMAGE, data))
    net.save(net.conv(net.op("Tanh", net.op("Mul", x, x))))
    quantize(fast=True)
    assert types_by_op("Mul") == {"float32"}


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_float_engines(precision):
    zoo.write("bert_like")
    report = trtq.build("model.onnx", fp16=precision == "fp16", save_onnx="int8.onnx")
    assert report.output == f"model.{precision}.engine"
    assert "QuantizeLinear" not in Result().ops
    assert interface("int8.onnx") == interface("model.onnx")
    assert report.layers[0].precision == precision
    assert report.engine.int8_mac_share == 0
    assert worst_sqnr() > 50
