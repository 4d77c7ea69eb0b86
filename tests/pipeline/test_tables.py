"""--as-table, --dla and the bare table, judged by reading their files back."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtq
from tests.commands.test_quantize import random_graph
from tests.nets import Net, Result, interface, quantize, small_cnn, small_mlp, worst_sqnr
from tests.plan.test_attention_blocks import transformer
from trtq.graph.source import open_model
from trtq.report.terminal import format_next_step
from trtq.store.table import read_table


def as_table(**options):
    return quantize(output="table.onnx", **{"as_table": True} | options)


def read_back(model="table.onnx", table="table.cache"):
    trtq.quantize(model, "int8.onnx", calib=table, cache=False)
    return worst_sqnr()


def uneven():
    """Its first layer's channels differ a thousandfold, which one scale cannot hold."""
    net, gains = Net(runs=32, spread=1), np.geomspace(0.03, 30, 16)
    x = net.block(net.input(), size=1, name="before")
    first = net.normal(16, 16, 1, 1) * gains[:, None, None, None]
    x = net.op("Relu", net.op("Conv", x, first, name="first"), out="uneven")
    net.save(net.op("Conv", x, net.normal(16, 16, 1, 1) / gains[:, None, None], name="second"))


def test_the_model_is_float_and_holds_the_recovery():
    uneven()
    report = as_table()
    ops = [[node.op_type for node in onnx.load(p).graph.node] for p in ("model.onnx", "table.onnx")]
    assert ops[0] == ops[1] and interface("table.onnx") == interface("model.onnx")
    assert {layer.precision for layer in report.layers} == {"int8"}
    assert (report.table.path, report.calibration.format) == ("table.cache", "int8")
    assert 25 < report.accuracy.sqnr_db < read_back() + 1


def test_tensorrt_would_find_the_weights_on_its_grid():
    small_cnn(runs=32)
    report = as_table()
    assert any("re-rounded" in each for each in report.calibration.recovery)
    result = Result("table.onnx")
    for node in (node for node in result.model.graph.node if node.op_type == "Conv"):
        weight = result.constants[node.input[1]]
        codes = 127 * weight / np.abs(weight).max((1, 2, 3), keepdims=True)
        assert np.abs(codes - np.rint(codes)).max() < 1e-3


def test_one_entry_serves_qdq_tables_and_dla():
    small_cnn(runs=24)
    usual, first = quantize(), as_table(save_plan="plan.json")
    scales = read_table("table.cache")
    for options in ({}, {"plan": "plan.json"}, {"dla": True, "target": "8.6"}):
        again = as_table(calib=None, **options)
        assert again.accuracy.sqnr_db == first.accuracy.sqnr_db
        assert read_table("table.cache") == scales
    assert quantize(calib=None).accuracy.sqnr_db == usual.accuracy.sqnr_db


def test_the_guard_holds_the_tables_own_figure_and_its_layers_are_pinned():
    small_cnn(runs=24)
    floor = as_table().accuracy.sqnr_low_db + 1
    report = as_table(min_sqnr=floor)
    spared = [layer.name for layer in report.layers if layer.spared]
    assert spared and report.accuracy.sqnr_low_db >= floor
    assert all(f"{name}:fp16" in format_next_step(report) for name in spared)
    assert read_back() > floor and set(spared).isdisjoint(Result().int8)


def test_a_layer_between_int8_ones_stays_float_when_read_back():
    small_cnn(runs=24)
    assert "second" in as_table(exclude="second").table.fp16_pins
    read_back()
    assert Result().int8 == ["first", "third"]


def test_what_follows_the_last_layer_has_no_scale():
    """As a detector's boxes and scores, which one scale would not hold together."""
    net = Net(runs=24, spread=1)
    x = net.block(net.input())
    boxes = net.op("Mul", net.op("Tanh", net.conv(x)), 300.0, name="boxes")
    scores = net.op("Sigmoid", net.conv(x, out="logits"), name="scores")
    net.save(net.op("Concat", boxes, scores, axis=1, name="joined", out="y"))
    report = as_table(dla=True)
    assert {"boxes", "scores", "joined"} <= {*report.table.fp16_pins, *report.fp32_pins}
    assert "y" not in read_table("table.cache") and "logits" in read_table("table.cache")


