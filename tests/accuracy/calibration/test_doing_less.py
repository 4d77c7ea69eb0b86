"""Calibration skims later samples and cuts padding off, and loses nothing that matters by it."""

import numpy as np
import onnx
import pytest

from tests.nets import Net, Result, quantize, run, sqnr, worst_sqnr
from trtq.accuracy.calibration import batches, settling
from trtq.accuracy.calibration.padding import _can_share_a_run
from trtq.accuracy.recover import probe
from trtq.ort.session import Session
from trtq.report.wording import _scales

RUNS = 200


@pytest.fixture
def skimming(monkeypatch):
    """As if the model were costly."""
    monkeypatch.setattr(settling, "_CHEAP_ELEMENTS", 0)


def convnet(data=None):
    net = Net(runs=RUNS, spread=3)
    x = net.block(net.input("x", (1, 16, 8, 8), data), name="first", out="hidden")
    net.save(net.conv(net.conv(x, name="second"), name="third"))
    return net.data["x"]


def clips(report):
    return {each.tensor: each.clip for each in report.ranges}


def test_skimmed_samples_give_the_same_accuracy_in_any_order(monkeypatch):
    data = convnet()
    assert quantize(cache=False).calibration.converged_on is None
    from_all = worst_sqnr()
    monkeypatch.setattr(settling, "_CHEAP_ELEMENTS", 0)
    report = quantize()
    assert "statistics from 32, and extremes from all" in _scales(report.calibration)
    assert worst_sqnr() > from_all - 0.3
    assert clips(quantize(calib=data[::-1], cache=False)) == clips(report)
    assert quantize(calib=None).calibration.converged_on == 32


@pytest.mark.parametrize("loud", range(8))
def test_the_largest_value_of_any_sample_is_seen(skimming, loud):
    data = convnet()
    data[loud] *= 7
    convnet(data)
    report = quantize(fast=True, method="max")
    model = onnx.load("model.onnx")
    model.graph.output.add(name="hidden")
    onnx.save(model, "tapped.onnx")
    assert report.calibration.converged_on == 128
    assert clips(report)["x"] == pytest.approx(np.abs(data).max(), rel=1e-3)
    assert clips(report)["hidden"] == pytest.approx(run("tapped.onnx")[1].max(), rel=1e-3)


@pytest.mark.parametrize("loud", range(3))
def test_one_sample_that_would_overflow_fp16_is_seen(skimming, loud):
    data = convnet()
    data[loud] *= 1e5
    convnet(data)
    quantize(min_sqnr=0)
    assert np.isfinite(run("int8.onnx")[0]).all()


def test_a_channel_that_is_loud_in_a_few_skimmed_samples_is_not_clipped(skimming):
    data = convnet()
    data[:, 3] /= 100
    data[:3, 3] *= 300
    convnet(data)
    quantize()
    want, got = (run(path)[0][:3] for path in ("model.onnx", "int8.onnx"))
    assert min(map(sqnr, want, got)) > 25


def test_a_matrix_that_sees_one_row_in_a_run_reads_every_sample(skimming):
    net = Net(runs=RUNS)
    net.save(net.linear(net.linear(net.input("x", (1, 32)))))
    assert quantize().calibration.converged_on is None


@pytest.mark.parametrize(
    ("noises", "has_converged"),
    [([1] * 16, True), ([1] * 14, False), ([1] * 17, False), ([9] + [1] * 15, False)],
)
def test_gradients_stop_early_only_if_the_runs_weigh_alike(noises, has_converged):
    assert probe._has_converged(noises, 16, reach=0.9) == has_converged


@pytest.mark.parametrize(("reach", "has_converged"), [(0.9, True), (0.7, False)])
def test_runs_may_weigh_less_alike_once_the_ranges_have_settled(reach, has_converged):
    assert probe._has_converged([3, 1, 1, 1] * 4, 16, reach) == has_converged


def padded(length="tokens", divides_by_length=False, batch=1):
    """Up to 12 real tokens of 48. Late positions in the padding would overflow FP16."""
    net = Net(spread=1)
    real = np.arange(48) < net.rng.integers(3, 13, (24, 1))
    ids = net.input("ids", (batch, length), net.rng.integers(1, 100, real.shape) * real)
    mask = net.op("Cast", net.input("mask", (batch, length), real.astype(np.int64)), to=1)
    mask = net.op("Unsqueeze", mask, net.ints(-1))
    positions = net.normal(1, 48, 32)
    positions[:, 40:] *= 1e5
    size = net.op("Shape", ids, start=1)
    positions = net.op("Slice", positions, net.ints(0), size, net.ints(1))
    x = net.op("Add", net.op("Gather", net.normal(100, 32), ids), positions)
    masked = net.op("Mul", x, mask)
    pooled = net.op("ReduceSum", masked, net.ints(1))
    if divides_by_length:
        pooled = net.op("ReduceMean", masked, axes=[1])
    net.save(net.linear(net.op("Add", masked, pooled), name="head"))
    return real


@pytest.mark.parametrize(
    ("options", "is_cut"), [({}, True), ({"length": 48}, False), ({"divides_by_length": 1}, False)]
)
@pytest.mark.parametrize("fast", [False, True])
def test_padding_is_cut_off_only_where_that_changes_nothing(options, is_cut, fast, monkeypatch):
    real, lengths, call = padded(**options), [], Session.__call__

    def called(session, feed):
        lengths.extend(feed["ids"].shape[1:] if "ids" in feed else ())
        return call(session, feed)

    monkeypatch.setattr(Session, "__call__", called)
    quantize(fast=fast)
    assert (sum(length < 48 for length in lengths) > 12) == is_cut
    want, got = (run(path)[0] for path in ("model.onnx", "int8.onnx"))
    assert Result().int8 == ["head"] and np.isfinite(got).all()
    assert sqnr(want[real], got[real]) > 33


@pytest.mark.parametrize(
    ("model", "can_share"),
    [(lambda x: 2 * x, True), (lambda x: x - x.mean(0), False), (lambda x: x.sum(), False)],
)
def test_samples_share_a_run_only_if_that_changes_no_result(model, can_share):
    feeds = [{"x": np.full((1, 4), value)} for value in (1.0, 2.0)]
    assert _can_share_a_run(feeds, lambda feed: {"y": np.asarray(model(feed["x"]))}) == can_share


@pytest.mark.parametrize(("batch", "is_batched"), [("n", True), (1, False)])
def test_cut_sequences_run_in_batches_with_the_same_ranges(batch, is_batched, monkeypatch):
    padded(batch=batch)
    rows, call = [], Session.__call__

    def called(session, feed):
        rows.append(len(feed.get("ids", ())))
        return call(session, feed)

    monkeypatch.setattr(Session, "__call__", called)
    batched = clips(quantize(fast=True, cache=False, method="percentile"))
    assert (max(rows) > 2) == is_batched
    monkeypatch.setattr(batches, "_MOST_TOKENS", 0)
    assert clips(quantize(fast=True, cache=False, method="percentile")) == pytest.approx(batched)
