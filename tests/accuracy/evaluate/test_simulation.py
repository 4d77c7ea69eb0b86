"""The simulation's shortcuts against NumPy, which does what each node says."""

from pathlib import Path

import numpy as np
import pytest

from tests.nets import Net, info
from trtq.accuracy.evaluate.simulation import simulation
from trtq.graph.source import open_model
from trtq.passes.normalize.load import load_as_is


def half_net():
    net = Net(runs=1)
    net.dtype = np.float16
    return net


def simulated(net, output):
    net.save(output, opset=19)
    graph = load_as_is(open_model(Path("model.onnx")))
    return simulation(graph, "cpu")(net.data)[output]


@pytest.mark.parametrize(("size", "axis"), [(16, 0), (16, 1), (160, 1)])
def test_int8_weights_are_rounded_to_fp16(size, axis):
    net = half_net()
    codes = net.rng.integers(-128, 128, (size, size), np.int8)
    scale = net.rng.uniform(1e-3, 1e-2, size).astype(np.float16)
    zero = net.const(np.zeros(size), np.int8)
    weight = net.op("DequantizeLinear", net.const(codes, np.int8), scale, zero, axis=axis)
    x = net.input(shape=(size, size), data=3 * np.eye(size, dtype=np.float16))
    exact = codes.astype(np.float32) * np.expand_dims(scale, 1 - axis)
    expected = np.float16(3) * exact.astype(np.float16)
    assert (expected != (3 * exact).astype(np.float16)).any()
    np.testing.assert_array_equal(simulated(net, net.op("MatMul", x, weight)), expected)


@pytest.mark.parametrize("size", [16, 160])
def test_a_layer_of_any_size_reads_its_codes_unrounded(size):
    net, scale = half_net(), np.float16(0.01234)
    codes = net.rng.integers(-127, 128, (4, size))
    x = net.pair(net.input(shape=codes.shape, data=(codes * scale).astype(np.float16)), scale)
    exact = codes.astype(np.float32) * np.float32(scale)
    expected = (3 * exact).astype(np.float16)
    assert (expected != np.float16(3) * exact.astype(np.float16)).any()
    np.testing.assert_array_equal(simulated(net, net.op("MatMul", x, 3 * np.eye(size))), expected)


@pytest.mark.parametrize(("low", "high"), [(-0.3, 0.7), (None, 0.7)])
def test_a_clip_reads_and_gives_fp16(low, high):
    net = half_net()
    product = net.op("Mul", net.input(), 1.1)
    output = net.op("Mul", net.op("Clip", product, "" if low is None else low, high), 1.3)
    bounds = (None if each is None else np.float16(each) for each in (low, high))
    expected = np.clip(net.data["x"] * np.float16(1.1), *bounds) * np.float16(1.3)
    np.testing.assert_array_equal(simulated(net, output), expected)


def test_a_large_weight_that_only_bodies_read():
    net = half_net()
    codes = net.rng.integers(-128, 128, (160, 160), np.int8)
    weight = net.op("DequantizeLinear", net.const(codes, np.int8), 0.25, net.const(0, np.int8))
    x, branches = net.input(shape=(160, 160), data=np.eye(160, dtype=np.float16)), {}
    for side in "then_branch", "else_branch":
        body = net.child()
        branches[side] = body.graph([info(body.op("MatMul", x, weight), (160, 160), np.float16)])
    output = net.op("If", net.input("flag", (1,), np.array([True])), **branches)
    np.testing.assert_array_equal(simulated(net, output), codes / 4)


def test_a_large_scale_that_only_bodies_read():
    net = half_net()
    scale, zero = net.const(np.full(2048, 0.5)), net.const(np.zeros(2048), np.int8)
    x, branches = net.input(shape=(1, 2048), data=np.full((1, 2048), 3.1, np.float16)), {}
    for side in "then_branch", "else_branch":
        body = net.child()
        codes = body.op("QuantizeLinear", x, scale, zero, axis=1)
        branches[side] = body.graph([info(codes, (1, 2048), np.int8)])
    output = net.op("If", net.input("flag", (1,), np.array([True])), **branches)
    np.testing.assert_array_equal(simulated(net, output), np.full((1, 2048), 6))
