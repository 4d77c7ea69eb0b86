"""The INT8 share counts all the work, in the plan and by the compiler."""

import numpy as np
import pytest

import trtq
from tests.nets import Net
from tests.written_out import needs_rtx, save

pytestmark = needs_rtx
LINEAR = 12 * 32 * 32


def tokens(net):
    return net.linear(net.input("x", ("batch", 12, 32), net.normal(16, 12, 32)))


def shares(**options):
    report = trtq.build("model.onnx", int8=True, calib="calib.npz", **options)
    assert [warning for warning in report.warnings if "share" in warning] == []
    assert [warning for warning in report.warnings if "otherwise" in warning] == []
    quantized = sum(layer.macs for layer in report.layers if layer.precision == "int8")
    return quantized / sum(layer.macs for layer in report.layers), report.engine.int8_mac_share


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers(op, gates):
    net = Net(spread=3)
    x = net.op("Transpose", tokens(net), perm=[1, 0, 2])
    weights = (net.normal(2, 32 * gates, 32) / 8 for _ in range(2))
    net.save(net.linear(net.op(op, x, *weights, hidden_size=32, direction="bidirectional")))
    assert shares(shapes="x:3x12x32") == pytest.approx([3 / (3 + 4 * gates)] * 2)


def test_an_einsum_of_two_activations():
    net = Net(spread=3)
    x = tokens(net)
    net.save(net.op("Einsum", x, net.op("Relu", x), equation="bik,bjk->bij"))
    assert shares() == pytest.approx([LINEAR / (LINEAR + 12 * 12 * 32)] * 2)


def test_a_length_that_depends_on_the_data():
    net = Net(spread=3)
    x = tokens(net)
    longest = net.op("ReduceMax", net.input("lengths", ("batch",), np.full(16, 6)))
    x = net.op("Slice", x, net.ints(0), longest, net.ints(1))
    save(net, net.linear(x, name="last"))
    found = shares(exclude="last", shapes="x:4x12x32,lengths:4")
    assert found == pytest.approx([2 / 3] * 2)
