import json
import runpy
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf import text_format

import trtq
from tests.engine.serving.written import save_model
from trtq.engine.serving import serve as serving
from trtq.engine.serving.triton import TritonEntry, check_triton_entry, write_triton_entry
from trtq.engine.serving.triton_config import config_text, largest_batch, load_problems
from trtq.engine.tensorrt.compat import Backend
from trtq.errors import InputError
from trtq.graph.signature import ShapeRange
from trtq.results import EngineTensor
from trtq.store.engine_header import pack_header

# Triton's own schema, run by path because the package around it imports gRPC.
SCHEMA = runpy.run_path(
    str(distribution("tritonclient").locate_file("tritonclient/grpc/model_config_pb2.py"))
)
ODD = 'größe "1"\\\n}'
ENTRY = TritonEntry(Path("new/repo"), "unet")
TENSORS = [
    EngineTensor(name=ODD, is_input=True, dtype="float32", shape=(None, 3, None)),
    EngineTensor(name="mask", is_input=False, dtype="float16", shape=(None, 0, None)),
    EngineTensor(name="label", is_input=False, dtype="int64", shape=(None,)),
]
UPSCALER = """(float[n,3,h,w] x) => (float[n,3,h,w] y, float[n,12,h,w] z) {
    z = Conv(x, k)  y = DepthToSpace<blocksize=2>(z) }"""


def parsed(text):
    return text_format.Parse(text, SCHEMA["ModelConfig"]())


def build(**options):
    """With the real parser of TensorRT-RTX."""
    report = trtq.build("m.onnx", "m.engine", triton_repo="repo", if_stale=True, **options)
    return report, parsed(Path("repo/m/config.pbtxt").read_text())


def dims(config):
    return {tensor.name: list(tensor.dims) for tensor in (*config.input, *config.output)}


def test_a_config_is_in_tritons_schema():
    config = parsed(config_text("unet", TENSORS, 1, 4, None))
    assert (config.name, config.platform, config.max_batch_size) == ("unet", "tensorrt_plan", 4)
    assert dims(config) == {ODD: [3, -1], "mask": [-1, -1], "label": [1]}
    assert config.output[0].data_type == SCHEMA["TYPE_FP16"]
    assert config.output[1].HasField("reshape") and config.HasField("dynamic_batching")
    assert not config.instance_group
    config = parsed(config_text("unet", TENSORS, 2, 0, 1))
    assert dims(config)[ODD] == [-1, 3, -1] and not config.HasField("dynamic_batching")
    (group,) = config.instance_group
    assert (group.profile, group.secondary_devices[0].device_id) == (["0", "1"], 1)


def test_shapes_are_the_parsers_whatever_the_model_declares(caplog):
    model = onnx.load(save_model(UPSCALER, k=(12, 3, 1, 1)))
    model.graph.output[1].type.tensor_type.ClearField("shape")
    onnx.save(model, "m.onnx")
    _, config = build(dims="n=1:2:4,h=8,w=4:6:8")
    assert config.max_batch_size == 4
    assert dims(config) == {"x": [3, 8, -1], "y": [3, 16, -1], "z": [12, 8, -1]}
    assert "Triton cannot load this engine: it runs mainline" in caplog.text


def test_a_kept_engine_gets_the_same_config_and_runs_the_model_only_for_a_new_one(monkeypatch):
    save_model(UPSCALER, k=(12, 3, 1, 1))
    shapes = "n=1:2:4,h=8,w=8"
    _, first = build(dims=shapes)
    Path("repo/m/config.pbtxt").unlink()
    report, again = build(dims=shapes)
    assert report.up_to_date and again == first
    with monkeypatch.context() as patch:
        patch.delattr(serving, "why_rows_cannot_be_joined")
        assert build(dims=shapes)[1] == first

    stored = json.loads(Path("m.engine.json").read_text())
    del stored["engine"]["tensors"]  # as an earlier release wrote it
    Path("m.engine.json").write_text(json.dumps(stored))
    report, config = build(dims=shapes)
    assert report.up_to_date and config.max_batch_size == 4
    assert dims(config) == {"x": [3, -1, -1], "y": [-1] * 3, "z": [-1] * 3}


