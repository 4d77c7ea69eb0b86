"""Per-token scales and rotations, from the plan to the file and back."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trtq
from tests.encoders import TOKENS, encoder
from tests.nets import Net, Result, quantize, run, small_cnn, sqnr, worst_sqnr
from trtq.graph import rotation


def scalings(report):
    return {x.name: "rotated" if x.rotated else x.activation_scale for x in report.layers}


def with_scalings(path="plan.json", **by_layer):
    plan = json.loads(Path(path).read_text())
    for layer in (each for each in plan["layers"] if each["name"] in by_layer):
        scaling = by_layer[layer["name"]]
        layer["activations"] |= {"per_token": scaling != "static", "rotated": scaling == "rotated"}
    Path(path).write_text(json.dumps(plan))
    return path


@settings(max_examples=20)
@given(st.integers(1, 400), st.booleans())
def test_a_rotation_is_its_own_inverse_at_any_width(width, in_runs):
    values = np.random.default_rng(width).standard_normal((3, width)).astype(np.float32)
    size = rotation.block_size(width) if in_runs else None
    turned = rotation.rotated(values, 1, size)
    np.testing.assert_allclose(rotation.rotated(turned.T.copy(), 0, size).T, values, atol=1e-5)
    np.testing.assert_allclose(np.square(turned).sum(1), np.square(values).sum(1), rtol=1e-4)


@pytest.mark.parametrize("form", ["bert", "gpt2", "timm"])
def test_the_default_takes_what_adds_no_kernel_and_gains(form):
    encoder(form)
    static = quantize(static_scales=True, include=["up", "down"])
    assert set(scalings(static).values()) <= {"static", None} and "ReduceMax" not in Result().ops
    report = quantize(include=["up", "down"])
    assert scalings(report)["down"] == "rotated"
    assert "rotated" not in (scalings(report)["up"], scalings(report)["v"])
    assert report.accuracy.sqnr_db > static.accuracy.sqnr_db + 4
    assert report.accuracy.sqnr_db == pytest.approx(worst_sqnr(), abs=2.5)
    assert not trtq.check("int8.onnx")


@pytest.mark.parametrize("form", ["bert", "gpt2", "timm"])
@pytest.mark.parametrize("has_a_cache", [False, True])
def test_the_rotation_of_attentions_result_goes_into_v_unless_v_is_read(form, has_a_cache):
    encoder(form, has_a_cache=has_a_cache)
    quantize(exclude=["scores"], save_plan="plan.json")
    plan = with_scalings(out="rotated", down="per_token", up="per_token", v="per_token")
    quantize(plan=plan, calib=None)
    butterflies = Result().ops.count("Split") - (form == "gpt2")
    assert butterflies == (6 if has_a_cache else 0)
    assert worst_sqnr() > 24


@pytest.mark.parametrize(("width", "hidden"), [(32, 100), (40, 33), (96, 384)])
@pytest.mark.parametrize("target", ["8.6", "rtx"])
def test_any_width_holds_on_any_target(width, hidden, target):
    encoder(width=width, hidden=hidden, opset=17)
    report = quantize(target=target, include="down")
    assert scalings(report)["down"] == ("rotated" if hidden % 2 == 0 else "per_token")
    assert worst_sqnr() > 22 and not trtq.check("int8.onnx", target=target)


@pytest.mark.parametrize("size", [1e-2, 1, 300])
def test_rows_of_zeros_and_unseen_sizes_stay_right_in_fp16(size):
    net = Net(runs=16, spread=1)
    x = net.linear(net.input("x", (1, TOKENS, 64), net.normal(16, TOKENS, 64)), 64, 64)
    x = net.op("Mul", x, net.input("gate", (1, TOKENS, 1), net.normal(16, TOKENS, 1) ** 3 * size))
    net.save(net.op("MatMul", x, net.normal(64, 8) / 8, name="down"))
    assert scalings(quantize(include="down"))["down"] != "static"
    fresh = {"x": net.normal(4, TOKENS, 64), "gate": np.full((4, TOKENS, 1), 30 * size, np.float32)}
    fresh["gate"][:, ::2] = 0
    (want,), (got,) = run("model.onnx", fresh), run("int8.onnx", fresh)
    assert sqnr(want, got) > 30 and np.abs(got[:, ::2]).max() < 0.02 * size


@pytest.mark.parametrize("form", ["bert", "gpt2"])
def test_the_compiler_runs_them_in_int8_at_any_length(form):
    encoder(form)
    report = trtq.build("model.onnx", int8=True, calib="calib.npz", dims="batch=1:4:8")
    assert scalings(report)["down"] == "rotated" and report.fallback is None
    assert all(layer.compiled == layer.precision for layer in report.layers)


def test_a_gated_block_with_no_bias_and_an_fp16_file():
    net = Net(runs=32)
    net.dtype = np.float16
    x = net.input("x", (1, TOKENS, 48), net.normal(32, TOKENS, 48))
    squares = net.op("Add", net.op("ReduceMean", net.op("Mul", x, x), axes=[-1]), 1e-3)
    x = net.op("Mul", net.op("Div", x, net.op("Sqrt", squares)), np.ones(48))
    gate, up = (net.op("MatMul", x, net.normal(48, 160) / 4, name=name) for name in ("gate", "up"))
    hidden = net.op("Mul", net.op("Mul", gate, net.op("Sigmoid", gate)), up)
    net.save(net.op("MatMul", hidden, net.normal(160, 48) / 12, name="down"))
    found = scalings(quantize())
    assert found["down"] == "rotated" and found["gate"] == found["up"] != "rotated"
    assert worst_sqnr() > 33


def test_the_guard_climbs_before_it_gives_up_a_layer():
    net = Net(runs=32, spread=1)
    x = net.input("x", (1, TOKENS, 64), net.normal(32, TOKENS, 64) ** 5)
    net.save(net.linear(x, 64, 64, name="only"))
    assert scalings(quantize())["only"] == "static"  # its scale would be a kernel of its own
    held = quantize(min_sqnr=33)
    assert scalings(held)["only"] == "rotated" and worst_sqnr() > 33
    assert quantize(calib=None).accuracy.sqnr_db == held.accuracy.sqnr_db
    assert quantize(min_sqnr=33, static_scales=True).planned_mac_share == 0


def test_the_cache_a_plan_and_its_own_output_give_the_same_model():
    encoder("gpt2")
    first = quantize(save_plan="plan.json")
    want = run("int8.onnx")[0]
    cached = quantize(output="cached.onnx", calib=None)
    assert cached.accuracy.sqnr_db == first.accuracy.sqnr_db
    quantize(output="planned.onnx", calib=None, cache=False, plan="plan.json")
    again = quantize("int8.onnx", "again.onnx", calib=None)
    trtq.qdq_to_dq("int8.onnx", "folded.onnx")
    for path in "cached.onnx", "planned.onnx", "folded.onnx":
        np.testing.assert_array_equal(run(path)[0], want)
    assert sqnr(want, run("again.onnx")[0]) > 35 and scalings(again)["down"] == "rotated"
    quantize("int8.onnx", "less.onnx", calib=None, exclude="down")
    assert worst_sqnr(result="less.onnx") > worst_sqnr()


def test_compare_finds_the_forms_and_their_noise():
    encoder()
    report = quantize(exclude="scores")
    compared = trtq.compare("model.onnx", "int8.onnx", data="calib.npz")
    assert scalings(compared)["down"] == "rotated"
    planned = {each.name: each.sqnr_db for each in report.layers}
    for layer in compared.layers:
        assert layer.sqnr_db == pytest.approx(planned[layer.name], abs=4)


def test_static_scales_overrule_the_cache_and_then_there_is_no_figure():
    encoder()
    quantize()
    report = quantize(calib=None, static_scales=True)
    assert "ReduceMax" not in Result().ops and report.accuracy.sqnr_db is None
    assert worst_sqnr() > 12


def test_a_fused_blocks_projection_has_a_stored_scale():
    encoder()
    assert scalings(quantize(exclude="scores"))["out"] != "static"
    for calib in None, "calib.npz":
        assert scalings(quantize(calib=calib, include="scores"))["out"] == "static"
        assert not trtq.check("int8.onnx")


def test_a_plan_cannot_ask_it_of_a_convolution():
    small_cnn()
    quantize(save_plan="plan.json")
    with pytest.raises(trtq.InputError, match="'first' cannot be per_token"):
        quantize(plan=with_scalings(first="per_token"))


def test_a_pruned_weight_keeps_its_zeros():
    encoder()
    model = onnx.load("model.onnx")
    names = {node.input[1] for node in model.graph.node if node.name in ("v", "down")}
    for tensor in (each for each in model.graph.initializer if each.name in names):
        weight = onnx.numpy_helper.to_array(tensor).copy()
        weight[::2] = 0
        tensor.CopyFrom(onnx.numpy_helper.from_array(weight, tensor.name))
    onnx.save(model, "model.onnx")
    quantize(exclude="scores", include=["v", "down"])
    result = Result()
    for name in "v", "down":
        assert not result.constants[result.dq(name, 1).input[0]][::2].any()


def test_a_plan_that_is_edited_to_fuse_attention_gets_no_fold():
    encoder()
    quantize(exclude="scores", save_plan="plan.json")
    plan = json.loads(Path("plan.json").read_text())
    for layer in plan["layers"]:
        layer["precision"] = "int8"
    Path("plan.json").write_text(json.dumps(plan))
    assert scalings(quantize(plan="plan.json", calib=None))["out"] == "static"
    assert worst_sqnr() > 22


def test_an_accurate_model_computes_no_scale():
    net = Net(runs=16, spread=1)
    x = net.op("LayerNormalization", net.input("x", (1, TOKENS, 32)), np.ones(32))
    net.save(net.linear(x))
    assert set(scalings(quantize()).values()) == {"static"}


@pytest.mark.parametrize("form", ["gpt2", "timm"])
def test_a_packed_projection_with_a_stored_scale_keeps_its_q(form):
    encoder(form)
    quantize(static_scales=True, min_sqnr=0, include="v")
    result = Result()
    assert result.makers[result.dq("v", 1).input[0]].op_type == "QuantizeLinear"
    assert result.constants[result.dq("up", 1).input[0]].dtype == np.int8
    onnx.checker.check_model("int8.onnx", full_check=True)
