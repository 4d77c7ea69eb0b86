"""Real engines, compiled by TensorRT-RTX, which needs no GPU."""

import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtq
from tests.doubles import models
from tests.doubles.models import FLOAT, INT64, node, random, save
from trtq.engine.tensorrt import compat
from trtq.engine.tensorrt.build.builder import BuildRequest, build_engine, parses
from trtq.graph.signature import ShapeRange

pytestmark = pytest.mark.skipif(not compat.is_installed("rtx"), reason="no TensorRT-RTX")


def build(path, **fields):
    defaults = {"profiles": (), "options": trtq.BuildOptions(), "precision": "int8"}
    backend, output = compat.find_backend("rtx"), Path("model.engine")
    return build_engine(
        BuildRequest(onnx=path, output=output, backend=backend, **defaults | fields)
    )


def test_the_share_comes_from_the_compiler_at_the_opt_shape(capfd, caplog):
    caplog.set_level(logging.DEBUG, "trtq")
    Path("my model").mkdir()
    path = Path("my model/model.onnx")
    model = models.two_convs(("n", 16, "h", "w"), quantized=True, source="in[0]:x")
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    compiled = build(
        path,
        profiles=(
            {"in[0]:x": ShapeRange((1, 16, 4, 4), (2, 16, 8, np.int64(8)), (4, 16, 16, 16))},
        ),
        options=trtq.BuildOptions(workspace=256, builder_optimization_level=1),
        timing_cache=Path("timings.cache"),
    )
    assert compiled.macs == {"a_node": 2 * 64 * 256 * 9, "b_node": 2 * 64 * 256}
    assert compiled.precisions == {"a_node": "int8", "b_node": "fp32"}
    assert (compiled.int8_mac_share, compiled.warnings) == (0.9, ())
    assert Path("model.engine").read_bytes()[1:4] == b"trt"
    assert not Path("timings.cache").exists()
    assert any(message.startswith("TensorRT: ") for message in caplog.messages)
    assert capfd.readouterr().out == ""


def test_macs_of_grouped_transposed_and_matrix_layers():
    nodes = [
        node("Conv", "x grouped", "a", group=4, strides=[2, 2], pads=[1] * 4),
        node("ConvTranspose", "a up", "b", strides=[2, 2]),
        node("Reshape", "b flat", "c"),
        node("Gemm", "c dense", "d", transA=1),
        node("MatMul", "d last", "e"),
    ]
    weights = {"grouped": (8, 2, 3, 3), "up": (8, 4, 2, 2), "dense": (16, 32), "last": (32, 8)}
    weights = {name: random(*shape).astype(np.float16) for name, shape in weights.items()}
    weights["flat"] = np.array([16, 16])
    model = models.model(nodes, {"x": (models.HALF, [1, 8, 8, 8])}, {"e": models.HALF}, weights)
    compiled = build(save(model), precision="fp16")
    assert compiled.macs == {
        "a_node": 16 * 8 * 2 * 9,
        "b_node": 16 * 8 * 4 * 4,
        "d_node": 16 * 16 * 32,
        "e_node": 16 * 32 * 8,
    }
    assert set(compiled.precisions.values()) == {"fp16"}
    assert compiled.int8_mac_share == 0


def test_a_shape_tensor_needs_its_values():
    inputs = {"x": (FLOAT, [1, 4]), "size": (INT64, [2])}
    path = save(models.model([node("Expand", "x size", "y")], inputs, {"y": FLOAT}))
    with pytest.raises(trtq.InputError, match="values of input 'size'"):
        build(path)
    compiled = build(path, shape_values={"size": ShapeRange((1, 4), (2, 4), (8, 4))})
    assert compiled.int8_mac_share is None and Path("model.engine").exists()


def test_a_parse_error_names_the_node_without_the_cuda_noise():
    path = save(models.unsupported())
    with pytest.raises(trtq.BuildError, match=r"node 'y_node' \(Mystery\)") as raised:
        build(path)
    assert "cuda" not in str(raised.value).lower()
    backend, options = compat.find_backend("rtx"), trtq.BuildOptions()
    assert parses(path, backend, options) in str(raised.value)
    assert parses(save(models.adder()), backend, options) is None


def test_a_profile_that_the_model_rejects_gives_tensorrts_reason():
    profile = {name: ShapeRange(*[(rows, 3)] * 3) for name, rows in (("x", 2), ("y", 5))}
    with pytest.raises(trtq.BuildError, match="could not build") as raised:
        build(save(models.adder(("n", 3))), profiles=(profile,))
    assert "cudaError" not in str(raised.value) and "no reason" not in str(raised.value)


def test_a_profile_out_of_order_is_explained():
    profile = {name: ShapeRange((4, 3), (2, 3), (1, 3)) for name in "xy"}
    with pytest.raises(trtq.BuildError, match="min <= opt <= max"):
        build(save(models.adder(("n", 3))), profiles=(profile,))


def test_a_valid_model_that_the_compiler_cannot_survive_is_an_error():
    model = models.two_convs(quantized=True)
    model.graph.input.append(onnx.helper.make_tensor_value_info("given", FLOAT, []))
    for quantizer in model.graph.node[:2]:
        quantizer.input[1] = "given"
    with pytest.raises(trtq.BuildError, match="TensorRT-RTX") as raised:
        build(save(model))
    assert raised.value.exit_code == 4


def test_a_caller_needs_no_main_guard_and_its_folder_shadows_nothing():
    save(models.adder())
    Path("scripts").mkdir()
    Path("scripts/run.py").write_text(
        "from pathlib import Path\nimport trtq\nfrom trtq.engine.tensorrt import compat\n"
        "from trtq.engine.tensorrt.build import builder as build\n"
        "print(build.parses(Path('model.onnx'), compat.find_backend('rtx'), trtq.BuildOptions()))"
    )
    for name in ("json", "tensorrt_rtx", "trtq"):
        Path(f"{name}.py").write_text("raise SystemExit('shadowed')")
    done = subprocess.run([sys.executable, "scripts/run.py"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("None\n", "")
