"""What earlier releases stored opens with the same result. The files are never made again."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import trtq
from tests.nets import Result, worst_sqnr
from trtq.engine.tensorrt.compat import find_backend
from trtq.graph.source import open_model
from trtq.passes.normalize.load import load_standard, simplify
from trtq.store.report_file import read_report

STORED = Path(__file__).parents[1] / "stored"
FORMAT1 = STORED / "format1"
BRANCHED = FORMAT1 / "branched.onnx"  # opset 11, nameless nodes, and every kind of recovery
FORMAT3 = STORED / "format3"  # a ConvTranspose that TensorRT 8 must spare
FORMATS = STORED / "formats"  # one model in INT8, FP8, both and INT4


def numbers_in(path):
    """A digest of the scales, codes and biases, whatever else a later lowering writes."""
    arrays = (np.ascontiguousarray(array + 0) for array in Result(path).constants.values())
    contents = sorted({array.tobytes() for array in arrays if array.dtype != np.int64})
    return hashlib.sha256(b"".join(contents)).hexdigest()[:16]


@pytest.mark.parametrize("folder", ["format1", "format2"])
@pytest.mark.parametrize(
    ("target", "released"), [("trt10", "64084c93d39c4d96"), ("trt8", "71891e760e61c3b1")]
)
def test_an_entry_and_a_plan_give_what_the_first_release_wrote(folder, target, released):
    cached = trtq.quantize(BRANCHED, "int8.onnx", cache_dir=STORED / folder, target=target)
    plan = STORED / folder / "branched.plan.json"
    trtq.quantize(BRANCHED, "planned.onnx", plan=plan, target=target)
    assert numbers_in("int8.onnx") == numbers_in("planned.onnx") == released
    # The stored figure is not of TensorRT 8's one scale for the ConvTranspose.
    assert cached.accuracy.sqnr_db == (65.12 if target == "trt10" else None)


@pytest.mark.parametrize(
    ("model", "report"), [("model.onnx", "report.json"), ("branched.onnx", "branched.report.json")]
)
def test_a_report_reads_back_as_its_entry_describes_it(model, report):
    stored = read_report(FORMAT1 / report)
    cached = trtq.quantize(FORMAT1 / model, "int8.onnx", cache_dir=FORMAT1)
    assert [(x.name, x.precision, x.reason, x.sqnr_db) for x in stored.layers] == [
        (x.name, x.precision, x.reason, x.sqnr_db) for x in cached.layers
    ]
    assert (stored.ranges, stored.profile) == (cached.ranges, cached.profile)
    assert stored.calibration.recovery == cached.calibration.recovery
    assert stored.accuracy.outputs == cached.accuracy.outputs


@pytest.mark.parametrize(
    ("name", "flags", "written", "sqnr_db"),
    [
        ("int8", ["int8"], "d502b27ce5c083ba", 45.95),  # with both kinds of shift
        ("fp8", ["fp8"], "db96e626ed7041f9", 24.45),
        ("mixed", ["fp8", "int8"], "3d6af8716003e18d", 45.81),
        ("int4", ["int4"], "4cf2196794f2d49c", 43.13),
    ],
)
def test_one_entry_and_its_plans_give_what_each_format_wrote(name, flags, written, sqnr_db):
    model, options = FORMATS / "model.onnx", dict.fromkeys(flags, True)
    cached = trtq.quantize(model, "cached.onnx", cache_dir=FORMATS, target="blackwell", **options)
    trtq.quantize(model, "planned.onnx", plan=FORMATS / f"{name}.plan.json", target="blackwell")
    assert numbers_in("cached.onnx") == numbers_in("planned.onnx") == written
    assert (cached.accuracy.sqnr_db, cached.accuracy.measured_with) == (sqnr_db, "cache")


def test_a_report_keeps_its_format():
    stored = read_report(FORMATS / "int4.report.json")
    assert stored.calibration.format == "int4"
    assert [layer.precision for layer in stored.layers] == ["fp16", "int4", "fp16", "int4"]


def test_an_entrys_statistics_still_draw_other_plans():
    model = FORMAT1 / "model.onnx"
    report = trtq.quantize(model, "int8.onnx", cache_dir=FORMAT1, method="max", exclude="Conv_0")
    assert (report.calibration.method, Result().int8) == ("max", ["Conv_4", "Conv_8"])
    data = {"x": np.random.default_rng(0).standard_normal((8, 16, 8, 8), np.float32)}
    assert worst_sqnr(model, data=data) > 28


def test_an_old_entry_is_measured_again_when_there_are_samples():
    shutil.copytree(FORMAT1, "calib_cache")
    data = np.random.default_rng(0).standard_normal((8, 16, 8, 8), np.float32)
    report = trtq.quantize(FORMAT1 / "model.onnx", "int8.onnx", calib=data)
    assert report.accuracy.sqnr_low_db is not None and len(Result().int8) == 3


def test_an_edit_of_an_old_plan_is_followed():
    plan = json.loads((FORMAT1 / "branched.plan.json").read_text())
    plan["layers"][0]["precision"] = "FP32"
    Path("plan.json").write_text(json.dumps(plan))
    first, second, *_ = trtq.quantize(BRANCHED, plan="plan.json").layers
    assert (first.precision, first.reason) == ("fp32", "--plan")
    assert (second.precision, second.reason) == ("int8", "weighted layer")


def test_an_engine_of_the_first_release_is_built_once_more():
    """The plan itself is too large to keep here, so its report vouches for a stand-in."""
    report = json.loads((FORMAT1 / "branched.report.json").read_text())
    Path("old.engine").write_bytes(b"engine")
    report["fingerprint"]["engine"] = hashlib.sha256(b"engine").hexdigest()
    report["fingerprint"]["tensorrt"] = str(find_backend())
    Path("old.engine.json").write_text(json.dumps(report))
    shutil.copytree(FORMAT1, "calib_cache")
    builds = [trtq.build(BRANCHED, "old.engine", int8=True, if_stale=True) for _ in range(2)]
    assert [each.up_to_date for each in builds] == [False, True]


def test_the_names_that_plans_use_never_change():
    graph = simplify(load_standard(open_model(BRANCHED)))
    released = json.loads((FORMAT1 / "branched.names.json").read_text())
    assert [node.name for node in graph.nodes] == released["nodes"]
    assert [tensor.name for node in graph.nodes for tensor in node.outputs] == released["tensors"]


@pytest.mark.parametrize(("target", "layers"), [("trt10", 3), ("rtx", 3), ("trt8", 2)])
def test_format_3_has_a_figure_and_the_guards_moves_for_each_target(target, layers):
    report = trtq.quantize(FORMAT3 / "model.onnx", "int8.onnx", cache_dir=FORMAT3, target=target)
    assert len(Result().int8) == layers
    assert report.accuracy.sqnr_db == {3: 32.37, 2: 34.03}[layers]


def test_format_3_has_an_fp16_result():
    report = trtq.build(FORMAT3 / "model.onnx", "a.engine", fp16=True, cache_dir=FORMAT3)
    assert report.accuracy.sqnr_db == 63.66
