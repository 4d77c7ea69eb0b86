"""Each command from its command line to its files, on the example, with nothing replaced."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from trtq.cli.main import main

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def trtq(capfd):
    shutil.copy(EXAMPLES / "unet.onnx", ".")
    shutil.copytree(EXAMPLES / "images", "images")

    def run(line, code=0):
        found = main(shlex.split(line))
        streams = capfd.readouterr()
        assert found == code, streams.err
        return streams

    return run


def test_the_example_marks_discs_and_not_boxes():
    y, x = np.mgrid[:32, :64]
    disc, box = np.hypot(y - 16, x - 16) < 6.4, (abs(y - 16) <= 6) & (abs(x - 48) <= 6)
    image = np.where(disc | box, 0.8, 0.2).astype(np.float32)[None, None].repeat(3, 1)
    session = onnxruntime.InferenceSession(EXAMPLES / "unet.onnx")
    found = session.run(None, {"image": image})[0][0, 0] > 0
    assert found[disc].mean() > 0.9 and found[box].mean() < 0.1


def test_quantize_check_fold_and_compare(trtq):
    summary = trtq("quantize unet.onnx --calib images --size 32x32 --target trt8 -o q.onnx").out
    assert "16 samples from images" in summary and "stretched to 32x32" in summary
    assert "trtexec --onnx=q.onnx" in summary and "--optShapes=image:1x3x32x32" in summary
    assert json.loads(trtq("qdq-to-dq q.onnx -o dq.onnx --json").out)["folded"] >= 8
    assert trtq("check dq.onnx").out.startswith("dq.onnx: ")
    line = "compare unet.onnx dq.onnx --data images --samples 2 --report c.html --json -q"
    comparison = json.loads(trtq(line).out)
    assert comparison["accuracy"]["sqnr_db"] > 20 and comparison["layers"]
    assert "Sensitivity by layer" in Path("c.html").read_text("utf-8")


def test_a_trtexec_line_builds_from_an_exported_table_and_only_once(trtq):
    trtq("calibrate unet.onnx --calib images --fast --export-table t.cache --table-version 10.3.0")
    line = (
        "build --onnx=unet.onnx --int8 --fp16 --calib=t.cache --saveEngine=m.engine "
        "--minShapes=image:1x3x32x32 --optShapes=image:2x3x32x32 --maxShapes=image:4x3x32x32 "
        "--memPoolSize=workspace:1024 --skipInference --useCudaGraph --if-stale --triton-repo repo"
    )
    report = json.loads(trtq(f"{line} --json").out)
    assert report == json.loads(Path("m.engine.json").read_text())
    assert report["calibration"]["source"] == "table" and report["timing"] is None
    assert report["engine"]["int8_mac_share"] > 0.9
    assert "max_batch_size: 4" in next(Path("repo").glob("*/config.pbtxt")).read_text()
    built = Path("m.engine").stat().st_mtime_ns
    assert "up to date" in trtq(line).out and Path("m.engine").stat().st_mtime_ns == built


def test_a_trtexec_line_with_no_calibration_is_told_what_to_add(trtq):
    assert "synthetic" in trtq("build --onnx=unet.onnx --int8 --saveEngine=m.engine", 2).err
    assert not Path("m.engine").exists()


def test_a_loader_that_prints_does_not_spoil_the_json(trtq):
    picture = np.asarray(Image.open("images/00.png")).transpose(2, 0, 1) / 255
    np.save("x.npy", picture)
    Path("loader.py").write_text(
        "import numpy\ndef load_data():\n    print('loading')\n    yield numpy.load('x.npy')\n"
    )
    streams = trtq("quantize unet.onnx --calib loader.py --fast --json -q")
    assert json.loads(streams.out)["calibration"]["samples"] == 1 and "loading" in streams.err


def test_bad_data_is_exit_2_and_leaves_nothing(trtq):
    Path("images/07.png").write_bytes(b"not a picture")
    streams = trtq("quantize unet.onnx --calib images", 2)
    assert "07.png" in streams.err and not streams.out
    assert sorted(path.name for path in Path().iterdir()) == ["images", "unet.onnx"]


def test_doctor_reports_in_both_forms(trtq):
    names = [item["name"] for item in json.loads(trtq("doctor --json").out)]
    text = trtq("doctor").out
    assert "GPU" in names and all(name in text for name in names)
