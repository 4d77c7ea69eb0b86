import numpy as np
import pytest

from tests.engine.serving.written import save_model
from trtq.engine.serving.rows import why_rows_cannot_be_joined
from trtq.graph.signature import ShapeRange
from trtq.graph.source import open_model

WEIGHTS = {
    "w": (64, 64),
    "first": np.int64(0),
    "lifted": np.array([1e4] + [0] * 63, np.float32),
    "gain": np.float32(0.01),
    "step": np.float32(0.05),
    "zero": np.int8(0),
}
MIXED = "depends on the other rows"


@pytest.mark.parametrize(
    ("output", "nodes", "reason"),
    [
        ("float[n,64]", "a = MatMul(x, w)  y = Softmax(a)", None),
        ("int64[n,1]", "a = Add(x, lifted)  y = ArgMax<axis=1>(a)", None),
        (
            "float[n,64]",
            "q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)"
            "  y = MatMul(d, w)",
            None,
        ),
        ("float[n,64]", "t = Transpose(x)  a = MatMul(x, t)  y = MatMul(a, x)", MIXED),
        ("float[n,64]", "y = CumSum(x, first)", MIXED),
        ("float[n,64]", "m = ReduceMax(x)  y = Div(x, m)", MIXED),
        ("float[n,64]", "m = ReduceMean(x)  s = Mul(m, gain)  y = Sub(x, s)", MIXED),
        ("int64[n,1]", "s = CumSum(x, first)  a = Mul(s, s)  y = ArgMax<axis=1>(a)", MIXED),
        ("float[n,n]", "t = Transpose(x)  y = MatMul(x, t)", "one row for each"),
        ("float[n,64]", "y = Sub(x, x)", "shows nothing"),
        ("float[n,64]", "y = x.Plugin(x)", "does not run"),
    ],
)
def test_only_independent_rows_are_joined(output, nodes, reason):
    source = open_model(save_model(f"(float[n,64] x) => ({output} y) {{ {nodes} }}", **WEIGHTS))
    found = why_rows_cannot_be_joined(source, {"x": ShapeRange((1, 64), (2, 64), (8, 64))}, 8)
    assert found is None if reason is None else reason in found


def test_rows_of_tokens_are_joined():
    text = "(int64[n,t] ids, int64[n,t] mask) => (float[n,t,64] y) { y = Gather(w, ids) }"
    shapes = ShapeRange((1, 1), (1, 16), (8, 32))
    source = open_model(save_model(text, w=(100, 64)))
    assert why_rows_cannot_be_joined(source, {"ids": shapes, "mask": shapes}, 8) is None
