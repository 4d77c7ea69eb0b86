"""Models as ONNX Runtime's quantizer and PyTorch's QAT export write them."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import trtq
from tests.nets import IMAGE, TOKENS, Net, Result, interface, quantize, small_cnn, worst_sqnr


def residual_net():
    net = Net(runs=24, spread=3)
    skip = net.op("MaxPool", net.block(net.input()), kernel_shape=[2, 2], strides=[2, 2])
    x = net.op("Clip", net.op("Mul", net.conv(skip), 4.0), 0.0, 6.0)
    x = net.op("Relu", net.op("Add", net.conv(x), skip))
    x = net.block(net.op("Concat", x, skip, axis=1), 32)
    x = net.op("Flatten", net.op("GlobalAveragePool", x))
    net.save(net.op("Gemm", x, net.weight(10, 16), net.normal(10) / 9, transB=1))


class Reader(quantization.CalibrationDataReader):
    def __init__(self):
        self.rows = iter(np.load("calib.npz")["x"])

    def get_next(self):
        return next(({"x": row[None]} for row in self.rows), None)


@pytest.mark.parametrize("calib", [None, "calib.npz"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_channel": True, "activation_type": quantization.QuantType.QUInt8},
        {
            "activation_type": quantization.QuantType.QUInt8,
            "weight_type": quantization.QuantType.QUInt8,
        },
        {
            "quant_format": quantization.QuantFormat.QOperator,
            "activation_type": quantization.QuantType.QUInt8,
        },
    ],
)
def test_onnxruntimes_output(options, calib):
    residual_net()
    quantization.quantize_static("model.onnx", "theirs.onnx", Reader(), **options)
    assert "Relu" not in Result("theirs.onnx").ops
    report = trtq.build("theirs.onnx", int8=True, calib=calib, save_onnx="int8.onnx")
    assert trtq.check("int8.onnx") == []
    assert interface("int8.onnx") == interface("model.onnx")
    assert report.calibration.source == "model"
    assert report.engine.int8_mac_share > 0.99
    assert worst_sqnr() > worst_sqnr(result="theirs.onnx") - 2
    assert "dB from the original" in report.calibration.recovery[-1]
    assert (report.accuracy.sqnr_db is None) == (calib is None)


def test_dynamic_quantization_is_calibrated_like_a_float_model():
    net = Net(spread=3)
    ids = net.input("ids", (1, 12), net.rng.integers(0, 64, (8, 12)))
    net.save(net.linear(net.op("Relu", net.linear(net.op("Gather", net.normal(64, 32), ids)))))
    quantization.quantize_dynamic("model.onnx", "theirs.onnx")
    assert quantize("theirs.onnx").calibration.source == "data"
    assert len(Result().int8) == 2
    assert worst_sqnr() > 28


@pytest.mark.parametrize("calib", [None, "calib.npz"])
@pytest.mark.parametrize("top", [127, 255])
def test_the_step_is_kept_for_7_bits_and_widened_for_8(top, calib):
    net = Net()
    data = net.rng.uniform(-1, 1, (8, 16, 8, 8)).astype(np.float32)
    x = net.pair(net.input("x", IMAGE, data), 2 / top, top // 2, np.uint8)
    x = net.op(
        "Relu", net.conv(x, weight=net.weight_pair(net.weight(16, 16, 3, 3), 0), name="first")
    )
    x = net.pair(x, 4 / top, 0, np.uint8)
    model = net.model(
        net.conv(x, weight=net.weight_pair(net.weight(16, 16, 3, 3), 0), name="second")
    )
    model.producer_name = "pytorch"
    onnx.save(model, "model.onnx")
    np.savez("calib.npz", x=data)
    quantize(calib=calib)
    result, original = Result(), Result("model.onnx")
    assert (result.scale("second") == original.scale("second")) == (top == 127)
    assert np.array_equal(result.scale("second", 1), original.scale("second", 1))
    assert worst_sqnr() > 28


@pytest.mark.parametrize("top", [127, 255])
def test_a_guess_of_7_bits_is_checked_by_simulating_both_readings(top):
    """No tensor is signed here, so only the exporter and its weights suggest fbgemm."""
    net = Net()
    x = net.input("x", IMAGE, net.rng.random((8, 16, 8, 8), np.float32))
    x = net.pair(x, 1 / top, 0, np.uint8)
    model = net.model(net.conv(x, weight=net.weight_pair(net.weight(16, 16, 3, 3), 0)))
    model.producer_name = "pytorch"
    onnx.save(model, "model.onnx")
    report = quantize(calib=None)
    assert any("7-bit" in warning for warning in report.warnings) == (top == 127)
    assert worst_sqnr(data=net.data) > 40


def test_quantized_inputs_and_outputs_keep_their_types():
    net = Net()
    codes = net.input("x", IMAGE, net.rng.integers(0, 256, (8, 16, 8, 8), np.uint8))
    x = net.op("DequantizeLinear", codes, 0.01, net.const(120, np.uint8))
    y = net.conv(x, weight=net.weight_pair(net.weight(16, 16, 3, 3), 0))
    net.save(net.op("QuantizeLinear", y, 0.05, net.const(128, np.uint8)))
    trtq.build("model.onnx", int8=True, save_onnx="int8.onnx")
    assert interface("int8.onnx") == interface("model.onnx")
    assert len(Result().int8) == 1
    assert worst_sqnr() > 40


@pytest.mark.parametrize("remainder", ["fp16", "fp32"])
def test_sound_pairs_are_left_as_they_are(remainder):
    small_cnn()
    quantize(output="sound.onnx", remainder=remainder)
    report = quantize("sound.onnx")
    assert report.calibration.recovery == ()
    assert report.accuracy.sqnr_db == 200
    assert worst_sqnr("sound.onnx") > 200
    layers = {layer.name: layer for layer in quantize("sound.onnx", exclude="first").layers}
    assert layers["first"].precision == remainder and "first" not in Result().int8


def test_a_conversion_with_data_is_repeated_from_the_cache():
    residual_net()
    quantization.quantize_static("model.onnx", "theirs.onnx", Reader())
    quantize("theirs.onnx", "no_data.onnx", calib=None)
    made = quantize("theirs.onnx", min_sqnr=20)
    again = quantize("theirs.onnx", "again.onnx", calib=None, min_sqnr=20)
    files = [Path(name).read_bytes() for name in ("no_data.onnx", "int8.onnx", "again.onnx")]
    assert files[0] != files[1] == files[2]
    assert (again.accuracy.sqnr_db, again.accuracy.measured_with) == (
        made.accuracy.sqnr_db,
        "cache",
    )
    assert (again.calibration.source, again.calibration.data) == ("model", "calib.npz")
    with pytest.raises(trtq.CheckError, match="that the model came with"):
        quantize("theirs.onnx", min_sqnr=90)


def test_a_quantized_model_has_a_plan_to_edit():
    small_cnn()
    quantize(output="sound.onnx", remainder="fp32")
    quantize("sound.onnx", save_plan="plan.json")
    plan = json.loads(Path("plan.json").read_text())
    assert len(plan["model_pairs"]) == 6
    plan["layers"][1]["precision"] = "fp32"
    Path("plan.json").write_text(json.dumps(plan))
    quantize("sound.onnx", plan="plan.json")
    assert Result().int8 == ["first", "third"]
    assert Result().dq("second", 0) is Result().dq("second", 1) is None


@pytest.mark.parametrize("remainder", [None, "fp16"])
def test_pairs_in_unusual_places_come_through_the_twin(remainder):
    """Two scales on one tensor, a pair on a pair, behind a Transpose, and on an output."""
    net = Net(spread=3)
    x = net.input("x", TOKENS)
    weight = net.op("Transpose", net.weight_pair(net.weight(32, 32), 0))
    left = net.op("MatMul", net.pair(x, 0.03), weight)
    moved = net.op("Reshape", net.pair(net.pair(x, 0.05), 0.1), net.ints(1, 12, 32))
    right = net.op("MatMul", moved, net.weight_pair(net.weight(32, 32, axis=1), 1))
    net.save(net.pair(net.op("Add", left, right), 0.08))
    report = quantize(remainder=remainder)
    assert [layer.precision for layer in report.layers] == ["int8", "int8"]
    assert Result().ops.count("DequantizeLinear") == 6
    assert trtq.check("int8.onnx") == []
    # In FP16 the second pair's ties, which are half of its inputs, may round the other way.
    assert worst_sqnr() > (25 if remainder else 200)


def test_the_remainder_of_a_quantized_model_becomes_fp16_on_request():
    small_cnn()
    quantize(output="sound.onnx", remainder="fp32")
    trtq.build("sound.onnx", int8=True, remainder="fp16", save_onnx="int8.onnx")
    onnx.checker.check_model("int8.onnx", full_check=True)
    assert Result().type_of("second") == np.float16
    assert len(Result().int8) == 3
    assert worst_sqnr() > 25
