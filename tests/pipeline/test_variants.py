"""The figure, the floor and the command are those of the model that is written."""

import gzip
import json
import logging
import os
import random
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtq
from tests.nets import (
    Net,
    Result,
    interface,
    loud_upsampler,
    quantize,
    run,
    small_cnn,
    small_mlp,
    sqnr,
    worst_sqnr,
)
from trtq.report.terminal import format_next_step


def offset_input():
    """FP16 inputs lose its signal."""
    net = Net()
    x = net.input(data=100 + net.normal(8, 16, 8, 8) / 8)
    return net.save(net.conv(net.block(net.op("Sub", x, 100.0), name="first")))


def depthwise_with_a_shortcut():
    net = Net()
    x = net.block(net.input(), name="first")
    return net.save(net.conv(net.op("Relu", net.op("Add", net.conv(x, group=16), x))))


def sqnr_of_the_file(original):
    """By ONNX Runtime alone, on the eight samples that trtq judges."""

    def output(path):
        is_half = dict(interface(path))["x"] == onnx.TensorProto.FLOAT16
        return run(path, {"x": np.load("calib.npz")["x"].astype("f2" if is_half else "f4")})[0]

    return sqnr(output(original), output("out.onnx"))


@pytest.mark.parametrize("seed", range(48))
def test_the_figure_is_of_the_file_and_no_result_is_under_the_floor(seed):
    draw = random.Random(seed)
    format = draw.choice([{}, {}, {}, {"fp8": True}, {"int4": True}])
    convolutional = [loud_upsampler, offset_input, depthwise_with_a_shortcut]
    (small_mlp if format.get("int4") else draw.choice(convolutional))()
    source = draw.choice(["samples", "cache", "cache", "plan", "own output"])
    floor = draw.choice([15, 15, 28])
    target = draw.choice(["trt10", "rtx", *(() if format else ("8.6", "8.6"))])
    form = draw.choice([{}, {}, {"io": "fp16"}, {"fp32_scales": True}, {"exclude": "first"}])

    model, asked = "model.onnx", {"target": target, **format, **form}
    try:
        if source != "samples":
            earlier = draw.choice([format, format | form])
            quantize(output="own.onnx", save_plan="plan.json", min_sqnr=floor, **earlier)
        if source == "own output":
            model, asked = "own.onnx", {"target": target, **form}
        if source in ("samples", "own output"):
            asked |= {"calib": "calib.npz", "min_sqnr": floor}
        report = trtq.quantize(
            model, "out.onnx", plan="plan.json" if source == "plan" else None, **asked
        )
    except trtq.CheckError:
        assert not Path("out.onnx").exists()
        return
    printed, real = report.accuracy.sqnr_db, min(sqnr_of_the_file(model), 60)
    if printed is None:
        assert source in ("cache", "plan") and (form or source == "plan")  # the user's overrule
        return
    assert real >= floor
    # TensorRT 8's file is FP32, and its figure allows for the builder's FP16.
    assert real - (6 if target == "8.6" else 0.5) <= min(printed, 60) <= real + 0.5


def test_one_entry_serves_the_target_whose_scales_differ():
    loud_upsampler(runs=24)
    usual = trtq.calibrate("model.onnx", calib="calib.npz")
    assert all(layer.precision == "int8" for layer in usual.layers)
    cached = quantize(calib=None, target="8.6")
    assert Result().int8 == ["first", "second"]
    assert cached.accuracy.sqnr_db == pytest.approx(worst_sqnr(), abs=1.5)
    assert cached.accuracy.sqnr_db > 25
    fresh = quantize(output="fresh.onnx", target="8.6", cache=False, cache_dir="none")
    assert Path("fresh.onnx").read_bytes() == Path("int8.onnx").read_bytes()
    assert fresh.layers == cached.layers


