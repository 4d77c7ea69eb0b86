"""What stays FP32, from all the evidence, and what the guard widens when that is not enough."""

from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto

import trtq
from tests.nets import TOKENS, Net, Result, quantize, run, small_cnn, worst_sqnr
from trtq.store.table import format_table


def fp16(**options):
    return trtq.build("model.onnx", fp16=True, save_onnx="int8.onnx", **options)


@pytest.mark.parametrize("loud", range(6))
def test_a_loud_sample_counts_whether_or_not_it_is_held_out(loud):
    net = Net(runs=16, spread=1)
    data = 20 * net.normal(16, *TOKENS[1:])
    data[loud] *= 8
    y = net.op("Add", net.linear(net.input("z", TOKENS)), net.input("x", TOKENS, data))
    net.save(net.op("Sqrt", net.op("Mul", y, y, name="square")))
    quantize(save_plan="plan.json")
    assert "could overflow FP16" in Path("plan.json").read_text()
    assert Result().type_of("square") == np.float32


def pixels_through_a_gate():
    net = Net(spread=1)
    x = net.input("x", (1, 3, 8, 8), net.rng.uniform(0, 255, (8, 3, 8, 8)).astype(np.float32))
    x = net.conv(x, 3, out="a")
    net.save(net.conv(net.op("Mul", x, net.op("Mul", x, 4.0, out="b"), out="c", name="gate")))


def test_a_text_caches_ranges_count():
    pixels_through_a_gate()
    Path("t").write_text(format_table({"x": 2, "a": 4, "b": 16, "c": 9000}, "8.6.1"))
    quantize(calib="t")
    assert worst_sqnr() > 20
    assert not any("made up" in warning for warning in fp16(calib="t").warnings)
    assert worst_sqnr() > 50


def test_fp16_without_samples_says_that_its_ranges_are_made_up():
    pixels_through_a_gate()
    assert any("made up" in warning and "--calib" in warning for warning in fp16().warnings)
    with pytest.raises(trtq.InputError, match="--min-sqnr needs real samples"):
        fp16(min_sqnr=30)


@pytest.mark.parametrize("source", ["synthetic", "samples", "cache"])
@pytest.mark.parametrize("reshaped", [False, True])
def test_a_sum_holds_at_the_profiles_largest_shape(source, reshaped):
    net = Net(spread=1)
    x = net.input("x", (1, "t", 16), net.rng.random((8, 32, 16), np.float32))
    x = net.op("MatMul", x, 8 * net.rng.random((16, 16)))
    if reshaped:  # shape inference gets no further
        x = net.op("Reshape", x, net.op("Shape", x))
    total = net.op("ReduceSum", x, net.ints(1), keepdims=0)
    net.save(net.op("MatMul", net.op("Mul", total, 2.0), net.weight(16, 16) / 400))
    if source == "cache":
        trtq.calibrate("model.onnx", calib="calib.npz")
    fp16(calib="calib.npz" if source == "samples" else None, max_shapes="x:1x4096x16")
    assert worst_sqnr(data={"x": net.rng.random((1, 4096, 16), np.float32)}) > 50
    fp16(calib="calib.npz")
    assert Result().type_of(Result().model.graph.node[-2].name) == np.float16


@pytest.mark.parametrize("product", ["weighted", "of activations", "elementwise"])
def test_rotary_angles_stay_exact_though_the_samples_are_short(product):
    net, rates = Net(spread=1), 1e4 ** -(np.arange(32) / 32)
    ids = net.input("ids", (1, 12), np.tile(np.arange(12), (8, 1)))
    positions = net.op("Unsqueeze", net.op("Cast", ids, to=TensorProto.FLOAT), net.ints(2))
    if product == "of activations":
        rates = net.op(
            "Expand", rates, net.op("Slice", net.op("Shape", positions), *map(net.ints, (2, 3)))
        )
        rates = net.op("Unsqueeze", rates, net.ints(0))
    else:
        rates = rates[None]
    angles = net.op("Mul" if product == "elementwise" else "MatMul", positions, rates)
    net.save(net.linear(net.op("Mul", net.linear(net.input("x", TOKENS)), net.op("Cos", angles))))
    quantize()
    assert len(Result().int8) == 2
    assert worst_sqnr(data=net.data | {"ids": net.data["ids"] * 701}) > 28


def test_fourier_features_of_a_float_input_are_not_quantized():
    net = Net(spread=1)
    angles = net.op("MatMul", net.input("x", (1, 12, 8)), 40 * net.normal(8, 32), name="angles")
    net.save(net.linear(net.op("Sin", angles), name="after"))
    assert quantize(fast=True).layers[0].precision == "fp32"
    assert Result().int8 == ["after"] and worst_sqnr() > 30


