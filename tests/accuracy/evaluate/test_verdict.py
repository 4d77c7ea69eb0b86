"""The printed figure is true: of FP16, of the user's file, of masks, and of fresh samples."""

import logging
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import trtq
from tests.nets import TOKENS, Net, Result, info, quantize, run, small_cnn, sqnr, worst_sqnr
from trtq.accuracy.evaluate.metrics import Tally, low_end_db
from trtq.ort.runtime import RunError


@pytest.mark.parametrize("in_a_branch", [False, True])
def test_compare_sees_an_overflow_between_fp16_nodes(in_a_branch):
    for path, dtype in ("model.onnx", np.float32), ("half.onnx", np.float16):
        net = Net(spread=1)
        x = net.input("x", (2, 16), 200 * net.normal(16, 16))
        up, down = 900 * net.weight(16, 16), net.weight(16, 16) / 900
        inner = net.child() if in_a_branch else net
        y = inner.op("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        y = inner.op(
            "MatMul", inner.op("MatMul", y, inner.const(up, dtype)), inner.const(down, dtype)
        )
        y = inner.op("Cast", y, to=TensorProto.FLOAT)
        if in_a_branch:
            body = inner.graph([info(y, (2, 16))])
            y = net.op("If", net.const(True, bool), then_branch=body, else_branch=body)
        net.save(y, path=path)
    assert trtq.compare("model.onnx", "half.onnx", data="calib.npz").accuracy.sqnr_db < 0


def test_a_fault_in_normalizing_shows_as_error(monkeypatch):
    net = Net()
    net.save(net.conv(net.batch_norm(net.conv(net.input()))))
    monkeypatch.setattr("trtq.passes.normalize.fold_affine.scale_outputs", lambda *_: None)
    with pytest.raises(trtq.CheckError, match="trtq's own rewriting"):
        quantize()


def test_a_shrinking_resize_of_opset_10_keeps_its_meaning():
    net = Net()
    x = net.block(net.input("x", (1, 16, 15, 15)))
    net.save(net.conv(net.op("Resize", x, [1, 1, 0.6, 0.6], mode="nearest")), opset=10)
    assert quantize().accuracy.sqnr_db > 25


def padding(net):
    return net.input("kept", TOKENS, net.rng.random((24, *TOKENS[1:])) < 0.8)


HIDING = {
    "added mask": lambda n, y: n.op("Add", y, [0.0] * 31 + [-1e4]),
    "mask from an input": lambda n, y: n.op("Where", padding(n), y, -1e9),
    "small mask": lambda n, y: n.op("Where", padding(n), y, -100.0),
    "masked log-softmax": lambda n, y: n.op("LogSoftmax", n.op("Add", y, [0.0] * 31 + [-1e4])),
    "offset": lambda n, y: n.op("Transpose", n.op("Mul", n.op("Add", y, 300.0), 2.0)),
    "constant part": lambda n, y: n.op("Concat", y, np.full((1, 99, 32), 3.0), axis=1),
    "padding": lambda n, y: n.op("Pad", y, n.ints(0, 0, 0, 0, 0, 8), 500.0),
}


@pytest.mark.parametrize("kind", HIDING)
def test_masks_and_constants_are_not_signal(kind):
    figures = []
    for finish in (lambda n, y: n.op("LogSoftmax", y) if "log" in kind else y), HIDING[kind]:
        net = Net(runs=24, spread=1)
        y = net.op("MatMul", net.input("x", TOKENS), net.weight(32, 32, axis=1))
        net.save(finish(net, y))
        figures.append(quantize(remainder="fp32").accuracy.sqnr_db)
    assert figures[1] == pytest.approx(figures[0], abs=2)


def test_an_input_that_is_added_back_is_signal():
    net = Net()
    x = net.input()
    net.save(net.op("Add", net.op("Mul", net.conv(x), 0.05), x))
    assert quantize().accuracy.sqnr_db == pytest.approx(worst_sqnr(), abs=0.5)


def test_a_lost_mask_is_an_error():
    for path, fill in ("model.onnx", -1e4), ("lost.onnx", 0.0):
        net = Net()
        net.save(net.op("Add", net.linear(net.input("x", TOKENS)), [0] * 31 + [fill]), path=path)
    assert trtq.compare("model.onnx", "lost.onnx", data="calib.npz").accuracy.sqnr_db < 10


def test_fresh_samples_reach_the_low_end_though_the_ranges_were_seen_on_few():
    gaps = []
    for seed in range(10):
        net = Net(seed, spread=5)
        data = net.normal(548, 12) * np.exp(net.normal(12))
        x = net.op("Relu", net.op("Gemm", net.input("x", ("n", 12), data[:48]), net.weight(12, 16)))
        net.save(net.op("Gemm", x, net.weight(16, 8)))
        low = quantize().accuracy.sqnr_low_db
        gaps.append(worst_sqnr(data={"x": data[48:]}) - low)
    assert sum(gap < 0 for gap in gaps) <= 1 and max(gaps) < 10


def test_the_low_end_rises_with_more_samples_and_falls_with_their_spread():
    def low(noises, held_out=True):
        return low_end_db([Tally(signal=1.0, noise=each) for each in noises], held_out=held_out)

    assert low([1e-3] * 4) < low([1e-3] * 64) < 30
    assert low([1e-4, 1.9e-3] * 2) < low([1e-3] * 4) - 1
    assert low([1e-3] * 4, held_out=False) < low([1e-3] * 4)
    assert low([0.0] * 4) == 200


