"""Whole quantizations of awkward and of random graphs, judged from outside."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import trtq
from tests import zoo
from tests.nets import Net, Result, interface, quantize, small_cnn, worst_sqnr


def assert_sound(target="trt10"):
    onnx.checker.check_model("int8.onnx", full_check=True)
    assert interface("int8.onnx") == interface("model.onnx")
    assert trtq.check("int8.onnx", target=target) == []


@pytest.mark.parametrize("name", zoo.CASES)
def test_kind(name):
    _, least, axis, _ = zoo.CASES[name]
    before = zoo.write(name).read_bytes()
    report = trtq.build("model.onnx", int8=True, calib="calib.npz", save_onnx="int8.onnx")
    assert Path("model.onnx").read_bytes() == before
    assert_sound("rtx")
    assert worst_sqnr() > 22
    assert worst_sqnr(axis=axis) > 18
    assert report.engine.int8_mac_share > 0
    assert Path(report.output).stat().st_size == report.output_bytes
    for_rtx = set(Result().int8)

    quantize(calib=None)
    assert_sound()
    assert len(Result().int8) >= least
    assert worst_sqnr() > 22 and worst_sqnr(axis=axis) > 18
    floated = {x.name for x in report.layers if "TensorRT-RTX" in x.reason}
    assert for_rtx == set(Result().int8) - floated


@pytest.mark.parametrize("name", zoo.CASES)
def test_kind_for_tensorrt_8(name):
    zoo.write(name)
    quantize(target="trt8", fast=True)
    assert_sound("trt8")
    assert Result().model.opset_import[0].version == 17
    assert worst_sqnr() > 20


def test_stale_annotations_are_ignored():
    model = onnx.load(small_cnn())
    zoo.annotate_wrongly(model)
    onnx.save(model, "stale.onnx")
    quantize("stale.onnx")
    assert_sound()
    assert worst_sqnr() > 25


def random_graph(seed):
    net = Net(seed, spread=10)
    rng = net.rng
    tensors = [net.block(net.input())]

    def other():
        return tensors[rng.integers(len(tensors))]

    def gate(x):
        pooled = net.op("GlobalAveragePool", x)
        return net.op("Mul", x, net.op("HardSigmoid", net.conv(pooled, size=1)))

    def shuffle(x):
        left, right = net.op("Split", x, net.ints(6, 10), axis=1, outputs=2)
        return net.op("Concat", right, left, axis=1)

    def tokens(x):
        x = net.op("Transpose", x, perm=[0, 2, 3, 1])
        x = net.op("LayerNormalization", x, rng.uniform(0.2, 2, 16), net.normal(16) / 9)
        return net.op("Transpose", net.linear(x, 16, 16), perm=[0, 3, 1, 2])

    def halved(x, op):
        return net.op(op, x, kernel_shape=[2, 2], strides=[2, 2])

    steps = [
        net.block,
        lambda x: net.conv(x, size=1),
        lambda x: net.op("Clip", net.conv(x, group=16), 0.0, 6.0),
        lambda x: net.op("Relu", net.op("Add", net.conv(x), other())),
        lambda x: net.conv(net.op("Concat", x, other(), axis=1), 32),
        lambda x: net.up(halved(x, "MaxPool")),
        lambda x: net.op("Resize", halved(x, "AveragePool"), "", [1, 1, 2, 2], mode="linear"),
        lambda x: net.op("Add", net.op("Mul", x, rng.uniform(0.5, 2)), 0.1),
        lambda x: net.op("Sub", x, net.op("Div", other(), rng.uniform(2, 4, (16, 1, 1)))),
        lambda x: net.op("PRelu", x, rng.uniform(0, 0.5, (16, 1, 1))),
        lambda x: net.op(str(rng.choice(["HardSwish", "Tanh", "Elu", "LeakyRelu"])), x),
        lambda x: net.conv(net.op("Pad", x, net.ints(0, 0, 2, 0, 0, 0, 0, 2)), pads=[0] * 4),
        net.batch_norm,
        gate,
        shuffle,
        tokens,
    ]
    for index in rng.integers(len(steps), size=rng.integers(3, 10)):
        tensors.append(steps[index](tensors[-1] if rng.random() < 0.8 else other()))
    return net.save(*dict.fromkeys([net.conv(tensors[-1]), other()]))


@pytest.mark.parametrize("seed", range(30))
def test_random_graph(seed):
    random_graph(seed)
    report = quantize()
    assert_sound()
    assert Result().int8
    assert worst_sqnr() > 22
    # Parts of an output may be lower, and ONNX Runtime alone skips some rounding to FP16.
    assert report.accuracy.sqnr_db <= worst_sqnr() + 0.5
    np.savez("shuffled.npz", x=np.load("calib.npz")["x"][::-1])
    quantize(output="again.onnx", calib="shuffled.npz", cache_dir="other")
    assert Path("again.onnx").read_bytes() == Path("int8.onnx").read_bytes()


@pytest.mark.parametrize("name", ["unet", "bert_like", "loop", "outputs_that_are_read_or_repeated"])
def test_a_graph_run_in_segments_gives_the_same_figure(name, monkeypatch):
    zoo.write(name)
    whole = quantize(cache_dir="whole").accuracy.sqnr_db
    monkeypatch.setattr("trtq.ort.session._SEGMENT_NODES", 2)
    assert quantize(cache_dir="parts").accuracy.sqnr_db == pytest.approx(whole, abs=1)


def test_a_model_with_no_layers_says_so():
    net = Net()
    net.save(net.op("Relu", net.input()))
    assert any("no layer is in INT8" in warning for warning in quantize().warnings)
    assert_sound()
