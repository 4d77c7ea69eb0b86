"""Layers and ranges that are protected whatever the samples say."""

import numpy as np
import onnx
import pytest

from tests.nets import TOKENS, Net, Result, quantize
from trtq.graph.ir import Graph
from trtq.plan.plan import Decision
from trtq.plan.protection import protected, with_headroom
from trtq.targets.formats import INT8, QuantSpec


@pytest.mark.parametrize("calib", ["calib.npz", "synthetic"])
def test_a_layer_with_next_to_no_work_stays_float_unless_included(calib):
    net = Net()
    x = net.block(net.block(net.input("x", (1, 16, 16, 16)), 16, 64), 64, 64)
    net.save(net.conv(net.op("GlobalAveragePool", x), 64, 4, 1, name="head"))
    assert "next to no work" in quantize(calib=calib).layers[-1].reason
    assert len(Result().int8) == 2
    quantize(calib=calib, include="head")
    assert len(Result().int8) == 3


def test_a_deep_models_equal_layers_all_count_as_work():
    layers = dict.fromkeys(
        map(str, range(9000)), Decision(op="", reason="", weight=QuantSpec(INT8))
    )
    assert protected(Graph(onnx.ModelProto(), 19), layers, dict.fromkeys(layers, 7), {}) == layers


@pytest.mark.parametrize("method", ["auto", "entropy", "percentile", "mse"])
@pytest.mark.parametrize(
    ("make", "bound"),
    [
        (lambda n, x: n.op("Transpose", n.op("Softmax", x, axis=1), perm=[0, 1, 2]), 1),
        (lambda n, x: n.op("Sigmoid", n.op("Sub", x, 5.0)), 1),
        (lambda n, x: n.op("Tanh", n.op("Mul", x, 0.3)), 1),
        (lambda n, x: n.op("Clip", x, 0.0, 6.0), 6),
    ],
)
def test_a_known_bound_is_never_clipped(make, bound, method):
    net = Net(spread=1)
    net.save(net.linear(make(net, net.input("x", TOKENS)), name="layer"))
    quantize(method=method, fast=True, remainder="fp32")
    assert Result().scale("layer") * 127 == pytest.approx(bound)


def test_a_bound_far_from_the_samples_is_none():
    net = Net(spread=1)
    net.save(net.linear(net.op("Clip", net.input("x", TOKENS), -1e3, 1e3), name="layer"))
    quantize(fast=True)
    assert Result().scale("layer") * 127 < 9


def test_a_range_seen_on_few_values_gets_headroom():
    net = Net(runs=12, spread=1)
    net.save(net.op("Gemm", net.input("x", (1, 32)), net.weight(32, 32), name="layer"))
    quantize(fast=True)
    assert Result().scale("layer") * 127 > 1.5 * np.abs(net.data["x"]).max()
    assert with_headroom(3.0, 4.0, 5000) == 3 and with_headroom(9.0, 4.0, 500) == 9