def test_the_guard_holds_the_low_end():
    small_cnn(runs=24)
    first = quantize().accuracy
    floor = (first.sqnr_db + first.sqnr_low_db) / 2
    assert quantize(min_sqnr=floor).accuracy.sqnr_low_db >= floor
    assert len(Result().int8) < 3


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("faint", [0, 5, 11, 18])
def test_the_worst_sample_is_named_whether_or_not_it_was_held_out(faint, batch):
    net = Net(spread=1)
    data = net.normal(24, 16, 8, 8)
    data[faint] /= 40
    x = net.op(
        "InstanceNormalization",
        net.conv(
            net.input("x", (batch, 16, 8, 8), data), weight=net.const(net.weight(16, 16, 3, 3))
        ),
        np.ones(16),
        np.zeros(16),
    )
    net.save(net.conv(x))
    report = quantize(min_sqnr=-50, include="Conv")
    assert report.accuracy.worst_sample == f"calib.npz, sample {faint}"
    (want,), (got,) = run("model.onnx"), run("int8.onnx")
    assert report.accuracy.worst_sample_db == pytest.approx(sqnr(want[faint], got[faint]), abs=0.5)
    is_far_below = report.accuracy.worst_sample_db < report.accuracy.sqnr_db - 10
    assert any(f"sample {faint}" in warning for warning in report.warnings) == is_far_below


def test_the_same_samples_in_another_order_rename_the_worst():
    small_cnn(runs=24)
    index = int(quantize().accuracy.worst_sample.split()[-1])
    np.savez("calib.npz", x=np.load("calib.npz")["x"][::-1])
    assert quantize().accuracy.worst_sample == f"calib.npz, sample {23 - index}"


@pytest.mark.parametrize(
    ("shapes", "warned"),
    [("x:64x16x8x8", False), ("x:1x16x16x8", False), ("x:1x16x64x8", True), ("x:1x16x2x8", True)],
)
def test_a_profile_far_from_the_samples_gets_a_warning(shapes, warned):
    net = Net()
    net.save(net.conv(net.input("x", ("n", 16, "h", 8), net.normal(24, 16, 8, 8))))
    quantize()
    report = quantize(calib=None, shapes=shapes)
    assert any("far from the samples" in warning for warning in report.warnings) == warned


def test_a_floor_on_a_model_that_cannot_be_run_is_an_error():
    net = Net()
    x = net.pair(net.op("Unknown", net.input(), domain="mine"), 0.05)
    y = net.conv(x, weight=net.weight_pair(net.weight(16, 16, 3, 3), 0))
    net.save(info(y, (1, 16, 8, 8)))
    assert quantize().accuracy.sqnr_db is None
    Path("int8.onnx").unlink()
    with pytest.raises(trtq.InputError, match="--min-sqnr cannot be held"):
        quantize(min_sqnr=20)
    assert not Path("int8.onnx").exists()


def test_a_floor_on_outputs_with_no_signal_is_an_error():
    net = Net()
    net.save(net.op("Relu", net.op("Sub", net.conv(net.input()), 99.0)))
    assert any("says nothing" in warning for warning in quantize().warnings)
    with pytest.raises(trtq.InputError, match="all zero"):
        quantize(min_sqnr=20)


def test_a_failed_gradient_pass_is_a_warning(monkeypatch):
    def fail(*_, **__):
        raise RunError("no such kernel.")

    small_cnn(runs=24)
    monkeypatch.setattr("trtq.accuracy.evaluate.gradient._Backward", fail)
    report = quantize()
    assert sum("gradient pass failed" in warning for warning in report.warnings) == 2
    assert worst_sqnr() > 25


def test_a_sample_that_the_model_refuses_is_not_blamed_on_the_gradient_pass(caplog):
    net = Net(runs=24)
    ids = net.input("ids", (1, 8), data=np.arange(24 * 8).reshape(24, 8) % 191)
    net.save(net.linear(net.op("Gather", net.normal(190, 32), ids)))  # one id is past the table
    with pytest.raises(trtq.InputError, match="the float model itself fails"):
        quantize()
    assert "gradient pass failed" not in caplog.text


def metric_of(offset):
    return lambda run: offset


def test_the_cache_tells_two_metric_functions_apart():
    small_cnn()
    assert quantize(metric=metric_of(1.0), max_drop=0.1).accuracy.metric == 1
    assert quantize(calib=None, metric=metric_of(1.0), max_drop=0.1).accuracy.metric == 1
    for other in metric_of(2.0), lambda run: 1.0:
        with pytest.raises(trtq.InputError, match="needs real samples"):
            quantize(calib=None, metric=other, max_drop=0.1)


def test_progress_shows_each_trys_figure(caplog):
    small_cnn(runs=24)
    with caplog.at_level(logging.INFO, "trtq"):
        report = quantize(min_sqnr=34)
    tries = [line for line in caplog.messages if line.startswith("Trying") and " dB" in line]
    assert any(f"{report.accuracy.sqnr_db:.1f} dB" in line for line in tries)
