"""Each check passes on a TensorRT that is right, and fails on the fault that it looks for."""

import os
from types import SimpleNamespace

import pytest

import trtq
from tests.doubles.cards import install_gpu
from tests.doubles.lean import install_lean_wheel
from tests.doubles.remote import on
from trtq.cli.gpu_check import arithmetic, calibration, models, runtime, speed
from trtq.cli.gpu_check.verdicts import Lacking, Missed
from trtq.engine.tensorrt.compat import find_backend
from trtq.engine.tensorrt.run import bench


def script_the_wall_clock():
    """Each run that the device has finished is a tenth of a second."""
    from tests.doubles.runtime import runs

    bench.time = SimpleNamespace(perf_counter=lambda: len(runs) / 10)


@on("8.6", "10.16")
def test_a_clamp_that_stops_one_code_short_is_found():
    assert arithmetic.clamp().count("-128 to 127") == 3
    os.environ["DOUBLE_FAULT"] = "clamp"
    with pytest.raises(Missed, match="-127 to 127 after a Gemm"):
        arithmetic.clamp()


@on("10.16")
def test_the_fp8_checks_say_what_the_card_takes():
    install_gpu((8, 9))
    assert "of MACs in FP8" in arithmetic.fp8()
    assert "[64] fuse" in arithmetic.fp8_attention()
    assert arithmetic.fp8_with_int8().startswith("refused: ")
    install_gpu((12, 0))
    assert "50.0% of MACs in FP8, 50.0% of MACs in INT8" in arithmetic.fp8_with_int8()


@on("11.4")
def test_dla_and_the_lean_runtime_are_checked_where_they_are():
    with pytest.raises(Lacking, match="no lean runtime"):
        arithmetic.version_compatible()
    install_lean_wheel()
    assert "dB against the float model" in arithmetic.version_compatible()
    import tensorrt

    tensorrt.__version__ = "11.4.1"
    os.environ["DOUBLE_DLA_CORES"] = "1"
    said = arithmetic.dla_with_pairs()
    assert said.startswith("builds"), said


@on("8.6", "rtx")
def test_the_checks_of_shapes_pass():
    assert "4 of 4 feeds right" in runtime.profiles()
    assert "tells (3, 4)" in runtime.shape_tensors()


@on("10.3")
def test_the_calibrators_checks_run_and_the_doubles_scales_do_not_pass_for_tensorrts():
    assert calibration.streaming() == "8 of 8 batches intact"
    assert "of MACs in INT8" in calibration.implicit()
    with pytest.raises(Missed, match="TensorRT's cache has only 1 of"):
        calibration.calibrator()


@on("rtx")
def test_kernels_that_change_after_the_first_run_are_found():
    script_the_wall_clock()
    assert "1.000 ms at once" in speed.settled_kernels()
    os.environ["DOUBLE_FAULT"] = "lazy"
    with pytest.raises(Missed, match=r"3.000 ms at once.* 1.000 ms after"):
        speed.settled_kernels()


@on("10.3")
def test_an_engine_is_within_the_noise_of_its_copy():
    script_the_wall_clock()
    assert "differ by 0.0%, and --tune allows 3.0%" in speed.timing_noise()


def test_a_real_compiler_takes_the_models_that_are_built_as_written():
    rtx = find_backend("rtx")
    clamps = arithmetic.build_as_written(models.clamps(in_fp16=True), rtx, "int8")
    assert clamps.mac_share == {"int8": 1}
    mixed = models.quantized_convolutions(["int8", "fp8"])
    assert arithmetic.build_as_written(mixed, rtx, "fp8").mac_share == {"int8": 0.5, "fp8": 0.5}
    attention = arithmetic.build_as_written(models.fp8_attention([40, 64]), rtx, "fp8")
    assert attention.mac_share == {"fp8": 1}


@pytest.mark.parametrize("name", ["int8", "fp8", "int4"])
def test_a_real_compiler_gives_each_format_most_of_its_model(name):
    model, samples = models.image_model(), models.images()
    if name == "int4":
        model, samples = models.two_products(), models.noise(64, 8, 256)
    report = trtq.build(model, calib=samples, min_sqnr=10, skip_inference=True, **{name: True})
    assert report.engine.mac_share[name] > 0.5


def test_the_timed_network_is_large_and_a_real_compiler_keeps_it_in_int8():
    report = speed.build_wide_network((16, 3, 56, 56), baseline=False)
    assert sum(layer.macs for layer in report.layers) > 300e9
    assert report.engine.int8_mac_share > 0.9
