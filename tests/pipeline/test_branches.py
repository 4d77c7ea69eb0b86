"""Layers inside the branches of an If, and --freeze."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import trtq
from tests.nets import IMAGE, LAYERS, TOKENS, Net, Result, info, interface, quantize, worst_sqnr
from trtq.cli.main import main
from trtq.graph.protos import all_graphs

WIDE = 64  # so that a weight is a large constant


def two_branches(flags, *, opset=17, twice=False):
    """Both share two weights, and give their tensors the same names."""
    net = Net(runs=len(flags), spread=1)
    x, flag = net.input("x", TOKENS), net.input("flag", (1,), np.array(flags))
    x = net.op("MatMul", x, net.weight(32, WIDE, axis=1), name="stem")
    gains = np.geomspace(0.05, 5, WIDE, dtype=np.float32)  # for smoothing to even out
    first = net.const(net.weight(WIDE, WIDE, axis=1) * gains)
    second = net.const(net.weight(WIDE, WIDE, axis=1) / gains[:, None])

    def branch(side, activation):
        body = net.child()
        y = body.op("MatMul", x, first, name=f"{side}/first", out="a")
        y = body.op(activation, y, out="b", name=f"{side}/activation")
        y = body.op("MatMul", y, second, name=f"{side}/second", out="c")
        return body.graph([info(y, (1, 12, WIDE))], side)

    branches = {"then_branch": branch("then", "Relu"), "else_branch": branch("else", "LeakyRelu")}
    if twice:
        outer = net.child()
        inner = outer.op("If", flag, name="inner", **branches)
        plain = net.child()
        branches = {
            "then_branch": outer.graph([info(inner, (1, 12, WIDE))]),
            "else_branch": plain.graph([info(plain.op("Neg", x), (1, 12, WIDE))]),
        }
    return net.save(net.linear(net.op("If", flag, name="choice", **branches), WIDE), opset=opset)


def int8_layers(path="int8.onnx"):
    """Those whose operands both come from a DQ."""
    nodes = [node for graph in all_graphs(onnx.load(path).graph) for node in graph.node]
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    return [n.name for n in nodes if n.op_type in LAYERS and set(n.input[:2]) <= dequantized]


BOTH = [True, False] * 16
INSIDE = {"then/first", "then/second", "else/first", "else/second"}


@pytest.mark.parametrize("target", ["trt10", "trt8"])
def test_both_branches_are_quantized_and_go_on_sharing_their_weights(target):
    two_branches(BOTH)
    report = quantize(target=target)
    assert set(int8_layers()) >= INSIDE and report.warnings == ()
    assert any("smoothed" in note for note in report.calibration.recovery)
    assert [w.shape for w in Result().constants.values()].count((WIDE, WIDE)) == 2
    assert report.accuracy.sqnr_db == pytest.approx(worst_sqnr(), abs=2) and worst_sqnr() > 30
    assert report.planned_mac_share == 1
    onnx.checker.check_model("int8.onnx", full_check=True)
    assert trtq.check("int8.onnx", target=target) == []
    quantize(output="again.onnx", calib=None, target=target)
    assert Path("again.onnx").read_bytes() == Path("int8.onnx").read_bytes()


def test_tensorrt_runs_them_in_int8():
    two_branches(BOTH)
    report = trtq.build("model.onnx", int8=True, calib="calib.npz")
    assert {layer.compiled for layer in report.layers} == {"int8"}
    assert report.engine.int8_mac_share == 1 and report.warnings == ()


def test_codes_that_both_branches_dequantize_are_named_and_repaired():
    net = Net(runs=2)
    x, flag = net.input("x", TOKENS), net.input("flag", (1,), np.array([True, False]))
    codes = net.const(net.rng.integers(-127, 127, (32, 32)), np.int8)
    scales, zeros = net.const(np.full(32, 0.01)), net.const(np.zeros(32), np.int8)
    branches = {}
    for side, step in ("then_branch", 0.03), ("else_branch", 0.04):
        body = net.child()
        weight = body.op("DequantizeLinear", codes, scales, zeros, axis=1)
        branches[side] = body.graph([info(body.op("MatMul", body.pair(x, step), weight), TOKENS)])
    net.save(net.op("If", flag, **branches), opset=19)
    assert [finding.rule for finding in trtq.check("model.onnx")] == ["shared-codes"]
    report = trtq.build("model.onnx", int8=True, save_onnx="int8.onnx")
    assert report.engine.int8_mac_share == 1 and trtq.check("int8.onnx") == []


@pytest.mark.parametrize(("target", "copies"), [("trt10", 1), ("trt8", 2)])
def test_a_convolution_that_branches_share(target, copies):
    net = Net(runs=len(BOTH))
    x, flag = net.input(), net.input("flag", (1,), np.array(BOTH))
    weight, branches = net.const(net.weight(16, 16, 3, 3)), {}
    for side, activation in ("then_branch", "Relu"), ("else_branch", "Tanh"):
        body = net.child()
        y = body.op("Conv", body.op(activation, x), weight, pads=[1] * 4, name=side)
        branches[side] = body.graph([info(y, IMAGE)])
    net.save(net.op("If", flag, **branches))
    quantize(target=target)
    assert len(int8_layers()) == 2 and worst_sqnr() > 30
    assert [w.shape for w in Result().constants.values()].count((16, 16, 3, 3)) == copies
    if target == "trt10":
        assert trtq.build("int8.onnx", int8=True).engine.int8_mac_share == 1


def types_inside(side):
    graphs = all_graphs(onnx.shape_inference.infer_shapes(onnx.load("int8.onnx")).graph)
    (body,) = (g for g in graphs if any(node.name == f"{side}/activation" for node in g.node))
    (result,) = (node.output[0] for node in body.node if node.name == f"{side}/activation")
    return next(v.type.tensor_type.elem_type for v in body.value_info if v.name == result)


def test_a_branch_that_no_sample_takes_stays_fp32_and_is_named():
    two_branches([True] * 32)
    report = quantize()
    assert set(int8_layers()) & INSIDE == {"then/first", "then/second"}
    assert (types_inside("then"), types_inside("else")) == (10, 1)
    left = {x.name: x for x in report.layers}["else/first"]
    assert left.precision == "fp32" and "else-branch of 'choice'" in left.reason
    assert any("else-branch of 'choice', which no sample takes" in w for w in report.warnings)
    assert any("--freeze flag=true" in warning for warning in report.warnings)
    data = dict(np.load("calib.npz")) | {"flag": np.zeros(32, bool)}
    assert worst_sqnr(data=data) > 30
    built = trtq.build("model.onnx", int8=True)
    assert set(built.warnings) == {each for each in report.warnings if "--freeze" not in each}
    assert built.engine.int8_mac_share == report.planned_mac_share == 1


def test_inputs_that_share_a_name_and_not_a_size_build():
    net = Net()
    text, cache = (
        net.input(name, (1, "n", 32), net.normal(1, 1, 32)) for name in ("text", "cache")
    )
    joined = net.op("Concat", text, cache, np.zeros((1, 0, 32)), axis=1)
    net.save(net.linear(joined))
    feeds = [{"text": net.normal(1, 9, 32), "cache": net.normal(1, 4, 32)} for _ in range(16)]
    report = trtq.build("model.onnx", int8=True, calib=feeds)
    assert report.engine.int8_mac_share == 1 and report.warnings == ()


def test_a_branch_that_one_sample_takes_has_its_ranges():
    for rare in 3, 20:  # wherever its content puts it
        two_branches([run != rare for run in range(32)])
        quantize(cache=False)
        assert worst_sqnr() > 28


def test_branches_are_narrowed_for_an_fp16_engine():
    two_branches(BOTH)
    report = trtq.build("model.onnx", fp16=True, calib="calib.npz", save_onnx="int8.onnx")
    assert types_inside("then") == types_inside("else") == onnx.TensorProto.FLOAT16
    assert report.accuracy.sqnr_db > 50


def test_an_if_inside_an_if():
    two_branches(BOTH, twice=True)
    report = quantize()
    assert set(int8_layers()) & INSIDE == {"then/first", "then/second"}
    assert any("else-branch of 'inner'" in warning for warning in report.warnings)
    assert worst_sqnr() > 30


def test_a_quantized_model_with_branches_is_converted_and_compared():
    two_branches(BOTH)
    quantize(output="given.onnx")
    trtq.quantize("given.onnx", "int8.onnx", target="trt8")
    assert set(int8_layers()) >= INSIDE and worst_sqnr() > 30
    compared = trtq.compare("model.onnx", "int8.onnx", data="calib.npz")
    assert all(layer.sqnr_db for layer in compared.layers) and len(compared.layers) == 6


@pytest.mark.parametrize("twice", [False, True])
def test_freezing_removes_the_input_and_the_branches(twice):
    two_branches([True] * 32, twice=twice)
    report = quantize(freeze="flag=true")
    assert [name for name, _ in interface("int8.onnx")][:-1] == ["x"]
    assert "If" not in Result().ops and report.warnings == ()
    assert [layer.name for layer in report.layers][:3] == ["stem", "then/first", "then/second"]
    assert worst_sqnr() > 30
    assert quantize(calib=None, freeze={"flag": [1]}).calibration.source == "cache"
    compared = trtq.compare("model.onnx", "int8.onnx", data="calib.npz", freeze="flag=true")
    assert compared.accuracy.sqnr_db == pytest.approx(worst_sqnr(), abs=1)
    with pytest.raises(trtq.InputError, match="no calibration"):
        quantize(calib=None, freeze="flag=false")


def test_samples_for_the_other_branch_are_left_out_when_frozen():
    two_branches(BOTH)
    data = np.load("calib.npz")
    feeds = [{name: data[name][run : run + 1] for name in data} for run in range(32)]
    report = quantize(calib=feeds, freeze="flag=false")
    assert report.calibration.samples == 16
    assert any("were left out" in warning for warning in report.warnings)


def test_the_way_back_to_a_frozen_models_entry_works():
    two_branches([True] * 32)
    quantize(freeze="flag=true")
    (warning,) = quantize(freeze="flag=true", samples=20).warnings
    assert main(warning[warning.index("trtq cache use") :].replace("'", "").split()[1:6]) == 0
    assert quantize(calib=None, freeze="flag=true").calibration.samples == 32


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ("flags=1", "no input 'flags'. Did you mean 'flag'"),
        ("flag=2", "no value for 'flag'"),
        ("flag=1,0", "no value for 'flag'"),
        ("flag", "NAME=VALUE"),
        ("flag=yes", "NAME=VALUE"),
        (["flag=1", "x=0"], "no input"),
    ],
)
def test_what_cannot_be_frozen(value, complaint):
    two_branches(BOTH)
    with pytest.raises(trtq.InputError, match=complaint):
        quantize(freeze=value)


def test_a_merged_decoder_is_planned_for_the_branch_that_runs_most():
    net = Net(spread=1)
    x = net.input("x", (1, "tokens", 32), net.normal(1, 1, 32))
    audio = net.input("audio", (1, 9000, 32), net.normal(1, 1, 32))
    past = net.input("past", (1, "past", 32), net.normal(1, 1, 32))
    later, first = net.child(), net.child()
    step = later.op("Add", later.linear(x, name="decode"), later.op("ReduceSum", past))
    start = first.op("Add", x, first.op("ReduceMean", first.linear(audio, name="cross"), axes=[1]))
    sides = {
        "then_branch": later.graph([info(step, None)], "later"),
        "else_branch": first.graph([info(start, None)], "first"),
    }
    switch = net.input("cached", (1,), np.ones(1, bool))
    net.save(info(net.op("If", switch, **sides), (1, "tokens", 32)))
    feeds = [
        {
            "x": net.normal(1, 1 if run % 4 else 3, 32),
            "audio": net.normal(1, 9000, 32),
            "past": net.normal(1, run % 4 and run, 32),
            "cached": np.array([run % 4 > 0]),
        }
        for run in range(20)
    ]
    report = quantize(calib=feeds)
    layers = {layer.name: layer for layer in report.layers}
    assert layers["decode"].precision == "int8"
    assert layers["cross"].macs == 9000 * 32 * 32 // 3
    assert report.profile["x"].opt == (1, 1, 32) and report.profile["past"].opt[1] > 0
