"""What is written avoids the faults that were read in mainline TensorRT's parsers."""

import shlex

import numpy as np
import pytest
from onnx import helper

import trtq
from tests.nets import TOKENS, Net, Result, quantize, worst_sqnr
from trtq.report.terminal import format_next_step


def attributes(name):
    return {a.name: helper.get_attribute_value(a) for a in Result().nodes[name].attribute}


@pytest.mark.parametrize("target", ["trt8", "trt10"])
@pytest.mark.parametrize("kernel", [[3], [1, 3]])
def test_a_conv_gets_its_kernel_shape(target, kernel):
    net = Net()
    x = net.input("x", (1, 16, *[8] * len(kernel)))
    net.save(net.op("Conv", x, net.weight(16, 16, *kernel), name="conv"))
    quantize(fast=True, target=target)
    assert Result().int8 == ["conv"]
    assert attributes("conv")["kernel_shape"] == kernel


@pytest.mark.parametrize(("written", "upper"), [({}, 1), ({"upper": 0}, 0)])
def test_trilu_says_which_triangle(written, upper):
    net = Net()
    net.save(net.op("Trilu", net.linear(net.input("x", TOKENS)), name="mask", **written))
    quantize(fast=True)
    assert attributes("mask") == {"upper": upper}


def recurrent(op, gates, *optional):
    def make(net, x):
        steps = net.op("Unsqueeze", x, net.ints(1))
        weights = [net.normal(1, gates * 32, 32) / 6 for _ in range(2)]
        return net.op(op, steps, *weights, *optional, hidden_size=32, name="node")

    return make


def gemm(**attrs):
    return lambda net, x: net.op(
        "Gemm", x, net.weight(32, 32), net.normal(32), name="node", **attrs
    )


STATE = np.zeros((1, 1, 32))
NODES = {
    "mean": (lambda net, x: net.op("Mean", x, net.linear(x), name="node"), np.float32),
    "gemm with alpha": (gemm(alpha=0.5), np.float32),
    "gemm with beta": (gemm(beta=0.5), np.float32),
    "plain gemm": (gemm(alpha=1.0), np.float16),
    "gru": (recurrent("GRU", 3, "", "", STATE), np.float32),
    "rnn with no state": (recurrent("RNN", 1), np.float32),
    "lstm with no cell": (recurrent("LSTM", 4, "", "", STATE), np.float32),
    "lstm with both states": (recurrent("LSTM", 4, "", "", STATE, STATE), np.float16),
}


@pytest.mark.parametrize("case", NODES)
def test_a_node_that_a_parser_gets_wrong_in_fp16_stays_fp32(case):
    make, dtype = NODES[case]
    net = Net(spread=1)
    net.save(net.op("Neg", make(net, net.linear(net.input("x", (8, 32))))))
    quantize(fast=True)
    assert Result().type_of("node") == dtype
    assert worst_sqnr() > 25


SEQUENCES = {
    "linear": lambda net: net.op("Transpose", net.linear(net.input("x", TOKENS)), perm=[1, 0, 2]),
    "conv": lambda net: net.op(
        "Transpose", net.conv(net.input("x", (1, 32, 12)), 32, 32, rank=1), perm=[2, 0, 1]
    ),
    "image": lambda net: net.op(
        "Transpose",
        net.op("Reshape", net.block(net.input("x", (1, 16, 2, 12))), net.ints(1, 32, 12)),
        perm=[2, 0, 1],
    ),
}


@pytest.mark.parametrize("source", SEQUENCES)
@pytest.mark.parametrize(("op", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_fp32_recurrent_layers_after_a_transpose_build(source, op, gates):
    net = Net()
    x = SEQUENCES[source](net)
    for name in "lower", "upper":
        weights = [net.normal(1, gates * 32, 32) / 8 for _ in range(2)]
        x = net.op("Squeeze", net.op(op, x, *weights, hidden_size=32, name=name), net.ints(1))
    net.save(net.linear(net.op("Transpose", x, perm=[1, 0, 2])))
    report = trtq.build(
        "model.onnx", int8=True, calib="calib.npz", fast=True, save_onnx="int8.onnx"
    )
    assert report.output_bytes > 0
    assert Result().type_of("lower") == Result().type_of("upper") == np.float32


def command_for_a_loud_square(name):
    net = Net(spread=1)
    x = net.linear(net.input("x", TOKENS, 900 * net.normal(8, *TOKENS[1:])))
    net.save(net.linear(net.op("Sqrt", net.op("Mul", x, x, name=name), name="root")))
    return shlex.split(format_next_step(quantize(fast=True, target="trt8")).splitlines()[-1])


def test_the_trtexec_command_for_tensorrt_8_pins_the_fp32_nodes():
    words = command_for_a_loud_square("the square:0")
    pins = "the square:0:fp32,root:fp32"
    assert {"--fp16", "--precisionConstraints=obey"} <= set(words)
    assert {f"--layerPrecisions={pins}", f"--layerOutputTypes={pins}"} <= set(words)


def test_a_name_that_trtexec_cannot_take_costs_fp16_and_not_the_pin():
    words = command_for_a_loud_square("a,b")
    assert "--int8" in words and "--fp16" not in words


def test_opset_17_keeps_an_empty_reduction_and_an_uneven_split():
    net = Net(spread=1)
    x = net.linear(net.input("x", TOKENS))
    same = net.op("ReduceMean", x, net.ints(), noop_with_empty_axes=1)
    parts = net.op("Split", net.op("Add", same, x), axis=-1, num_outputs=3, outputs=3, name="split")
    net.save(net.op("Concat", *reversed(parts), axis=2), opset=18)
    quantize(fast=True, target="trt8")
    assert Result().constants[Result().nodes["split"].input[1]].tolist() == [11, 11, 10]
    assert worst_sqnr() > 30
