"""Models in BF16 and in float64."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import trtq
from tests.nets import IMAGE, TOKENS, Net, Result, info, interface, quantize, worst_sqnr
from tests.written_out import assert_same_function, given, needs_rtx, save
from trtq.graph.save import save_graph
from trtq.graph.source import open_model
from trtq.passes.normalize.load import load_as_is


def typed_net(dtype, convolutions=False):
    net = Net(runs=24, spread=3)
    samples = net.normal(24, *(IMAGE if convolutions else TOKENS)[1:])
    x = net.input("x", (1, *samples.shape[1:]), samples.astype(dtype))
    net.data["x"] = samples
    for _ in range(2):
        if convolutions:
            x = net.conv(x, weight=net.const(net.weight(16, 16, 3, 3), dtype))
        else:
            x = net.op("MatMul", x, net.const(net.weight(32, 32, axis=1), dtype))
        x = net.op("Relu", net.op("Add", x, net.const(0.1, dtype)))
    net.save(x, opset=22)


@needs_rtx
@pytest.mark.parametrize("convolutions", [False, True])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float64])
def test_they_build_in_int8_and_keep_their_interface(dtype, convolutions):
    typed_net(dtype, convolutions)
    report = trtq.build("model.onnx", int8=True, calib="calib.npz", save_onnx="int8.onnx")
    assert report.engine.int8_mac_share == 1 and report.accuracy.sqnr_db > 25
    assert interface("int8.onnx") == interface("model.onnx")
    assert trtq.compare("model.onnx", "int8.onnx", data="calib.npz").accuracy.sqnr_db > 25


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float64])
def test_their_text_cache_serves_again(dtype):
    typed_net(dtype)
    report = trtq.calibrate(
        "model.onnx", calib="calib.npz", export_table="model.cache", table_version="10.3"
    )
    assert [warning for warning in report.warnings if "normalized copy" in warning] == []
    quantize(calib="model.cache")
    assert len(Result().int8) == 2


def test_a_float64_mask_stays_finite_and_a_branch_is_narrowed_too():
    net = Net()
    net.dtype = np.float64
    x, branches = net.linear(given(net, "x", net.normal(4, 32))), {}
    for name in ("then_branch", "else_branch"):
        body = net.child()
        y = body.op("Softmax", body.op("Add", x, body.literal(-1e300, np.float64)))
        branches[name] = body.graph([info(y, None, np.float64)], name)
    save(net, net.op("If", given(net, "flag", np.array([True])), **branches), x)
    assert_same_function(net)


def test_a_few_steps_in_float64_stay_so():
    net = Net(runs=16)
    x = net.op("Cast", net.linear(net.input("x", TOKENS)), to=11)
    net.save(net.op("Cast", net.op("Sin", x, name="sine"), to=1))
    quantize()
    assert Result().type_of("sine") == np.float64 and worst_sqnr() > 25


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_clip_and_pad_of_an_old_opset(dtype):
    net = Net()
    net.dtype = dtype
    x, weight = net.normal(4, 8), net.normal(8, 8)
    y = net.op("Clip", net.op("MatMul", given(net, "x", x), weight), min=0.0, max=2.0)
    save(net, net.op("Pad", y, pads=[0, 1, 0, 0], value=0.5), opset=9)
    want = np.pad((x @ weight).clip(0, 2), ((0, 0), (1, 0)), constant_values=0.5)
    assert_same_function(net, [want], least_db=55)


def test_bf16_weights_stay_outside_the_message(monkeypatch):
    """That is what lets such a model pass 2 GB."""
    typed_net(ml_dtypes.bfloat16)
    inline = open_model("model.onnx")
    onnx.save(onnx.load("model.onnx"), "model.onnx", save_as_external_data=True, location="w.bin")
    source = open_model("model.onnx")
    assert len(source.weights) == 2 and source.skeleton.ByteSize() < 2000
    assert source.content_digest == inline.content_digest
    monkeypatch.setattr("trtq.graph.save.INLINE_LIMIT_BYTES", 0)
    assert len(save_graph(load_as_is(source), Path("copy.onnx"))) == 2
    assert open_model("copy.onnx").content_digest == source.content_digest
    assert quantize("copy.onnx").accuracy.sqnr_db > 25
