"""--io fp16."""

import numpy as np
import onnx
import pytest

import trtq
from tests import zoo
from tests.nets import Net, quantize, run, small_cnn, sqnr
from tests.pipeline.test_feedback import leaky_sum


def types(path="int8.onnx"):
    if path != "model.onnx":
        onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    constants = {tensor.name for tensor in graph.initializer}
    return {
        value.name: onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name
        for value in (*graph.input, *graph.output)
        if value.name not in constants
    }


def true_sqnr(path="int8.onnx"):
    kinds = types(path)
    data = {
        name: values.astype(kinds[name])
        for name, values in np.load("calib.npz").items()
        if name in kinds
    }
    return min(map(sqnr, run("model.onnx"), run(path, data)))


def test_no_cast_is_left_and_the_cached_figure_holds():
    net = Net(runs=24)
    x = net.op("Transpose", net.input("x", (1, 8, 8, 16)), perm=[0, 3, 1, 2])
    net.save(net.block(x, out="inner"), net.conv("inner", out="y"))
    plain, before = quantize(), true_sqnr()
    report = quantize(calib=None, io="fp16")
    assert types() == {"x": "float16", "inner": "float16", "y": "float16"}
    assert "Cast" not in {node.op_type for node in onnx.load("int8.onnx").graph.node}
    assert true_sqnr() == before and report.accuracy.sqnr_db == plain.accuracy.sqnr_db
    compared = trtq.compare("model.onnx", "int8.onnx", data="calib.npz")
    assert compared.accuracy.sqnr_db == pytest.approx(before, abs=0.2)


def test_integers_stay_and_tensors_can_be_chosen():
    net = Net(runs=24)
    ids = net.input("ids", (1, 12), net.rng.integers(0, 50, (24, 12)))
    rows = net.op("Gather", net.normal(50, 32), ids)
    y = net.op("Relu", net.linear(net.op("Add", rows, net.input("x", (1, 12, 32)))), out="y")
    net.save(y, net.op("Greater", y, 0.0, out="on"))
    quantize(io="fp16", fast=True)
    assert types() == {"ids": "int64", "x": "float16", "y": "float16", "on": "bool"}
    assert quantize(calib=None, io="fp16", io_tensors="y*").interface.fp16 == ("y",)
    with pytest.raises(trtq.InputError, match="'z' matches no input or output"):
        quantize(io="fp16", io_tensors="z")
    with pytest.raises(trtq.InputError, match="--io-tensors needs --io fp16"):
        quantize(io_tensors="y")


@pytest.mark.parametrize("precision", [{"int8": True}, {"fp16": True}, {}])
def test_what_fp16_would_harm_stays_fp32(precision):
    net = Net(runs=24)
    y = net.block(net.input(), out="y")
    angle = net.input("angle", (1, 4), 900 * net.normal(24, 4))
    norm = net.op("ReduceL2", y, axes=[1, 2, 3])
    outputs = [y, net.op("Mul", y, 1e6, out="huge"), net.op("Mul", y, 1e-6, out="faint")]
    outputs += [net.op("Div", y, norm, out="unit"), net.op("Sin", angle, out="wave")]
    net.save(*outputs)
    report = trtq.build("model.onnx", calib="calib.npz", io="fp16", save_onnx="m.onnx", **precision)
    halves = [name for name, kind in types("m.onnx").items() if kind == "float16"]
    assert halves == list(report.interface.fp16) == ["x", "y", "unit"]
    for name, cause in (("huge", "overflow"), ("faint", "digits"), ("angle", "exact")):
        assert any(f"{name!r} stays FP32" in w and cause in w for w in report.warnings)
    assert true_sqnr("m.onnx") > 25


def test_rounding_that_the_figure_has_not_seen_is_measured():
    net = Net(runs=24)
    x = net.input("x", data=100 + net.normal(24, 16, 8, 8) / 4)
    net.save(net.conv(net.op("Sub", x, 100.0)))
    plain, report = quantize(), quantize(io="fp16")
    assert report.accuracy.sqnr_db < plain.accuracy.sqnr_db - 6
    assert report.accuracy.sqnr_db == pytest.approx(true_sqnr(), abs=1)
    assert quantize(calib=None).accuracy.sqnr_db == plain.accuracy.sqnr_db
    assert quantize(calib=None, io="fp16").accuracy.sqnr_db == report.accuracy.sqnr_db
    quantize(min_sqnr=16)  # another entry, which has not seen that interface
    cached = quantize(calib=None, io="fp16")
    assert cached.accuracy.sqnr_db is None and "Pass --calib to measure" in cached.warnings[0]
    with pytest.raises(trtq.CheckError, match="with FP16 inputs and outputs"):
        quantize(io="fp16", min_sqnr=30)


def test_both_ends_of_a_state_have_one_type():
    leaky_sum()
    report = quantize(io="fp16", feedback="state_out=state")
    assert set(types().values()) == {"float16"} and report.accuracy.streamed
    compared = trtq.compare("model.onnx", "int8.onnx", data="calib.npz", feedback="state_out=state")
    assert compared.accuracy.sqnr_db == pytest.approx(report.accuracy.sqnr_db, abs=2.5)
    with pytest.raises(trtq.InputError, match="both must be FP16, or neither"):
        quantize(calib=None, io="fp16", io_tensors="state")


def test_a_state_stays_fp32_if_one_end_must():
    net = Net(runs=24)
    x, state = net.input("x", (1, 32)), net.input("state", (1, 32))
    y = net.op("Relu", net.linear(net.op("Add", x, state)), out="y")
    net.save(y, net.op("Mul", y, 1e6, out="state_out"))
    assert quantize(io="fp16").interface.fp16 == ("x", "y")


def test_tensorrt_8_gets_casts_around_its_fp32_graph():
    small_cnn(runs=24)
    plain, report = quantize(target="trt8"), quantize(calib=None, target="trt8", io="fp16")
    assert set(types().values()) == {"float16"} and trtq.check("int8.onnx", target="trt8") == []
    assert true_sqnr() == pytest.approx(plain.accuracy.sqnr_db, abs=1)
    assert report.accuracy.sqnr_db == pytest.approx(plain.accuracy.sqnr_db, abs=0.5)
    with pytest.raises(trtq.InputError, match="only in an engine that computes in FP16"):
        quantize(target="trt8", io="fp16", remainder="fp32")


@pytest.mark.parametrize("name", zoo.CASES)
def test_every_kind_of_graph(name):
    zoo.write(name)
    report = quantize(io="fp16", fast=True)
    own = types("model.onnx")
    assert types() == own | dict.fromkeys(report.interface.fp16, "float16")
    can_narrow = "float32" in own.values() and name not in ("tiny_values", "huge_values")
    assert bool(report.interface.fp16) == can_narrow
    assert true_sqnr() > 20


def test_a_quantized_model_gets_it_too():
    small_cnn(runs=24)
    quantize(output="first.onnx", target="trt8")
    report = trtq.quantize("first.onnx", "int8.onnx", calib="calib.npz", io="fp16")
    assert set(types().values()) == {"float16"} and len(report.interface.fp16) == 2
    assert true_sqnr() > 25
