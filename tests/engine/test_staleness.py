"""--if-stale: what it compares, and what it brings up to date."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtq
from tests.doubles.remote import on
from tests.nets import small_cnn
from trtq.store.report_file import read_report

SIDE = {"triton_repo": "repo", "save_onnx": "s.onnx", "save_plan": "p.json", "report": "r.json"}


def build(**options):
    return trtq.build("model.onnx", "m.engine", **{"int8": True, "if_stale": True} | options)


def in_int8(report):
    return [layer.name for layer in report.layers if layer.precision == "int8"]


def set_metadata(**metadata):
    model = onnx.load("model.onnx")
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, "model.onnx")


def test_the_same_request_is_stale_if_it_now_gives_another_plan():
    small_cnn()
    trtq.calibrate("model.onnx", calib="calib.npz", exclude="first")
    build(exclude="third")
    report = build(exclude="third", calib="calib.npz")
    assert not report.up_to_date and in_int8(report) == ["first", "second"]


def test_another_request_is_up_to_date_if_it_gives_the_same_engine():
    small_cnn()
    build(calib="calib.npz", exclude="third")
    stamp = Path("m.engine").stat().st_ino
    report = build(calib="calib.npz", exclude="thi*", min_sqnr=16)
    assert report.up_to_date and Path("m.engine").stat().st_ino == stamp
    assert report.accuracy.min_sqnr_db == 16 and report.engine.int8_mac_share > 0.6
    assert read_report(Path("m.engine.json")) == replace(report, up_to_date=False)
    assert build(calib="calib.npz", exclude="third", workspace=64).stale == "the options changed"


def test_an_unchanged_request_plans_nothing(monkeypatch):
    small_cnn()
    for options in ({"calib": "calib.npz"}, {}):
        build(**options)
        with monkeypatch.context() as patch:
            patch.setattr("trtq.pipeline.prepare.make_plan", lambda *_: pytest.fail("planned"))
            assert build(**options, triton_repo="repo", report="r.html").up_to_date


def test_every_output_follows_the_engine():
    small_cnn()
    np.savez("louder.npz", x=9 * np.load("calib.npz")["x"])
    build(calib="calib.npz", **SIDE)
    build(calib="louder.npz")
    assert build(**SIDE).up_to_date
    assert Path("repo/model/1/model.plan").read_bytes() == Path("m.engine").read_bytes()
    assert "louder" in json.loads(Path("r.json").read_text())["calibration"]["data"]
    trtq.quantize("model.onnx", "fresh.onnx", save_plan="fresh.json")
    assert Path("s.onnx").read_bytes() == Path("fresh.onnx").read_bytes()
    assert Path("p.json").read_bytes() == Path("fresh.json").read_bytes()


def test_samples_fill_a_cache_that_was_lost_or_replaced():
    small_cnn()
    build(calib="calib.npz")
    shutil.rmtree("calib_cache")
    assert build(calib="calib.npz").up_to_date and build().up_to_date
    trtq.calibrate("model.onnx", calib="calib.npz", samples=4)
    assert build(calib="calib.npz").up_to_date
    assert trtq.quantize("model.onnx").calibration.samples == 8


def test_samples_never_accept_an_engine_that_was_not_measured():
    small_cnn()
    half = {"int8": False, "fp16": True}
    assert build(**half).accuracy.sqnr_db is None
    report = build(**half, calib="calib.npz")
    assert not report.up_to_date and report.accuracy.sqnr_db > 40
    stored = json.loads(Path("m.engine.json").read_text())
    Path("m.engine.json").write_text(json.dumps(stored | {"accuracy": {}}))
    assert build(**half, calib="calib.npz").stale == "it was not measured"
    assert build(**half, calib="calib.npz").up_to_date


@on("10.16")
def test_with_samples_and_a_gpu_the_engine_itself_is_measured():
    small_cnn()
    trtq.calibrate("model.onnx", calib="calib.npz")
    quick = {"duration": 0, "warm_up": 0}
    assert build(**quick).accuracy.measured_with == "cache"
    report = build(calib="calib.npz", **quick)
    assert report.up_to_date and report.accuracy.measured_with == "engine"
    assert build(**quick).accuracy == report.accuracy


def test_a_new_triton_version_is_made_only_for_a_new_engine():
    small_cnn()
    served = {"triton_repo": "repo", "triton_name": "net", "triton_version": "next"}
    plans = [build(calib="calib.npz", exclude=name, **served) for name in ((), (), "first")]
    assert [report.triton_plan for report in plans] == [
        f"repo/net/{version}/model.plan" for version in (1, 1, 2)
    ]
    assert 'name: "net"' in Path("repo/net/config.pbtxt").read_text()
    for options in ({"triton_name": "net"}, {"triton_repo": "repo", "triton_version": 0}):
        with pytest.raises(trtq.InputError, match="--triton-"):
            build(**options)


def test_new_metadata_reaches_the_report_and_ultralytics_header():
    small_cnn()
    set_metadata(task="detect")
    build(calib="calib.npz")
    set_metadata(task="pose")
    report = build(calib="calib.npz")
    assert report.up_to_date and report.metadata == {"task": "pose"}
    report = build(calib="calib.npz", ultralytics=True, triton_repo="repo")
    assert any("lacks stride" in warning for warning in report.warnings)
    plan = Path("repo/model/1/model.plan").read_bytes()
    assert Path("m.engine").read_bytes() == b'\x10\0\0\0{"task": "pose"}' + plan
    set_metadata(task="obb")
    assert not build(calib="calib.npz", ultralytics=True).up_to_date


def test_a_folder_that_cannot_be_written_still_counts_as_up_to_date(monkeypatch):
    small_cnn()
    build(calib="calib.npz")

    def refuse(path):
        raise trtq.InputError(f"cannot write {path}")

    monkeypatch.setattr("trtq.system.files.scratch_beside", refuse)  # root may write anywhere
    assert build().up_to_date
    with pytest.raises(trtq.InputError, match="cannot write"):
        build(exclude="first")


def test_a_fallback_that_was_edited_in_is_not_followed():
    small_cnn()
    build(int8=False)
    stored = json.loads(Path("m.engine.json").read_text())
    Path("m.engine.json").write_text(json.dumps(stored | {"fallback": {"float_nodes": ["none"]}}))
    assert "not the one" in build(int8=False, save_onnx="s.onnx").stale


def test_a_guarded_fp16_engine_is_rebuilt_from_the_cache_and_never_from_a_guess():
    small_cnn()
    options = {"fp16": True, "if_stale": True}
    first = trtq.build("model.onnx", "m.engine", calib="calib.npz", **options)
    again = trtq.build("model.onnx", "m.engine", workspace=64, **options)
    assert again.stale and again.accuracy.sqnr_db == first.accuracy.sqnr_db
    shutil.rmtree("calib_cache")
    engine = Path("m.engine").read_bytes()
    with pytest.raises(trtq.InputError, match="no FP16 result"):
        trtq.build("model.onnx", "m.engine", **options)
    assert Path("m.engine").read_bytes() == engine


@on("10.16")
def test_the_saved_model_of_an_engine_that_holds_has_its_fallback():
    small_cnn(runs=24)
    os.environ["DOUBLE_REFUSES"] = "fp16 scales"
    first = build(calib="calib.npz", save_onnx="first.onnx", skip_inference=True)
    again = build(calib="calib.npz", save_onnx="again.onnx", skip_inference=True)
    assert again.up_to_date and again.fallback.fp32_scales
    assert (again.accuracy, again.layers) == (first.accuracy, first.layers)
    assert Path("again.onnx").read_bytes() == Path("first.onnx").read_bytes()
