"""Each derivative against finite differences of the operator itself."""

from pathlib import Path

import numpy as np
import pytest

from tests.nets import Net
from trtq.accuracy.calibration.padding import Counted, Padding
from trtq.accuracy.evaluate import gradient
from trtq.accuracy.evaluate.readout import Readout
from trtq.accuracy.tasks.task import Clues
from trtq.graph.source import open_model
from trtq.ort.session import Session
from trtq.ort.survey import survey
from trtq.passes.normalize.load import load_standard
from trtq.plan.placement import Edge

SHAPE = (2, 4, 5, 6)


def positive(n, x):
    return n.op("Add", n.op("Mul", x, x), 0.5)


def flat(n, x):
    return n.op("Reshape", x, n.ints(8, 30))


EXACT = {
    "conv": lambda n, x: n.conv(x, 4, 6, pads=[0, 1, 2, 0], group=2, dilations=[1, 2]),
    "conv strided": lambda n, x: n.conv(x, 4, 6, strides=[2, 3], pads=[1, 0, 0, 1]),
    "conv same": lambda n, x: n.conv(x, 4, 4, group=4, strides=[2, 2], auto_pad="SAME_UPPER"),
    "conv transposed": lambda n, x: n.up(x, 4, 6, pads=[1, 0, 0, 1], output_padding=[1, 0]),
    "matmul": lambda n, x: n.op("MatMul", x, n.normal(6, 3)),
    "matmul both": lambda n, x: n.op("MatMul", x, n.op("Transpose", x, perm=[0, 1, 3, 2])),
    "gemm": lambda n, x: n.op("Gemm", flat(n, x), n.normal(3, 8), transA=1, transB=1, alpha=0.5),
    "einsum": lambda n, x: n.op("Einsum", x, x, equation="bcij,bckj->bcik"),
    "gate": lambda n, x: n.op("Mul", x, n.op("Sigmoid", n.op("GlobalAveragePool", x))),
    "div": lambda n, x: n.op("Div", x, n.op("Sqrt", positive(n, x))),
    "sub": lambda n, x: n.op("Sub", n.op("Exp", x), n.op("ReduceMean", x, axes=[0], keepdims=0)),
    "log": lambda n, x: n.op("Log", n.op("Pow", positive(n, x), 3.0)),
    "relu": lambda n, x: n.op("Relu", x),
    "clip": lambda n, x: n.op("Clip", x, 0.0, 1.0),
    "clip below": lambda n, x: n.op("Clip", x, -0.5),
    "clip above": lambda n, x: n.op("Clip", x, "", 0.5),
    "top k": lambda n, x: n.op("TopK", x, n.ints(2), outputs=2)[0],
    "where": lambda n, x: n.op("Where", n.op("Less", x, 0.0), x, n.op("Erf", x)),
    "softmax": lambda n, x: n.op("Softmax", x, axis=1),
    "log softmax": lambda n, x: n.op("LogSoftmax", x),
    "layer norm": lambda n, x: n.op("LayerNormalization", x, n.normal(6), n.normal(6)),
    "instance norm": lambda n, x: n.op("InstanceNormalization", x, n.normal(4), n.normal(4)),
    "batch norm": lambda n, x: n.batch_norm(x, 4),
    "max pool": lambda n, x: n.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    "average pool": lambda n, x: n.op("AveragePool", x, kernel_shape=[1, 2], strides=[1, 2]),
    "reduce max": lambda n, x: n.op("ReduceMax", x, axes=[1, 3], keepdims=0),
    "split": lambda n, x: n.op("Concat", n.op("Split", x, axis=1, outputs=2)[1], x, axis=1),
    "concat": lambda n, x: n.op("Concat", x, n.normal(2, 4, 5, 1), positive(n, x), x, axis=-1),
    "slice": lambda n, x: n.op("Slice", x, n.ints(4), n.ints(0), n.ints(3), n.ints(-2)),
    "gather": lambda n, x: n.op("Gather", x, n.ints(0, 0, 3), axis=2),
    "pad": lambda n, x: n.op("Pad", x, n.ints(0, 0, 1, 0, 0, 0, 0, 2), 3.0),
    "resize": lambda n, x: n.op("Resize", x, "", [1, 1, 2, 3], mode="nearest"),
    "depth to space": lambda n, x: n.op("DepthToSpace", x, blocksize=2),
}


def as_it_is(graph, feed):
    """A readout of the one output."""
    values = Session(graph.clone())(feed)
    clues = Clues(graph=graph, judged=tuple(values), feed=feed, values=values, runs=None, run=None)
    return Readout(clues, [], Padding(), Counted()).with_weights(dict.fromkeys(values, np.ones(1)))


def prepared(make, monkeypatch):
    net = Net(runs=1)
    net.save(make(net, net.op("Identity", net.input("x", SHAPE), name="entry")))
    graph, feed = load_standard(open_model(Path("model.onnx"))), {"x": net.data["x"]}
    output = graph.outputs[0].name
    direction = net.normal(*Session(graph.clone())(feed)[output].shape)
    monkeypatch.setattr(
        gradient._Backward, "_direction", lambda self, *_: self._write.tensor(direction)
    )
    edges = [Edge("entry", 0, "x")]
    readout = as_it_is(graph, feed)
    backward = gradient._Backward(graph.clone(), survey(graph, feed), readout, edges, True)
    slopes = backward.read(Session(backward.graph)(feed | backward.own_feed(0, Counted()))).slopes[
        "x"
    ]
    session = Session(graph)
    return net, slopes, lambda x: (session({"x": x})[output].astype(float) * direction).sum()


@pytest.mark.parametrize("name", EXACT)
def test_derivative(name, monkeypatch):
    net, slopes, projection = prepared(EXACT[name], monkeypatch)
    x, numeric = net.data["x"], np.zeros(SHAPE)
    for index in np.ndindex(SHAPE):
        nudge = np.zeros(SHAPE, np.float32)
        nudge[index] = 1e-3
        numeric[index] = (projection(x + nudge) - projection(x - nudge)) / 2e-3
    assert np.mean(np.isclose(slopes, numeric, rtol=0.02, atol=0.01 * np.abs(numeric).max())) > 0.98


def test_the_backward_pass_grows_in_step_with_a_concat():
    def node_count(branches):
        net = Net(runs=1)
        x = net.op("Identity", net.input("x", SHAPE), name="entry")
        parts = [net.op("Mul", x, 2.0 + index) for index in range(branches)]
        net.save(net.op("Concat", *parts, axis=1))
        graph, edges = load_standard(open_model(Path("model.onnx"))), [Edge("entry", 0, "x")]
        shapes = survey(graph, net.data)
        return len(
            gradient._Backward(graph, shapes, as_it_is(graph, net.data), edges, True).graph.nodes
        )

    assert node_count(100) <= 10 * node_count(10)


def test_an_unknown_operator_passes_relative_error_on(monkeypatch):
    _, slopes, _ = prepared(
        lambda n, x: n.op("Mul", n.op("Shrink", x, lambd=0.0), 5.0), monkeypatch
    )
    assert np.sqrt(np.mean(slopes**2)) == pytest.approx(5, rel=0.2)
