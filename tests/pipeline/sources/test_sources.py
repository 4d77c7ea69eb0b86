"""Where scales come from: the data, the cache, a plan, a text cache, or nowhere."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtq
from tests import zoo
from tests.nets import IMAGE, Net, Result, info, quantize, small_cnn, worst_sqnr
from trtq.store.table import format_table, read_table


@pytest.fixture
def no_running(monkeypatch):
    def forbid():
        monkeypatch.setattr("trtq.ort.session.open_session", lambda *a, **k: pytest.fail("ran"))

    return forbid


def same(first, second):
    return Path(first).read_bytes() == Path(second).read_bytes()


def test_the_cache_repeats_the_last_run_without_running_the_model(no_running):
    small_cnn(runs=24)
    quantize(output="earlier.onnx", samples=4)
    made = quantize(method="percentile", exclude="third", remainder="fp32")
    quantize(output="trt8.onnx", calib=None, target="trt8")
    Path("elsewhere").mkdir()
    shutil.copy("model.onnx", "elsewhere/renamed.onnx")
    shutil.move("calib_cache", "elsewhere")
    no_running()
    report = quantize("elsewhere/renamed.onnx", "again.onnx", calib=None)
    assert same("again.onnx", "int8.onnx")
    assert (report.calibration.source, report.calibration.data) == ("cache", "calib.npz")
    assert report.accuracy.measured_with == "cache"
    assert report.accuracy.sqnr_db == made.accuracy.sqnr_db
    assert trtq.check("trt8.onnx", target="trt8") == []


@pytest.mark.parametrize(
    "options", [{"method": "entropy"}, {"exclude": "sec*"}, {"remainder": "fp32"}]
)
def test_other_options_reuse_the_statistics(options, monkeypatch):
    small_cnn(runs=24)
    quantize(output="fresh.onnx", cache_dir="fresh", **options)
    quantize()
    monkeypatch.setattr(
        "trtq.accuracy.calibration.observe.collect", lambda *a, **k: pytest.fail("calibrated")
    )
    blind = quantize(output="blind.onnx", calib=None, **options)
    assert blind.accuracy.sqnr_db is None
    assert quantize(**options).accuracy.measured_with == "simulation"
    assert same("int8.onnx", "fresh.onnx")
    assert same("int8.onnx", "blind.onnx")


def test_batch_size_and_a_generator_change_nothing():
    net = Net()
    net.save(
        net.conv(net.block(net.input("x", ("batch", 16, 8, 8), data := net.normal(24, 16, 8, 8))))
    )
    quantize()
    quantize(
        output="again.onnx", calib=(data[i : i + 5] for i in range(20, -1, -5)), cache_dir="other"
    )
    assert same("int8.onnx", "again.onnx")


def test_without_data_nothing_ships_under_a_chosen_name():
    small_cnn()
    quantize()
    small_cnn(seed=1)
    with pytest.raises(trtq.InputError, match="--calib=synthetic"):
        trtq.build("model.onnx", "chosen.engine", int8=True)
    report = trtq.build("model.onnx", int8=True)
    assert report.output == "model.int8.uncalibrated.engine"
    assert (report.calibration.source, report.accuracy.sqnr_db) == ("synthetic", None)
    assert any("timing only" in warning for warning in report.warnings)
    assert (
        trtq.build("model.onnx", "chosen.engine", int8=True, calib="synthetic").output
        == "chosen.engine"
    )
    assert len(os.listdir("calib_cache")) == 1


def test_the_guard_needs_samples_unless_the_cache_was_held_to_it():
    small_cnn()
    quantize(min_sqnr=20)
    assert quantize(calib=None, min_sqnr=20).accuracy.min_sqnr_db == 20
    for options in {"calib": None, "min_sqnr": 21}, {"calib": "synthetic", "min_sqnr": 20}:
        with pytest.raises(trtq.InputError, match="needs real samples"):
            quantize(**options)
    assert quantize(fast=True).accuracy.sqnr_db is None


@pytest.mark.parametrize("damage", ["truncate", "flip", "empty"])
def test_a_damaged_entry_is_not_used_and_is_replaced_with_data(damage):
    small_cnn()
    entry = Path(quantize().calibration.cache_entry)
    whole = entry.read_bytes()
    flipped = whole[:500] + bytes([whole[500] ^ 1]) + whole[501:]
    entry.write_bytes({"truncate": whole[:-9], "flip": flipped, "empty": b""}[damage])
    with pytest.raises(trtq.InputError, match="no calibration"):
        quantize(calib=None)
    assert any("damaged" in warning for warning in quantize().warnings)
    assert entry.read_bytes() == whole


def test_an_unwritable_cache_stops_only_calibrate():
    small_cnn()
    Path("file").touch()
    assert any("not cached" in warning for warning in quantize(cache_dir="file/cache").warnings)
    with pytest.raises(trtq.InputError, match="cannot write"):
        trtq.calibrate("model.onnx", calib="calib.npz", cache_dir="file/cache")


@pytest.mark.parametrize("renames", [0, 1])
def test_a_kill_while_writing_leaves_earlier_files_whole(renames):
    small_cnn()
    entry = Path(quantize().calibration.cache_entry)
    before = entry.read_bytes()
    code = f"""
