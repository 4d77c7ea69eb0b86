"""Shifts: what they gain, that they are exact, and that they bring no kernel of their own."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import trtq
from tests.nets import TOKENS, Net, Result, quantize, run, sqnr, worst_sqnr
from trtq.graph.save import save_graph
from trtq.graph.source import open_model
from trtq.passes.lower import lowering
from trtq.pipeline.model import float_graph, load_model
from trtq.plan.complete import complete
from trtq.store.plan_file import read_plan
from trtq.targets.target import DEFAULT_TARGET

ACTIVATIONS = {  # and how many Add nodes a shift may bring
    "relu": (lambda n, x: n.op("Relu", x), 0),
    "relu6": (lambda n, x: n.op("Clip", n.op("Mul", x, 3.0), 0.0, 6.0), 0),
    "batch norm and relu": (lambda n, x: n.op("Relu", n.batch_norm(n.op("Tanh", x))), 0),
    "hard-swish": (lambda n, x: n.op("HardSwish", n.op("Mul", x, 3.0)), 1),
    "silu": (lambda n, x: n.op("Mul", x, n.op("Sigmoid", x)), 1),
    "off-centre channels": (lambda n, x: n.op("Add", x, 8 * n.normal(16, 1, 1)), 0),
}


def shifted(plan="plan.json"):
    recovery = json.loads(Path(plan).read_text())["recovery"]
    return [each["tensors"][0] for each in recovery if each["technique"] == "shifting"]


def exact_weight(net, *shape):
    """INT8 holds it, so that all of the error is the activations'."""
    codes = net.rng.integers(-126, 127, shape)
    codes.reshape(len(codes), -1)[:, 0] = 127
    return np.float32(codes / 256)


