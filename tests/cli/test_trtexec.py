"""trtexec's flags that change nothing, and its wildcards."""

import numpy as np
import pytest

import trtq
from tests.doubles import models
from tests.doubles.models import FLOAT, HALF, INT64, node
from trtq.cli import trtexec
from trtq.cli.parser import parse
from trtq.graph.signature import TensorSpec
from trtq.options.shapes import expand_patterns


@pytest.mark.parametrize("command", ["build", "bench"])
def test_a_default_says_nothing(command):
    flags = [*(trtexec.DEFAULTS - {"--device=0"}), "--useDLACore=-1"]
    flags += ["--builderOptimizationLevel=-1", "--inputIOFormats=fp32:chw"]
    assert parse([command, "m", *flags]) == parse([command, "m"])


@pytest.mark.parametrize("command", ["build", "bench"])
def test_the_flags_of_tensorrt_rtx(command):
    plain = parse([command, "m", "--noCudaGraph"])
    assert parse([command, "m", "--rtxCudaGraphStrategy=disable"]) == plain
    invocation = parse([command, "m", "--runtimeCacheFile=c", "--specializeStrategyDS=lazy"])
    assert [" is ignored: " in warning for warning in invocation.warnings] == [True, True]
    with pytest.raises(trtq.InputError, match="nearest equivalent"):
        parse(["build", "m", "--computeCapabilities=75,86"])


def test_bench_passes_over_what_only_a_build_uses():
    flags = "--device=0 --inputIOFormats=fp16:chw16 --sparsity=force --precisionConstraints=obey"
    assert parse(["bench", "e", *flags.split()]) == parse(["bench", "e"])


@pytest.mark.parametrize(
    ("flags", "workspace", "ignored"),
    [
        ("--memPoolSize=dlaSRAM:1,workspace:2G,dlaLocalDRAM:256", 2048, []),
        ("--memPoolSize=workspace:8 --memPoolSize=tacticSharedMem:48K", 8, ["tacticSharedMem"]),
        ("--memPoolSize=dlaSRAM:1 --useDLACore=0", None, ["dlaSRAM"]),
        ("--memPoolSize=workspace:8 --workspace=9", 9, []),
    ],
)
def test_several_pools(flags, workspace, ignored):
    invocation = parse(["build", "m", *flags.split()])
    assert invocation.arguments.get("workspace") == workspace
    assert [warning.split()[1] for warning in invocation.warnings] == ignored
    assert "pools" not in invocation.arguments


def test_io_formats_pass_only_if_they_are_the_models_own():
    nodes = [node("Gather", "x ids", "picked"), node("Cast", "picked", "y", to=HALF)]
    models.save(models.model(nodes, {"x": (FLOAT, [4]), "ids": (INT64, [2])}, {"y": HALF}))
    line = ["build", "model.onnx"]
    same = ["--inputIOFormats=fp32:chw,int64:chw", "--outputIOFormats=fp16:chw"]
    assert parse([*line, *same, "--inputIOFormats=chw"]) == parse(line)
    for flag, message in (
        ("--inputIOFormats=fp32:chw", "'ids' as float32, and it is int64"),
        ("--outputIOFormats=fp32:chw", "'y' as float32, and it is float16"),
        ("--outputIOFormats=fp16:chw,fp16:chw", "2 formats for 1"),
    ):
        with pytest.raises(trtq.InputError, match=message):
            parse([*line, flag])


def test_io_formats_ask_for_fp16():
    nodes = [node("Gather", "x ids", "y"), node("Relu", "x", "z")]
    inputs = {"x": (FLOAT, [1, 3, 4, 4]), "ids": (INT64, [2])}
    models.save(models.model(nodes, inputs, {"y": FLOAT, "z": FLOAT}))

    def narrowed(flags):
        return parse(["build", "model.onnx", *flags.split()]).arguments.get("io_tensors")

    assert narrowed("--inputIOFormats=fp16:chw") == ["x"]
    assert narrowed("--outputIOFormats=fp16:chw") == ["y", "z"]
    both = "--inputIOFormats=fp16:chw,int64:chw --outputIOFormats=fp32:chw,fp16:chw"
    assert narrowed(both) == ["x", "z"]
    assert narrowed("--raw-images --inputIOFormats=uint8:chw,int64:chw") is None
    for flags, message in (
        ("--inputIOFormats=fp16:chw,fp16:chw", "'ids' as float16, and it is int64"),
        ("--inputIOFormats=uint8:chw,int64:chw", "--raw-images"),
        ("--outputIOFormats=int8:chw", "'y' as int8"),
        ("--outputIOFormats=fp16:hwc8", "but for fp16:chw"),
        ("--outputIOFormats=fp32:chw --io fp16", "both set the types"),
    ):
        with pytest.raises(trtq.InputError, match=message):
            narrowed(flags)


@pytest.mark.parametrize(
    ("given", "expanded"),
    [
        ({"*": 1}, {"k.0": 1, "k.1": 1, "v[0]": 1}),
        ({"k.0": 3, "k*": 2, "*": 1}, {"k.0": 3, "k.1": 2, "v[0]": 1}),
        ({"k.[1-9]": 2, "v[0]*": 4}, {"k.1": 2, "v[0]": 4}),
        ({"?.0": 2}, {"k.0": 2}),
        ({"fix*": 2, "none*": 1}, {"fixed": 2, "none*": 1}),
    ],
)
def test_globs_stand_for_the_inputs_that_they_match(given, expanded):
    inputs = [TensorSpec(name, np.dtype("f4"), ("n",)) for name in ("k.0", "k.1", "v[0]")]
    inputs.append(TensorSpec("fixed", np.dtype("f4"), (7,)))
    shapes = expand_patterns({name: (size,) for name, size in given.items()}, inputs)
    assert shapes == {name: (size,) for name, size in expanded.items()}


def test_every_command_takes_globs():
    model = models.save(models.two_convs(("n", 16, 8, 8)))
    data, shapes = models.random(8, 16, 8, 8), {"shapes": "*:2x16x8x8", "max_shapes": "?:4x16x8x8"}
    for report in (
        trtq.calibrate(model, calib=data, fast=True, **shapes),
        trtq.quantize(model, "int8.onnx", **shapes),
        trtq.build(model, fp16=True, skip_inference=True, **shapes),
    ):
        assert [bound[0] for bound in report.profile["x"]] == [2, 2, 4]
    assert trtq.compare(model, "int8.onnx", data=data, **shapes).accuracy.sqnr_db > 15
    with pytest.raises(trtq.InputError, match=r"no input 'y\*'"):
        trtq.quantize(model, shapes="y*:1x16x8x8")
