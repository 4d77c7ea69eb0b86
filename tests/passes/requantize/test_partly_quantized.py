"""A model that came with some Q/DQ keeps them, and samples quantize the rest."""

from pathlib import Path

import numpy as np
import pytest

import trtq
from tests.nets import IMAGE, Net, Result, interface, quantize, worst_sqnr

STEP = 0.0371


def stored(net, weight):
    scales = np.abs(weight).max((1, 2, 3)) / 100  # not what calibration would choose
    codes = np.rint(weight / scales[:, None, None, None])
    zero = net.const(0 * scales, np.int8)
    return net.op("DequantizeLinear", net.const(codes, np.int8), scales, zero, axis=0)


def partly(stem, dtype=np.float32):
    net = Net(runs=24)
    net.dtype, weight = dtype, net.weight(16, 16, 3, 3).astype(dtype)
    if stem == "lone DQ":
        codes = net.input("x", IMAGE, net.rng.integers(-100, 100, (24, *IMAGE[1:]), np.int8))
        x = net.op("DequantizeLinear", codes, STEP, net.const(0, np.int8))
    else:
        x = net.input() if stem == "weight only" else net.pair(net.input(), STEP)
    has_weight = stem in ("whole", "weight only")
    x = net.block(x, weight=stored(net, weight) if has_weight else net.const(weight), name="stem")
    y = net.op("Add", net.conv(net.block(x, name="second"), name="third"), x)
    return net.save(net.conv(net.op("Relu", y), name="last"), opset=19)


ALL = ["stem", "second", "third", "last"]


@pytest.mark.parametrize("target", ["trt10", "trt8"])
@pytest.mark.parametrize("stem", ["whole", "weight only", "input only", "lone DQ"])
def test_the_rest_is_calibrated_and_what_was_quantized_is_kept(stem, target):
    partly(stem)
    report = quantize(target=target)
    result, given = Result(), Result("model.onnx")
    assert result.int8 == ALL and report.warnings == ()
    for slot in (slot for slot in (0, 1) if given.dq("stem", slot)):
        np.testing.assert_array_equal(result.scale("stem", slot), given.scale("stem", slot))
    assert report.accuracy.reference == "original quantized model" and report.accuracy.held_out
    assert 28 < report.accuracy.sqnr_db < worst_sqnr() + 2  # that is of the fitted samples too
    assert interface("int8.onnx") == interface("model.onnx")
    assert trtq.check("int8.onnx", target=target) == []
    again = quantize(output="again.onnx", calib=None, target=target, save_plan="plan.json")
    assert again.accuracy.sqnr_db == report.accuracy.sqnr_db
    quantize(output="planned.onnx", calib=None, target=target, plan="plan.json")
    assert {Path(name).read_bytes() for name in ("again.onnx", "planned.onnx")} == {
        Path("int8.onnx").read_bytes()
    }


def test_an_fp16_model_stays_fp16():
    partly("whole", np.float16)
    report = trtq.build("model.onnx", calib="calib.npz", int8=True, save_onnx="int8.onnx")
    assert Result().int8 == ALL and Result().type_of("third") == np.float16
    assert report.engine.int8_mac_share == 1 and worst_sqnr() > 28


def test_the_guard_moves_only_what_was_calibrated():
    partly("whole")
    report = quantize(min_sqnr=60)
    assert Result().int8 == ["stem"] and worst_sqnr() > 60
    assert [layer.precision for layer in report.layers] == ["int8", "fp32", "fp32", "fp32"]


def test_exclude_works_on_either_kind_of_layer():
    partly("whole")
    quantize(exclude=["stem", "last"])
    assert Result().int8 == ["second", "third"] and worst_sqnr() > 25
    report = quantize(calib=None, exclude="stem", cache_dir="none")
    assert Result().int8 == [] and report.layers[0].precision == "fp32"


def test_without_samples_it_says_what_is_left():
    partly("whole")
    assert any("cover 25% of its work" in warning for warning in quantize(calib=None).warnings)
    assert Result().int8 == ["stem"]


def test_a_small_rest_was_left_on_purpose_unless_it_is_included():
    net = Net(runs=24)
    x = net.block(net.pair(net.input(), STEP), weight=stored(net, net.weight(16, 16, 3, 3)))
    net.save(net.conv(x, 16, 4, size=1, name="head"))
    quantize()
    assert "head" not in Result().int8
    quantize(include="head")
    assert len(Result().int8) == 2 and worst_sqnr() > 28
