"""Each rung of the ladder, on a builder that refuses what `tests/doubles/refusals.py` says."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtq
from tests.doubles.clock import quantized_nodes
from tests.doubles.remote import logged, on
from tests.encoders import encoder
from tests.nets import TOKENS, Net, Result, quantize, small_cnn, worst_sqnr
from tests.plan.test_attention_blocks import PRODUCTS, transformer
from trtq.engine import compiling
from trtq.passes.lower import lowering
from trtq.plan import complete
from trtq.report.terminal import format_summary
from trtq.results import Fallback
from trtq.store.remembered import BuildKey, fallback_path, find_fallback

STORED = Path(__file__).parents[1] / "stored" / "fallback-format1.json"


def build(refuses, model="model.onnx", **options):
    """Returns the report, and how many times TensorRT was called."""
    os.environ["DOUBLE_REFUSES"] = refuses
    calls, real = [], compiling.build_engine
    compiling.build_engine = lambda request: calls.append(request) or real(request)
    try:
        defaults = {"calib": "calib.npz", "save_onnx": "int8.onnx", "skip_inference": True}
        return trtq.build(model, int8=True, **defaults | options), len(calls)
    finally:
        compiling.build_engine = real


def weight_is_float(layer):
    return Result().makers.get(Result().dq(layer, 1).input[0]) is not None


@on("10.16")
def test_q_and_dq_weights_come_first_and_are_remembered():
    small_cnn(runs=24)
    usual = quantize(output="usual.onnx")
    report, builds = build("int8 constants")
    assert (report.fallback, builds) == (Fallback(qdq_weights=True), 3)
    assert weight_is_float("first") and Result().scale("first").dtype == np.float16
    assert "Fallback    Q+DQ weights" in format_summary(report)
    assert report.accuracy.sqnr_db == usual.accuracy.sqnr_db
    trtq.qdq_to_dq("int8.onnx", "folded.onnx")
    assert worst_sqnr("usual.onnx", "folded.onnx") > 200

    again, builds = build("int8 constants", calib=None)
    assert (again.fallback, builds) == (report.fallback, 1)
    (remembered,) = Path("calib_cache/fallbacks").iterdir()
    assert any(f"delete {remembered}" in warning for warning in again.warnings)
    remembered.unlink()
    assert build("")[0].fallback is None


@on("10.16")
def test_fp32_scales_come_second_and_quantize_writes_the_same():
    small_cnn(runs=24)
    report, _ = build("fp16 scales")
    assert report.fallback == Fallback(qdq_weights=True, fp32_scales=True)
    assert Result().int8 == ["first", "second", "third"]
    assert {Result().scale(name).dtype for name in Result().int8} == {np.dtype(np.float32)}
    written = quantize(output="same.onnx", qdq_weights=True, fp32_scales=True)
    assert Path("same.onnx").read_bytes() == Path("int8.onnx").read_bytes()
    assert report.accuracy.sqnr_db == written.accuracy.sqnr_db


@on("8.6", "10.16")
def test_each_layer_that_is_named_goes_to_float_and_the_result_is_measured():
    small_cnn(runs=24)
    usual = quantize(output="usual.onnx")
    report, _ = build("layer first,layer third")
    assert report.fallback == Fallback(float_nodes=("first", "third"))
    assert Result().int8 == ["second"]
    assert [layer.precision == "int8" for layer in report.layers] == [False, True, False]
    assert report.accuracy.measured_with == "simulation"
    assert report.accuracy.sqnr_db > usual.accuracy.sqnr_db + 2
    assert report.accuracy.sqnr_db == pytest.approx(worst_sqnr(), abs=1.5)
    assert len(quantize(calib=None).layers) == len(Result().int8) == 3  # the cache is as it was

    from_cache, builds = build("layer first,layer third", calib=None)
    assert (from_cache.accuracy.sqnr_db, builds) == (report.accuracy.sqnr_db, 1)
    quantize(min_sqnr=16)  # another entry, which has not seen the fallback
    unmeasured, _ = build("layer first,layer third", calib=None)
    assert unmeasured.accuracy.sqnr_db is None
    assert any("no figure for this very model" in each for each in unmeasured.warnings)


@on("10.16")
def test_a_form_and_a_residual_add_together():
    net = Net(runs=24)
    x = net.block(net.input(), name="conv")
    y = net.op("Add", net.conv(x, name="conv_1"), x, name="skip")
    net.save(net.conv(net.op("Relu", y), name="last"))
    report, _ = build("int8 constants,layer skip,layer conv_1")
    assert report.fallback == Fallback(qdq_weights=True, float_nodes=("conv_1",))
    assert Result().int8 == ["conv", "last"] and Result().dq("skip", 1) is None


@on("10.16")
def test_attention_is_never_left_half_quantized():
    transformer()
    quantize(output="given.onnx")
    whole = set(Result("given.onnx").int8)
    other = min(whole - {*PRODUCTS, "projection"})
    assert whole > PRODUCTS
    for model in ("model.onnx", "given.onnx"):
        for refused in ("scores", "mix", "projection", other):
            report, _ = build(f"layer {refused}", model, cache=False)
            floated = {refused} if refused == other else {refused, *PRODUCTS}
            assert report.fallback == Fallback(float_nodes=(refused,))
            assert quantized_nodes(onnx.load("int8.onnx")) == whole - floated, (model, refused)
            assert {x.name for x in report.layers if x.precision == "int8"} == whole - floated


@on("10.16")
def test_a_model_that_came_quantized_in_fp16_climbs_too():
    small_cnn(runs=24)
    quantize(output="given.onnx")
    report, _ = build("fp16 scales,layer second", "given.onnx")
    assert report.fallback == Fallback(qdq_weights=True, fp32_scales=True, float_nodes=("second",))
    assert Result().int8 == ["first", "third"]
    assert 25 < report.accuracy.sqnr_db < 60


@on("10.16")
def test_no_rung_is_tried_when_the_float_model_fails_too():
    small_cnn()
    os.environ["DOUBLE_FAULT"] = "refuse"
    with logged() as lines, pytest.raises(trtq.BuildError, match="refuses the float model too"):
        build("")
    assert not any("Q+DQ" in line for line in lines)


@on("10.16")
def test_when_no_rung_works_the_first_error_and_all_else_remain():
    small_cnn()
    tried = r"unexplained(.|\n)*float model builds.*Q\+DQ weights; Q\+DQ weights and FP32 scales"
    with pytest.raises(trtq.BuildError, match=tried):
        build("anything quantized")
    assert not weight_is_float("first") and not list(Path().glob("*.engine"))
    assert quantize(calib=None).calibration.source == "cache"


def test_fp32_scales_leave_attention_in_fp16_and_every_layer_in_int8():
    net = Net(runs=24, spread=1)
    x = net.input("x", TOKENS)
    keys = net.op("Transpose", net.linear(x), perm=[0, 2, 1])
    scores = net.op("MatMul", net.linear(x), net.op("Mul", keys, 0.1), name="scores")
    net.save(net.linear(net.op("MatMul", net.op("Softmax", scores, name="softmax"), x), name="out"))
    options = {"calib": "calib.npz", "int8": True, "save_onnx": "int8.onnx"}
    report = trtq.build("model.onnx", fp32_scales=True, qdq_weights=True, **options)
    assert Result().type_of("scores") == Result().type_of("softmax") == np.float16
    assert Result().scale("out").dtype == np.float32
    assert [layer.compiled for layer in report.layers].count("int8") == 3
    assert report.accuracy.sqnr_db == pytest.approx(worst_sqnr(), abs=2)


def test_a_stored_fallback_opens_and_a_damaged_one_is_passed_over(caplog):
    key = BuildKey("0" * 64, "TensorRT 10.16.0.72", "Orin")
    path = fallback_path(Path("cache"), key)
    assert path.name == "5c04c9ed063d6f9e1542.json"
    path.parent.mkdir(parents=True)
    shutil.copy(STORED, path)
    assert find_fallback([Path("cache")], key) == (
        Fallback(qdq_weights=True, float_nodes=("dw",)),
        path,
    )
    path.write_text('{"format": 1, "fallback": 7}')
    assert find_fallback([Path("cache")], key) is None
    assert "is not used" in caplog.text


def test_a_layer_that_the_compiler_runs_in_float_is_won_back_by_q_and_dq(monkeypatch):
    encoder("timm")
    monkeypatch.setattr(complete, "packed_projections", lambda graph: set())
    options = {"static_scales": True, "min_sqnr": 0, "exclude": "scores"}
    report, builds = build("", **options)
    assert (report.fallback, builds) == (Fallback(qdq_weights=True, overruled=True), 2)
    assert all(layer.compiled == layer.precision for layer in report.layers)
    assert "in float, and builds it with Q+DQ weights" in report.warnings[0]
    assert build("", **options)[1] == 1


def test_one_that_nothing_wins_back_goes_to_float_with_its_own_figure(monkeypatch):
    net = Net(runs=24)
    net.save(net.conv(net.op("Relu", net.up(net.block(net.input()), name="up"))))
    monkeypatch.setattr(lowering, "rewrite_upsampling", lambda graph, pairs: pairs)
    report, builds = build("")
    assert (report.fallback, builds) == (Fallback(float_nodes=("up",), overruled=True), 2)
    assert "up" not in Result().int8 and len(report.warnings) == 1
    assert report.accuracy.sqnr_db == quantize(target="rtx", exclude="up").accuracy.sqnr_db
    pinned, builds = build("", include="up", cache_dir="other")
    assert builds == 1 and "otherwise than planned" in pinned.warnings[-1]
