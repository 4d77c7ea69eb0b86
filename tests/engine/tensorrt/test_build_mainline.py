"""The build path of mainline TensorRT, on the double: what the builder is asked to do."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtq
from tests.doubles import models
from tests.doubles.lean import install_lean_wheel
from tests.doubles.models import random, save
from tests.doubles.plans import unpack
from tests.doubles.remote import on
from trtq.engine.tensorrt.build.builder import (
    BuildRequest,
    ImplicitCalibration,
    build_engine,
    parses,
)
from trtq.engine.tensorrt.compat import find_backend
from trtq.graph.signature import ShapeRange
from trtq.graph.source import open_model
from trtq.options import DataOptions
from trtq.samples.loading import open_samples

DYNAMIC = ("n", 16, "h", 8)
PROFILE = {"x": ShapeRange((1, 16, 4, 8), (2, 16, 8, 8), (4, 16, 16, 8))}


def build(proto, precision="int8", options=None, **fields):
    """Returns what trtq reports, and what the builder recorded."""
    compiled = build_engine(
        BuildRequest(
            onnx=save(proto),
            output=Path("model.engine"),
            backend=find_backend(),
            options=trtq.BuildOptions(**(options or {})),
            precision=precision,
            **{"profiles": (), **fields},
        )
    )
    return compiled, unpack(Path("model.engine").read_bytes())[0]


@on("8.5", "8.6")
def test_8_is_weakly_typed_with_flags_and_pins():
    model = models.two_convs(DYNAMIC, quantized=True)
    compiled, asked = build(model, profiles=(PROFILE,), fp32_nodes=("b_node", "dq0_node"))
    assert asked["flags"] == ["FP16", "INT8", "OBEY_PRECISION_CONSTRAINTS", "TF32"]
    assert (asked["strongly_typed"], asked["pinned"]) == (False, ["b_node"])
    assert compiled.macs == {"a_node": 2 * 64 * 256 * 9, "b_node": 2 * 64 * 256}
    assert compiled.precisions == {"a_node": "int8", "b_node": "fp32"}
    assert (compiled.int8_mac_share, compiled.warnings) == (0.9, ())


@on("8.6")
def test_doc_strings_in_the_metadata_lose_no_name_and_no_pin():
    model = models.two_convs(quantized=True)
    for node in model.graph.node:
        node.doc_string = 'net.py(12): forward\n  y = x[0] | mask["a"]'
    model.graph.node[-1].name = "b | c"
    compiled, asked = build(model, fp32_nodes=("b | c", "r_node"))
    assert asked["pinned"] == ["r_node", "b | c"]
    assert compiled.precisions == {"a_node": "int8", "b | c": "fp32"}
    assert (compiled.int8_mac_share, compiled.warnings) == (0.9, ())


@on("10.3", "11.4")
def test_dla_gets_fp16_from_the_flag_or_else_from_the_types(version):
    import tensorrt

    os.environ["DOUBLE_DLA_CORES"] = "1"
    if version == "11.4":
        tensorrt.__version__ = "11.4.1"  # the first with DLA, and the same API
    options = {"fp16": True, "use_dla_core": 0, "skip_inference": True}
    trtq.build(save(models.two_convs()), "dla.engine", **options)
    asked, given = unpack(Path("dla.engine").read_bytes())
    assert asked["settings"]["default_device_type"] == "DLA"
    has_fp16_weights = any(each.data_type == models.HALF for each in given.graph.initializer)
    assert asked["strongly_typed"] == has_fp16_weights == (version == "11.4")
    assert ("FP16" in asked["flags"]) == (version == "10.3")


@on("8.6", "10.3")
def test_a_triton_config_has_the_engines_integers(version):
    nodes = [models.node("Neg", "ids", "minus")]
    model = models.model(nodes, {"ids": (models.INT64, [1, 2])}, {"minus": models.INT64})
    trtq.build(
        save(onnx.shape_inference.infer_shapes(model)),
        "ids.engine",
        triton_repo="repo",
        skip_inference=True,
    )
    with trtq.Engine("ids.engine") as engine:
        types = [f"TYPE_{spec.dtype.name.upper()}" for spec in engine.inputs + engine.outputs]
    assert re.findall(r"TYPE_\w+", Path("repo/model/config.pbtxt").read_text()) == types
    assert types[0] == ("TYPE_INT32" if version == "8.6" else "TYPE_INT64")


@on("10.3")
def test_the_layer_list_is_still_read_when_infer_shapes_raises():
    os.environ["DOUBLE_FAULT"] = "shapes"
    compiled, _ = build(models.two_convs(DYNAMIC, quantized=True), profiles=(PROFILE,))
    assert (compiled.int8_mac_share, compiled.warnings) == (0.9, ())


@on("8.6")
def test_an_fp32_remainder_sets_no_fp16_flag():
    options = {"hardware_compatibility_level": "ampere+"}
    _, asked = build(models.two_convs(quantized=True), options=options, remainder="fp32")
    assert asked["flags"] == ["INT8", "TF32"]
    assert asked["settings"]["hardware_compatibility_level"] == "AMPERE_PLUS"
    assert asked["parser_flags"] == ["NATIVE_INSTANCENORM"]


@on("10.16", "11.4")
def test_later_versions_are_strongly_typed_and_take_every_option():
    install_lean_wheel()
    options = {
        "workspace": 1.5,
        "builder_optimization_level": 0,
        "version_compatible": True,
        "hardware_compatibility_level": "sameComputeCapability",
    }
    model = models.two_convs(DYNAMIC, quantized=True)
    compiled, asked = build(model, options=options, profiles=(PROFILE,), fp32_nodes=("b_node",))
    assert (asked["strongly_typed"], asked["pinned"]) == (True, [])
    assert asked["flags"] == ["TF32", "VERSION_COMPATIBLE"]
    assert asked["pools"] == {"WORKSPACE": 3 << 19}
    assert asked["settings"]["builder_optimization_level"] == 0
    assert asked["settings"]["hardware_compatibility_level"] == "SAME_COMPUTE_CAPABILITY"
    assert asked["shapes"] == json.loads(json.dumps(PROFILE))
    assert list(compiled.precisions) == ["a_node", "b_node"]


@on("8.6", "10.3")
def test_a_missing_lean_runtime_is_named_before_the_samples_are_read(version):
    with pytest.raises(trtq.MachineError, match=f"libnvinfer_lean.so.{version.split('.')[0]}"):
        trtq.build(save(models.two_convs()), int8=True, calib="absent", version_compatible=True)
    os.environ["DOUBLE_FAULT"] = "library"
    with pytest.raises(trtq.MachineError, match=r"(?s)lacks one of its own libraries.*Reinstall"):
        trtq.build("model.onnx", fp16=True)


@on("8.6", "10.3")
def test_implicit_streams_the_commonest_shape_through_the_calibrator():
    path = save(models.two_convs(DYNAMIC))
    data = [{"x": random(1, 16, rows, 8, seed=i)} for i, rows in enumerate((4, 6, 4, 4))]
    with open_samples(data, open_model(path).inputs, DataOptions()) as samples:
        calibration = ImplicitCalibration(open_model(path), samples, None)
        compiled, asked = build(
            models.two_convs(DYNAMIC), profiles=(PROFILE,), calibration=calibration
        )
    wanted = [feed["x"].ravel().tolist() for feed in data if feed["x"].shape[2] == 4]
    assert sorted(batch["x"] for batch in asked["batches"]) == sorted(wanted)
    assert (asked["strongly_typed"], asked["flags"]) == (False, ["FP16", "INT8", "TF32"])
    assert compiled.int8_mac_share == 1
    assert "only the 3 of 4 runs" in compiled.warnings[0]


@on("10.3")
def test_implicit_takes_another_versions_table_to_dla():
    Path("old.cache").write_text("TRT-8502-EntropyCalibration2\nx: 3c010a14\n")
    calibration = ImplicitCalibration(open_model(models.two_convs()), None, Path("old.cache"))
    options = {"int8": True, "implicit": True, "use_dla_core": 1, "allow_gpu_fallback": True}
    with pytest.raises(trtq.MachineError, match="has 0 DLA cores"):
        build(models.two_convs(), options=options, calibration=calibration)
    os.environ["DOUBLE_DLA_CORES"] = "2"
    _, asked = build(models.two_convs(), options=options, calibration=calibration)
    assert asked["table"] == "TRT-100300-EntropyCalibration2\nx: 3c010a14\n"
    assert (asked["settings"]["default_device_type"], asked["settings"]["DLA_core"]) == ("DLA", 1)
    assert "GPU_FALLBACK" in asked["flags"] and not asked["batches"]
    other = models.two_convs(source="image")
    calibration = ImplicitCalibration(open_model(other), None, Path("old.cache"))
    with pytest.raises(trtq.InputError, match="made for another model"):
        build(other, options=options, calibration=calibration)


@on("8.6")
def test_an_error_that_the_builder_swallows_fails_the_build():
    nodes = [models.node("Neg", "ids", "minus")]
    model = models.model(nodes, {"ids": (models.INT64, [1, 2])}, {"minus": models.INT64})
    path = save(model)
    with open_samples(np.array([[2**40, 1]]), open_model(path).inputs, DataOptions()) as samples:
        calibration = ImplicitCalibration(open_model(path), samples, None)
        with pytest.raises(trtq.InputError, match="takes it as int32"):
            build(model, calibration=calibration)
    assert not Path("model.engine").exists()


@on("10.3")
def test_the_timing_cache_is_merged_and_never_fatal():
    cache = Path("timings.cache")
    cache.write_text('["earlier"]')
    os.environ["DOUBLE_CONCURRENT_CACHE"] = str(cache)
    compiled, asked = build(models.adder(), "fp32", timing_cache=cache)
    del os.environ["DOUBLE_CONCURRENT_CACHE"]
    assert (asked["timings"], compiled.warnings) == (["earlier"], ())
    assert json.loads(cache.read_text()) == ["earlier", "from another build", "sum_node"]

    cache.write_bytes(b"\xff damaged")
    assert "started a new one" in build(models.adder(), "fp32", timing_cache=cache)[0].warnings[0]
    assert json.loads(cache.read_text()) == ["sum_node"]

    compiled, _ = build(models.adder(), "fp32", timing_cache=cache / "not a folder")
    assert "was not updated" in compiled.warnings[0]


@on("10.3")
def test_an_unreadable_layer_list_costs_only_the_share():
    for os.environ["DOUBLE_FAULT"] in ("inspector crashes", "names only"):
        compiled, asked = build(models.two_convs(), "fp32")
        assert (compiled.int8_mac_share, compiled.precisions) == (None, {})
        assert list(compiled.macs) == ["a_node", "b_node"] and asked["strongly_typed"]
        assert "could not be read" in compiled.warnings[0]


@on("10.3")
def test_failures_and_crashes_become_build_errors():
    for os.environ["DOUBLE_FAULT"], message in (
        ("refuse", "(?s)insufficient workspace.*Raise --workspace"),
        ("crash", "crashed while building.*SIGSEGV"),
    ):
        with pytest.raises(trtq.BuildError, match=message):
            build(models.adder(), "fp32")


@on("8.6", "11.4")
def test_the_parsers_complaint_names_the_node(version):
    complaint = parses(save(models.unsupported()), find_backend(), trtq.BuildOptions())
    where = "node 0" if version == "8.6" else "node 'y_node' (Mystery)"
    assert complaint == f"{where}: Plugin not found"


def hang_the_builder():
    """The builder will write its process id to a pipe, and hold the pipe open while it lives."""
    os.mkfifo("pipe")
    os.environ.update(DOUBLE_FAULT="hang", DOUBLE_PIPE=os.path.abspath("pipe"))
    signal.alarm(120)  # only so that a failure ends


@on("10.3")
def test_ctrl_c_ends_the_builder():
    hang_the_builder()
    builders = []

    def interrupt():
        with open("pipe") as pipe:
            builders.append(int(pipe.readline()))
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            pipe.read()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        build(models.adder(), "fp32")
    with pytest.raises(ProcessLookupError):
        os.kill(builders[0], 0)


@on("10.3")
def test_the_builder_dies_with_its_parent():
    hang_the_builder()
    script = f"import runpy; m = runpy.run_path({__file__!r}); m['build'](m['models'].adder())"
    parent = subprocess.Popen([sys.executable, "-c", script])
    with open("pipe") as pipe:
        assert int(pipe.readline()) != parent.pid
        parent.kill()
        assert pipe.read() == ""
