"""An epsilon does its work in FP16 too, on data that no sample had."""

import numpy as np
import pytest

from tests.nets import Net, Result, quantize, run, sqnr

ROWS = (4, 32)


def total(net, x):
    return net.op("ReduceSum", net.op("Abs", x), net.ints(1))


def spread_out(net, x):
    count = net.op("Max", total(net, x), 1e-12)
    return net.op("Div", x, net.op("Expand", count, net.op("Shape", x)))


def cosine(net, x):
    first, second = (net.op("Clip", total(net, each), 1e-4) for each in (x, net.op("Tanh", x)))
    return net.op("Div", x, net.op("Mul", first, second))


def magnitude(net, x):
    y = net.op("Tanh", x)
    length = net.op("Sqrt", net.op("Add", net.op("Mul", x, x), net.op("Pow", y, 2.0)))
    return net.op("Div", x, net.op("Add", length, 1e-8))


def selected(net, x):
    count = total(net, x)
    return net.op("Div", x, net.op("Where", net.op("Equal", count, 0.0), 1e-9, count))


def inverse(op, *before, after=()):
    def make(net, x):
        guarded = net.op("Add", total(net, x), np.full((1, 1), 1e-10))
        inverted = net.op("Mul", net.op(op, *before, guarded, *after), 3.0)
        return net.op("Mul", x, inverted)

    return make


def below_one(net, x):
    likeness = net.op("Exp", net.op("Neg", total(net, net.op("Mul", x, 0.05))))
    return net.op("Atanh", net.op("Min", likeness, 1 - 1e-5))


GUARDS = {
    "division": lambda net, x: net.op("Div", x, net.op("Add", total(net, x), 1e-9)),
    "expanded": spread_out,
    "product of two": cosine,
    "magnitude": magnitude,
    "where": selected,
    "reciprocal": inverse("Reciprocal"),
    "one over": inverse("Div", 1.0),
    "power": inverse("Pow", after=[-0.5]),
    "log": lambda net, x: net.op("Log", net.op("Add", total(net, x), 1e-9)),
    "below one": below_one,
}


def guarded_model(guard):
    net = Net(spread=1)
    x = net.op("MatMul", net.input("x", ROWS), net.weight(32, 32), name="layer")
    net.save(net.op("Neg", GUARDS[guard](net, x), name="after"))
    return net


@pytest.mark.parametrize("guard", GUARDS)
def test_an_empty_row_gives_what_the_float_model_does(guard):
    net = guarded_model(guard)
    quantize(fast=True, exclude="layer")
    data = {"x": net.normal(*ROWS) * np.float32([[1], [1], [1], [0]])}
    (want,), (got,) = run("model.onnx", data), run("int8.onnx", data)
    np.testing.assert_allclose(got[3], want[3], rtol=1e-2)
    assert sqnr(want, got) > 25
    assert Result().type_of("layer") == Result().type_of("after") == np.float16


def test_tensorrt_8_is_told_to_pin_the_division():
    guarded_model("division")
    pins = quantize(fast=True, target="trt8").fp32_pins
    assert {"Add", "Div"} <= {Result().nodes[name].op_type for name in pins}


def test_a_constant_that_fp16_holds_guards_in_fp16():
    net = Net(spread=1)
    x = net.linear(net.input("x", ROWS))
    net.save(net.op("Div", x, net.op("Add", net.op("Abs", x), 1.0), name="division"))
    quantize(fast=True)
    assert Result().type_of("division") == np.float16
