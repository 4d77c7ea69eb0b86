"""Outputs that would fool a guard, and `compare`."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import trtq
from tests.nets import Net, quantize, run, small_cnn, sqnr, worst_sqnr


def names(report):
    return [output.name for output in report.accuracy.outputs]


def detector(net):
    x = net.block(net.input())
    boxes = net.op("Mul", net.op("Sigmoid", net.conv(x, 16, 4, 1)), 640.0, out="boxes")
    scores = net.op(
        "Mul", net.op("Sigmoid", net.conv(x, 16, 8, 1)), net.const(1, name="one"), out="scores"
    )
    return net.op("Reshape", boxes, net.ints(1, 4, 64)), net.op(
        "Reshape", scores, net.ints(1, 8, 64)
    )


def test_zeroed_scores_do_not_hide_behind_boxes():
    net = Net()
    net.save(net.op("Transpose", net.op("Concat", *detector(net), axis=1), perm=[0, 2, 1]))
    assert len(names(quantize())) == 2
    model = onnx.load("model.onnx")
    one = next(tensor for tensor in model.graph.initializer if tensor.name == "one")
    one.CopyFrom(numpy_helper.from_array(np.float32(0), "one"))
    onnx.save(model, "broken.onnx")
    assert worst_sqnr(result="broken.onnx") > 40
    assert trtq.compare("model.onnx", "broken.onnx", data="calib.npz").accuracy.sqnr_db == 0


def test_parts_of_like_range_are_one_output():
    net = Net()
    x = net.input()
    net.save(net.op("Concat", net.conv(x), net.conv(x), axis=1, out="both"))
    assert names(quantize()) == ["both"]


@pytest.mark.parametrize("op", ["ArgMax", "TopK", "NonZero", "Greater"])
def test_decisions_are_judged_at_the_floats_before_them(op):
    net = Net()
    logits = net.conv(net.block(net.input()), out="logits")
    outputs = {
        "ArgMax": lambda: [net.op("ArgMax", logits, axis=1)],
        "TopK": lambda: net.op("TopK", logits, net.ints(3), axis=1, outputs=2),
        "NonZero": lambda: [
            net.op("Cast", net.op("NonZero", net.op("Greater", logits, 0.0)), to=1)
        ],
        "Greater": lambda: [net.op("Greater", logits, 0.0)],
    }[op]()
    net.save(*outputs)
    report = quantize()
    assert names(report) == ["logits"]
    assert 25 < report.accuracy.sqnr_db < 60
    assert all(layer.precision == "int8" for layer in report.layers)


def test_boxes_after_nms_are_judged_before_it():
    net = Net()
    boxes, scores = detector(net)
    boxes = net.op("Transpose", boxes, perm=[0, 2, 1])
    kept = net.op("NonMaxSuppression", boxes, scores, net.ints(20), [0.5], [0.6])
    net.save(
        net.op("Gather", boxes, net.op("Gather", kept, net.const(2, np.int64), axis=1), axis=1)
    )
    report = quantize()
    assert sorted(names(report)) == sorted([boxes, scores])
    assert report.accuracy.sqnr_db > 30


def test_layers_after_a_predicted_length_are_judged_too():
    net = Net()
    x = net.block(net.input())
    length = net.op(
        "ReduceSum", net.op("Ceil", net.op("Abs", net.conv(x), out="durations")), keepdims=0
    )
    steps = net.op(
        "Range",
        net.const(0, np.int64),
        net.op("Cast", length, to=TensorProto.INT64),
        net.const(50, np.int64),
    )
    rows = net.op("Gather", x, net.op("Mod", steps, net.const(8, np.int64)), axis=2)
    net.save(net.conv(rows, out="sound"))
    report = quantize()
    assert sorted(names(report)) == ["durations", "sound"]
    assert report.accuracy.sqnr_db > 25


def test_random_operators_draw_the_same_numbers_in_both_models():
    net = Net()
    x = net.conv(net.input())
    net.save(net.conv(net.op("Add", x, net.op("RandomNormalLike", x))))
    first, second = (quantize(cache_dir=folder).accuracy.sqnr_db for folder in "ab")
    assert first == second > 25


def test_compare_agrees_with_plain_arithmetic():
    small_cnn()
    quantize()
    (output,) = trtq.compare("model.onnx", "int8.onnx", data="calib.npz").accuracy.outputs
    (want,), (got,) = run("model.onnx"), run("int8.onnx")
    assert output.sqnr_db == pytest.approx(sqnr(want, got), abs=0.3)
    assert output.max_error == pytest.approx(np.abs(want - got).max(), rel=0.2)
    assert output.cosine == pytest.approx(
        (want * got).sum() / np.linalg.norm(want) / np.linalg.norm(got), abs=1e-4
    )


@pytest.mark.parametrize("fault", ["activation", "weight"])
@pytest.mark.parametrize("guilty", range(3))
def test_compare_ranks_the_guilty_layer_of_any_tool_first(guilty, fault):
    for path in "model.onnx", "theirs.onnx":
        net = Net(spread=2)
        x = net.input()
        for index in range(3):
            weight, bad = net.weight(16, 16, 3, 3), index == guilty
            if path == "theirs.onnx":
                x = net.pair(x, 0.4 if bad and fault == "activation" else 0.035, 128, np.uint8)
                weight = net.pair(net.const(weight), 0.04 if bad and fault == "weight" else 0.004)
            x = net.conv(
                x,
                weight=weight if path == "theirs.onnx" else net.const(weight),
                name=f"conv{index}",
            )
        net.save(x, path=path)
    comparison = trtq.compare("model.onnx", "theirs.onnx", data="calib.npz")
    assert comparison.layers[0].name == f"conv{guilty}"
    assert comparison.layers[0].sqnr_db == pytest.approx(comparison.accuracy.sqnr_db, abs=2)
