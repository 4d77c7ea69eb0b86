"""Parsing, printing and exit codes, with the work behind `trtq.api` replaced."""

import errno
import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import trtq
from trtq import api, options
from trtq.cli.main import main
from trtq.cli.parser import flags_of, make_parser, parse

REPO = Path(__file__).parents[2]


def test_trtexecs_spellings():
    line = (
        "build --onnx=m.onnx --best --fp16 --calib=m.cache --saveEngine=m.engine --minShapes=x:1x3 "
        "--optShapes=x:2x3 --maxShapes=x:4x3 --maxShapes=y:1 --memPoolSize=workspace:2G "
        "--timingCacheFile=t --skipInference --staticPlugins=a.so --builderOptimizationLevel=5 "
        "--versionCompatible --hardwareCompatibilityLevel=ampere+ --implicit --useDLACore=0 "
        "--allowGPUFallback --warmUp=5 --duration=1 --iterations=2 --noCudaGraph --device=0 "
        "--useCudaGraph --noDataTransfers --useSpinWait --stronglyTyped --avgRuns=10"
    )
    given = parse(line.split()).arguments
    assert (given.pop("model"), given.pop("output")) == ("m.onnx", "m.engine")
    assert options.BuildOptions(**given) == options.BuildOptions(
        **dict.fromkeys(("int8", "fp16", "skip_inference", "version_compatible"), True),
        calib="m.cache",
        min_shapes={"x": (1, 3)},
        opt_shapes={"x": (2, 3)},
        max_shapes={"x": (4, 3), "y": (1,)},
        workspace=2048,
        timing_cache="t",
        plugins="a.so",
        builder_optimization_level=5,
        hardware_compatibility_level="ampere+",
        implicit=True,
        use_dla_core=0,
        allow_gpu_fallback=True,
        warm_up=5,
        duration=1,
        iterations=2,
        cuda_graph=False,
    )


@pytest.mark.parametrize(
    ("line", "given"),
    [
        ("build --int8 m", {"model": "m", "int8": True}),
        ("-q build m --workspace=512", {"model": "m", "quiet": True, "workspace": 512}),
        (
            "quantize --mean -1 0.5 2 m --std 1,2,3",
            {"model": "m", "mean": "-1,0.5,2", "std": "1,2,3"},
        ),
        ("quantize m --pixel-scale 1/4", {"model": "m", "pixel_scale": 0.25}),
        ("bench a --duration 1 b --loadEngine=c --int8", {"engines": list("abc"), "duration": 1}),
    ],
)
def test_only_what_was_given_is_passed_on(line, given):
    assert parse(line.split()).arguments == given


@pytest.mark.parametrize(
    ("command", "kind"),
    [
        ("build", options.BuildOptions),
        ("quantize", options.QuantizeOptions),
        ("calibrate", options.QuantizeOptions),
        ("compare", options.DataOptions),
        ("bench", options.BenchOptions),
    ],
)
def test_every_option_has_a_flag(command, kind):
    flags = {flag.replace("--no-", "--") for flag in flags_of(make_parser()[1][command])}
    assert {"--" + field.name.replace("_", "-") for field in fields(kind)} <= flags