def around(activation, size=1, **attrs):
    """Only the layer `reader` is to be quantized."""
    net = Net(runs=96, spread=1)
    x = activation(net, net.conv(net.input(), name="maker"))
    weight = exact_weight(net, 16, 16 // attrs.get("group", 1), size, size)
    net.save(net.conv(x, size=size, weight=weight, name="reader", **attrs))
    return {"x": net.normal(16, 16, 8, 8)}


def with_and_without(monkeypatch, **options):
    options = {"exclude": "maker", "min_sqnr": 0, "cache": False} | options
    monkeypatch.setenv("TRTQ_DISABLE", "shifting,smoothing")
    quantize(output="plain.onnx", **options)
    monkeypatch.setenv("TRTQ_DISABLE", "smoothing")
    return quantize(save_plan="plan.json", **options)


def lowered(plan="plan.json", **changes):
    source = open_model(Path("model.onnx"))
    graph = float_graph(load_model(source))
    choices = replace(read_plan(Path(plan), source), **changes)
    return graph, complete(graph, choices, DEFAULT_TARGET)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_shift_wins_most_of_a_bit(name, monkeypatch):
    activation, added = ACTIVATIONS[name]
    unseen = around(activation)
    with_and_without(monkeypatch)
    assert worst_sqnr(data=unseen) > worst_sqnr(result="plain.onnx", data=unseen) + 3
    ops, plain = Result().ops, Result("plain.onnx").ops
    assert ops.count("Add") == plain.count("Add") + added
    assert "Relu" not in ops and "Clip" not in ops
    assert trtq.check("int8.onnx") == []


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(
    "attrs", [{}, {"group": 4}, {"strides": [2, 2]}, {"size": 3, "auto_pad": "VALID"}], ids=str
)
def test_without_its_rounding_a_shifted_model_is_the_float_one(name, attrs, monkeypatch):
    around(ACTIVATIONS[name][0], **attrs)
    with_and_without(monkeypatch, include="reader")
    graph, plan = lowered(remainder="fp32")
    assert len(plan.shifts) == 1
    save_graph(lowering.lower(graph, replace(plan, activation_pairs=())), Path("unrounded.onnx"))
    assert worst_sqnr(result="unrounded.onnx") > 100


@pytest.mark.parametrize("attrs", [{}, {"auto_pad": "SAME_UPPER"}], ids=str)
def test_a_reader_that_pads_with_zeros_gets_no_shift(attrs, monkeypatch):
    around(ACTIVATIONS["relu"][0], size=3, **attrs)
    with_and_without(monkeypatch)
    assert shifted() == [] and "Relu" in Result().ops


def residual_blocks():
    net = Net(runs=32, spread=1)
    x = net.block(net.input(), name="stem")
    for index in range(2):
        inner = net.block(x, size=1, name=f"first{index}")
        x = net.op("Relu", net.op("Add", net.conv(inner, size=1, name=f"second{index}"), x))
    net.save(net.conv(x, size=1, name="head"))


@pytest.mark.parametrize("exclude", ["stem", "first1", "second0", "Add", "head"])
def test_any_layer_may_go_to_float_later(exclude):
    residual_blocks()
    quantize(output="all.onnx", save_plan="plan.json", min_sqnr=0)
    assert len(shifted()) == 5 and "Relu" not in Result("all.onnx").ops
    assert Result("all.onnx").ops.count("Add") == 2
    quantize(calib=None, exclude=exclude)
    assert worst_sqnr() > worst_sqnr(result="all.onnx") - 0.5 > 30


@pytest.mark.parametrize("target", ["trt8", "trt10", "rtx"])
def test_a_result_can_be_read_back(target):
    """Its Relus are gone, and must come back with any layer that loses its Q."""
    residual_blocks()
    quantize(output="first.onnx", min_sqnr=0, target=target)
    trtq.quantize("first.onnx", "again.onnx", target=target)
    assert sorted(Result("again.onnx").ops) == sorted(Result("first.onnx").ops)
    assert worst_sqnr("first.onnx", "again.onnx") > 100
    trtq.quantize("first.onnx", "int8.onnx", exclude=["Conv", "Add"], target=target)
    assert Result().int8 == [] and worst_sqnr() > 35


def test_a_transformers_norm_and_gelu_are_shifted(monkeypatch):
    net = Net(runs=32, spread=1)
    x = net.linear(net.input(shape=TOKENS), name="maker")
    normed = net.op("LayerNormalization", x, np.ones(32), 6 * net.normal(32))
    inner = net.op("Gelu", net.linear(normed, 32, 64))
    net.save(net.op("Add", net.linear(inner, 64, 32), normed), opset=20)
    with_and_without(monkeypatch)
    assert shifted() == [normed, inner]
    assert worst_sqnr() > worst_sqnr(result="plain.onnx") + 3


def test_a_shift_that_fp16_could_not_hold_is_not_made(monkeypatch):
    net = Net(runs=32, spread=1)
    sparse = net.op("Relu", net.op("Add", net.linear(net.input(shape=TOKENS), 32, 512), -3.0))
    weight = np.abs(net.normal(512, 8)) * 200
    net.save(net.op("Add", net.op("MatMul", sparse, weight), net.normal(8)))
    quantize(save_plan="plan.json", min_sqnr=0, include="MatMul")
    assert sparse not in shifted() and np.isfinite(run("int8.onnx")[0]).all()


def test_a_wider_range_takes_a_large_bias_to_fp32(monkeypatch):
    around(ACTIVATIONS["relu"][0])
    with_and_without(monkeypatch)
    groups = lowered()[1].choices.groups
    plan = lowered(groups=tuple(each.widened(15_000) for each in groups))[1]
    assert plan.fp32["reader"] == "FP16 cannot hold the bias that undoes a shift"


def test_codes_make_up_for_the_rounding_of_a_large_bias(monkeypatch):
    net = Net(runs=32, spread=1)
    x = net.conv(net.input(), 16, 1024, size=1, name="maker")
    sparse = net.op("Relu", net.op("Add", x, -1.5))
    weight = (net.normal(64, 1024, 1, 1) + 0.25) / 32
    net.save(net.conv(sparse, 1024, 64, size=1, weight=weight, name="reader"))
    with_and_without(monkeypatch)
    graph, plan = lowered()
    monkeypatch.setattr(lowering, "offset_bias_rounding", lambda *_: None)
    save_graph(lowering.lower(graph, plan), Path("unmoved.onnx"))
    want, got, unmoved = (
        run(path)[0].mean((0, 2, 3)) for path in ("model.onnx", "int8.onnx", "unmoved.onnx")
    )
    assert sqnr(want, got) > sqnr(want, unmoved) + 6


def test_an_edited_shift_is_refused(monkeypatch):
    around(ACTIVATIONS["relu"][0])
    with_and_without(monkeypatch)
    plan = json.loads(Path("plan.json").read_text())
    plan["recovery"][0]["edits"][0]["node"] = "maker"
    Path("plan.json").write_text(json.dumps(plan))
    with pytest.raises(trtq.InputError, match="'maker' cannot undo a shift"):
        quantize(calib=None, plan="plan.json")