import os, trtq
real, left = os.fsync, iter(range({renames}))
os.fsync = lambda fd: real(fd) if next(left, None) is not None else os.kill(os.getpid(), 9)
trtq.quantize("model.onnx", "int8.onnx", calib="calib.npz", method="max")
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == -9
    assert entry.read_bytes() == before
    assert worst_sqnr() > 25
    assert quantize(calib=None).calibration.method == "auto"


def test_a_plan_round_trips_alone_and_takes_edits():
    small_cnn(runs=24)
    quantize(save_plan="plan.json")
    shutil.rmtree("calib_cache")
    quantize(output="again.onnx", calib=None, plan="plan.json")
    assert same("again.onnx", "int8.onnx")
    plan = json.loads(Path("plan.json").read_text())
    plan["layers"][1]["precision"] = "fp32"
    plan["groups"][0]["amax"] = 127 / 16
    Path("plan.json").write_text(json.dumps(plan, indent=1).replace("\n", "\r\n"), "utf-8-sig")
    report = quantize(plan="plan.json")
    assert [layer.precision for layer in report.layers] == ["int8", "fp32", "int8"]
    assert [layer.reason for layer in report.layers][:2] == ["weighted layer", "--plan"]
    assert Result().scale("first") == 1 / 16
    assert report.accuracy.sqnr_db == pytest.approx(worst_sqnr(), abs=1)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"name": "second"', '"name": "secnd"', "Did you mean 'second'"),
        ('"int8"', '"int4"', "int4"),
        ('"amax": ', '"amax": -', "positive"),
        ('"model": "', '"model": "0', "another model"),
        ('"format": 2', '"format": 3', "from a newer trtq: its format is 3"),
        ("{", "", "not a usable plan"),
    ],
)
def test_a_bad_plan_is_explained(old, new, words):
    small_cnn()
    quantize(save_plan="plan.json", fast=True)
    Path("plan.json").write_text(Path("plan.json").read_text().replace(old, new, 1))
    with pytest.raises(trtq.InputError, match=words):
        quantize(plan="plan.json")


def test_patterns_match_names_and_operators_or_get_suggestions():
    small_cnn()
    quantize(exclude="Conv", include="sec*", fast=True)
    assert Result().int8 == ["second"]
    with pytest.raises(trtq.InputError, match="Did you mean 'second'"):
        quantize(exclude="secnod")


def test_a_table_has_every_activation_and_comes_back_as_its_scales():
    net = Net()
    x = net.op("Relu", net.batch_norm(net.conv(net.input(), name="first")), out="a:0")
    net.save(net.conv(x, name="second"))
    trtq.calibrate("model.onnx", calib="calib.npz", export_table="m.cache", table_version="10.3.0")
    scales = read_table("m.cache")
    assert set(scales) == {"x", *(node.output[0] for node in onnx.load("model.onnx").graph.node)}
    report = quantize(calib="m.cache", remainder="fp32")
    assert report.calibration.source == "table"
    assert [Result().scale(name) for name in ("first", "second")] == [scales["x"], scales["a:0"]]
    assert worst_sqnr() > 28

    Path("m.cache").write_text(format_table({"x": scales["x"], "a:0": 0}, "8.6.1"))
    assert any("a:0" in warning for warning in quantize(calib="m.cache").warnings)
    assert Result().int8 == ["first"]
    Path("m.cache").write_text(format_table(dict.fromkeys(["x", "n1", "n2", "n3"], 0.1), "8.6.1"))
    with pytest.raises(trtq.InputError, match="another model"):
        quantize(calib="m.cache")


@pytest.mark.parametrize("domain", ["", "mine"])
def test_a_table_reaches_past_a_custom_operator(domain):
    net = Net()
    x = net.op("Shuffle_TRT", net.conv(net.input()), domain=domain, name="plugin", out="p", size=3)
    net.save(info(net.conv(net.op("Relu", x, out="r")), IMAGE))
    quantize()
    assert len(Result().int8) == 1
    Path("m.cache").write_text(format_table({"x": 0.03, "p": 0.1, "r": 0.1}, "10.3.0"))
    quantize(calib="m.cache")
    result, original = Result(), Result("model.onnx").nodes["plugin"]
    assert len(result.int8) == 2
    assert (result.nodes["plugin"].attribute, result.nodes["plugin"].domain) == (
        original.attribute,
        domain,
    )
    with pytest.raises(trtq.BuildError, match="refuses the float model too"):
        trtq.build("model.onnx", int8=True, calib="m.cache")


def test_the_float_models_own_failures_are_called_that():
    zoo.write("tied_embedding")
    with pytest.raises(trtq.InputError, match=r"float model itself fails.*Gather.*ids:1x5"):
        quantize(calib=np.full((4, 5), 999))
    net = Net()
    net.save(net.conv(net.op("Sqrt", net.input(), out="root")))
    with pytest.raises(trtq.InputError, match=r"float model itself produces NaN"):
        quantize()
