"""Mistakes that end in a warning or exit 2, never in a traceback or a lost file."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtq
from tests.nets import small_cnn
from trtq import options
from trtq.cli.main import main
from trtq.engine.tensorrt.run.engine_file import open_engine_file
from trtq.report.page import render_page
from trtq.report.terminal import format_summary
from trtq.store.report_file import read_report


def test_samples_with_no_precision_get_a_warning():
    small_cnn()
    for keywords, warns in (({}, True), ({"fp16": True}, False)):
        report = trtq.build("model.onnx", calib="calib.npz", **keywords)
        assert any("--int8" in warning for warning in report.warnings) == warns


@pytest.mark.parametrize(
    "line",
    [
        "quantize model.onnx --calib set -o set/deep/a.npz",
        "quantize model.onnx --calib set -o set/new.npy",
        "quantize model.onnx --calib links --save-plan set/deep/a.npz",
        "quantize model.onnx --calib list.txt -o set/deep/a.npz",
        "quantize model.onnx --calib list.txt --samples 1 -o calib.npz",
        "quantize model.onnx --calib set --config c.json --report c.json",
        "calibrate model.onnx --calib set --export-table set/deep/a.npz --table-version 10.3.0",
        "build model.onnx --int8 --calib set --timing-cache set/deep/a.npz",
        "build model.onnx --int8 --calib set --if-stale --save-onnx set/deep/a.npz",
        "build model.onnx --plugins c.json -o c.json",
        "build model.onnx --plugins c.json -o c",
        "compare model.onnx model.onnx --data list.txt --config c.json --report c.json",
    ],
)
def test_no_input_can_be_an_output(line, capsys):
    small_cnn()
    Path("set/deep").mkdir(parents=True)
    shutil.copy("calib.npz", "set/deep/a.npz")
    Path("links").mkdir()
    Path("links/a.npz").symlink_to("../set/deep/a.npz")
    Path("list.txt").write_text("set/deep/a.npz\ncalib.npz\n")
    Path("c.json").write_text("# options\n")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert main(line.split()) == 2
    assert "also an input" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in before} == before


def test_an_output_may_lie_beside_the_samples_but_not_replace_one_in_a_python_list():
    small_cnn()
    assert trtq.quantize("model.onnx", "int8.onnx", calib=".", fast=True).output_bytes
    with pytest.raises(trtq.InputError, match="also an input"):
        trtq.quantize("model.onnx", "calib.npz", calib=["calib.npz"])


@pytest.mark.parametrize("digits", [20, 400, 5000])
def test_a_number_past_64_bits_is_refused_in_every_keyword(digits):
    huge = 10**digits
    for name in options.declared(options.BuildOptions):
        if name == "calib":
            continue
        for value in (huge, -huge, [huge, huge], {"x": [huge]}, {"x": huge}):
            if name in ("exclude", "include") and digits < 4300:
                continue  # any text is a pattern
            with pytest.raises(trtq.InputError):
                trtq.BuildOptions(
                    **{name: value, "int8": True} if name != "int8" else {name: value}
                )


@pytest.mark.parametrize("digits", [20, 400, 5000])
def test_a_number_past_64_bits_is_refused_in_every_flag(digits):
    small_cnn()
    huge = "9" * digits
    numeric = "samples pixel-scale mean std size pad-value device min-sqnr workspace warm-up "
    numeric += "duration iterations use-dla-core use-profile profile triton-version target"
    flags = [f"--{name}={huge}" for name in numeric.split()]
    flags += [f"--shapes=x:{huge}", f"--dims=n={huge}", f"--memPoolSize=workspace:{huge}"]
    for flag in flags:
        assert main(["build", "model.onnx", "--int8", "--triton-repo=r", flag]) == 2, flag[:30]
    table = ["--calib=calib.npz", "--export-table=t", f"--table-version={huge}.{huge}.0"]
    assert main(["calibrate", "model.onnx", *table]) == 2


def edits(data):
    """Copies of `data`, each with one value replaced."""
    yield from (None, "nan", "text\ud800", float("nan"), 1e308, 10**400, -1, 0, [], [[]], {}, True)
    keys = list(data) if isinstance(data, dict) else [0] if isinstance(data, list) and data else []
    for key in keys:
        for value in edits(data[key]):
            copy = data.copy()
            copy[key] = value
            yield copy


def test_an_edited_report_is_unreadable_or_prints():
    model = onnx.load(small_cnn())
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    onnx.save(model, "model.onnx")
    trtq.build("model.onnx", "m.engine", int8=True, calib="calib.npz", dims=["n=2", "n=1:2:4"])
    path, readable = Path("m.engine.json"), []
    for edited in edits(json.loads(path.read_text())):
        path.write_text(json.dumps(edited))
        open_engine_file(Path("m.engine")).backend_name("auto")
        readable.append(report := read_report(path))
        if report is not None:
            assert format_summary(report) and render_page(report).encode()
    assert 0 < readable.count(None) < len(readable)
    path.write_text('{"format": 1, "model": "m", "accuracy": {"sqnr_db": NaN}}')
    assert "unreadable" in trtq.build("model.onnx", "m.engine", int8=True, if_stale=True).stale


@pytest.mark.parametrize(
    "arguments",
    [
        ["quantize", "a\nforged.onnx", "--calib", "calib.npz", "--include", "*", "-v"],
        ["quantize", "a\nforged.onnx", "-o", "q.onnx"],
        ["quantize", "a\nforged.onnx", "--calib", "set"],
        ["quantize", "a\nforged.onnx", "--shapes", "nothing:1"],
        ["quantize", "a\nforged.onnx", "--calib", "no\nforged", "-v"],
        ["build", "a\nforged.onnx", "--if-stale", "-o", "b\nforged.engine"],
        ["build", "a\nforged.onnx", "--triton-repo", "repo"],
        ["check", "a\nforged.onnx"],
        ["bench", "b\nforged.engine"],
    ],
    ids=lambda words: " ".join(words).replace("\n", ""),
)
def test_a_name_with_a_line_break_stays_on_its_line(arguments, capsys):
    model = onnx.load(small_cnn())
    model.graph.input[0].name = model.graph.node[0].input[0] = "x\nforged"
    model.graph.node[0].name = "first\r\nforged"
    onnx.save(model, "a\nforged.onnx")
    Path("set").mkdir()
    np.save("set/one.npy", np.load("calib.npz")["x"])
    Path("set/stray\nforged.txt").touch()
    assert main(arguments) in (0, 2)
    printed = "".join(capsys.readouterr())
    assert "\\nforged" in printed and "\nforged" not in printed
