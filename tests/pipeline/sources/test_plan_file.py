"""Choices survive retraining, warnings travel with an entry, and an idle --exclude is named."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import trtq
from tests import zoo
from tests.nets import Net, Result, quantize, small_cnn, worst_sqnr


def retrain(factor=8, rename=None):
    model = onnx.load("model.onnx")
    weight = next(tensor for tensor in model.graph.initializer if len(tensor.dims) == 4)
    values = numpy_helper.to_array(weight) * np.float32(factor)
    weight.CopyFrom(numpy_helper.from_array(values, weight.name))
    for node in model.graph.node:
        node.name = (rename or {}).get(node.name, node.name)
    onnx.save(model, "model.onnx")


def edit_plan(edit):
    plan = json.loads(Path("plan.json").read_text())
    edit(plan)
    Path("plan.json").write_text(json.dumps(plan))


@pytest.mark.parametrize("fast", [False, True])
def test_a_retrained_model_gets_what_a_fresh_run_with_those_options_gives(fast):
    options = {"exclude": "second", "remainder": "fp32", "method": "percentile", "fast": fast}
    small_cnn(runs=24)
    quantize(save_plan="plan.json", **options)
    retrain()
    report = quantize(plan="plan.json", fast=fast, cache_dir="a")
    quantize(output="fresh.onnx", cache_dir="b", **options)
    assert Path("int8.onnx").read_bytes() == Path("fresh.onnx").read_bytes()
    assert Result().int8 == ["first", "third"] and worst_sqnr() > 28
    assert not any("plan.json" in warning for warning in report.warnings)
    quantize(output="cached.onnx", calib=None, cache_dir="a")
    assert Path("int8.onnx").read_bytes() == Path("cached.onnx").read_bytes()


def test_edits_of_precisions_residuals_and_fp32_nodes_are_kept():
    net = Net(runs=24)
    x = net.block(net.input(), name="first")
    x = net.op("Relu", net.op("Add", net.conv(x, name="second"), x, name="add"), name="relu")
    net.save(net.conv(x, name="third"))
    quantize(save_plan="plan.json")
    assert Result().dq("add", 1) is not None
    edit_plan(lambda plan: plan.update(residuals=[], fp32={"relu": "mine"}))
    edit_plan(lambda plan: plan["layers"][2].update(precision="fp32"))
    retrain()
    report = quantize(plan="plan.json", save_plan="new.json")
    assert [layer.precision for layer in report.layers] == ["int8", "int8", "fp32"]
    assert Result().dq("add", 1) is None and Result().type_of("relu") == np.float32
    quantize(output="again.onnx", calib=None, plan="new.json")
    assert Path("again.onnx").read_bytes() == Path("int8.onnx").read_bytes()


def test_names_that_no_longer_match_are_reported_both_ways():
    small_cnn(runs=24)
    quantize(save_plan="plan.json")
    retrain(rename={"second": "middle"})
    lost, new = quantize(plan="plan.json").warnings
    assert "no longer match" in lost and "'second'" in lost
    assert "stay float" in new and "'middle'" in new
    assert Result().int8 == ["first", "third"]
    quantize(plan="plan.json", include="middle", exclude="first")
    assert Result().int8 == ["middle", "third"]
    retrain(rename={"first": "a", "third": "c"})
    with pytest.raises(trtq.InputError, match="another model: none of its layers"):
        quantize(plan="plan.json")


def test_the_refitted_plan_needs_samples_and_is_guarded():
    small_cnn(runs=24)
    quantize(save_plan="plan.json", output="old.onnx")
    retrain()
    with pytest.raises(trtq.InputError, match=r"other weights.*Add --calib"):
        quantize(plan="plan.json", calib=None)
    with pytest.raises(trtq.CheckError, match="3 layers that --include or --plan keep"):
        quantize(plan="plan.json", min_sqnr=55)
    assert not Path("int8.onnx").exists()


def test_a_model_with_its_own_pairs_keeps_its_new_scales():
    def export(seed):
        small_cnn(runs=24, seed=seed)
        quantize(output="qat.onnx", target="trt8")

    export(0)
    quantize("qat.onnx", save_plan="plan.json")
    edit_plan(lambda plan: plan["layers"][1].update(precision="fp32"))
    export(1)
    quantize("qat.onnx", plan="plan.json")
    assert Result().int8 == ["first", "third"]
    assert Result().scale("third") == Result("qat.onnx").scale("third")


def test_what_calibrating_warned_of_is_repeated_from_the_cache():
    small_cnn(runs=2)
    assert any("only 2 different samples" in each for each in quantize().warnings)
    assert any("only 2 different samples" in each for each in quantize(calib=None).warnings)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"exclude": "Relu"}, "it is a Relu"),
        ({"exclude": "second", "include": "sec*"}, "--include takes back"),
        ({"exclude": "Conv", "include": "second"}, None),
        ({"exclude": ["second", "sec*"]}, None),
    ],
)
def test_an_exclude_that_changes_nothing_gets_a_warning(options, words):
    small_cnn(runs=24)
    for calib in "calib.npz", None:
        warnings = quantize(calib=calib, fast=True, **options).warnings
        idle = [each for each in warnings if "changes nothing" in each]
        assert [words in each for each in idle] == ([True] if words else [])


def test_a_quantized_models_plan_may_list_work_that_is_no_layer():
    zoo.write("lstm")
    quantize(output="qat.onnx")
    quantize("qat.onnx", save_plan="plan.json")
    quantize("qat.onnx", "again.onnx", calib=None, plan="plan.json")
    assert Path("again.onnx").read_bytes() == Path("int8.onnx").read_bytes()