def test_on_dla_pools_and_concats_have_one_scale_and_no_tensor_lacks_one():
    net = Net(runs=24, spread=1)
    x = net.conv(net.input(), out="a")
    pooled = net.op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, out="b")
    x = net.op("Concat", pooled, net.op("Sigmoid", net.conv(x), out="c"), axis=1, out="d")
    x = net.op("HardSwish", net.conv(x, cin=32))
    net.save(net.conv(net.op("MaxPool", x, kernel_shape=[9, 9], pads=[4] * 4)))
    report = as_table(as_table=False, dla=True)
    scales, graph = read_table("table.cache"), onnx.load("table.onnx").graph
    assert len({scales[name] for name in "abcd"}) == 1
    assert set(scales) == {"x", *(node.output[0] for node in graph.node)}
    assert (report.dla.regions, report.dla.mac_share, report.dla.gpu_nodes) == (1, 1, ())
    assert "--useDLACore=0" in format_next_step(report)
    assert 20 < report.accuracy.sqnr_db < read_back() + 1
    as_table()
    assert read_table("table.cache")["b"] < read_table("table.cache")["a"]


@pytest.mark.parametrize(
    ("target", "header"), [("8.6", "8602"), ("8.6.1", "8601"), ("10.7", "100700"), (None, "100300")]
)
def test_the_header_is_the_targets(target, header):
    small_mlp()
    as_table(target=target, fast=True)
    assert Path("table.cache").read_text().startswith(f"TRT-{header}-")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": "rtx"}, "reads no calibration table"),
        ({"target": "11.0"}, "reads no calibration table"),
        ({"dla": True, "target": "10.16"}, "has no DLA"),
        ({"dla": True, "target": "11.4.1"}, "only from Q/DQ"),
        ({"fp8": True}, "--fp8"),
        ({"io": "fp16"}, "--io"),
        ({"plan": "plan.json"}, "made for Q/DQ"),
        ({"calib": None}, "none for INT8 TABLE"),
        ({"model": "int8.onnx"}, "already quantized"),
    ],
)
def test_what_a_table_cannot_do_is_refused(options, words):
    uneven()
    quantize(save_plan="plan.json")
    with pytest.raises(trtq.InputError, match=words):
        as_table(**options)
    assert not list(Path().glob("table.*"))


def export(**options):
    table = {"export_table": "bare.cache", "table_version": "10.3.0"}
    return trtq.calibrate("model.onnx", calib="calib.npz", **table, **options)


def test_a_bare_table_leaves_out_what_the_guard_spares():
    uneven()
    report = export(min_sqnr=20)
    assert "uneven" not in read_table("bare.cache")
    assert 20 < report.accuracy.table_sqnr_db < read_back("model.onnx", "bare.cache") + 1
    assert "before" in Result().int8 and "second" not in Result().int8


def test_a_bare_table_with_no_int8_left_is_not_written():
    uneven()
    with pytest.raises(trtq.CheckError, match="--as-table"):
        export(min_sqnr=50)
    assert not Path("bare.cache").exists()


def test_the_report_names_the_pins():
    small_cnn(runs=24)
    report = as_table(exclude="first", report="report.json")
    assert json.loads(Path("report.json").read_text())["table"]["fp16_pins"][0] == "first"
    assert open_model("table.onnx").inputs == open_model(report.model).inputs


@pytest.mark.parametrize("seed", range(6))
def test_random_graph(seed):
    random_graph(seed)
    report = as_table(dla=bool(seed % 2))
    assert interface("table.onnx") == interface("model.onnx")
    assert 15 < report.accuracy.sqnr_db < read_back() + 1.5


def test_a_transformers_stream_and_attention_stay_float():
    transformer()
    report = as_table()
    assert {"scores", "mix"} <= {*report.table.fp16_pins, *report.fp32_pins}
    assert 25 < report.accuracy.sqnr_db < read_back() + 1.5


def test_made_up_scales_give_a_whole_table():
    small_cnn()
    as_table(calib="synthetic")
    read_back()
    assert len(Result().int8) == 3
