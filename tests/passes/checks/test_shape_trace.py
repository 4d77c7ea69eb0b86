"""The tracer against ONNX Runtime, which really runs each model."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from trtq.graph.source import open_model
from trtq.passes.checks.shape_trace import ShapeTracer
from trtq.passes.normalize.load import load_standard

IMAGE, ROWS = "float[1,C,H,W] x", "float[N,K] x"
# The input, the nodes, their constants (a tuple is a weight's shape), a shape that fits, one not.
CASES = {
    "concat": (
        IMAGE,
        "p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) u = ConvTranspose<strides=[2,2]>(p, w) "
        "y = Concat<axis=1>(x, u)",
        {"w": (3, 3, 2, 2)},
        (1, 3, 16, 16),
        (1, 3, 17, 16),
    ),
    "channels": (IMAGE, "y = Conv(x, w)", {"w": (4, 3, 1, 1)}, (1, 3, 4, 4), (1, 2, 4, 4)),
    "kernel": (
        IMAGE,
        "y = Conv<strides=[4,4], pads=[1,1,0,0]>(x, w)",
        {"w": (4, 3, 5, 5)},
        (1, 3, 4, 4),
        (1, 3, 3, 4),
    ),
    "blocks": (IMAGE, "y = SpaceToDepth<blocksize=2>(x)", {}, (1, 3, 4, 4), (1, 3, 5, 4)),
    "norm": (
        IMAGE,
        "y = InstanceNormalization(x, w, w)",
        {"w": (3,)},
        (1, 3, 4, 4),
        (1, 5, 4, 4),
    ),
    "layer norm": (ROWS, "y = LayerNormalization(x, w)", {"w": (6,)}, (2, 6), (2, 5)),
    "gemm": (ROWS, "y = Gemm<transB=1>(x, w)", {"w": (3, 6)}, (2, 6), (2, 5)),
    "einsum": (ROWS, 'y = Einsum<equation="...k,kj->...j">(x, w)', {"w": (6, 3)}, (2, 6), (2, 5)),
    "reshape": (ROWS, "y = Reshape(x, to)", {"to": [3, 4]}, (2, 6), (2, 5)),
    "computed shape": (
        ROWS,
        "s = Shape(x) h = Div(s, two) t = Concat<axis=0>(h, four) y = Reshape(x, t)",
        {"two": [2], "four": [4]},
        (4, 6),
        (4, 7),
    ),
    "positions": (
        ROWS,
        "s = Shape(x) n = Gather(s, zero) r = Range(zero, n, one) y = Gather(w, r)",
        {"zero": 0, "one": 1, "w": (512, 4)},
        (512, 1),
        (513, 1),
    ),
    "state": (
        "float[T,N,2] x",
        'y = RNN<hidden_size=3>(x, w, r, "", "", h)',
        {"w": (1, 3, 2), "r": (1, 3, 3), "h": (1, 2, 3)},
        (5, 2, 2),
        (5, 1, 2),
    ),
    "branch": (
        ROWS,
        "s = Size(x) c = Greater(s, ten) y = If(c) <then_branch = a () => (float[?,?] p) "
        "{p = MatMul(x, w)}, else_branch = b () => (float[?,?] q) {q = Neg(x)}>",
        {"ten": 10, "w": (6, 3)},
        (2, 5),
        (3, 5),
    ),
}


def make(declared, nodes, constants):
    header = '<ir_version: 8, opset_import: ["": 17, "mine": 1]>'
    model = onnx.parser.parse_model(f"{header} g ({declared}) => (y) {{ {nodes} }}")
    for name, value in constants.items():
        array = np.ones(value, np.float32) if isinstance(value, tuple) else np.array(value)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def tracer_of(model):
    return ShapeTracer(load_standard(open_model(model)))


def runs(model, shape):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    try:
        return session.run(None, {"x": np.ones(shape, np.float32)})[0].size > 0
    except Exception:
        return False


@pytest.mark.parametrize("case", CASES)
def test_it_refuses_what_fails_to_run_and_nothing_else(case):
    *parts, good, bad = CASES[case]
    model = make(*parts)
    tracer = tracer_of(model)
    assert runs(model, good) and tracer.misfit({"x": good}) is None
    assert not runs(model, bad) and tracer.misfit({"x": bad}) is not None


def test_shapes_beyond_any_memory_are_judged_alike():
    tracer = tracer_of(make(*CASES["concat"][:3]))
    assert tracer.misfit({"x": (1, 3, 2**24, 2**24)}) is None
    misfit = tracer.misfit({"x": (1, 3, 2**24, 2**24 + 1)})
    assert (misfit.op, misfit.shapes[1]) == ("Concat", (1, 3, 2**24, 2**24))


@pytest.mark.parametrize(
    "opaque", ["a = mine.Thing(x)", "i = NonZero(x) a = Cast<to=1>(i)"], ids=["custom", "data"]
)
def test_nothing_is_concluded_past_an_unknown_shape(opaque):
    model = make(ROWS, f"{opaque} y = MatMul(a, w)", {"w": (6, 3)})
    assert tracer_of(model).misfit({"x": (2, 5)}) is None
