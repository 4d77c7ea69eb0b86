"""Models that are fed their own state."""

import numpy as np
import onnxruntime as ort
import pytest

import trtq
from tests.doubles.remote import on
from tests.nets import Net, quantize, sqnr
from trtq.graph.signature import TensorSpec
from trtq.samples.feedback import as_flags, likely_pairs, pair_up

STEPS = 128


def leaky_sum():
    """Its state keeps 97% of itself, so that an error lasts. The samples' states are all zero."""
    net = Net(runs=STEPS, spread=1)
    x, state = net.input("x", (1, 32)), net.input("state", (1, 32), np.zeros((STEPS, 32), "f"))
    turn = 0.97 * np.linalg.qr(net.normal(32, 32))[0]
    kept = net.op("MatMul", state, turn, name="recurrence")
    new = net.op("Add", kept, net.linear(x, name="entry"), out="state_out")
    return net.save(net.linear(new, name="exit"), new)


def streamed(path, xs):
    state, results = np.zeros((1, 32), np.float32), []
    session = ort.InferenceSession(path)
    for x in xs:
        y, state = session.run(None, {"x": x[None], "state": state})
        results.append(y)
    return np.concatenate(results)


def true_sqnr():
    xs = np.random.default_rng(5).standard_normal((256, 32), np.float32)
    return sqnr(streamed("model.onnx", xs), streamed("int8.onnx", xs))


def test_the_figure_is_that_of_the_stream():
    leaky_sum()
    blind = quantize(cache=False)
    assert any("--feedback state_out=state" in warning for warning in blind.warnings)
    assert blind.accuracy.sqnr_db > true_sqnr() + 15 and not blind.accuracy.streamed
    report = quantize(feedback="state_out=state")
    assert report.accuracy.streamed and report.accuracy.held_out and report.warnings == ()
    assert report.accuracy.sqnr_db == pytest.approx(true_sqnr(), abs=2.5)
    assert quantize(calib=None).accuracy.streamed
    compared = trtq.compare("model.onnx", "int8.onnx", data="calib.npz", feedback="state_out=state")
    assert compared.accuracy.sqnr_db == pytest.approx(true_sqnr(), abs=2.5)


def test_the_guard_holds_the_stream():
    leaky_sum()
    report = quantize(feedback={"state_out": "state"}, min_sqnr=30)
    assert {layer.name: layer.precision for layer in report.layers}["recurrence"] != "int8"
    assert true_sqnr() > 30


def test_the_samples_order_counts():
    leaky_sum()
    first = quantize(feedback="state_out=state", fast=True)
    backwards = {name: values[::-1] for name, values in np.load("calib.npz").items()}
    assert quantize(feedback="state_out=state", fast=True, calib=backwards).ranges != first.ranges


def test_a_state_of_zeros_among_others_begins_a_new_stream():
    leaky_sum()
    data = dict(np.load("calib.npz"))
    whole = quantize(feedback="state_out=state", fast=True, method="max")
    data["state"][1::2] = 1  # so no stream is longer than two steps
    short = quantize(feedback="state_out=state", fast=True, method="max", calib=data)
    clips = [
        {each.tensor: each.clip for each in report.ranges}["state"] for report in (whole, short)
    ]
    assert clips[1] < clips[0] / 2


@on("10.16")
def test_an_engine_is_streamed_too():
    leaky_sum()
    options = {"int8": True, "calib": "calib.npz", "duration": 0.01, "save_onnx": "int8.onnx"}
    accuracy = trtq.build("model.onnx", feedback="state_out=state", **options).accuracy
    assert (accuracy.measured_with, accuracy.streamed) == ("engine", True)
    assert accuracy.sqnr_db == pytest.approx(true_sqnr(), abs=2.5)


def specs(*names, shape=("n", 4)):
    return [TensorSpec(name, np.dtype(np.float32), shape) for name in names]


def test_globs_pair_up():
    inputs = specs("x", "past_key_values.0.key", "past_key_values.1.key")
    outputs = specs("y", "present.1.key", "present.0.key")
    pairs = {f"present.{i}.key": f"past_key_values.{i}.key" for i in range(2)}
    assert pair_up(["present.*=past_key_values.*"], inputs, outputs) == pairs
    assert likely_pairs(inputs, outputs) == pairs
    (pattern,) = as_flags(pairs).split()[1:]
    assert pair_up([pattern.strip("'")], inputs, outputs) == pairs


@pytest.mark.parametrize(
    ("output", "name", "is_likely"),
    [
        ("stateN", "state", True),
        ("hn", "h0", True),
        ("cn", "c", True),
        ("new_avg_0", "cached_avg_0", True),
        ("r1o", "r1i", True),
        ("hidden_out", "hidden_in", True),
        ("image_out", "image_in", False),
        ("last_hidden_state", "encoder_hidden_states", False),
        ("output", "input", False),
    ],
)
def test_names_that_tell_of_a_state(output, name, is_likely):
    assert bool(likely_pairs(specs("audio", name), specs("scores", output))) == is_likely


@pytest.mark.parametrize(
    ("pattern", "complaint"),
    [
        ("state", "OUTPUT=INPUT"),
        ("next=state", "no output 'next'"),
        ("state_out=memory", "no input 'memory'"),
        ("state_*=state", r"as many \*"),
    ],
)
def test_what_cannot_be_fed_back(pattern, complaint):
    leaky_sum()
    with pytest.raises(trtq.InputError, match=complaint):
        quantize(feedback=pattern)