def test_every_flag_is_in_the_reference():
    written = set(re.findall(r"--?[A-Za-z][\w-]*", (REPO / "docs" / "cli.md").read_text("utf-8")))
    assert {flag for parser in make_parser()[1].values() for flag in flags_of(parser)} <= written


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "give a command"),
        ("biuld m", "invalid choice"),
        ("--onnx=m --int8", "trtq build --onnx=m --int8"),
        ("build", "give one model"),
        ("build a --onnx=b", "give one model"),
        ("build m --int", "nearest is --int8"),
        ("build m --layerPrecisions=a:fp16", "--exclude"),
        ("build m --sparsity=force", "trtq quantize"),
        ("build m --sparsity=on", "invalid choice"),
        ("build m --memPoolSize=workspace:1,sram:1", "'sram' is not one of"),
        ("build m --precisionConstraints=obey", "--exclude"),
        ("build m --inputIOFormats=fp16:chw16", "keep the model's types"),
        ("build m --maxAuxStreams=2", "trtq quantize"),
        ("build m --device=1", "CUDA_VISIBLE_DEVICES=1"),
        ("build m --exclude a b", "unexpected argument 'b'"),
        ("build m --int8 --samples 0", "--samples"),
        ("quantize m --baseline", "belongs to trtq build"),
        ("quantize m --data d", "here it is --calib"),
        ("calibrate m --table-version 10.3.0", "--export-table"),
        ("compare a b --data d --report r.pdf", ".json or .html"),
        ("bench", "one or more engines"),
    ],
)
def test_wrong_usage_is_exit_2(line, words, capsys):
    assert main(line.split()) == 2
    out, err = capsys.readouterr()
    assert not out and words in err and "Traceback" not in err


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (trtq.CheckError("x"), 1),
        (trtq.InputError("x"), 2),
        (trtq.MachineError("x"), 3),
        (MemoryError(), 3),
        (OSError(errno.ENOSPC, "full"), 3),
        (trtq.BuildError("x"), 4),
        (KeyError("x"), 70),
        (KeyboardInterrupt(), 130),
    ],
)
def test_exit_codes_and_tracebacks(error, code, monkeypatch, capsys):
    def fail(**_):
        raise error

    monkeypatch.setattr(api, "build", fail)
    assert main(["build", "m"]) == code
    assert ("Traceback" in capsys.readouterr().err) == (code == 70)
    assert main(["build", "m", "-v"]) == code
    assert ("Traceback" in capsys.readouterr().err) == (code != 130)


@pytest.mark.parametrize(
    ("severity", "flags", "code"),
    [("error", [], 1), ("warning", [], 0), ("warning", ["--strict"], 1)],
)
def test_check_prints_its_findings_even_when_it_fails(severity, flags, code, monkeypatch, capsys):
    finding = trtq.Finding(severity=severity, rule="r", node="conv", problem="p", remedy="m")
    monkeypatch.setattr(api, "check", lambda model: [finding])
    assert main(["check", "m", "--json", *flags]) == code
    assert json.loads(capsys.readouterr().out)[0]["node"] == "conv"


def run_with(body, *argv, **settings):
    """Run the command in a process whose `api.build` has this body."""
    code = (
        "import os, signal, sys, trtq, trtq.api, trtq.cli.main, trtq.system.files, pathlib\n"
        f"def build(**given):\n    {body}\n    return trtq.Report(model=given['model'])\n"
        "trtq.api.build = build\nsys.exit(trtq.cli.main.main())"
    )
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | settings
    return subprocess.run([sys.executable, "-c", code, "build", *argv], text=True, **settings)


def test_stdout_carries_only_the_result():
    done = run_with("print('python'); os.system('echo child')", "m", "--json")
    assert json.loads(done.stdout)["model"] == "m"
    assert done.stderr.split() == ["python", "child"]


def test_sigterm_leaves_no_partial_file():
    body = (
        "with trtq.system.files.staged(pathlib.Path('out')) as p: "
        "p.write_text('half'); signal.raise_signal(signal.SIGTERM)"
    )
    assert run_with(body, "m").returncode == 128 + signal.SIGTERM
    assert not list(Path().iterdir())


def test_an_ascii_terminal_and_a_closed_pipe_are_quiet():
    done = run_with("pass", "größe", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stderr) == (0, "") and r"gr\xf6" in done.stdout
    reader, writer = os.pipe()
    os.close(reader)
    done = run_with("pass", "m", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_loads_no_heavy_library(flag):
    command = [sys.executable, "-X", "importtime", "-m", "trtq", flag]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "trtq" in done.stdout
    assert not re.search(r"\| +(onnx|tensorrt|polygraphy|numpy)", done.stderr)
