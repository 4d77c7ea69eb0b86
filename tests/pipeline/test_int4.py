"""--int4, judged from outside."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtq
from tests.commands.test_quantize import assert_sound
from tests.nets import Net, Result, quantize, worst_sqnr
from tests.plan.test_attention_blocks import transformer
from trtq.accuracy.recover import layer_inputs, rounding

INT4, FLOAT = (None, "int4"), (None, None)


def tokens(net, width=128, mean=0.0):
    """With most of their power in a few directions, as a trained network's have."""
    data = net.normal(net.runs, 32, 8) @ net.normal(8, width) / 3
    return net.input("x", (1, 32, width), data + mean + 0.1 * net.normal(*data.shape))


def mlp(layers=2, width=128):
    net = Net(runs=24, spread=2)
    x = tokens(net, width)
    for index in range(layers):
        x = net.op("Add", x, net.op("Tanh", net.linear(x, width, width, name=f"layer{index}")))
    return net.save(x)


def block_size(name):
    return next(each.i for each in Result().dq(name, 1).attribute if each.name == "block_size")


def random_graph(seed):
    net = Net(seed, runs=16, spread=3)
    rng = net.rng

    def matmul(x, cin, cout):
        return net.op("MatMul", x, net.weight(cin, cout, axis=1))

    def gemm(x, cin, cout):
        rows, flip = net.op("Reshape", x, net.ints(-1, cin)), int(rng.integers(2))
        weight = net.weight(cout, cin)
        attrs = {"transB": flip, "alpha": float(rng.choice([1, 0.5]))}
        y = net.op("Gemm", rows, weight if flip else weight.T, net.normal(cout) / 9, **attrs)
        return net.op("Reshape", y, net.ints(1, -1, cout))

    def gated(x, cin, cout):
        return net.op("Mul", net.op("Sigmoid", matmul(x, cin, cout)), matmul(x, cin, cout))

    def normed(x, cin, cout):
        y = net.op("LayerNormalization", x, rng.uniform(0.2, 2, cin), net.normal(cin) / 9)
        return net.linear(y, cin, cout)

    def residual(x, cin, cout):
        y = net.op("HardSwish", net.linear(x, cin, 256))
        return net.linear(net.op("Add", x, net.linear(y, 256, cin)), cin, cout)

    width, x = 128, net.linear(tokens(net), 128, 128)
    for _ in range(rng.integers(2, 5)):
        after = int(rng.choice([128, 192, 256, 320, 64, 100, 129]))
        x, width = rng.choice([matmul, gemm, gated, normed, residual])(x, width, after), after
    return net.save(x)


@pytest.mark.parametrize("seed", range(12))
def test_random_graph(seed):
    random_graph(seed)
    flags = {"int4": True, "block_size": (64, 128)[seed % 2]}
    report = quantize(**flags)
    assert_sound()
    result = Result()
    for layer in report.layers:
        assert result.formats(layer.name) == (INT4 if layer.precision == "int4" else FLOAT)
    assert "int4" in {layer.precision for layer in report.layers}
    assert "QuantizeLinear" not in result.ops
    assert 15 < report.accuracy.sqnr_db <= worst_sqnr() + 0.5
    quantize(output="again.onnx", calib=None, **flags)
    assert onnx.load("again.onnx") == result.model


