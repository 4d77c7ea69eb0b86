"""Checks that the tests of every rewritten operator share."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from tests.nets import Result, info, sqnr
from trtq.engine.tensorrt import compat
from trtq.graph.save import save_graph
from trtq.graph.source import open_model
from trtq.pipeline.model import float_graph, load_model

MICROSOFT = {"domain": "com.microsoft"}
needs_rtx = pytest.mark.skipif(not compat.is_installed("rtx"), reason="no TensorRT-RTX")


def given(net, name, values, dims=None):
    """An input whose one sample is `values`."""
    return net.input(name, values.shape if dims is None else dims, values)


def save(net, *outputs, opset=17):
    """For outputs that inference cannot type: each is a name, or a name and a type."""
    pairs = [(each, net.dtype) if isinstance(each, str) else each for each in outputs]
    return net.save(*(info(name, None, dtype) for name, dtype in pairs), opset=opset)


def outputs_of(path, feed):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run(None, feed)


def normalized():
    """model.onnx as trtq plans it, saved as plain.onnx."""
    save_graph(float_graph(load_model(open_model("model.onnx"))), Path("plain.onnx"))
    return Result("plain.onnx")


def assert_same_function(net, want=None, least_db=90):
    """The normalized model has only standard operators, and gives what ONNX Runtime does."""
    result = normalized()
    nodes = result.model.graph.node
    assert [n.op_type for n in nodes if n.domain or not onnx.defs.has(n.op_type)] == []
    want = outputs_of("model.onnx", net.data) if want is None else want
    for expected, got in zip(want, outputs_of("plain.onnx", net.data), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        assert np.array_equal(expected, got) or sqnr(expected, got) > least_db
    return result