def test_the_guards_moves_for_a_target_outlast_an_overrule():
    loud_upsampler(runs=24)
    quantize()
    report = quantize(calib=None, target="8.6", exclude="first")
    assert Result().int8 == ["second"] and report.accuracy.sqnr_db is None
    with pytest.raises(trtq.CheckError, match="below --min-sqnr 15"):
        quantize(calib=None, target="8.6", include="up")


def test_a_target_that_cannot_be_held_fails_from_the_cache_too():
    loud_upsampler(runs=24)
    assert quantize(include="up").accuracy.sqnr_db > 25
    with pytest.raises(trtq.CheckError, match="cannot be met"):
        quantize(calib=None, target="8.6")


@pytest.mark.parametrize(("loudness", "is_kept"), [(60, False), (1, True)])
def test_with_no_figure_a_weight_that_one_scale_would_crush_stays_float(loudness, is_kept):
    loud_upsampler(loudness=loudness)
    quantize(fast=True, target="8.6")
    assert ("up" in Result().int8) == is_kept and worst_sqnr() > 25


def test_the_float_model_runs_once(caplog):
    loud_upsampler(runs=24)
    with caplog.at_level(logging.INFO, "trtq"):
        quantize(target="8.6", io="fp16")
    assert caplog.messages.count("Running the float model") == 1
    caplog.clear()
    with caplog.at_level(logging.INFO, "trtq"):
        quantize(target="rtx", io="fp16")
    assert "Running the float model" not in caplog.messages


def test_the_command_and_the_report_follow_the_cached_remainder():
    small_cnn()
    quantize(remainder="fp32")
    report = quantize(calib=None, target="8.6")
    assert report.remainder == "fp32" and "--fp16" not in format_next_step(report)


def test_made_up_scales_stay_so_in_a_plan_and_in_a_model_until_samples_refit_them():
    small_cnn()
    made_up = trtq.quantize("model.onnx", save_plan="plan.json", exclude="second")
    quantize()  # an entry says nothing of either
    for model, options in ("model.onnx", {"plan": "plan.json"}), (made_up.output, {}):
        report = trtq.quantize(model, **options)
        assert report.calibration.source == "synthetic" and ".uncalibrated" in report.output
        assert any("made up" in warning for warning in report.warnings)
    refitted = quantize(plan="plan.json", save_plan="plan.json")
    assert refitted.calibration.source == "data" and Result().int8 == ["first", "third"]
    assert not json.loads(Path("plan.json").read_text())["made_up"]


def test_our_own_float_layers_stay_float_however_often_the_model_is_read():
    small_cnn()
    quantize(output="a.onnx", exclude=["second", "third"])
    quantize("a.onnx", "b.onnx")
    quantize("b.onnx")
    assert Result().int8 == ["first"]
    quantize("b.onnx", include="third")
    assert Result().int8 == ["first", "third"]


def test_an_entry_holds_nothing_private():
    net = Net()
    ids = net.input("ids", (1, 4), net.rng.integers(10_000, 30_000, (8, 4)))
    size = net.input("size", (2,), np.tile([4, 32], 8))
    rows = net.op("Reshape", net.op("Gather", net.normal(30_000, 32), ids), size)
    net.save(net.linear(rows))
    folder = Path("alice/scans").absolute()
    folder.mkdir(parents=True)
    for number in range(8):
        np.savez(
            folder / f"{number}.npz", ids=net.data["ids"][number : number + 1], size=[4, 32], bob=1
        )
    (folder / "diagnosis.txt").write_text("")
    os.mkdir("project")
    shutil.move("model.onnx", "project")
    os.chdir("project")
    for data in folder, "../alice/scans":
        report = trtq.calibrate("model.onnx", calib=data)
        assert any("diagnosis.txt" in warning for warning in report.warnings)
        text = gzip.decompress(Path(report.calibration.cache_entry).read_bytes()).decode()
        assert not any(word in text for word in ("alice", "diagnosis", "'bob'"))
        assert json.loads(text)["origin"]["values"] == {"size": [[4, 32]] * 3}