@pytest.mark.parametrize(
    ("inputs", "outputs", "asked", "want"),
    [
        (256, 8, None, 64),
        (256, 8, 128, 128),
        (192, 8, 128, 64),  # TensorRT would take two scales for blocks of 96
        (128, 8, 128, 64),
        (64, 8, None, "two or more whole blocks"),
        (160, 8, None, "two or more whole blocks"),
        (256, 7, None, "even number"),
    ],
)
def test_a_block_divides_its_layer_at_least_twice(inputs, outputs, asked, want):
    net = Net(spread=1)
    net.save(net.linear(tokens(net, inputs), inputs, outputs, name="layer"))
    (layer,) = quantize(int4=True, block_size=asked, min_sqnr=0).layers
    if isinstance(want, str):
        assert layer.precision == "fp16" and want in layer.reason
        with pytest.raises(trtq.InputError, match=want):
            quantize(int4=True, include="layer")
    else:
        assert block_size("layer") == want
        assert Result().scale("layer", 1).shape == (inputs // want, outputs)


@pytest.mark.parametrize(
    ("technique", "others", "gain_db"),
    [
        ("range_search", "smoothing,rounding,bias_correction", 0.7),
        ("rounding", "smoothing,range_search,bias_correction", 8),
        ("bias_correction", "smoothing,range_search,rounding", 2),
    ],
)
def test_each_technique_wins_accuracy(technique, others, gain_db, monkeypatch):
    net = Net(runs=24, spread=1)
    x = tokens(net, 256, mean=float(technique == "bias_correction"))
    net.save(net.linear(x, 256, 256))
    quantize(output="fast.onnx", int4=True, fast=True)
    monkeypatch.setenv("TRTQ_DISABLE", others)
    assert len(quantize(int4=True, min_sqnr=0).calibration.recovery) == 1
    assert worst_sqnr() > worst_sqnr(result="fast.onnx") + gain_db


def test_scaling_protects_the_weights_of_a_norms_loud_channels(monkeypatch):
    net, gain = Net(runs=24, spread=1), np.where(np.arange(128) % 32, 1, 30.0)
    x = net.op("LayerNormalization", net.input("x", (1, 32, 128)), gain, np.zeros(128))
    net.save(net.linear(x, 128, 128))
    quantize(int4=True)
    monkeypatch.setenv("TRTQ_DISABLE", "smoothing")
    quantize(output="plain.onnx", int4=True)
    assert worst_sqnr() > worst_sqnr(result="plain.onnx") + 2
    assert Result().ops == Result("plain.onnx").ops


def test_a_layer_with_no_bias_has_its_inputs_mean_rounded_away():
    net = Net(runs=24, spread=1)
    x = net.input("x", (1, 32, 128), 10 + net.normal(24, 32, 128))
    net.save(net.op("MatMul", x, net.weight(128, 64, axis=1)))
    quantize(output="fast.onnx", int4=True, fast=True)
    quantize(int4=True)
    assert worst_sqnr() > worst_sqnr(result="fast.onnx") + 8


def test_a_wide_layer_is_rounded_in_parts(monkeypatch):
    mlp(1, 256)
    quantize(output="fast.onnx", int4=True, fast=True)
    quantize(output="whole.onnx", int4=True, cache=False)
    monkeypatch.setattr(rounding, "_WEIGHTS_AT_ONCE", 256 * 100)
    quantize(int4=True, cache=False)
    assert worst_sqnr() == pytest.approx(worst_sqnr(result="whole.onnx"), abs=0.01)
    monkeypatch.setattr(layer_inputs, "_WIDEST", 100)
    quantize(int4=True)
    assert worst_sqnr(result="fast.onnx") + 5 < worst_sqnr() < worst_sqnr(result="whole.onnx")


@pytest.mark.parametrize(("outputs", "is_spared"), [(16, True), (64, False)])
def test_a_harmful_layer_stays_wide_within_the_budget_of_bytes(outputs, is_spared):
    net = Net(runs=24, spread=1)
    x = net.input("x", (1, 32, 128))
    faint = net.op("Mul", net.linear(net.linear(x, 128, 384), 384, outputs), 0.1)
    net.save(net.op("Add", faint, net.linear(x, 128, outputs, name="harmful")))
    spared = [layer for layer in quantize(int4=True).layers if layer.spared]
    assert [layer.name for layer in spared] == ["harmful"] * is_spared
    assert all("15% more bytes" in layer.reason for layer in spared)


def test_the_guard_moves_layers_until_the_floor_holds():
    mlp(4)
    floor = quantize(int4=True).accuracy.sqnr_low_db + 2
    report = quantize(int4=True, min_sqnr=floor)
    assert report.accuracy.sqnr_low_db >= floor and worst_sqnr() > floor
    assert {Result().formats(f"layer{index}") for index in range(4)} == {INT4, FLOAT}


def test_the_projection_after_attention_is_compiled_to_int4():
    transformer(head=64)
    report = trtq.build("model.onnx", int4=True, calib="calib.npz", min_sqnr=0, include="proj*")
    planned = [layer for layer in report.layers if layer.precision == "int4"]
    assert "projection" in [layer.name for layer in planned]
    assert {layer.compiled for layer in planned} == {"int4"} and report.warnings == ()
    quantize(int4=True, calib=None)
    assert report.accuracy.sqnr_db == pytest.approx(worst_sqnr(), abs=1)


def edit_plan(change):
    plan = json.loads(Path("plan.json").read_text())
    change(plan)
    Path("plan.json").write_text(json.dumps(plan))


def test_a_plan_brings_its_format_and_its_rounding():
    mlp(width=256)
    quantize(int4=True, block_size=128, save_plan="plan.json", cache=False)
    report = trtq.quantize("model.onnx", plan="plan.json")
    assert report.output == "model.int4.onnx"
    assert Path(report.output).read_bytes() == Path("int8.onnx").read_bytes()
    with pytest.raises(trtq.InputError, match=r"is for INT4\. Pass --int4"):
        trtq.build("model.onnx", int8=True, plan="plan.json")


def test_rounding_is_dropped_where_a_plan_is_edited_to_other_blocks():
    mlp(1, 256)
    quantize(output="fast.onnx", int4=True, fast=True)
    quantize(int4=True, block_size=128, save_plan="plan.json", cache=False)
    edit_plan(lambda plan: plan["layers"][0]["weight"].update(block_size=64))
    quantize(calib=None, plan="plan.json")
    assert Result().model == Result("fast.onnx").model
    edit_plan(lambda plan: plan["layers"][0]["weight"].update(block_size=96))
    with pytest.raises(trtq.InputError, match="blocks of 96"):
        quantize(calib=None, plan="plan.json")


@pytest.mark.parametrize("kind", ["narrow_scales", "change_codes_deflated"])
def test_a_stored_edit_that_does_not_fit_its_weight_is_refused(kind):
    net = Net(runs=24)
    x = net.linear(tokens(net, 256), 256, 256, name="first")
    net.save(net.linear(x, 256, 384, name="second"))
    quantize(int4=True, save_plan="plan.json")

    def swap(plan):
        edits = [edit for each in plan["recovery"] for edit in each["edits"]]
        first, second = (edit for edit in edits if edit["kind"] == kind)
        first["values"] = second["values"]

    edit_plan(swap)
    with pytest.raises(trtq.InputError, match="does not fit"):
        quantize(output="edited.onnx", calib=None, plan="plan.json")
    assert not Path("edited.onnx").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"int4": True, "int8": True}, "do not go together"),
        ({"int4": True, "fp8": True}, "do not go together"),
        ({"block_size": 64}, "needs --int4"),
        ({"int4": True, "block_size": 96}, "64 or 128"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(flags, words):
    with pytest.raises(trtq.InputError, match=words):
        quantize(**flags)
