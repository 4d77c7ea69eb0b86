"""A layer in a body counts once for each step."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from trtq.graph.layers import layer_macs
from trtq.graph.source import open_model
from trtq.graph.types import shapes_for_inputs
from trtq.passes.normalize.load import load_as_is

STEP = "more = Identity(go) [inner] n = MatMul(h, w)"
LOOP = "<body = b (int64 i, bool go, float[?,?] h) => (bool more, float[?,?] n) {{ {} }}>"
BODIES = {
    "scan": (
        """s, y = Scan<num_scan_inputs=1, scan_input_axes=[1],
            body = b (float[?,?] h, float[?] t) => (float[?,?] n, float[?] o) {
                n = Identity(h) [inner] o = MatMul(t, v) }>(x, x)""",
        8 * 5 * 3,
    ),
    "counted": (f'y = Loop(three, "", x) {LOOP.format(STEP)}', 3 * 5 * 8 * 8),
    "over the rows": (
        f's = Shape(x) rows = Gather(s, zero) y = Loop(rows, "", x) {LOOP.format(STEP)}',
        5 * 5 * 8 * 8,
    ),
    "while": (f"y = Loop(endless, yes, x) {LOOP.format(STEP)}", 5 * 8 * 8),
}
CONSTANTS = {"three": 3, "zero": 0, "endless": 2**63 - 1, "yes": True}
CONSTANTS |= {"w": np.ones((8, 8), np.float32), "v": np.ones((5, 3), np.float32)}


@pytest.mark.parametrize("kind", BODIES)
def test_the_work_of_a_body(kind):
    nodes, macs = BODIES[kind]
    text = (
        f'<ir_version: 9, opset_import: ["": 17]> g (float[T,8] x) => (float[?,?] y) {{ {nodes} }}'
    )
    model = onnx.parser.parse_model(text)
    for name, value in CONSTANTS.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    graph = load_as_is(open_model(model))
    assert layer_macs(graph, shapes_for_inputs(graph, {"x": (5, 8)})) == {"inner": macs}
