"""`--sparsity`: to mainline's builder, into the trtexec command, and refused where it is idle."""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import trtq
from tests.doubles import models
from tests.doubles.models import HALF, random, save
from tests.doubles.plans import unpack
from tests.doubles.remote import on
from trtq.cli.main import main

BUILD_BOTH_WAYS = """
import tensorrt_rtx as trt

def build(sparse):
    builder = trt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file("model.onnx")
    if sparse:
        config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
    return bytes(builder.build_serialized_network(network, config))

logger = trt.Logger()
assert build(False) == build(True)
"""


def pruned(channels):
    weight = random(channels, channels, 3, 3)
    weight[:, 0::4] = weight[:, 1::4] = 0
    return weight


def convolution(weight, kind=models.FLOAT):
    inputs = {"x": (kind, [1, weight.shape[1], 16, 16])}
    return save(models.model([models.node("Conv", "x w", "y")], inputs, {"y": kind}, {"w": weight}))


def is_sparse(engine):
    return "SPARSE_WEIGHTS" in unpack(Path(engine).read_bytes())[0]["flags"]


@on("8.5", "8.6", "10.3", "10.16", "11.4")
def test_mainlines_builder_gets_the_flag():
    save(models.two_convs(quantized=True))
    line = "build model.onnx --saveEngine=m.engine --skipInference --sparsity=enable"
    assert main(line.split()) == 0 and is_sparse("m.engine")


@on("10.16")
def test_a_change_makes_the_engine_stale_and_the_default_is_no_change():
    model = save(models.two_convs())

    def build(**options):
        return trtq.build(model, "m.engine", if_stale=True, skip_inference=True, **options)

    build()
    assert build(sparsity="disable").up_to_date and not is_sparse("m.engine")
    assert build(sparsity="enable").stale == "the options changed" and is_sparse("m.engine")
    assert build(sparsity="enable").up_to_date
    assert build().stale == "the options changed" and not is_sparse("m.engine")


def test_rtx_is_refused_since_it_would_ignore_the_flag():
    model = convolution(pruned(256).astype(np.float16), HALF)
    subprocess.run([sys.executable, "-c", BUILD_BOTH_WAYS], check=True)
    with pytest.raises(trtq.MachineError, match=r"RTX .* does not support --sparsity=enable"):
        trtq.build(model, backend="rtx", sparsity="enable")
    with pytest.raises(trtq.InputError, match="RTX does not support --sparsity=enable"):
        trtq.quantize(model, target="rtx", sparsity="enable")


@pytest.mark.parametrize(
    ("flags", "printed"),
    [
        ("", []),
        ("--sparsity=enable", ["--sparsity=enable"]),
        ("--sparsity force --target trt8", ["--sparsity=force"]),
        ("--config trtq.toml", ["--sparsity=enable"]),
        ("--config trtq.toml --sparsity=disable", []),
    ],
)
def test_quantize_keeps_the_zeros_and_prints_the_flag(flags, printed, capsys):
    convolution(pruned(16))
    np.save("x.npy", random(8, 16, 16, 16))
    Path("trtq.toml").write_text("sparsity = 'enable'")
    assert main(f"quantize model.onnx --calib x.npy --fast -o q.onnx {flags}".split()) == 0
    text = capsys.readouterr().out
    assert [word for word in shlex.split(text.splitlines()[-1]) if "spars" in word] == printed
    assert ("timing only" in text) == ("force" in flags)
    stored = map(numpy_helper.to_array, onnx.load("q.onnx").graph.initializer)
    (weight,) = (each for each in stored if each.ndim == 4)
    assert not weight[:, 0::4].any() and not weight[:, 1::4].any()
