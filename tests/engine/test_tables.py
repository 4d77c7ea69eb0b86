"""What the builder is told of a table, on doubles that are checked against the real bindings."""

import os
from pathlib import Path

import pytest

import trtq
from tests.doubles.clock import favour
from tests.doubles.plans import unpack
from tests.doubles.remote import on
from tests.nets import quantize, small_cnn
from trtq.cli.gpu_check import tables
from trtq.cli.gpu_check.verdicts import Lacking, Missed
from trtq.store.table import read_table


def build(model="model.onnx", **options):
    usual = {"int8": True, "calib": "calib.npz", "skip_inference": True}
    report = trtq.build(model, "a.engine", **usual | options)
    return report, *unpack(Path("a.engine").read_bytes())


@on("8.6", "10.3")
def test_int8_on_dla_needs_no_calibrator():
    small_cnn(runs=24)
    os.environ["DOUBLE_DLA_CORES"] = "1"
    report, asked, given = build(use_dla_core=0, exclude="second", save_onnx="kept.onnx")
    assert {"INT8", "FP16", "PREFER_PRECISION_CONSTRAINTS"} <= set(asked["flags"])
    assert not asked["strongly_typed"] and "table" not in asked
    assert not any("Quantize" in node.op_type for node in given.graph.node)
    ranges = {name: 127 * scale for name, scale in read_table("kept.cache").items()}
    assert asked["ranges"] == pytest.approx(ranges) and "second" in asked["pinned to fp16"]
    assert report.dla.refused == () and report.accuracy.sqnr_db > 25
    assert build(use_dla_core=0, calib="kept.cache", model="kept.onnx")[1]["ranges"]


@on("10.3")
def test_tensorrts_own_answer_is_reported():
    small_cnn(runs=24)
    os.environ |= {"DOUBLE_DLA_CORES": "1", "DOUBLE_NOT_ON_DLA": "third"}
    report = build(use_dla_core=0, allow_gpu_fallback=True)[0]
    assert report.dla.refused == ("third",) and any("'third'" in x for x in report.warnings)
    with pytest.raises(trtq.BuildError, match=r"'third'.*--allowGPUFallback"):
        build(use_dla_core=0)


@on("10.3")
def test_tensorrts_calibrator_keeps_the_pins_of_a_recovered_model():
    small_cnn(runs=24)
    quantize(output="table.onnx", as_table=True, exclude="first")
    for calib in ("calib.npz", "table.cache"):
        report, asked, _ = build("table.onnx", implicit=True, calib=calib)
        assert "first" in asked["pinned to fp16"] and asked["table"]
        assert [layer.precision for layer in report.layers] == ["fp16", "int8", "int8"]


@on("10.3")
def test_a_table_is_tuned_and_kept_up_to_date_like_any_variant():
    small_cnn(runs=24)
    os.environ["DOUBLE_DLA_CORES"] = "1"
    options = {"use_dla_core": 0, "if_stale": True}
    assert [build(**options)[0].up_to_date for _ in range(2)] == [False, True]
    assert not build(exclude="second", **options)[0].up_to_date
    favour({"*": 0.0})
    report = build(as_table=True, tune=True, skip_inference=False, duration=0, warm_up=0)[0]
    assert len(report.tuning.candidates) == 3 and report.table is not None


@on("11.4")
def test_int8_on_a_strongly_typed_dla_is_refused():
    import tensorrt

    tensorrt.__version__ = "11.4.1"
    small_cnn()
    with pytest.raises(trtq.InputError, match="only from Q/DQ"):
        build(use_dla_core=0)


@on("10.3")
def test_the_gpu_check_covers_tables_and_dla():
    assert "as simulated" in tables.on_the_gpu()
    with pytest.raises(Lacking, match="no DLA"):
        tables.on_dla()
    os.environ["DOUBLE_DLA_CORES"] = "1"
    assert "by TensorRT []" in tables.on_dla()
    os.environ["DOUBLE_NOT_ON_DLA"] = (
        trtq.quantize(tables.models.image_model(), dla=True).layers[0].name
    )
    with pytest.raises(Missed):
        tables.on_dla()
