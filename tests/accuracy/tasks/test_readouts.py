"""The figure is of what the task reads, by an independent run."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trtq
from tests.nets import Net, Result, quantize, run, sqnr


def both():
    return run("model.onnx")[0], run("int8.onnx")[0]


def centred(values, axis):
    return values - values.mean(axis, keepdims=True)


def offset_input(net, shape, axis):
    data = net.normal(net.runs, *shape[1:])
    np.moveaxis(data, axis, 0)[0] += 20
    return net.input("x", shape, data)


@pytest.mark.parametrize(
    ("name", "shape", "axis"),
    [
        ("logits", (1, 6, 32), 2),
        ("y", (1, 6, 32), 2),
        ("logits", (1, 32, 24), 1),
        ("seg", (1, 32, 6, 6), 1),
    ],
)
def test_class_scores_are_judged_less_their_mean_on_their_own_axis(name, shape, axis):
    net = Net()
    x, weight = offset_input(net, shape, axis), net.normal(32, 20) / 6
    weight[0] = -4
    if axis == 1:
        net.save(net.op("Conv", x, weight.T.reshape(20, 32, *[1] * (len(shape) - 2)), out=name))
    else:
        net.save(net.op("MatMul", x, weight, out=name))
    accuracy = quantize(include="*", min_sqnr=-20, metric="raw").accuracy
    assert accuracy.sqnr_db == pytest.approx(sqnr(*both()), abs=0.3)
    accuracy = quantize(min_sqnr=-20, remainder="fp32").accuracy
    want, got = both()
    assert accuracy.sqnr_db == pytest.approx(
        min(sqnr(centred(want, axis), centred(got, axis)), 200), abs=0.3
    )
    assert sqnr(want, got) > accuracy.sqnr_db - 12  # a sigmoid would read the offset


def test_the_divergence_is_that_of_the_softmax():
    net = Net()
    net.save(net.op("MatMul", net.input("x", (1, 6, 32)), net.normal(32, 20), out="logits"))
    accuracy = quantize().accuracy
    want, got = (x - np.log(np.exp(x.astype(float)).sum(-1, keepdims=True)) for x in both())
    assert accuracy.kl == pytest.approx((np.exp(want) * (want - got)).sum(-1).mean(), rel=0.05)


def padded(mask_name="attention_mask", inverted=False, pools_it=False):
    """Up to 6 real tokens of 24, in batches of 2. The padding is far louder."""
    net = Net(spread=1)
    real = np.arange(24) < net.rng.integers(3, 7, (15, 1))
    table = net.normal(100, 32)
    table[0] *= 40
    ids = net.input("ids", (2, 24), net.rng.integers(1, 100, real.shape) * real)
    mask = net.op("Cast", net.input(mask_name, (2, 24), (real != inverted).astype(np.int64)), to=1)
    mask = net.op("Unsqueeze", net.op("Sub", 1.0, mask) if inverted else mask, net.ints(-1))
    x = net.op("Gather", table, ids)
    pooled = net.op(
        "ReduceMean", net.op("Add", x, mask) if pools_it else net.op("Mul", x, mask), axes=[1]
    )
    net.save(net.op("MatMul", net.op("Add", x, pooled), net.normal(32, 9), out="logits"))
    return real


@pytest.mark.parametrize(
    ("name", "inverted"), [("attention_mask", False), ("m", False), ("pad", True)]
)
def test_padding_and_fillers_are_neither_fitted_nor_counted(name, inverted):
    real = padded(name, inverted)
    report = quantize()
    want, got = (centred(each[real[:14]], -1) for each in both())
    assert report.accuracy.agreement.count == real.sum() and "padding" in report.accuracy.readout
    assert report.accuracy.sqnr_db == pytest.approx(sqnr(want, got), abs=1) and sqnr(want, got) > 33
    assert max(each.clip for each in quantize(fast=True).ranges) < 10


def test_padding_that_reaches_the_real_tokens_counts():
    padded(pools_it=True)
    assert "padding" not in quantize(min_sqnr=0).accuracy.readout


def test_a_metric_may_take_the_inputs():
    real = padded()
    seen = []
    quantize(metric=lambda want, got, feed: seen.append(len(feed["ids"])) or 1.0, max_drop=0.1)
    assert sum(seen) % len(real) == 0


@pytest.mark.parametrize("factor", [1, 2])
def test_an_image_model_is_judged_on_what_it_adds(factor):
    net = Net(spread=1)
    smooth = np.linspace(0, 1, 16, dtype=np.float32) * net.normal(8, 3, 1, 1) + np.zeros(
        (16, 1), np.float32
    )
    x = net.input("x", (1, 3, 16, 16), smooth)
    x = net.op("Resize", x, "", [1, 1, factor, factor], mode="linear", out="large")
    net.save(net.op("Add", x, net.op("Mul", net.conv(net.block(x, 3, 16), 16, 3), 0.05)))
    accuracy = quantize().accuracy
    assert accuracy.readout == "what the model adds to its input"
    assert accuracy.sqnr_db < accuracy.outputs[0].sqnr_db - 20


def test_a_codebook_is_judged_on_the_models_own_choice():
    net = Net()
    codes = net.normal(64, 32)
    x = net.linear(net.input("x", (1, 48, 32)))
    nearest = net.op("ArgMax", net.op("MatMul", x, codes.T.copy()), axis=-1, keepdims=0)
    net.save(net.linear(net.op("Gather", codes, nearest)))
    assert quantize(min_sqnr=0).accuracy.sqnr_db == pytest.approx(sqnr(*both()), abs=0.5)


def near_ties():
    net = Net(runs=32)
    x = net.input("x", (1, 16, 32))
    weight = net.normal(32, 1) + net.normal(32, 100) / 100
    net.save(net.op("Softmax", net.op("MatMul", x, weight, name="head")))


def test_poor_agreement_is_guarded_unless_the_user_allows_it():
    near_ties()
    assert quantize().accuracy.agreement.value > 0.85 and Result().int8 == []
    with pytest.raises(trtq.CheckError, match=r"agreement with the float model is .* where FP16"):
        quantize(include="head")
    assert quantize(metric="top1", max_drop=1).accuracy.agreement.value < 0.8


def test_one_layer_alone_has_the_figure_of_the_whole_however_many_outputs_there_are():
    net = Net(runs=32, spread=1)
    y = net.op("MatMul", net.input("x", (1, 32, 32)), net.normal(32, 32))
    net.save(*net.op("Split", y, axis=2, outputs=4))
    report = quantize()
    assert report.layers[0].sqnr_db == pytest.approx(report.accuracy.sqnr_db, abs=2)


def language_model(is_causal=True):
    net = Net(spread=1)
    x = net.op(
        "Gather", net.normal(50, 32), net.input("ids", (1, 12), net.rng.integers(0, 50, (8, 12)))
    )
    context = (
        net.op("CumSum", x, net.const(1, np.int64))
        if is_causal
        else net.op("ReduceSum", x, net.ints(1))
    )
    net.save(net.op("MatMul", net.op("Add", x, context), net.normal(32, 50) / 12, out="y"))
    return net.data["ids"]


def test_a_language_model_has_both_perplexities():
    ids = language_model()
    score = quantize().accuracy.task
    for logits, printed in zip(both(), (score.float, score.quantized), strict=True):
        chances = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        losses = -np.take_along_axis(chances[:, :-1], ids[:, 1:, None], -1)
        assert printed == pytest.approx(np.exp(losses.mean()), rel=1e-3)
    assert (score.name, score.count) == ("perplexity", 88)
    language_model(is_causal=False)
    assert quantize().accuracy.task is None


def test_the_page_shows_the_tokens_that_changed_and_the_json_does_not():
    language_model()
    report = quantize(int8=True, method="percentile", report=["r.html", "r.json"])
    assert Path("r.html").read_text().index("perplexity") < Path("r.html").read_text().index(
        "dB SQNR"
    )
    assert "examples" not in Path("r.json").read_text()
    assert all(change.before != change.after for each in report.examples for change in each.changes)


def test_the_page_draws_the_worst_samples_and_the_trade_off():
    net = Net()
    x = net.block(net.block(net.input("x", (1, 3, 16, 16)), 3, 16))
    net.save(net.conv(net.block(x), 16, 4, out="mask"))
    report = quantize(report="r.html")
    page = Path("r.html").read_text()
    pictures = re.findall(r'base64,([^"]+)"', page)
    assert len(pictures) == 12 and report.examples[0].name == report.accuracy.worst_sample
    assert Image.open(io.BytesIO(base64.b64decode(pictures[0]))).size == (320, 320)
    floor = float(re.search(r"<td>--min-sqnr (\d+)", page)[1])
    assert quantize(min_sqnr=floor).planned_mac_share < report.planned_mac_share


def test_a_figure_of_an_earlier_release_is_called_raw():
    stored = Path(__file__).parents[2] / "stored/formats"
    accuracy = trtq.quantize(stored / "model.onnx", cache_dir=stored).accuracy
    assert "raw outputs" in accuracy.readout
