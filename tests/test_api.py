"""The Python functions, and everything that the first release promised."""

import dataclasses
import inspect
import json
import os
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

import trtq
from tests.nets import quantize, small_cnn
from trtq import options, results
from trtq.cli.parser import flags_of, make_parser
from trtq.options import keywords
from trtq.plan.settings import PlanSettings

# Written by the first release. It only ever grows.
RELEASED = json.loads((Path(__file__).parent / "stored/interface.json").read_text())
FUNCTIONS = {
    "build": ("model output options", "BuildOptions"),
    "quantize": ("model output options", "QuantizeOptions"),
    "calibrate": ("model export_table table_version options", "QuantizeOptions"),
    "qdq_to_dq": ("model output", None),
    "check": ("model target dla", None),
    "compare": ("model other data", "DataOptions"),
    "benchmark": ("engines", "BenchOptions"),
    "Engine": ("path backend plugins", None),
}


def names_of(kind):
    return {field.name for field in dataclasses.fields(kind)}


def test_released_names_options_flags_and_report_keys_remain():
    assert set(RELEASED["public"]) <= set(trtq.__all__)
    for kind, names in RELEASED["options"].items():
        assert set(names) <= names_of(getattr(options, kind))
    for command, flags in RELEASED["flags"].items():
        assert set(flags) <= set(flags_of(make_parser()[1][command]))
    for kind, keys in RELEASED["keys"].items():
        assert set(keys) <= names_of(getattr(results, kind))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signatures_hold_and_list_every_keyword(name):
    function, (arguments, kind) = getattr(trtq, name), FUNCTIONS[name]
    parameters = inspect.signature(function).parameters
    assert list(parameters)[: len(arguments.split())] == arguments.split()
    for keyword in names_of(getattr(options, kind)) if kind else ():
        assert keyword in typing.get_type_hints(function)
        assert parameters[keyword].kind is inspect.Parameter.KEYWORD_ONLY
        assert f"    {keyword}: " in function.__doc__


@pytest.mark.parametrize("stem", ["Data", "Quantize", "Bench", "Build"])
def test_typed_keywords_match_the_options(stem):
    typed = typing.get_type_hints(getattr(keywords, f"{stem}Keywords"))
    assert set(typed) == names_of(getattr(options, f"{stem}Options"))


def test_plan_settings_match_the_options():
    declared = options.declared(options.BuildOptions)
    wanted = {name for name, option in declared.items() if option.affects is options.Affects.PLAN}
    assert wanted <= names_of(PlanSettings)


def test_a_type_checker_sees_the_keywords():
    Path("use.py").write_text(
        "import trtq\n"
        "trtq.build('m.onnx', int8=True, exclude='Conv', plan='p.json', shapes={'x': (1, 3)})\n"
        "trtq.build('m.onnx', int8='yes')\n"
        "trtq.quantize('m.onnx', baseline=True)\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--no-site-packages"]
    done = subprocess.run(
        [*command, "use.py"],
        env={"MYPYPATH": str(Path(trtq.__file__).parents[1])},
        capture_output=True,
        text=True,
        check=False,
    )
    lines = {line.split(":")[1] for line in done.stdout.splitlines() if ": error:" in line}
    assert lines == {"3", "4"}, done.stdout


@pytest.mark.parametrize("value", ["false", "", 2, [True], np.ones(2, bool)])
def test_a_boolean_must_be_one(value):
    with pytest.raises(trtq.InputError, match="--fast must be True or False"):
        trtq.QuantizeOptions(fast=value)


def test_what_passed_for_a_boolean_or_a_default_still_does():
    chosen = trtq.BuildOptions(int8=1, fp16=np.True_, bgr=0, fast=None, exclude=None)
    assert (chosen.int8, chosen.fp16, chosen.bgr, chosen.fast) == (True, True, False, False)
    assert chosen.int8 is True and chosen.exclude == ()


FORMS = {
    "bytes": Path.read_bytes,
    "proto": onnx.load,
    "graphsurgeon": lambda path: gs.import_onnx(onnx.load(path)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_model_may_be_in_memory(form):
    model = FORMS[form](small_cnn())
    from_file = quantize(cache_dir="other")
    report = trtq.build(model, int8=True, calib="calib.npz")
    assert (report.model, report.output) == ("the model in memory", "model.int8.engine")
    assert report.accuracy == from_file.accuracy
    assert trtq.quantize(model).calibration.source == "cache"
    result = FORMS[form](Path("int8.onnx"))
    assert trtq.check(result) == []
    assert trtq.qdq_to_dq(result, "folded.onnx") == 0
    assert trtq.compare(model, result, data="calib.npz").accuracy.sqnr_db > 25


def test_a_proto_is_not_modified_and_shares_its_files_cache_entry():
    model = onnx.load(small_cnn())
    before = model.SerializeToString()
    trtq.calibrate(model, calib="calib.npz")
    assert model.SerializeToString() == before
    assert quantize(calib=None).calibration.source == "cache"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((b"\x08" * 10**6,), "truncated or damaged"),
        ((np.zeros(10**6),), "not ndarray"),
        (("model.onnx", b"x" * 10**6), "output must be a path"),
    ],
)
def test_a_wrong_argument_gets_a_short_error(arguments, words):
    with pytest.raises(trtq.InputError, match=words) as error:
        trtq.quantize(*arguments)
    assert len(str(error.value)) < 200


@pytest.mark.parametrize(("chosen", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_before_onnx_runtime_loads_unless_the_user_chose(chosen, expected):
    code = (
        "import os, sys, trtq\n"
        "print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    )
    others = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=others | chosen, text=True)
    assert printed.split() == [expected, "False"]
