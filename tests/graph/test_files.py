"""Opening and saving models."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import trtq
from tests.nets import IMAGE, Net, info, quantize, small_cnn, worst_sqnr
from trtq.graph import save
from trtq.graph.source import open_model
from trtq.passes.normalize.load import load_as_is


def with_external_data(location="weights.bin"):
    Path("m").mkdir()
    model = onnx.load(small_cnn())
    onnx.save(
        model, "m/model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0
    )
    model = onnx.load("m/model.onnx", load_external_data=False)
    for entry in (
        e for t in model.graph.initializer for e in t.external_data if e.key == "location"
    ):
        entry.value = location
    Path("m/model.onnx").write_bytes(model.SerializeToString())
    return Path("m/model.onnx")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "no model file"),
        (b"", "empty"),
        (b"hello, world\n", "other format"),
        (b"PK\x03\x04 and so on", "PyTorch"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("half", "truncated"),
    ],
)
def test_what_is_not_a_model(content, words):
    whole = small_cnn().read_bytes()
    if content is not None:
        Path("bad.onnx").write_bytes(whole[: len(whole) // 2] if content == "half" else content)
    with pytest.raises(trtq.InputError, match=words):
        quantize("bad.onnx")
    assert not Path("int8.onnx").exists()


def test_external_data_through_a_symlink_gives_the_same_model():
    path = with_external_data()
    Path("m/weights.bin").rename("blob")
    Path("m/weights.bin").symlink_to("../blob")
    quantize(path, "external.onnx")
    quantize()
    assert Path("external.onnx").read_bytes() == Path("int8.onnx").read_bytes()


@pytest.mark.parametrize(
    "location", ["../weights.bin", "sub/../../weights.bin", "..\\weights.bin", "ABSOLUTE"]
)
def test_external_data_cannot_leave_the_folder(location):
    path = with_external_data(location.replace("ABSOLUTE", os.path.abspath("weights.bin")))
    Path("m/weights.bin").rename("weights.bin")
    with pytest.raises(trtq.InputError, match="outside the model's folder"):
        open_model(path)


def test_external_data_is_part_of_the_content_and_must_be_whole():
    path, data = with_external_data(), Path("m/weights.bin")
    before, content = open_model(path).digest, data.read_bytes()
    data.write_bytes(content[:-1] + b"\x01")
    assert open_model(path).digest != before
    with pytest.raises(trtq.InputError, match="also an input"):
        quantize(path, data)
    data.write_bytes(content[:100])
    with pytest.raises(trtq.InputError, match="truncated"):
        open_model(path)
    data.unlink()
    with pytest.raises(trtq.InputError, match="missing"):
        open_model(path)


def test_a_large_result_gets_a_side_file_that_replaces_the_last(monkeypatch):
    monkeypatch.setattr(save, "INLINE_LIMIT_BYTES", 100)
    monkeypatch.setattr("trtq.ort.session._COPY_LIMIT_BYTES", 100)
    for seed in (0, 1):
        small_cnn(seed=seed)
        trtq.build("model.onnx", int8=True, calib="calib.npz", save_onnx="int8.onnx")
        assert len(list(Path().glob("*.data"))) == 1
        assert worst_sqnr() > 25
    assert not list(Path().glob(".*"))


def test_a_small_disk_is_found_before_calibrating(monkeypatch):
    small_cnn()
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 10}))
    with pytest.raises(trtq.MachineError, match="disk is too small"):
        quantize()
    assert sorted(os.listdir()) == ["calib.npz", "model.onnx"]


@pytest.mark.parametrize("dims", [[2**20, 2**20], [4096], [3]])
def test_declared_sizes_are_checked(dims):
    model = onnx.load(small_cnn())
    model.graph.initializer[0].dims[:] = dims
    onnx.save(model, "model.onnx")
    with pytest.raises(trtq.InputError, match="declared as"):
        quantize()


def test_deep_nesting_is_refused():
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "g", [], [info("y", IMAGE)])
    for _ in range(26):
        graph = helper.make_graph(
            [helper.make_node("If", ["c"], ["y"], then_branch=graph)], "g", [], graph.output
        )
    onnx.save(helper.make_model(graph), "model.onnx")
    with pytest.raises(trtq.InputError, match="nest"):
        open_model(Path("model.onnx"))


@pytest.mark.parametrize("first", ["node", "initializer"])
def test_a_constant_that_is_defined_twice_is_named(first):
    net = Net()
    value = onnx.numpy_helper.from_array(np.float32(2))
    net.op("Constant", out="gain", value=value) if first == "node" else net.const(12, name="gain")
    net.op("Constant", out="gain", value=value)
    net.save(info(net.conv(net.op("Mul", net.input(), "gain")), IMAGE))
    with pytest.raises(trtq.InputError, match="'gain' is defined twice"):
        quantize()


@pytest.mark.parametrize(("source", "words"), [("nowhere", "nothing produces"), ("last", "cycle")])
def test_broken_wiring_is_named(source, words):
    net = Net()
    x = net.op("Add", net.input(), source)
    net.save(info(net.conv(x, out="last"), IMAGE))
    with pytest.raises(trtq.InputError, match=words):
        quantize()


def test_a_round_trip_keeps_metadata_odd_types_and_long_chains():
    net = Net()
    x = net.input()
    for _ in range(1500):
        x = net.op("Neg", x)
    types = ml_dtypes.int4, ml_dtypes.float8_e4m3fnuz, ml_dtypes.bfloat16
    names = [net.const(np.arange(2048) % 7, dtype) for dtype in types]
    x = net.op("Plugin", x, *names, domain="mine", raw=b"\xff\x00", name="plugin")
    net.nodes[-1].attribute.append(
        helper.make_attribute("none", [], attr_type=onnx.AttributeProto.INTS)
    )
    net.nodes[-1].metadata_props.add(key="origin", value="line 3")
    net.nodes.reverse()
    model = net.model(info(x, IMAGE), opset=21)
    helper.set_model_props(model, {"names": "{0: 'cat'}"})
    onnx.save(model, "model.onnx")
    save.save_graph(load_as_is(open_model(Path("model.onnx"))), Path("again.onnx"))
    again = onnx.load("again.onnx")
    assert again.metadata_props == model.metadata_props
    plugin = again.graph.node[-1]
    assert plugin.metadata_props == model.graph.node[0].metadata_props
    assert [(a.name, helper.get_attribute_value(a)) for a in plugin.attribute] == [
        ("none", []),
        ("raw", b"\xff\x00"),
    ]
    ours_by_name = {tensor.name: tensor for tensor in again.graph.initializer}
    for theirs in model.graph.initializer:
        ours = ours_by_name[theirs.name]
        assert ours.data_type == theirs.data_type
        assert np.array_equal(numpy_helper.to_array(ours), numpy_helper.to_array(theirs))
