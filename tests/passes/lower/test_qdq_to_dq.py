from pathlib import Path

import numpy as np
import onnx
import pytest

import trtq
from tests.nets import IMAGE, TOKENS, Net, Result, info, run


def assert_folds(count):
    assert trtq.qdq_to_dq("model.onnx", "int8.onnx") == count
    onnx.checker.check_model("int8.onnx", full_check=True)
    for before, after in zip(run("model.onnx"), run("int8.onnx"), strict=True):
        assert np.array_equal(before, after)


def test_each_consumers_axis_bit_for_bit():
    net = Net()
    image, rows = net.input(), net.input("rows", (1, 32))
    net.save(
        net.op("Conv", image, net.weight_pair(net.weight(8, 16, 3, 3), 0)),
        net.op("ConvTranspose", image, net.weight_pair(net.weight(16, 8, 2, 2, axis=1), 1)),
        net.op("Gemm", rows, net.weight_pair(net.weight(8, 32), 0), transB=1),
        net.op("MatMul", rows, net.weight_pair(net.weight(32, 8, axis=1), 1)),
        net.op("MatMul", rows, net.op("Transpose", net.weight_pair(net.weight(32, 32), 0))),
        opset=13,
    )
    assert_folds(5)
    assert "QuantizeLinear" not in Result().ops
    assert Result().model.opset_import[0].version == 13


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_codes_are_those_of_the_definition(dtype):
    net = Net()
    net.dtype = dtype
    weight = net.weight(64, 512)
    x = net.input("x", (1, 512))
    net.save(net.op("Gemm", x, net.weight_pair(weight, 0), transB=1, name="gemm"), opset=19)
    assert trtq.qdq_to_dq("model.onnx", "int8.onnx") == 1
    result = Result()
    quotient = weight.astype(np.float32) / result.scale("gemm", 1)[:, None]
    codes = result.constants[result.dq("gemm", 1).input[0]]
    assert np.array_equal(codes, np.clip(np.rint(quotient), -128, 127))


def test_ties_saturation_zero_points_and_computed_operands():
    net = Net()
    weight = net.literal(np.linspace(-300, 300, 1201)[:1024].reshape(32, 32) * 0.1)
    x = net.pair(net.input("x", TOKENS), 0.03)
    net.save(
        net.op("MatMul", x, net.pair(net.op("Transpose", weight), 0.1)),
        net.op("MatMul", x, net.pair(weight, np.full(32, 0.2), 100, np.uint8, axis=-1)),
    )
    assert_folds(2)
    assert Result().ops.count("QuantizeLinear") == 1


def test_inside_subgraphs():
    net = Net()
    x, weight, branches = net.input(), net.const(net.weight(16, 16, 3, 3)), {}
    for name in "then_branch", "else_branch":
        body = net.child()
        y = body.conv(x, weight=body.pair(weight, np.full(16, 0.004), axis=0))
        branches[name] = body.graph([info(y, IMAGE)])
    net.save(net.op("If", net.input("flag", (1,), np.arange(8) % 2 == 0), **branches))
    assert_folds(2)


@pytest.mark.parametrize(
    ("channels", "scales", "axis", "words"),
    [
        (16, 16, 0, r"axis 0.*'up' needs axis 1"),
        (8, 16, 1, r"16 scales for axis 1"),
        (8, 8, 7, "axis 7"),
    ],
)
def test_a_wrong_axis_is_named_and_nothing_is_written(channels, scales, axis, words):
    net = Net()
    weight = net.pair(net.const(net.weight(16, channels, 2, 2)), np.full(scales, 0.01), axis=axis)
    net.save(net.op("ConvTranspose", net.input(), weight, name="up"))
    with pytest.raises(trtq.CheckError, match=f"'QuantizeLinear_.*{words}"):
        trtq.qdq_to_dq("model.onnx", "int8.onnx")
    assert not Path("int8.onnx").exists()
