"""What `build` and `compare` add where an engine can run: on the double, with the real pycuda."""

import os
from pathlib import Path

import numpy as np
import pytest

import trtq
from tests.doubles.remote import CALIBRATING, on
from tests.nets import Net, Result, small_cnn
from trtq.engine import compiling, on_gpu
from trtq.engine.tensorrt.run.engine import Engine
from trtq.report.terminal import format_summary

QUICK = {"duration": 0.01, "warm_up": 0, "calib": "calib.npz", "int8": True}


@on("8.6", "10.16", "11.4", "rtx")
def test_build_verifies_times_and_compares_with_fp16(version):
    small_cnn(runs=24)
    report = trtq.build("model.onnx", baseline=True, save_onnx="int8.onnx", **QUICK)
    assert report.target == ("trt8" if version == "8.6" else "trt10")
    assert trtq.check("int8.onnx", target=report.target) == []
    assert (report.accuracy.measured_with, report.accuracy.held_out) == ("engine", True)
    assert 25 < report.accuracy.sqnr_db < 60
    assert report.timing.engine == "model.int8.engine"
    assert report.timing.median_ms > 0 and report.baseline.median_ms > 0
    assert "FP16 takes" in format_summary(report)
    comparison = trtq.compare("model.onnx", report.output, data="calib.npz")
    assert comparison.accuracy.sqnr_db == pytest.approx(report.accuracy.sqnr_db, abs=2)
    assert len(comparison.layers) == 3


@on("10.16")
def test_an_engine_that_misses_the_target_is_not_kept():
    small_cnn()
    real = Engine.__call__
    Engine.__call__ = lambda self, feed: {k: v * 0.5 for k, v in real(self, feed).items()}
    with pytest.raises(trtq.CheckError, match=r"in the engine, .* reaches 6"):
        trtq.build("model.onnx", **QUICK)
    assert not list(Path().glob("*engine*"))
    assert trtq.build("model.onnx", skip_inference=True, **QUICK).timing is None


@on("10.16")
def test_a_failed_build_leaves_the_calibration_and_the_saved_model():
    small_cnn()
    os.environ["DOUBLE_FAULT"] = "refuse"
    with pytest.raises(trtq.BuildError):
        trtq.build("model.onnx", save_onnx="int8.onnx", **QUICK)
    assert "QuantizeLinear" in Result().ops
    del os.environ["DOUBLE_FAULT"]
    report = trtq.build("model.onnx", int8=True, skip_inference=True)
    assert report.calibration.source == "cache"


@on("8.6", "10.16")
def test_an_engine_that_fails_to_run_is_kept():
    small_cnn()
    os.environ["DOUBLE_FAULT"] = "execute"
    report = trtq.build("model.onnx", **QUICK)
    assert Path(report.output).stat().st_size == report.output_bytes
    assert (report.accuracy.measured_with, report.timing) == ("simulation", None)
    for consequence in ("the engine's accuracy was not measured: ", "the engine was not timed: "):
        assert any(warning.startswith(consequence) for warning in report.warnings)


@on("10.16")
def test_an_error_of_any_type_while_timing_leaves_the_engine_and_its_accuracy():
    def run_out_of_memory(*_):
        raise MemoryError

    small_cnn()
    on_gpu.time_engines = run_out_of_memory
    report = trtq.build("model.onnx", **QUICK)
    assert Path(report.output).exists()
    assert (report.accuracy.measured_with, report.timing) == ("engine", None)
    assert "the engine was not timed: MemoryError" in report.warnings


@on("10.16")
def test_without_its_baseline_the_engine_is_timed_alone():
    real = compiling.compile_engine

    def refuse_fp16(*arguments, precision, **keywords):
        if precision == "fp16":
            raise trtq.BuildError("no tactic")
        return real(*arguments, precision=precision, **keywords)

    small_cnn()
    compiling.compile_engine = refuse_fp16
    report = trtq.build("model.onnx", baseline=True, **QUICK)
    assert report.timing.median_ms > 0 and report.baseline is None
    assert any(
        w.startswith("the engine was not compared with FP16: no tactic") for w in report.warnings
    )


@on(*CALIBRATING)
def test_implicit_hands_tensorrt_the_float_model_and_the_samples():
    net = Net()
    net.save(net.conv(net.block(net.input("x", ("n", 16, 8, 8), net.normal(8, 16, 8, 8)))))
    report = trtq.build("model.onnx", implicit=True, save_onnx="int8.onnx", **QUICK)
    assert "QuantizeLinear" not in Result().ops
    assert Result().type_of(report.layers[0].name) == np.float32
    assert (report.calibration.source, report.accuracy.measured_with) == ("data", "engine")
    assert not Path("calib_cache").exists()


@on("10.16")
def test_samples_outside_the_profile_leave_the_simulated_figure():
    net = Net()
    net.save(net.conv(net.block(net.input("x", (1, 16, "h", 8), net.normal(8, 16, 8, 8)))))
    report = trtq.build("model.onnx", shapes="x:1x16x32x8", **QUICK)
    assert report.accuracy.measured_with == "simulation"
    assert report.timing.shapes == {"x": (1, 16, 32, 8)}
