"""Real engines: shapes, reports and --if-stale."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trtq
from tests.nets import Net, small_cnn
from trtq.engine.tensorrt import compat


def build(output="m.engine", **options):
    return trtq.build("model.onnx", output, **{"int8": True} | options)


def dynamic_model(stride=1):
    net = Net()
    x = net.block(net.input("x", ("batch", 3, "h", "w"), net.normal(8, 3, 8, 8)), 3)
    y = net.input("y", ("batch", 16, 1, 1), net.normal(8, 16, 1, 1))
    x = net.op("SpaceToDepth", x, blocksize=stride) if stride > 1 else net.op("Mul", x, y)
    net.save(net.conv(x, 16 * stride**2))
    return net


def test_the_report_beside_the_engine_has_the_compilers_view():
    small_cnn()
    build(None, calib="calib.npz", exclude="third", report="r.html")
    report = json.loads(Path("model.int8.engine.json").read_text())
    assert [layer["compiled"] for layer in report["layers"]] == ["int8", "int8", "fp16"]
    assert report["engine"]["int8_mac_share"] == pytest.approx(2 / 3)
    assert report["calibration"]["source"] == "data"
    assert "third" in Path("r.html").read_text()


def test_the_profile_follows_the_data_the_cache_and_the_flags():
    net = dynamic_model()
    feeds = [
        {"x": net.normal(2, 3, h, w), "y": net.normal(2, 16, 1, 1)}
        for h, w in [(4, 12), (8, 8), (8, 8), (16, 6)]
    ]
    seen = ((1, 3, 4, 6), (1, 3, 8, 8), (1, 3, 16, 12))
    assert build(calib=feeds).profile["x"] == build().profile["x"] == seen
    widened = build(max_shapes="x:4x3x32x32").profile
    assert widened["x"] == (*seen[:2], (4, 3, 32, 32))
    assert widened["y"].max == (4, 16, 1, 1)
    assert build(shapes={"x": (2, 3, 8, 8)}).profile["x"] == ((2, 3, 8, 8),) * 3
    assert build(calib="synthetic").profile["x"].opt == (1, 3, 256, 256)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shapes": "xx:1x3x8x8"}, "Did you mean 'x'"),
        ({"shapes": "x:1x4x8x8"}, "Only dynamic"),
        ({"min_shapes": "x:4x3x8x8", "opt_shapes": "x:2x3x8x8"}, "must rise"),
        ({"save_onnx": "model.onnx"}, "also an input"),
        ({"report": "nowhere/r.json"}, "no folder"),
        ({"sample": 3}, "Did you mean 'samples'"),
    ],
)
def test_mistakes_are_refused_before_any_work(options, words, monkeypatch):
    dynamic_model()
    monkeypatch.setattr("trtq.ort.session.open_session", lambda *a, **k: pytest.fail("ran"))
    with pytest.raises(trtq.InputError, match=words):
        build(calib="calib.npz", **options)


def test_rejected_default_shapes_get_a_line_to_fill_in():
    dynamic_model(stride=3)
    with pytest.raises(trtq.InputError, match="--shapes x:BATCHx3xHxW"):
        build(None)


def test_an_input_that_is_a_size_builds():
    net = Net()
    size = net.input("size", (4,), np.tile([1, 16, 16, 16], 8))
    net.save(
        net.conv(
            net.op("Resize", net.block(net.input()), "", "", size),
            weight=net.const(net.weight(16, 16, 3, 3)),
        )
    )
    assert build(calib="calib.npz").output_bytes
    assert build().calibration.source == "cache"


def test_if_stale_builds_only_when_something_changed(monkeypatch):
    small_cnn()
    assert not build(calib="calib.npz", if_stale=True).up_to_date
    stamp = Path("m.engine").stat().st_mtime_ns
    assert build(if_stale=True).up_to_date
    assert build(if_stale=True, calib="calib.npz").up_to_date
    assert Path("m.engine").stat().st_mtime_ns == stamp

    assert build(if_stale=True, exclude="first").stale == "the options changed"
    trtq.calibrate("model.onnx", calib="calib.npz", exclude="first", samples=4)
    assert build(if_stale=True).stale == "the scales changed"
    monkeypatch.setattr("trtq.engine.staleness.gpu_name", lambda: "another")
    assert build(if_stale=True).stale == "the GPU changed"
    monkeypatch.setattr(compat.Backend, "__str__", lambda _: "a newer one")
    assert build(if_stale=True).stale == "the TensorRT version changed"
    Path("m.engine").write_bytes(b"cut short")
    assert "not the one" in build(if_stale=True).stale

    small_cnn(seed=1)
    with pytest.raises(trtq.InputError, match="no calibration"):
        build(if_stale=True)
    assert "the model" in build(if_stale=True, calib="calib.npz").stale


def test_replicas_that_start_together_build_once():
    small_cnn()
    command = [
        sys.executable,
        "-m",
        "trtq",
        "build",
        "model.onnx",
        "--int8",
        "--if-stale",
        "--json",
    ]
    replicas = [
        subprocess.Popen([*command, "--calib", "calib.npz", "-q"], stdout=subprocess.PIPE)
        for _ in range(3)
    ]
    reports = [json.loads(replica.communicate()[0]) for replica in replicas]
    assert sorted(report["up_to_date"] for report in reports) == [False, True, True]


def test_cuda_never_falls_back_to_the_cpu(monkeypatch):
    small_cnn()
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(trtq.MachineError, match="onnxruntime-gpu"):
        build(calib="calib.npz", device="cuda")
