"""A result has the same accuracy in ONNX Runtime with its optimizations on as with them off."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import trtq
from tests.nets import IMAGE, Net, Result, interface, quantize, sqnr

FAINT = 0.03  # weights this small beside their bias make it too many steps for FP16


def conv(net, channels=16):
    weight = FAINT * net.weight(channels, 16, 3, 3)
    layer = net.op("Conv", net.input(), weight, 3 + net.normal(channels), pads=[1] * 4)
    return net.conv(net.op("Relu", layer), channels)


def up(net):
    weight = FAINT * net.weight(16, 16, 2, 2, axis=1)
    layer = net.op("ConvTranspose", net.input(), weight, 3 + net.normal(16), strides=[2, 2])
    return net.conv(layer)


def gemm(net):
    weight = FAINT * net.weight(32, 32)
    layer = net.op("Gemm", net.input("x", (4, 32)), weight, 3 + net.normal(32), transB=1)
    return net.linear(net.op("Relu", layer))


def matmul(net):
    product = net.op("MatMul", net.input("x", (4, 32)), FAINT * net.weight(32, 32, axis=1))
    return net.linear(net.op("Add", product, 3 + net.normal(32)))


def per_tensor(net):
    """Another tool's model, with one scale for the weight."""
    weight = FAINT * net.weight(16, 16, 1, 1)
    operands = net.pair(net.input(), 0.03), net.pair(net.const(weight), np.abs(weight).max() / 127)
    layer = net.op("Conv", *operands, 3 + net.normal(16))
    return net.conv(net.pair(layer, 0.05), weight=net.weight_pair(net.weight(16, 16, 3, 3), 0))


def on_its_defaults(path, data, *, optimized=True):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    # With AVX2 alone its integer kernels saturate, whatever the model.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(path, options)
    (spec,) = session.get_inputs()
    return session.run(None, {"x": data[: spec.shape[0]]})[0]


@pytest.mark.parametrize("make", [conv, lambda net: conv(net, 1), up, gemm, matmul, per_tensor])
@pytest.mark.parametrize("qdq_weights", [False, True])
def test_a_large_bias_survives(make, qdq_weights):
    net = Net(runs=16, spread=3)
    net.save(make(net))
    quantize(fast=True, remainder="fp16", qdq_weights=qdq_weights)
    data = net.data["x"]
    want = on_its_defaults("model.onnx", data, optimized=False)
    plain = sqnr(want, on_its_defaults("int8.onnx", data, optimized=False))
    assert plain > 25
    assert sqnr(want, on_its_defaults("int8.onnx", data)) > plain - 1
    assert interface("int8.onnx") == interface("model.onnx")
    onnx.checker.check_model("int8.onnx", full_check=True)
    trtq.qdq_to_dq("int8.onnx", "folded.onnx")
    assert sqnr(want, on_its_defaults("folded.onnx", data)) > plain - 1


def test_the_bias_stays_in_its_convolution_for_tensorrt():
    net = Net(runs=16, spread=3)
    net.save(conv(net))
    report = trtq.build(
        "model.onnx", int8=True, calib="calib.npz", fast=True, save_onnx="int8.onnx"
    )
    assert [value.name in Result().constants for value in Result().model.graph.input] == [
        False,
        True,
    ]
    assert "Add" not in Result().ops
    assert report.engine.int8_mac_share == 1


def test_a_bias_that_is_safe_is_not_declared():
    net = Net(runs=16, spread=1)
    net.save(net.conv(net.block(net.input("x", IMAGE))))
    quantize(fast=True)
    assert len(Result().model.graph.input) == 1


FORMS = [
    {},
    {"fp32_scales": True},
    {"qdq_weights": True},
    {"qdq_weights": True, "fp32_scales": True},
    {"remainder": "fp32"},
]


def every_kind_of_layer(net):
    x = net.op("Clip", net.conv(net.input("x", (2, 16, 4, 4))), 0.0, 6.0)
    x = net.op("Relu", net.op("Add", net.conv(net.block(x, size=1)), x))
    x = net.op("MaxPool", net.up(x), kernel_shape=[2, 2], strides=[2, 2])
    x = net.op("Reshape", net.block(x), net.ints(2, 2, 128))
    x = net.op("Flatten", net.op("Relu", net.linear(x, 128, 128)))
    x = net.op("Gemm", x, net.weight(128, 256), net.normal(128), transB=1)
    x = net.op("MatMul", net.op("Clip", x, -1.0, 1.0), net.weight(128, 128))
    return net.linear(x, 128, 128)


@pytest.mark.parametrize("form", FORMS, ids=lambda form: "+".join(form) or "plain")
@pytest.mark.parametrize("flag", ["int8", "fp8", "int4"])
def test_every_form_opens_and_computes_the_same(flag, form):
    net = Net(runs=8, spread=3)
    net.save(every_kind_of_layer(net))
    quantize(fast=True, **{flag: True}, **form)
    data = net.data["x"]
    want = on_its_defaults("model.onnx", data, optimized=False)
    plain = sqnr(want, on_its_defaults("int8.onnx", data, optimized=False))
    assert plain > 10
    assert sqnr(want, on_its_defaults("int8.onnx", data)) > plain - 2
