"""--fp8, alone and with --int8, judged from outside."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import trtq
from tests.commands.test_quantize import assert_sound, random_graph
from tests.nets import TOKENS, Net, Result, quantize, run, sqnr, worst_sqnr
from tests.plan.test_attention_blocks import transformer

FP8, INT8, FLOAT = ("fp8", "fp8"), ("int8", "int8"), (None, None)


@pytest.mark.parametrize("seed", range(12))
def test_random_graph(seed):
    random_graph(seed)
    report = quantize(fp8=True, int8=bool(seed % 2))
    assert_sound()
    result = Result()
    for layer in report.layers:
        narrow = layer.precision if layer.precision in ("fp8", "int8") else None
        assert result.formats(layer.name) == (narrow, narrow)
    assert result.int8 and worst_sqnr() > 17
    assert report.accuracy.sqnr_db <= worst_sqnr() + 0.5
    feed = {"x": np.load("calib.npz")["x"][:1]}
    optimized = ort.InferenceSession("int8.onnx").run(None, feed)
    assert min(map(sqnr, run("model.onnx", feed), optimized)) > 17
    quantize(output="again.onnx", calib=None, fp8=True, int8=bool(seed % 2))
    assert onnx.load("again.onnx") == result.model


def mixed_convolutions():
    net = Net(runs=24, spread=3)
    x = net.block(net.input(), name="plain")
    y = net.op("Add", net.conv(x, size=7, name="wide"), net.conv(x, name="beside"), name="add")
    y = net.block(net.op("Relu", y), name="depthwise", group=16)
    net.save(net.up(y, name="up", pads=[0, 0, 1, 1]))


@pytest.mark.parametrize(("target", "stand_in"), [("blackwell", INT8), ("rtx", FLOAT)])
def test_layers_with_no_fp8_kernel_are_int8_or_float_by_target(target, stand_in):
    mixed_convolutions()
    report = quantize(fp8=True, target=target)
    result = Result()
    assert [result.formats(name) for name in ("plain", "beside", "wide")] == [FP8, FP8, INT8]
    assert (result.formats("depthwise"), result.formats("up")) == (stand_in, INT8)
    assert "32 taps" in next(layer.reason for layer in report.layers if layer.name == "wide")
    assert report.accuracy.sqnr_db == pytest.approx(worst_sqnr(), abs=1)
    assert_sound(target)


def test_one_tensor_has_a_tight_range_in_int8_and_a_wide_one_in_fp8():
    mixed_convolutions()
    quantize(fp8=True, target="blackwell")
    result = Result()
    assert 448 * float(result.scale("beside")) > 1.5 * 127 * float(result.scale("wide"))


def test_fresh_values_past_the_samples_largest_are_not_clipped():
    net = Net(runs=24)
    net.save(net.linear(net.input("x", TOKENS)))
    quantize(fp8=True)
    assert worst_sqnr(data={"x": 2 * net.data["x"]}) == pytest.approx(worst_sqnr(), abs=0.5)


@pytest.mark.parametrize("size", [1e-3, 1.0, 2e3])
def test_small_and_large_values_need_no_fp32(size):
    net = Net(runs=24, spread=1)
    x = net.input("x", TOKENS, size * net.normal(24, *TOKENS[1:]))
    net.save(net.op("MatMul", x, net.weight(32, 32, axis=1) / max(size / 20, 1), name="layer"))
    quantize(fp8=True)
    assert Result().formats("layer") == FP8 and Result().type_of("layer") == np.float16
    assert worst_sqnr() > 27


def test_rounding_is_fitted_to_fp8s_own_codes():
    net = Net(runs=32, spread=1)
    data = net.normal(32, 64, 4) @ net.normal(4, 256) + 0.05 * net.normal(32, 64, 256)
    net.save(net.linear(net.input("x", (1, 64, 256), data), 256, 256))
    quantize(output="fast.onnx", fp8=True, fast=True)
    assert "weights re-rounded: 1" in quantize(fp8=True).calibration.recovery
    assert worst_sqnr() > worst_sqnr(result="fast.onnx") + 2  # the weights were half of the noise


def test_with_both_formats_each_layer_takes_the_better():
    net = Net(runs=32, spread=1)
    tails = net.normal(32, *TOKENS[1:]) * np.exp(2 * net.normal(32, *TOKENS[1:]))
    even = net.linear(net.input("x", TOKENS), name="even")
    net.save(even, net.linear(net.input("z", TOKENS, tails), name="tails"))

    def figures(**flags):
        report = quantize(min_sqnr=-9, include="MatMul", target="blackwell", **flags)
        return np.array([output.sqnr_db for output in report.accuracy.outputs])

    fp8, int8, both = figures(fp8=True), figures(int8=True), figures(fp8=True, int8=True)
    assert [Result().formats(name) for name in ("even", "tails")] == [INT8, FP8]
    assert int8[0] > fp8[0] + 5 and fp8[1] > int8[1] + 3
    assert both == pytest.approx(np.maximum(fp8, int8), abs=0.1)
    warnings = quantize(fp8=True, int8=True, fast=True).warnings
    assert any("choosing between FP8 and INT8" in warning for warning in warnings)


def products():
    return {Result().formats(name) for name in ("scores", "mix")}


@pytest.mark.parametrize(
    ("kind", "want"),
    [({"tokens": 32}, FP8), ({"tokens": 40, "head": 20}, FP8), ({"tokens": 31}, FLOAT)],
)
def test_attention_is_fp8_where_it_fuses(kind, want):
    transformer(**kind)
    report = trtq.build("model.onnx", fp8=True, calib="calib.npz", save_onnx="int8.onnx")
    assert products() == {want}
    assert report.accuracy.sqnr_db == pytest.approx(worst_sqnr(), abs=1)
    assert_sound("rtx")


@pytest.mark.parametrize(("dims", "want"), [("32:64:1024", FP8), ("31:64:64", FLOAT)])
def test_the_profiles_shortest_input_decides_attention(dims, want):
    transformer(tokens=64)
    quantize(fp8=True)
    report = quantize(fp8=True, calib=None, dims=f"tokens={dims}")
    assert products() == {want}
    assert report.accuracy.sqnr_db == pytest.approx(worst_sqnr(), abs=1)
