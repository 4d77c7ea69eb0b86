"""The model is blamed only when its own file fails."""

import numpy as np
import pytest

from tests.nets import Net, quantize, small_cnn
from trtq.errors import InputError
from trtq.graph.source import open_model
from trtq.ort.survey import survey
from trtq.pipeline.model import blaming_fairly, load_model


@pytest.mark.parametrize(
    ("rows", "words"), [(4, "runs in ONNX Runtime, but trtq's.*'fold'"), (5, "model itself fails")]
)
def test_the_file_is_tried_when_the_copy_fails(rows, words):
    net = Net()
    net.save(
        net.op("Reshape", net.input("x", ("n",), np.ones(4, "f")), net.ints(2, 2), name="fold")
    )
    source = open_model("model.onnx")
    graph = load_model(source).standard
    graph.nodes[0].inputs[1] = graph.constant("wrong", [3, 3], np.int64)
    with pytest.raises(InputError, match=words), blaming_fairly(source):
        survey(graph, {"x": np.ones(rows, np.float32)})


def test_a_fault_in_normalizing_is_not_put_on_the_model(monkeypatch):
    def broken(graph):
        graph.nodes[0].attrs["group"] = 3

    small_cnn()
    monkeypatch.setattr("trtq.passes.normalize.load.fold_affine", broken)
    with pytest.raises(InputError, match=r"runs in ONNX Runtime, but trtq's.*'first'"):
        quantize()
