"""Each of DLA's rules, at its limit and past it, and the rewrites that mend some."""

import numpy as np
import pytest

import trtq
from tests.nets import Net, quantize, small_cnn, worst_sqnr
from trtq.cli.main import main


def conv(size=3, **attrs):
    return lambda net, x: net.op("Conv", x, net.normal(4, 4, size, size), **attrs)


def up(inputs=4, **attrs):
    return lambda net, x: net.op("ConvTranspose", x, net.normal(4, inputs, 4, 4), **attrs)


def node(op, *inputs, **attrs):
    return lambda net, x: net.op(op, x, *(x if each is ... else each for each in inputs), **attrs)


def pool(size, op="MaxPool", **attrs):
    return node(op, kernel_shape=[size, size], **attrs)


def resize(factor, mode="nearest"):
    return node("Resize", "", np.float32([1, 1, factor, factor]), mode=mode)


def cut(axis, step):
    return lambda net, x: net.op("Slice", x, *map(net.ints, (0, 1 + 3 * axis, axis, step)))


def save(write, shape=(2, 4, 36, 36)):
    net = Net(runs=4)
    net.save(write(net, net.input("x", shape, net.normal(4, *shape[1:]))))


def rules(path="model.onnx"):
    return [each.rule for each in trtq.check(path, target="10.3", dla=True)]


LIMITS = [
    ("conv", conv(32), conv(33)),
    ("conv", conv(strides=[8, 8]), conv(strides=[9, 1])),
    ("conv", conv(2, dilations=[32, 1]), conv(2, dilations=[33, 1])),
    ("conv", conv(pads=[2] * 4), conv(pads=[3] * 4)),
    ("convtranspose", up(), up(pads=[1] * 4)),
    ("convtranspose", up(), up(2, group=2)),
    ("convtranspose", up(), up(dilations=[2, 2])),
    ("pool", pool(8), pool(9, "AveragePool")),
    ("pool", pool(2, strides=[16, 16]), pool(2, strides=[17, 17])),
    ("activation", node("Clip", 0.0, 6.0), node("Clip", -1.0, 1.0)),
    ("operator", node("LeakyRelu"), node("Elu")),
    ("concat", node("Concat", ..., axis=-3), node("Concat", ..., axis=2)),
    ("slice", cut(2, 1), cut(2, 2)),
    ("slice", cut(1, 1), cut(0, 1)),
    ("resize", resize(32), resize(33)),
    ("resize", resize(4, "linear"), resize(5, "linear")),
    ("resize", resize(2), resize(1.5)),
    ("matmul", node("MatMul", np.ones((36, 4))), node("MatMul", ...)),
    ("lrn", node("LRN", size=9), node("LRN", size=11)),
    ("type", node("Cast", to=10), node("Cast", to=6)),
]


@pytest.mark.parametrize(("rule", "within", "beyond"), LIMITS)
def test_a_rule(rule, within, beyond):
    save(within)
    assert rules() == []
    save(beyond)
    assert rules() == [f"dla-{rule}"]


@pytest.mark.parametrize(
    ("rule", "write", "within", "beyond"),
    [
        ("size", node("Relu"), (1, 1, 1, 8192), (1, 1, 1, 8193)),
        ("size", node("Relu"), (4096, 1, 1, 1), (4097, 1, 1, 1)),
        ("softmax", node("Softmax", axis=1), (1, 2000, 1, 1), (1, 2000, 2, 1)),
        ("dynamic", node("Relu"), (1, 4, 4, 4), ("N", 4, 4, 4)),
    ],
)
def test_a_rule_on_shapes(rule, write, within, beyond):
    save(write, within)
    assert rules() == []
    save(write, beyond)
    assert rules() == [f"dla-{rule}"]


def test_regions_and_the_share_of_the_work(capsys):
    def write(net, x):
        skip = conv(1)(net, x)  # its path to the Add leaves DLA, so they are two regions
        return net.op("Add", skip, conv(1)(net, conv(1, pads=[1] * 4)(net, pool(3)(net, skip))))

    save(write)
    fit = trtq.check("model.onnx", dla=True).dla
    assert (fit.regions, len(fit.gpu_nodes)) == (2, 1) and fit.mac_share == pytest.approx(2 / 3)
    assert main(["check", "model.onnx", "--dla"]) == 0
    assert "66.7% of the work, in 2 region" in capsys.readouterr().out


def test_too_many_regions():
    def write(net, x):
        for _ in range(17):
            x = net.op("Elu", net.op("Relu", x))
        return x

    save(write)
    assert rules().count("dla-regions") == 1


def test_pairs_are_an_error():
    small_cnn()
    quantize(fast=True)
    assert rules("int8.onnx")[0] == "dla-qdq"


@pytest.mark.parametrize(
    "write",
    [
        pool(13, pads=[6] * 4),
        pool(19, pads=[0, 9, 18, 3], strides=[2, 3]),
        node("GlobalAveragePool"),
        node("ReduceMean", axes=[2, -1], keepdims=0),
        up(pads=[1, 0, 1, 2], strides=[2, 2], output_padding=[1, 0]),
        node("HardSwish"),
        node("HardSigmoid", alpha=0.3, beta=0.4),
        node("Neg"),
    ],
)
def test_a_promised_rewrite_is_exact(write):
    save(write)
    (finding,) = trtq.check("model.onnx", dla=True)
    assert "rewrites it" in finding.remedy
    layers = {"exclude": "*", "remainder": "fp32", "fast": True}
    quantize(dla=True, **layers)
    assert rules("int8.onnx") == [] and worst_sqnr() > 110
