"""FP16 and BF16 weights that are too large to copy are widened one at a time."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.nets import Net, info
from trtq.graph.source import open_model
from trtq.ort.session import Session
from trtq.ort.widening import widen_while_running
from trtq.passes.normalize.load import load_as_is
from trtq.passes.normalize.widen_floats import widen_floats

WIDTH = 512


def widened():
    graph = load_as_is(open_model(Path("model.onnx")))
    widen_floats(graph)
    return graph


def tied_embedding(dtype):
    """One weight that a Gather, a MatMul and a Transpose all read."""
    net = Net(runs=1, spread=2)
    net.dtype = dtype
    weight = net.const(net.weight(WIDTH, WIDTH))
    ids = net.input("ids", ("tokens",), np.arange(5))
    x = net.op("Gather", weight, ids, name="embed")
    x = net.op("MatMul", x, weight, name="mix")
    x = net.op("MatMul", x, net.op("Transpose", weight), name="head", out="y")
    net.save(info(x, ("tokens", WIDTH), dtype), opset=19)


def nodes_before(tensor):
    makers = tensor.inputs
    return [*makers, *(n for maker in makers for t in maker.inputs for n in nodes_before(t))]


def test_a_weight_is_not_widened_before_its_layer_can_run():
    tied_embedding(np.float16)
    graph = widened()
    widen_while_running(graph)
    nodes = {node.name: node for node in graph.nodes}
    for_embed, for_mix = nodes["embed"].inputs[0], nodes["mix"].inputs[1]
    assert for_embed is not for_mix
    assert for_embed.inputs[0].op == for_mix.inputs[0].op == "Cast"
    assert "embed" in {node.name for node in nodes_before(for_mix)}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("tokens", [5, 0])
def test_results_are_those_of_copied_weights(monkeypatch, dtype, tokens):
    tied_embedding(dtype)
    feed = {"ids": np.arange(tokens)}
    copied = Session(widened())(feed)["y"]
    monkeypatch.setattr("trtq.ort.session._COPY_LIMIT_BYTES", 0)
    lent = Session(widened())(feed)["y"]
    assert lent.shape == (tokens, WIDTH)
    one_step = float(ml_dtypes.finfo(dtype).eps)  # a packed matrix is summed in another order
    np.testing.assert_allclose(np.float32(lent), np.float32(copied), rtol=one_step, atol=1e-6)
