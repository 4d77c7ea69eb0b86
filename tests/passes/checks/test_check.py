"""Each way that a quantized graph goes wrong in TensorRT: found by check, mended by quantize."""

import numpy as np
import pytest

import trtq
from tests.nets import IMAGE, Net, Result, info, quantize, worst_sqnr

STEP = 0.035


def conv(net, activation=None, weight=None, bias=(), opset=13):
    """A sound quantized Conv, but for the parts given."""
    values = net.weight(16, 16, 3, 3)
    x = (activation or (lambda x: net.pair(x, STEP)))(net.input())
    w = (weight or (lambda w: net.weight_pair(w, 0)))(values)
    return net.save(
        info(
            net.op("Conv", x, w, *bias, pads=[1] * 4, kernel_shape=[3, 3], name="conv"),
            IMAGE,
            net.dtype,
        ),
        opset=opset,
    )


def with_scale(value):
    def make(net):
        def weight(values):
            scales = np.abs(values).max((1, 2, 3)) / 127
            scales[3] = value
            return net.pair(net.const(values), scales, axis=0)

        conv(net, weight=weight)

    return make


def by_hand(net, x, inward, outward):
    return net.op("DequantizeLinear", net.op("QuantizeLinear", x, *inward), *outward)


def computed_scale(net):
    def activation(x):
        scale = net.op("Div", net.op("ReduceMax", net.op("Abs", x), keepdims=0), 127.0)
        return by_hand(net, x, *[(scale, net.const(0, np.int8))] * 2)

    conv(net, activation)


def differing_scales(net):
    zero = net.const(0, np.int8)
    conv(net, lambda x: by_hand(net, x, (STEP, zero), (2 * STEP, zero)))


def int32_bias(net):
    codes = net.const(np.arange(16), np.int32)
    conv(net, bias=[net.op("DequantizeLinear", codes, 0.01, net.const(0, np.int32))])


def duplicate_names(net):
    conv(net, lambda x: net.pair(net.op("Relu", x, name="conv", out="relu"), STEP))


def fp16_in_opset_13(net):
    net.dtype = np.float16
    conv(net)


def fp16_underflow(net):
    net.dtype = np.float16
    conv(net, weight=lambda w: net.pair(net.const(w), np.full(16, 1e-9), axis=0), opset=19)


def conv_integer(net):
    codes = net.op("QuantizeLinear", net.input(), STEP, zero := net.const(128, np.uint8))
    weight = net.const(net.rng.integers(-127, 127, (16, 16, 1, 1)), np.int8)
    net.save(net.op("Mul", net.op("Cast", net.op("ConvInteger", codes, weight, zero), to=1), 1e-4))


def dynamic_quantization(net):
    codes, scale, zero = net.op("DynamicQuantizeLinear", net.input(), outputs=3)
    weight = net.const(net.rng.integers(0, 255, (16, 16, 1, 1)), np.uint8)
    y = net.op("Cast", net.op("ConvInteger", codes, weight, zero, net.const(128, np.uint8)), to=1)
    net.save(net.op("Mul", y, net.op("Mul", scale, 0.002)))


ERRORS = {  # and whether the model has a meaning that the repair must keep
    "dynamic-scale": (computed_scale, True),
    "weight-scale-shape": (lambda n: conv(n, weight=lambda w: n.pair(n.const(w), [0.01])), True),
    "scale-not-positive zero": (with_scale(0), False),
    "scale-not-positive negative": (with_scale(-0.01), True),
    "scale-not-positive nan": (with_scale(np.nan), False),
    "scale-not-positive underflow": (fp16_underflow, False),
    "scale-infinite": (with_scale(np.inf), False),
    "scale-denormal": (with_scale(1e-40), False),
    "zero-point": (lambda n: conv(n, lambda x: n.pair(x, STEP, 5)), True),
    "scale-length": (
        lambda n: conv(n, weight=lambda w: n.pair(n.const(w), [0.01] * 5, axis=0)),
        False,
    ),
    "int32-bias": (int32_bias, True),
    "operator static": (conv_integer, True),
    "operator": (dynamic_quantization, True),
    "duplicate-name": (duplicate_names, True),
    "weight-axis": (lambda n: conv(n, weight=lambda w: n.weight_pair(w, 1)), True),
    "scale-mismatch": (differing_scales, True),
    "zero-point-omitted": (
        lambda n: conv(n, lambda x: by_hand(n, x, *[[n.const(0.02)]] * 2)),
        True,
    ),
    "scale-type": (fp16_in_opset_13, False),
    "uint8": (lambda n: conv(n, lambda x: n.pair(x, 0.02, 0, np.uint8)), True),
}

WARNINGS = {
    "activation-per-channel": lambda n: conv(n, lambda x: n.pair(x, [STEP] * 16, axis=1)),
    "activation-scale-shape": lambda n: conv(n, lambda x: n.pair(x, [STEP])),
    "one-operand weight": lambda n: conv(n, weight=n.const),
    "one-operand input": lambda n: conv(n, lambda x: x),
}


def found(path="model.onnx", target="trt10"):
    findings = trtq.check(path, target=target)
    assert all(finding.problem and finding.remedy for finding in findings)
    return {(finding.severity, finding.rule) for finding in findings}


def test_sound_graphs_are_clean_for_both_targets():
    conv(Net())
    assert found() == found(target="trt8") == set()


@pytest.mark.parametrize("name", ERRORS)
def test_errors_are_found_and_repaired(name):
    make, has_meaning = ERRORS[name]
    make(Net())
    assert ("error", name.split()[0]) in found()
    trtq.build("model.onnx", int8=True, calib="calib.npz", save_onnx="int8.onnx")
    assert not {finding for finding in found("int8.onnx") if finding[0] == "error"}
    assert Result().int8
    if has_meaning:
        assert worst_sqnr() > 25


@pytest.mark.parametrize("name", WARNINGS)
def test_what_runs_in_float_is_a_warning(name):
    WARNINGS[name](Net())
    assert found() == {("warning", name.split()[0])}


def test_what_only_tensorrt_8_refuses_is_converted_for_it():
    net = Net()
    net.save(net.up(net.block(net.input())))
    quantize(output="newer.onnx")
    assert found("newer.onnx") == set()
    rules = {"opset", "scale-type", "int8-constant", "convtranspose-scales"}
    assert found("newer.onnx", "trt8") == {("error", rule) for rule in rules}
    trtq.quantize("newer.onnx", "int8.onnx", target="trt8")
    assert found("int8.onnx", "trt8") == set()
    assert len(Result().int8) == 2
    assert worst_sqnr() > 22


def test_subgraphs_are_checked_and_repaired():
    net = Net()
    x, weight, branches = net.input(), net.const(net.weight(16, 16, 3, 3)), {}
    for name in "then_branch", "else_branch":
        body = net.child()
        y = body.conv(body.pair(x, STEP, 128, np.uint8), weight=body.pair(weight, 0.01))
        branches[name] = body.graph([info(y, IMAGE)])
    net.save(net.op("If", net.input("flag", (1,), np.arange(8) % 2 == 0), **branches))
    assert found() == {("error", "zero-point")}
    quantize()
    assert found("int8.onnx") == set()
    assert worst_sqnr() > 30
