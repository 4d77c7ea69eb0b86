"""The cache, from the command line and the public functions."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtq
from tests.nets import Net, quantize, small_cnn
from trtq.cli.main import main

STORED = Path(__file__).parents[1] / "stored"


def export_again():
    model = onnx.load("model.onnx")
    onnx.helper.set_model_props(model, {"date": "2026-03-01"})
    model.graph.initializer.reverse()
    onnx.save(model, "model.onnx")


def snapshot():
    return {path: path.read_bytes() for path in Path("calib_cache").rglob("*") if path.is_file()}


@pytest.mark.parametrize("folder", [None, "my cache"])
def test_the_printed_command_brings_the_good_entry_back(folder, capfd):
    small_cnn(runs=24)
    np.save("trial.npy", np.load("calib.npz")["x"] * 85)
    quantize(output="good.onnx", cache_dir=folder)
    (warning,) = quantize(calib="trial.npy", cache_dir=folder).warnings
    assert main(shlex.split(warning.partition("To go back: ")[2])[1:]) == 0
    quantize(calib=None, cache_dir=folder)
    assert Path("int8.onnx").read_bytes() == Path("good.onnx").read_bytes()
    flags = ["--cache-dir", folder] if folder else []
    capfd.readouterr()
    assert main(["cache", "prune", *flags, "model.onnx", "--json"]) == 0
    assert [each["data"] for each in json.loads(capfd.readouterr().out)] == ["trial.npy"]
    assert main(["cache", "list", "--json", *flags]) == 0
    (entry,) = json.loads(capfd.readouterr().out)
    assert (entry["model"], entry["data"], entry["current"]) == ("model.onnx", "calib.npz", True)


def test_a_rerun_and_no_cache_leave_the_cache_as_it_is():
    small_cnn(runs=24)
    quantize()
    before = snapshot()
    assert quantize().warnings == quantize(method="max", cache=False).warnings == ()
    assert quantize(calib=None, cache=False).calibration.method == "auto"
    assert snapshot() == before


def test_the_datas_warnings_travel_with_the_entry():
    net = Net()
    pixels = net.rng.uniform(0, 255, (2, 3, 8, 8)).astype(np.float32)
    net.save(net.conv(net.input("x", (1, 3, 8, 8), pixels), cin=3))
    warnings = trtq.calibrate("model.onnx", calib="calib.npz").warnings
    assert any("raw pixels" in each for each in warnings)
    assert quantize(calib=None).warnings == warnings


def test_another_export_keeps_its_entry_its_plan_and_its_engine():
    small_cnn(runs=24)
    options = {"int8": True, "if_stale": True}
    trtq.build("model.onnx", "e.engine", calib="calib.npz", save_plan="plan.json", **options)
    before = snapshot()
    export_again()
    assert trtq.build("model.onnx", "e.engine", **options).up_to_date
    assert quantize(calib=None, plan="plan.json").accuracy.measured_with == "cache"
    assert quantize().warnings == () and snapshot() == before


def test_a_released_entry_is_kept_when_it_is_replaced():
    shutil.copytree(STORED / "format1", "calib_cache")
    shutil.copy(STORED / "format1/model.onnx", "model.onnx")
    quantize(calib=None, output="released.onnx")
    data = np.random.default_rng(0).standard_normal((24, 16, 8, 8), np.float32)
    warning = quantize(calib=data).warnings[-1]
    assert main(shlex.split(warning.partition("To go back: ")[2])[1:]) == 0
    quantize(calib=None)
    assert Path("int8.onnx").read_bytes() == Path("released.onnx").read_bytes()


def test_a_later_run_clears_what_a_killed_build_left(monkeypatch):
    small_cnn()
    Path("tmp").mkdir()
    monkeypatch.setenv("TMPDIR", os.path.abspath("tmp"))
    code = """
import os, trtq
from trtq.system import files
real = files.publish
files.publish = lambda a, b: os.kill(os.getpid(), 9) if b.suffix == ".engine" else real(a, b)
trtq.build("model.onnx", "e.engine")
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == -9
    assert os.listdir("tmp") and list(Path().glob(".*"))
    subprocess.run([sys.executable, "-m", "trtq", "quantize", "model.onnx"], check=True)
    assert not os.listdir("tmp") and not list(Path().glob(".*"))


@pytest.mark.parametrize(
    "flags",
    [
        {"min_shapes": "x:1x16x8x8", "opt_shapes": "x:4x16x8x8", "max_shapes": "x:8x16x8x8"},
        {"dims": ["batch=1:4:8", "batch=16"]},
    ],
)
def test_the_profiles_travel_with_the_entry_until_a_flag_overrules_them(flags):
    net = Net()
    net.save(net.conv(net.input("x", ("batch", 16, 8, 8), net.normal(24, 16, 8, 8))))
    wanted = quantize(**flags).profiles
    assert wanted[0]["x"].max == (8, 16, 8, 8)
    assert quantize(calib=None).profiles == wanted
    assert [each["x"].max[0] for each in quantize(calib=None, dims="batch=2").profiles] == [2]
