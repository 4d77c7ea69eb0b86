"""FP8, four bits and attention: what check finds, and that what it says of them is true."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import trtq
from tests.nets import info, worst_sqnr
from tests.passes.checks import format_examples as make
from tests.passes.checks.format_examples import FP8, INT4, attention, blocked, conv, linear
from tests.written_out import needs_rtx
from trtq.graph.constants import LazyConstant

INT8 = np.int8

RIGHT = {
    "conv": conv,
    "conv of 32 taps": lambda: conv((32,)),
    "conv with a Q": lambda: conv(stored=False),
    "FP32 scales": lambda: linear(dtype=np.float32),
    "ModelOpt's operators": lambda: make.modelopt_conv(3),
    "five pairs": attention,
    "four pairs": lambda: attention("qkvp"),
    "a float block": lambda: attention("r"),
    "pairs before the heads": lambda: attention(early=True),
    "INT8 attention": lambda: attention(dtype=INT8, tokens=8),
    "a factor after a pair": lambda: make.two_products("scaled"),
    "a Softmax between weights": lambda: make.two_products("weights"),
    "blocks": blocked,
    "blocks with a Q": lambda: blocked(stored=False),
    "blocks in FP32": lambda: blocked(half=False, block=128),
    "blocks for Gemm": lambda: blocked(way="Gemm"),
    "blocks transposed": lambda: blocked(way="Transpose"),
    "blocks along N": lambda: blocked(axis=1),
    "a zero point of 0": lambda: blocked(zero=0),
    "blocks in a loop": lambda: make.in_a_loop(stored=False),
    "a table": make.table,
}

# With the SQNR that the repair keeps, or None where ONNX Runtime cannot run the original.
REPAIRED = {
    "weight-axis conv": (lambda: conv(axis=1), 28),
    "weight-axis matmul": (lambda: linear(axis=0, stored=False), 26),
    "zero-point fp8": (lambda: linear(zero=2), None),
    "fp8-saturate": (lambda: linear(saturate=0), 60),
    "mixed-formats int8 weight": (lambda: conv(types=(FP8, INT8)), 28),
    "mixed-formats fp8 weight": (lambda: linear((INT8, FP8)), 38),
    "mixed-formats int4 weight": (lambda: linear((INT8, INT4), opset=21, stored=False), 60),
    "mixed-formats blocks and fp8": (lambda: blocked(activation=FP8), 28),
    "mixed-formats blocks and int8": (lambda: blocked(activation=INT8), 35),
    "block-uneven built": (lambda: blocked(192, block=128), 60),
    "block-uneven refused": (lambda: blocked(320, block=128, stored=False), 60),
    "block-uneven made float": (lambda: blocked(200, block=128), 60),
    "block-size": (lambda: blocked(block=128, rows=4), None),
    "block-axis": (lambda: make.blocked_conv(reshaped=False), 60),
    "code-type": (lambda: blocked(dtype=ml_dtypes.uint4), 60),
    "zero-point int4": (lambda: blocked(zero=1), 60),
    "zero-point in a loop": (lambda: make.in_a_loop(zero=1), 60),
    "scale-not-positive negative": (lambda: blocked(first_scale=-0.01), 60),
    "scale-not-positive zero": (lambda: blocked(first_scale=0), 60),
}

BEYOND_REPAIR = {
    "code-type e5m2": lambda: linear((ml_dtypes.float8_e5m2,) * 2),
    "code-type fnuz": lambda: linear((ml_dtypes.float8_e4m3fnuz,) * 2),
    "scale-not-positive": lambda: linear(scale=-0.04),
    "block-size int4": lambda: blocked(rows=3),
    "block-size nvfp4": lambda: make.nvfp4(block=32),
}

WARNINGS = {
    "fp8-kernel-size 7x7": lambda: conv((7, 7)),
    "fp8-kernel-size 33": lambda: conv((3, 11)),
    "fp8-kernel-size modelopt": lambda: make.modelopt_conv(7),
    "fp8-convtranspose": lambda: conv((2, 2), "ConvTranspose"),
    "one-operand input": lambda: linear((FP8, None)),
    "one-operand weight": lambda: linear((None, FP8)),
    "one-operand in attention that still fuses": lambda: attention("q"),
    "code-opset fp8": lambda: linear(opset=17, dtype=np.float32),
    "code-opset int4": lambda: blocked(opset=19),
    "attention-partial scores": lambda: attention("qk"),
    "attention-partial mix": lambda: attention("pv"),
    "attention-partial int8": lambda: attention("qkr", INT8),
    "attention-partial result": lambda: attention("qkvp", INT8),
    "attention-partial mixed": lambda: make.two_products("mixed"),
    "attention-size head": lambda: attention(head=288, tokens=32),
    "attention-size keys": lambda: attention(tokens=16),
    "attention-guarded": lambda: attention(dtype=INT8, guarded=True),
    "attention-operator": lambda: attention(one_node=True),
    "int4-one-block": lambda: blocked(128, block=128),
    "int4-one-block longer": lambda: blocked(64, block=128),
    "int4-unblocked": lambda: linear((None, INT4), opset=21),
    "int4-odd-width": lambda: blocked(width=127),
    "int4-odd-width gemm": lambda: blocked(width=127, way="Gemm"),
    "int4-cast": lambda: blocked(way="Cast"),
    "int4-conv": lambda: make.blocked_conv(reshaped=True),
    "block-type int8": lambda: blocked(dtype=INT8),
    "block-type fp8": lambda: blocked(dtype=FP8),
    "fp4-weight-only": lambda: make.nvfp4(activations=False),
    "mxfp8-float": make.mxfp8,
}


def rules(target="trt10", path="model.onnx"):
    return {(each.severity, each.rule) for each in trtq.check(path, target=target)}


def errors(target="trt10", path="model.onnx"):
    return [each for each in trtq.check(path, target=target) if each.severity == "error"]


@pytest.mark.parametrize("name", RIGHT)
def test_right_forms_are_clean_and_convert_quietly(name):
    RIGHT[name]()
    assert rules() == rules("rtx") == set()
    report = trtq.quantize("model.onnx", "out.onnx")
    assert [each for each in report.warnings if each.startswith("node")] == []
    assert rules(path="out.onnx") == set()


def test_fp8_beside_int8_takes_blackwell():
    make.side_by_side()
    assert rules() == {("error", "fp8-with-int8")}
    assert rules("blackwell") == rules("rtx") == set()
    trtq.quantize("model.onnx", "out.onnx")
    assert rules(path="out.onnx") == set()


@pytest.mark.parametrize("name", REPAIRED)
def test_a_promised_repair_is_made(name):
    write, least_db = REPAIRED[name]
    write()
    assert {(each.rule, each.remedy) for each in errors()} == {
        (name.split()[0], "`trtq quantize` repairs this.")
    }
    trtq.quantize("model.onnx", "out.onnx")
    assert rules(path="out.onnx") == set()
    if least_db:
        assert worst_sqnr(result="out.onnx") > least_db


@pytest.mark.parametrize("name", BEYOND_REPAIR)
def test_no_other_repair_is_promised(name):
    BEYOND_REPAIR[name]()
    assert {each.rule for each in errors("rtx")} == {name.split()[0]}
    assert not any("repairs" in each.remedy for each in errors("rtx"))
    with pytest.raises(trtq.CheckError):
        trtq.quantize("model.onnx", "out.onnx", target="rtx")


@pytest.mark.parametrize("name", WARNINGS)
def test_what_is_silently_slow_is_a_warning(name):
    WARNINGS[name]()
    assert rules("rtx") == {("warning", name.split()[0])}


def test_uneven_blocks_are_told_apart_by_what_tensorrt_does():
    blocked(192, block=128)
    assert "silently takes blocks of 96" in errors()[0].problem
    blocked(320, block=128)
    assert "refuses" in errors()[0].problem
    assert [each.precision for each in trtq.quantize("model.onnx", "out.onnx").layers] == ["int4"]


def test_what_only_mainline_minds():
    conv(group=32)
    assert (rules(), rules("rtx")) == ({("warning", "fp8-grouped")}, set())
    blocked(first_scale=-0.01)
    assert (rules(), rules("rtx")) == ({("error", "scale-not-positive")}, set())


@pytest.mark.parametrize(
    ("write", "lacking", "having", "expected"),
    [
        (linear, "10.3", "10.7", {("warning", "fp8-release")}),
        (linear, "trt8", "trt10", {("error", "code-type"), ("error", "opset")}),
        (blocked, "trt8", "10.0", {("error", "code-type"), ("error", "opset")}),
        (make.nvfp4, "trt10", "10.8", {("error", "operator"), ("error", "type")}),
        (make.mxfp8, "10.11", "10.12", {("error", "operator")}),
    ],
)
def test_a_target_that_lacks_the_format(write, lacking, having, expected):
    write()
    assert (rules(lacking), rules(having)) == (expected, set())
    assert not any("repairs" in each.remedy for each in trtq.check("model.onnx", target=lacking))


def test_a_weight_behind_a_q_is_not_read(monkeypatch):
    blocked(1024, 512, stored=False)
    onnx.save(onnx.load("model.onnx"), "model.onnx", save_as_external_data=True, location="data")
    sizes, read = [], LazyConstant.values.fget

    def counted(constant):
        sizes.append(np.prod(constant.shape))
        return read(constant)

    monkeypatch.setattr(LazyConstant, "values", property(counted))
    assert rules() == set()
    assert 1024 * 512 not in sizes
    trtq.quantize("model.onnx", "out.onnx")
    assert 1024 * 512 in sizes  # so a read would have shown


def test_a_comparison_names_each_format():
    linear((None, None))
    with open("model.onnx", "rb") as source, open("float.onnx", "wb") as copy:
        copy.write(source.read())
    for types, name in ((FP8, FP8), "fp8"), ((None, INT4), "int4"):
        linear(types, opset=21)
        comparison = trtq.compare("float.onnx", "model.onnx", data="calib.npz")
        assert [layer.precision for layer in comparison.layers] == [name]
        assert 12 < comparison.accuracy.sqnr_db < 35


@needs_rtx
def test_the_compiler_runs_in_float_just_the_layers_that_are_warned_of(monkeypatch):
    monkeypatch.setattr(  # so that the compiler gets the ConvTranspose itself
        "trtq.passes.lower.lowering.rewrite_upsampling", lambda graph, pairs: pairs
    )
    net = make.new_net()
    image, rows = net.input("image", (1, 32, 8, 8)), net.input("rows", (32, 128))

    def convolve(name, op, size, axis):
        weight = make.by_channel(net, net.weight(32, 32, size, size), axis)
        y = net.op(op, make.pair(net, image), weight, kernel_shape=[size] * 2, name=name)
        return info(y, [None] * 4, net.dtype)

    def multiply(name, weight):
        return info(net.op("MatMul", rows, weight, name=name), [None] * 2, net.dtype)

    def blocks(width, **changes):
        return make.in_blocks(net, (128, width), **changes)

    net.save(
        convolve("fp8", "Conv", 3, 0),
        convolve("wide", "Conv", 7, 0),
        convolve("transposed", "ConvTranspose", 2, 1),
        multiply("int4", blocks(64)),
        multiply("one block", blocks(96, block=128)),
        multiply("odd", blocks(63)),
        multiply("cast", net.op("Cast", blocks(32, scale_type=np.float32), to=10)),
        multiply("by channel", make.by_channel(net, net.weight(128, 48), 1, INT4)),
        opset=21,
    )
    warned = {each.node for each in trtq.check("model.onnx", target="rtx")}
    compiled = {each.name: each.compiled for each in trtq.build("model.onnx").layers}
    assert len(warned) == 6
    assert compiled == {"fp8": "fp8", "int4": "int4"} | dict.fromkeys(warned, "fp16")