def test_rows_that_see_each_other_are_not_joined(caplog):
    save_model("(float[n,4] x) => (float[n,4] y) { y = Softmax<axis=0>(x) }")
    _, config = build(dims="n=1:2:4")
    assert config.max_batch_size == 0 and dims(config) == {"x": [-1, 4], "y": [-1, 4]}
    assert "a row of 'y' depends on the other rows" in caplog.text


def test_a_shape_tensor_is_marked_and_a_narrowed_type_is_named(caplog):
    save_model("(double[12] x, int64[2] size) => (double[a,b] y) { y = Reshape(x, size) }")
    _, config = build(calib=[{"x": np.ones(12), "size": np.array([3, 4])}])
    assert [tensor.is_shape_tensor for tensor in config.input] == [False, True]
    assert config.input[0].data_type == SCHEMA["TYPE_FP32"]
    assert "serves 'x' as float32" in caplog.text


def test_what_triton_cannot_load_is_said():
    mainline = Backend("tensorrt", "10.3.0")
    assert load_problems(TENSORS, mainline, trtq.BuildOptions()) == []
    odd = [EngineTensor(name="t", is_input=True, dtype="float8_e4m3fn", shape=())]
    options = trtq.BuildOptions(version_compatible=True, plugins=(Path("a.so"), Path("b.so")))
    words = ("a scalar", "a type that", "version-compatible=true", "plugins='a.so;b.so'")
    problems = load_problems(odd, mainline, options)
    assert all(word in problem for word, problem in zip(words, problems, strict=True))


def test_a_config_is_replaced_until_it_is_edited():
    Path("a.engine").write_bytes(b"plan")
    for text in ("max_batch_size: 4\n", "max_batch_size: 8\n"):
        write_triton_entry(ENTRY, Path("a.engine"), text)
        assert ENTRY.unedited_config() == text
    with ENTRY.config.open("a") as config:
        config.write("instance_group { count: 2 }\n")
    write_triton_entry(ENTRY, Path("a.engine"), "max_batch_size: 2\n")
    assert parsed(ENTRY.config.read_text()).max_batch_size == 8


def test_refusals_come_early_and_create_nothing():
    check_triton_entry(ENTRY)
    assert not list(Path().iterdir())
    Path("file").touch()
    with pytest.raises(InputError, match="file is not a folder"):
        check_triton_entry(TritonEntry(Path("file/repo"), "unet"))
    with pytest.raises(InputError, match="named"):
        check_triton_entry(TritonEntry(Path("repo"), ".."))


@pytest.mark.parametrize(
    ("second", "batches"),
    [
        (((5, 3, 8), (16, 3, 16)), True),
        (((8, 3, 8), (16, 3, 16)), False),  # a batch of 6 fits neither
        (((1, 3, 8), (16, 3, 8)), False),  # nor do 16 of side 16
    ],
)
def test_requests_are_joined_only_if_every_batch_has_a_profile(second, batches):
    ends = (((1, 3, 8), (4, 3, 16)), second)
    profiles = [{ODD: ShapeRange(low, low, high)} for low, high in ends]
    assert largest_batch(TENSORS, profiles) == (16 if batches else 0)


def serve(content, version, **keywords):
    Path("a.engine").write_bytes(content)
    entry = TritonEntry(Path("repo"), "m", version)
    return write_triton_entry(entry, Path("a.engine"), 'name: "m"\n', **keywords)


def test_next_follows_the_highest_version_unless_that_holds_the_engine(caplog):
    assert serve(b"one", None) == Path("repo/m/1/model.plan")
    assert serve(b"nine", 9) == Path("repo/m/9/model.plan")
    assert serve(b"nine", None, is_new=False) == Path("repo/m/9/model.plan")
    assert serve(b"nine and more", None, is_new=False) == Path("repo/m/10/model.plan")
    assert serve(b"nine and more", None) == Path("repo/m/11/model.plan")
    assert not caplog.text
    assert serve(b"one again", 1).read_bytes() == b"one again"
    assert "also has version 11" in caplog.text


def test_triton_gets_the_bare_plan_and_what_is_current_is_not_touched():
    plan = serve(pack_header('{"task": "detect"}') + b"ftrt plan", 1)
    assert plan.read_bytes() == b"ftrt plan"
    files = [plan, Path("repo/m/config.pbtxt")]
    before = [file.stat().st_ino for file in files]
    serve(pack_header("{}") + b"ftrt plan", 1, is_new=False)
    assert [file.stat().st_ino for file in files] == before
