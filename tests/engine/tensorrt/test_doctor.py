"""`diagnose` on machines that are whole, bare and broken."""

import os
import sys

import pytest

import trtq
from tests.doubles import models
from tests.doubles.remote import WHEELS_ONLY, on
from trtq.engine.tensorrt import jetson
from trtq.engine.tensorrt.doctor import diagnose


def by_name():
    return {found.name: found for found in diagnose()}


@on("10.3")
def test_with_a_gpu_every_command_works():
    found = by_name()
    assert found["GPU"].detail == "Host Memory (sm_86), with a driver for CUDA 13.0"
    assert (found["TensorRT"].detail, found["pycuda"].detail) == ("10.3.0", "2026.1")
    assert found["cuda-bindings"].ok and found["CUDA calls"].detail == "work, through pycuda"
    assert "its wheel is for CUDA 12, which the driver runs" in found["TensorRT's Builder"].detail
    assert all(each.ok for name, each in found.items() if name.startswith("trtq "))


@on(WHEELS_ONLY[0])
def test_wheels_alone_do_all_but_the_calibrator():
    os.environ["DOUBLE_DRIVER_CUDA"] = "12020"
    found = by_name()
    assert found["CUDA calls"].detail == "work, through cuda-bindings"
    assert found["trtq build"].ok and found["trtq bench, and running engines"].ok
    assert found["trtq build --implicit"].detail == "needs pycuda"


@on(WHEELS_ONLY[1])
def test_wheels_for_cuda_13_on_an_older_driver_are_named_with_their_replacements():
    plan = models.save_plan(models.adder())
    os.environ["DOUBLE_DRIVER_CUDA"] = "12040"
    found = by_name()
    builder = found["TensorRT's Builder"]
    assert found["TensorRT"].ok and not builder.ok
    assert (
        "error: 35; its wheel is for CUDA 13, and the driver supports CUDA 12.4" in builder.detail
    )
    assert builder.remedy == "pip uninstall -y tensorrt-cu13-bindings && pip install tensorrt-cu12"
    assert found["trtq build"].remedy == builder.remedy
    assert found["cuda-bindings"].remedy.endswith('"cuda-bindings>=12.8,<13"')
    with pytest.raises(trtq.MachineError, match="pip install tensorrt-cu12"):
        trtq.build(models.save(models.adder()))
    with pytest.raises(trtq.MachineError, match="no cuda-bindings for the driver's CUDA 12"):
        trtq.Engine(plan)


@on("10.3")
def test_what_fails_in_use_fails_in_doctor_and_neither_points_at_the_other():
    plan = models.save_plan(models.adder())
    os.environ.update(DOUBLE_FAULT="start", DOUBLE_OUT_OF_MEMORY="1")
    found = by_name()
    remedy = found["TensorRT's Builder"].remedy
    assert remedy.startswith("the wheel fits the driver")
    assert "cuMemAlloc failed" in found["CUDA calls"].detail
    for attempt in (lambda: trtq.Engine(plan), lambda: trtq.build(models.save(models.adder()))):
        with pytest.raises(trtq.MachineError, match=f"(?s)cannot start.*{remedy}"):
            attempt()


def test_a_jetson_with_cores_offline_explains_onnx_runtimes_abort(tmp_path, monkeypatch):
    for name, text in (("release", "# R36"), ("present", "0-7\n"), ("online", "0-3,6\n")):
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(jetson, "_RELEASE", tmp_path / "release")
    monkeypatch.setattr(jetson, "_CPUS", tmp_path)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "onnxruntime.py").write_text("import os; os.abort()")
    monkeypatch.syspath_prepend(tmp_path / "site")
    found = by_name()
    assert "cores 4, 5, 7 are offline" in found["Jetson"].detail
    assert "SIGABRT" in found["ONNX Runtime"].detail
    assert "nvpmodel" in found["ONNX Runtime"].remedy
    (tmp_path / "online").write_text("0-7\n")
    assert jetson.offline_cores() == []


def test_broken_and_missing_pieces_each_get_a_remedy(tmp_path, monkeypatch):
    site = tmp_path / "site"
    site.mkdir()
    (site / "tensorrt.py").write_text("import os; os.abort()")
    (site / "onnxruntime.py").write_text("get_available_providers = list")
    listed = site / "onnxruntime_gpu-1.23.0.dist-info"
    listed.mkdir()
    (listed / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.23.0\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.delitem(sys.modules, "tensorrt", raising=False)
    for module in ("tensorrt_rtx", "pycuda"):
        monkeypatch.setitem(sys.modules, module, None)
    found = by_name()
    assert "SIGABRT" in found["TensorRT"].detail
    assert "installed over onnxruntime-gpu" in found["ONNX Runtime on CUDA"].detail
    assert found["TensorRT-RTX"].remedy.endswith("pip install tensorrt-rtx")
    assert found["pycuda"].remedy == "pip install pycuda"
    assert not found["trtq build"].ok and found["onnx"].ok
    assert all(bool(each.remedy) != each.ok for each in found.values())
