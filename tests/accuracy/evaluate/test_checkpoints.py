"""A resumed simulation against the same one from the start."""

import hashlib
import logging
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.nets import Net, quantize
from trtq.accuracy.evaluate import checkpoints
from trtq.accuracy.evaluate.checkpoints import Checkpoints
from trtq.accuracy.evaluate.simulation import simulation
from trtq.graph.source import open_model
from trtq.ort.survey import survey
from trtq.passes.normalize.load import load_standard

DEPTH = 16


@pytest.fixture(autouse=True)
def _keep_even_small_savings(monkeypatch):
    monkeypatch.setattr(checkpoints, "_WORTH_KEEPING", 1)


def chain(change=None, at=None):
    """With a skip over all layers, and an output half way."""
    net = Net(runs=2, spread=1)
    x = skip = net.op("Tanh", net.input("x", (1, 32)))
    for index in range(DEPTH):
        how = change if index == at else None
        weight = net.normal(32, 32) / 4
        weight[0, 0] += how == "weight"
        x = net.op("MatMul", x, weight, name="other" if how == "name" else None)
        x = net.op("Elu" if how == "operator" else "LeakyRelu", x, alpha=0.5 + (how == "attribute"))
        if index == 4:
            early = net.op("Neg", x, out="early")
    net.save(early, net.op("Add", x, skip, out="y"))
    feeds = [{"x": net.data["x"][run, None]} for run in range(2)]
    return load_standard(open_model(Path("model.onnx"))), feeds


def simulated(graph, feeds, store, runs=(0, 1)):
    """The outputs, and how many layers ran."""
    graph = graph.clone()
    resumption = store.resume(graph)
    layers = Counter(node.op for node in graph.nodes)["MatMul"]
    session, outputs = simulation(graph, "cpu"), []
    for run in runs:
        results = session(feeds[run] | store.restore(resumption, run))
        store.keep(resumption, run, results)
        outputs.append([results["early"], results["y"]])
    return np.array(outputs), layers


@pytest.fixture
def store():
    graph, feeds = chain()
    store = Checkpoints(len(feeds), survey(graph, feeds[0]))
    yield store
    store.close()


@pytest.mark.parametrize("change", ["weight", "operator", "attribute"])
@pytest.mark.parametrize("at", [0, 3, 9, DEPTH - 1])
def test_only_the_layers_from_a_change_on_run_again(change, at, store):
    before, layers = simulated(*chain(), store)
    assert layers == DEPTH
    changed = chain(change, at)
    resumed, layers = simulated(*changed, store)
    assert np.array_equal(resumed, simulated(*changed, Checkpoints(2, {}))[0])
    assert not np.array_equal(resumed, before)
    assert DEPTH - at - 1 <= layers <= DEPTH - at + 1


def test_a_name_is_no_change(store):
    before, _ = simulated(*chain(), store)
    resumed, layers = simulated(*chain("name", 0), store)
    assert np.array_equal(resumed, before)
    assert layers == 0


def test_a_simulation_that_did_not_finish_is_not_resumed(store):
    simulated(*chain(), store, runs=[0])
    assert simulated(*chain(), store)[1] == DEPTH


def test_no_more_is_kept_than_the_limit(store, monkeypatch):
    monkeypatch.setattr(checkpoints, "_MOST_BYTES", 2 * 2 * 32 * 4)  # one place's two tensors
    simulated(*chain(), store)
    assert simulated(*chain(), store)[1] == DEPTH - 2


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_the_guard_finds_the_same_with_and_without_checkpoints(format, monkeypatch, caplog):
    net = Net(runs=16, spread=3)
    x = net.input("x", (4, 32))
    for _ in range(10):
        x = net.op("Add", x, net.op("Relu", net.linear(x)))
    net.save(x)
    caplog.set_level(logging.INFO, "trtq")
    restored, restore = [], Checkpoints.restore
    monkeypatch.setattr(
        Checkpoints, "restore", lambda *a: (restored.extend(a[1].restored), restore(*a))[1]
    )

    def outcome(cache):
        caplog.clear()
        floor = {"int8": 41, "fp8": 33}[format]
        quantize(min_sqnr=floor, cache_dir=cache, **{format: True})
        trials = [line for line in caplog.messages if " dB, low end" in line]
        return trials, hashlib.sha256(Path("int8.onnx").read_bytes()).digest()

    resumed = outcome("one")
    assert restored
    restored.clear()
    monkeypatch.setattr(checkpoints, "_MOST_BYTES", 0)
    assert outcome("two") == resumed
    assert not restored


def test_another_targets_variant_starts_at_the_first_convtranspose(monkeypatch):
    net, convolutions, resume = Net(), [], Checkpoints.resume
    skip = net.block(net.block(net.block(net.input())))
    low = net.block(net.op("MaxPool", skip, kernel_shape=[2, 2], strides=[2, 2]))
    net.save(net.conv(net.op("Concat", net.up(low), skip, axis=1), 32))

    def counting(store, graph):
        resumption = resume(store, graph)
        convolutions.append(Counter(node.op for node in graph.nodes)["Conv"])
        return resumption

    monkeypatch.setattr(checkpoints, "_WORTH_KEEPING", 32)
    monkeypatch.setattr(Checkpoints, "resume", counting)
    quantize()
    assert (convolutions[0], convolutions[-1]) == (5, 1)
