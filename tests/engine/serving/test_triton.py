import runpy
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format

from trtq.engine.serving.triton import TritonEntry, check_triton_entry, write_triton_entry
from trtq.errors import InputError
from trtq.graph.signature import ShapeRange, TensorSpec
from trtq.store.engine_header import pack_header

# Triton's own schema, run by path because the package around it imports gRPC.
SCHEMA = runpy.run_path(
    str(distribution("tritonclient").locate_file("tritonclient/grpc/model_config_pb2.py"))
)
ODD = 'größe "1"\\\n}'
ENTRY = TritonEntry(Path("new/repo"), "unet")
INPUTS = [TensorSpec(ODD, np.dtype("float32"), ("n", 3, "side"))]
OUTPUTS = [
    TensorSpec("mask", np.dtype("float16"), ("n", 1, "side")),
    TensorSpec("label", np.dtype("int64"), ("n",)),
]


def write(largest, outputs=OUTPUTS, plan=b"plan", more=(), **engine):
    Path("a.engine").write_bytes(plan)
    profiles = [{ODD: ShapeRange(low, low, high)} for low, high in (((1, 3, 8), largest), *more)]
    write_triton_entry(ENTRY, Path("a.engine"), INPUTS, outputs, profiles, **engine)
    assert Path("new/repo/unet/1/model.plan").read_bytes() == plan
    return text_format.Parse(ENTRY.config.read_text(), SCHEMA["ModelConfig"]())


def test_a_batch_range_turns_on_batching():
    config = write((4, 3, 16))
    assert (config.name, config.platform, config.max_batch_size) == ("unet", "tensorrt_plan", 4)
    assert (config.input[0].name, config.input[0].dims) == (ODD, [3, -1])
    assert config.output[0].data_type == SCHEMA["TYPE_FP16"]
    assert config.output[1].dims == [1] and config.output[1].HasField("reshape")


def test_one_shape_is_written_out_in_full():
    config = write((1, 3, 8))
    assert config.max_batch_size == 0
    assert [tensor.dims for tensor in (*config.input, *config.output)] == [
        [1, 3, 8],
        [1, 1, 8],
        [1],
    ]


def test_an_output_without_the_batch_turns_batching_off():
    config = write((4, 3, 8), [TensorSpec("boxes", np.dtype("bool"), ("found", 4))])
    assert config.max_batch_size == 0 and config.input[0].dims == [-1, 3, 8]


def test_types_that_tensorrt_narrows_are_written_narrow(caplog):
    outputs = [*OUTPUTS, TensorSpec("score", np.dtype("float64"), ("n",))]
    for has_int64, integer in ((True, "TYPE_INT64"), (False, "TYPE_INT32")):
        config = write((4, 3, 8), outputs, has_int64=has_int64)
        types = [SCHEMA[name] for name in ("TYPE_FP16", integer, "TYPE_FP32")]
        assert [tensor.data_type for tensor in config.output] == types
        assert ("serves 'label' as int32" in caplog.text) != has_int64


def test_a_config_is_replaced_until_it_is_edited():
    assert [write((batch, 3, 8)).max_batch_size for batch in (4, 8)] == [4, 8]
    with open("new/repo/unet/config.pbtxt", "a") as config:
        config.write("instance_group { count: 2 }\n")
    assert write((8, 3, 8), plan=b"newer").instance_group[0].count == 2


def test_refusals_come_early_and_create_nothing():
    check_triton_entry(ENTRY)
    assert not list(Path().iterdir())
    Path("file").touch()
    with pytest.raises(InputError, match="file is not a folder"):
        check_triton_entry(TritonEntry(Path("file/repo"), "unet"))
    with pytest.raises(InputError, match="named"):
        check_triton_entry(TritonEntry(Path("repo"), ".."))


def test_every_profile_is_named_and_a_size_that_differs_between_them_is_open():
    assert not write((1, 3, 8)).instance_group
    config = write((1, 3, 8), more=[((1, 3, 32), (1, 3, 32))])
    assert config.instance_group[0].profile == ["0", "1"]
    assert (config.input[0].dims, config.output[0].dims) == ([1, 3, -1], [1, 1, -1])


@pytest.mark.parametrize(
    ("second", "batches"),
    [
        (((5, 3, 8), (16, 3, 16)), True),
        (((8, 3, 8), (16, 3, 16)), False),  # a batch of 6 fits neither
        (((1, 3, 8), (16, 3, 8)), False),  # nor do 16 of side 16
    ],
)
def test_requests_are_joined_only_if_every_batch_has_a_profile(second, batches):
    config = write((4, 3, 16), more=[second])
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (16, batches)


def serve(content, version, **keywords):
    Path("a.engine").write_bytes(content)
    entry = TritonEntry(Path("repo"), "m", version)
    return write_triton_entry(entry, Path("a.engine"), INPUTS, OUTPUTS, [], **keywords)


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
