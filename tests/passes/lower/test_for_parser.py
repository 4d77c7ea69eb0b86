"""Each fault of each release is found, and is either avoided or named before the long work."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx.reference import ReferenceEvaluator

import trtq
from tests.fault_examples import NEWER_OPERATORS, REFUSED, REWRITTEN, example, on_rows
from tests.nets import TOKENS, Net, Result, quantize, worst_sqnr
from trtq.graph.save import save_graph
from trtq.graph.source import open_model
from trtq.passes.lower.for_parser import fit_to_parser
from trtq.passes.normalize.load import load_as_is
from trtq.targets.faults import Fault
from trtq.targets.imports import OPERATORS
from trtq.targets.target import RTX, find_target

CASES = [(fault.rule, each) for fault, each in REWRITTEN]
CASES += [("operator", each) for each in NEWER_OPERATORS.values()]
IDS = [fault.rule for fault, _ in REWRITTEN] + list(NEWER_OPERATORS)
ASK_RTX = """
import json, sys, tensorrt_rtx as trt
logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
builder, answers = trt.Builder(logger), {}
for word in sys.argv[1:]:
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    ask = parser.parse_from_file if word.endswith(".onnx") else parser.supports_operator
    answers[word] = ask(word)
print(json.dumps(answers))
"""


def fitted(each, path="fitted.onnx"):
    graph = load_as_is(open_model(each.model()))
    save_graph(fit_to_parser(graph, find_target(each.target)), Path(path))
    return path


def outputs(model, feed):
    try:
        return ort.InferenceSession(model.SerializeToString()).run(None, feed)
    except Exception:  # it has no recurrent layer that takes the batch first, for one
        return ReferenceEvaluator(model).run(None, feed)


def refused_by_rtx(words):
    done = subprocess.run([sys.executable, "-c", ASK_RTX, *words], capture_output=True, check=True)
    return [word for word, taken in json.loads(done.stdout.splitlines()[-1]).items() if not taken]


def test_every_fault_has_an_example():
    covered = {fault for fault, _ in REWRITTEN} | set(REFUSED)
    assert set(Fault) - covered == {Fault.FP16_STFT}  # nothing here can run that one
    assert len(Fault) == len(Fault.__members__)  # equal records would be one member


@pytest.mark.parametrize(("rule", "each"), CASES, ids=IDS)
def test_what_check_reports_is_rewritten_to_the_same_function(rule, each):
    findings = [
        found for found in trtq.check(each.model(), target=each.target) if found.rule == rule
    ]
    assert [found.severity for found in findings] == ["error"]
    assert "trtq quantize" in findings[0].remedy
    assert trtq.check(fitted(each), target=each.target) == []
    result = onnx.load("fitted.onnx")
    onnx.checker.check_model(result, full_check=True)
    (want,), (got,) = (outputs(model, each.feed()) for model in (each.model(), result))
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    np.testing.assert_allclose(got, want, atol=5e-3 if want.dtype == np.float16 else 1e-5)


def test_a_real_parser_takes_each_rewritten_model():
    paths = [fitted(each, f"{index}-{IDS[index]}.onnx") for index, (_, each) in enumerate(CASES)]
    assert [path.partition("-")[2] for path in refused_by_rtx(paths)] == ["roi-align-ratio.onnx"]


def test_the_data_on_tensorrt_rtx_is_what_its_parser_says():
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    asked = standard | set(OPERATORS)
    need_a_plugin = {"NonZero", "RoiAlign", "CausalConvWithState", "LinearAttention"}
    assert asked - set(refused_by_rtx(asked)) == RTX.operators | need_a_plugin
    refused = [each for each in REFUSED.values() if each.target == "rtx"]
    refused.append(on_rows("rtx", "y = NonZero(x)", "int64[2,?]"))
    for index, each in enumerate(refused):
        onnx.save(each.model(), f"{index}.onnx")
    assert len(refused_by_rtx(f"{index}.onnx" for index in range(len(refused)))) == len(refused)


@pytest.mark.parametrize("fault", REFUSED, ids=lambda fault: fault.rule)
def test_what_has_no_way_round_is_named_before_calibrating(fault):
    each = REFUSED[fault]
    (finding,) = (f for f in trtq.check(each.model(), target=each.target) if f.rule != "opset")
    assert (finding.severity, finding.rule) == ("error", fault.rule)
    assert "Export the model" in finding.remedy
    with pytest.raises(trtq.InputError, match="would not build") as refusal:
        trtq.quantize(each.model(), calib=each.feed(), target=each.target)
    assert fault.problem in str(refusal.value)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("fault", "clean"),
    [(Fault.KERNEL_SHAPE, "10.4"), (Fault.FP16_GRU, "10.4"), (Fault.FP16_MEAN, "trt8")],
)
def test_a_release_without_the_fault_is_not_blamed(fault, clean):
    model = dict(REWRITTEN)[fault].model()
    assert trtq.check(model, target=clean) == []
    assert [found.rule for found in trtq.check(model)] == [fault.rule]


def with_a_determinant():
    net = Net()
    x = net.input("x", (1, 32, 32))
    return net.save(net.linear(x), net.op("Det", x, name="volume"))


def test_an_operator_that_no_release_imports_stops_all_but_calibrate():
    with_a_determinant()
    with pytest.raises(
        trtq.InputError, match=r"'volume', TensorRT 10 cannot import Det.*--plugins"
    ):
        quantize()
    with pytest.raises(trtq.InputError, match="TensorRT-RTX cannot import Det"):
        trtq.build("model.onnx", fp16=True)
    assert [(f.rule, f.node) for f in trtq.check("model.onnx")] == [("operator", "volume")]
    assert "cannot import Det" in trtq.calibrate("model.onnx", calib="calib.npz").warnings[0]


@pytest.mark.parametrize("way_out", [{"plugins": "det.so"}, {"target": "12.1"}])
def test_it_is_a_warning_where_the_operator_may_exist_after_all(way_out):
    with_a_determinant()
    assert "cannot import Det" in quantize(fast=True, **way_out).warnings[0]


def test_an_operator_of_later_releases_is_a_warning_for_the_default_target():
    nodes = "y = DeformConv(x, w, o)"
    each = example(
        "", "float[1,2,5,5]", "float[1,3,5,5]", nodes, 19, w=(3, 2, 1, 1), o=(1, 2, 5, 5)
    )
    report = trtq.quantize(each.model(), calib=each.feed(), fast=True)
    assert any("cannot import DeformConv before 10.1" in warning for warning in report.warnings)
    with pytest.raises(trtq.InputError, match=r"DeformConv before 10\.1"):
        trtq.quantize(each.model(), calib=each.feed(), target="10.0")


def test_a_type_that_tensorrt_lacks_is_named():
    model = on_rows("", "n = Cast<to=5>(x) y = Cast<to=1>(n)").model()
    (finding,) = trtq.check(model)
    assert (finding.rule, "casts to int16" in finding.problem) == ("type", True)


@pytest.mark.parametrize(("target", "kept"), [("trt8", False), ("8.5", False), ("8.6", True)])
def test_layer_normalization_is_written_out_and_pinned_for_8_5(target, kept):
    net = Net(runs=24, spread=1)
    x = net.linear(net.input("x", TOKENS))
    gains = np.geomspace(0.1, 10, 32)  # which smoothing evens out, in the norm's own constants
    net.save(net.linear(net.op("LayerNormalization", x, gains, net.normal(32), name="norm")))
    report = quantize(target=target)
    assert report.target == target
    assert ("LayerNormalization" in Result().ops) == kept
    steps = [name for name in Result().nodes if name.startswith("norm") and "Linear" not in name]
    assert set(report.fp32_pins) == (set() if kept else set(steps))
    assert worst_sqnr() > 30


@pytest.mark.parametrize(
    ("target", "opset", "kept"), [("trt10", 20, False), ("10.9", 22, False), ("10.15", 23, True)]
)
def test_a_model_gets_the_opset_and_operators_of_its_version(target, opset, kept):
    net = Net(runs=24, spread=1)
    x = net.op("RMSNormalization", net.linear(net.input("x", TOKENS)), np.ones(32))
    net.save(net.linear(x), opset=23)
    report = quantize(target=target)
    assert Result().model.opset_import[0].version == opset
    assert ("RMSNormalization" in Result().ops) == kept
    assert trtq.check("int8.onnx", target=target) == []
    assert worst_sqnr() == pytest.approx(report.accuracy.sqnr_db, abs=2)


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("10.3.0.30", "10.3.0.30"),
        ("10.3", "10.3"),
        ("10", "trt10"),
        ("8", "trt8"),
        ("11", "11.0"),
        ("RTX", "rtx"),
    ],
)
def test_ways_to_write_a_target(given, name):
    assert trtq.QuantizeOptions(target=given).target == name


@pytest.mark.parametrize("given", ["8.4", "1.7", "ten", "", 10.3])
def test_a_target_that_is_none(given):
    with pytest.raises(trtq.InputError, match="--target"):
        trtq.QuantizeOptions(target=given)