def test_an_index_that_shares_a_float_output_is_exact():
    net = Net()
    heat = net.op("Reshape", net.conv(net.input("x", (1, 16, 24, 24))), net.ints(1, -1))
    peaks = np.zeros(16 * 24 * 24)
    peaks[net.rng.choice(len(peaks), 9, replace=False)] = 50 * np.arange(1, 10)
    score, index = net.op("TopK", net.op("Add", heat, peaks), net.ints(9), outputs=2)
    net.save(net.op("Concat", score, net.op("Cast", index, to=TensorProto.FLOAT), axis=0))
    quantize()
    assert np.array_equal(run("model.onnx")[0][1::2], run("int8.onnx")[0][1::2])


def test_a_padding_mask_is_no_position():
    net = Net()
    mask = net.input("mask", (1, 12, 1), net.rng.integers(0, 2, (8, 12, 1)))
    penalty = net.op("Mul", net.op("Cast", mask, to=TensorProto.FLOAT), -1e4)
    net.save(
        net.op(
            "Softmax",
            net.op("Add", net.linear(net.input("x", TOKENS)), penalty, name="add"),
            axis=1,
        )
    )
    quantize(fast=True)
    assert Result().type_of("add") == np.float16


def test_boxes_moved_apart_by_class_are_exact():
    net = Net()
    x = net.op("Reshape", net.conv(net.input(), 16, 4, 1), net.ints(1, 64, 4))
    boxes = net.op("Add", x, 7680.0 * net.rng.integers(0, 2, (1, 64, 1)), name="moved")
    net.save(net.op("NonMaxSuppression", boxes, net.rng.random((1, 1, 64)), net.ints(9), [0.5]))
    quantize(fast=True)
    assert Result().type_of("moved") == np.float32


@pytest.mark.parametrize("op", ["Softmax", "Sigmoid"])
def test_the_log_of_a_probability_is_finite(op):
    net = Net(spread=1)
    net.save(
        net.op(
            "Log",
            net.op(
                op,
                net.op(
                    "Add",
                    net.linear(net.input("x", TOKENS)),
                    np.linspace(-25 if op == "Softmax" else -12, 0, 32),
                ),
            ),
        )
    )
    quantize(fast=True)
    assert worst_sqnr() > 30 and len(Result().int8) == 1
    assert {Result().type_of(name).name for name in list(Result("model.onnx").nodes)[-2:]} == {
        "float32"
    }


def cancelling(net, x):
    """No rule sees this: 1,000 is added and taken off again, and FP16 steps by 0.5 there."""
    return net.op("Sub", net.op("Add", x, 1000.0, name="up"), 1000.0, name="down")


def chain_with(harm):
    net = Net(runs=24, spread=1)
    x = net.input("x", TOKENS)
    for index in range(6):
        x = net.op("Tanh", net.op("MatMul", x, net.weight(32, 32)))
        x = harm(net, x) if index == 2 else x
    net.save(x)


@pytest.mark.parametrize("int8", [False, True])
def test_the_guard_widens_only_the_nodes_that_fp16_harms(int8):
    chain_with(cancelling)
    report = quantize() if int8 else fp16(calib="calib.npz")
    result = Result()
    wide = {name for name in Result("model.onnx").nodes if result.type_of(name) == np.float32}
    assert wide == {"up", "down"}
    assert len(result.int8) == (6 if int8 else 0)
    assert report.accuracy.sqnr_db == pytest.approx(worst_sqnr(), abs=1)
    assert worst_sqnr() > (25 if int8 else 50)


def test_fp16_is_held_to_a_floor_and_a_metric():
    chain_with(lambda net, x: net.op("Sub", net.op("Add", x, 12.0), 12.0))
    plain = fp16(calib="calib.npz").accuracy
    assert 35 < plain.sqnr_db < 50 and plain.measured_with == "simulation"
    assert fp16(calib="calib.npz", min_sqnr=52).accuracy.sqnr_low_db >= 52
    allowed = (1 - fp16(calib="calib.npz", metric="cosine", max_drop=1).accuracy.metric) / 4
    assert fp16(calib="calib.npz", metric="cosine", max_drop=allowed).accuracy.metric >= 1 - allowed
    assert "float16" in {Result().type_of(name).name for name in Result("model.onnx").nodes}


def test_a_floor_that_fp16_cannot_reach_leaves_no_engine():
    small_cnn()
    with pytest.raises(trtq.CheckError, match="--min-sqnr 150"):
        fp16(calib="calib.npz", min_sqnr=150)
    assert not list(Path().glob("*engine*"))
