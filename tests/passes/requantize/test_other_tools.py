"""ONNX Runtime's fused integer operators, Brevitas's clipped codes, and FP8 and INT4."""

import ml_dtypes
import numpy as np
import pytest

import trtq
from tests.nets import TOKENS, Net, Result, quantize, worst_sqnr
from tests.written_out import MICROSOFT, assert_same_function, given, needs_rtx, save
from trtq.cli.main import main


def codes_of(net, shape, scales, dtype=np.int8):
    """Codes, scale and zero point. Seven bits, as eight saturate ONNX Runtime's AVX2 kernels."""
    zero = net.rng.integers(60, 68, scales) if dtype == np.uint8 else np.zeros(scales)
    codes = net.rng.integers(-60, 60, shape) + 64 * (dtype == np.uint8)
    scale = net.rng.uniform(0.002, 0.006, scales)
    return net.const(codes, dtype), net.const(scale), net.const(zero, dtype)


@pytest.mark.parametrize(
    ("directions", "scales", "dtype"),
    [(1, (1,), np.int8), (2, (2,), np.uint8), (2, (2, 32), np.int8)],
)
def test_dynamic_lstm(directions, scales, dtype):
    net = Net()
    w, r = (codes_of(net, (directions, size, 32), scales, dtype) for size in (12, 8))
    optional = [net.normal(directions, 64) / 4, net.const([5, 3], np.int32)]
    optional += [net.normal(directions, 2, 8), net.normal(directions, 2, 8)]
    optional += [net.normal(directions, 24) / 4]
    inputs = given(net, "x", net.normal(5, 2, 12)), w[0], r[0], *optional, *w[1:], *r[1:]
    attrs = {"hidden_size": 8, "direction": ["reverse", "bidirectional"][directions - 1]}
    save(net, *net.op("DynamicQuantizeLSTM", *inputs, outputs=3, clip=3.0, **attrs, **MICROSOFT))
    assert assert_same_function(net, least_db=35).ops == ["LSTM"]


@pytest.mark.parametrize(("scales", "dtype"), [((), np.uint8), ((48,), np.int8)])
@pytest.mark.parametrize("op", ["DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QAttention"])
def test_fused_operators_with_run_time_scales(op, scales, dtype):
    net = Net()
    x, bias = given(net, "x", net.normal(2, 5, 16)), net.normal(48) / 9
    w, w_scale, w_zero = codes_of(net, (16, 48), scales, dtype)
    if op == "DynamicQuantizeMatMul":
        y = net.op(op, x, w, w_scale, w_zero, bias, **MICROSOFT)
    else:
        x, scale, zero = net.op("DynamicQuantizeLinear", x, outputs=3)
        if op == "QAttention":
            inputs = x, w, bias, scale, w_scale, net.const([5, 3], np.int32), zero, w_zero
            y = net.op(op, *inputs, num_heads=2, **MICROSOFT)
        else:
            y = net.op(op, x, w, scale, w_scale, zero, w_zero, bias, **MICROSOFT)
    save(net, y)
    assert [op for op in assert_same_function(net, least_db=35).ops if "uantize" in op] == []


def test_quantized_embeddings():
    net = Net()
    ids = [given(net, name, net.rng.integers(0, 2, (2, 6), np.int32)) for name in "isk"]
    shapes = (9, 16), (6, 16), (2, 16), (16,), (16,)
    tables, scales, zeros = zip(*(codes_of(net, x, (), np.uint8) for x in shapes), strict=True)
    inputs = *ids[:2], *tables, ids[2], *scales, *zeros
    y = net.op("QEmbedLayerNormalization", *inputs, outputs=2, epsilon=1e-5, **MICROSOFT)
    save(net, y[0], (y[1], np.int32))
    assert_same_function(net)


def test_a_zero_point_of_unknown_length():
    net = Net()
    a = net.input("a", (1, 4, 8), net.rng.integers(0, 99, (8, 4, 8), np.uint8))
    zero = net.input("zero", ("columns",), net.rng.integers(-9, 9, (8, 6), np.int8))
    y = net.op("MatMulInteger", a, net.const(net.rng.integers(-60, 60, (8, 6)), np.int8), "", zero)
    net.save(net.op("Cast", y, to=1))
    assert quantize().accuracy.sqnr_db > 60


def clipped(net, x, scale, low, high, dtype, zero=0, **attrs):
    parameters = net.const(scale), net.const(np.full(np.shape(scale), zero), dtype)
    codes = net.op("QuantizeLinear", x, *parameters, **attrs)
    codes = net.op("Clip", codes, net.const(low, dtype), net.const(high, dtype))
    return net.op("DequantizeLinear", codes, *parameters, **attrs)


@needs_rtx
@pytest.mark.parametrize(
    ("scale", "low", "high", "dtype", "zero"),
    [
        (0.15, 0, 15, np.uint8, 0),
        (0.15, 0, 15, np.uint8, 5),
        (0.3, -7, 7, np.int8, 0),
        (0.04, -127, 127, np.int8, 0),
    ],
)
def test_clipped_codes_keep_their_function_and_run_in_int8(scale, low, high, dtype, zero):
    net = Net(runs=16, spread=3)
    x = net.input()
    for bound in (127, 7):
        weight = net.weight(16, 16, 3, 3)
        scales = 0.7 * np.abs(weight).max((1, 2, 3)) / bound
        weight = clipped(net, net.const(weight), scales, -bound, bound, np.int8, axis=0)
        x = clipped(net, x, scale, low, high, dtype, zero)
        x = net.op("Relu", net.conv(x, weight=weight))
    net.save(x, opset=13)
    assert any("Clip between" in finding.problem for finding in trtq.check("model.onnx"))
    trtq.qdq_to_dq("model.onnx", "folded.onnx")
    assert trtq.check("folded.onnx") == [] and worst_sqnr(result="folded.onnx") > 60
    report = trtq.build("model.onnx", int8=True, save_onnx="int8.onnx")
    assert report.engine.int8_mac_share == 1
    assert Result().ops.count("Clip") == (0 if high == 127 else 2)
    assert worst_sqnr() > 60


@needs_rtx
def test_a_statically_quantized_attention_keeps_its_scales():
    net = Net(runs=16)
    scale, zero = net.const(0.035), net.const(0, np.int8)
    x = net.op(
        "DequantizeLinear",
        net.op("QuantizeLinear", net.input("x", TOKENS), scale, zero),
        scale,
        zero,
    )
    inputs = x, net.weight_pair(net.normal(32, 96) / 6, axis=1), net.normal(96)
    save(net, net.op("Attention", *inputs, num_heads=2, name="att", **MICROSOFT))
    report = trtq.build("model.onnx", int8=True, save_onnx="int8.onnx")
    compiled = [layer.name for layer in report.layers if layer.compiled == "int8"]
    assert compiled == ["att/query", "att/key", "att/value"]
    assert worst_sqnr() > 60


@needs_rtx
@pytest.mark.parametrize("axis", [1, 2])
def test_an_einsum_with_a_quantized_weight_runs_in_int8(axis):
    net = Net()
    inputs = net.pair(net.input("x", TOKENS), 0.035), net.weight_pair(net.normal(32, 4, 8), axis)
    net.save(net.op("Einsum", *inputs, equation="abc,cde->abed"))
    report = trtq.build("model.onnx", int8=True, save_onnx="int8.onnx")
    assert report.engine.int8_mac_share == 1 and worst_sqnr() > 60


def n_bits(net, bits, depth, zero):
    blocks, per_byte = -(-depth // 32), 8 // bits
    inputs = [net.const(net.rng.integers(0, 256, (32, blocks, 32 // per_byte)), np.uint8)]
    inputs.append(net.rng.uniform(0.01, 0.02, 32 * blocks))
    if zero == "packed":
        inputs.append(net.const(net.rng.integers(0, 256, (32, -(-blocks // per_byte))), np.uint8))
    else:
        inputs.append(net.rng.uniform(6, 9, (32, blocks)) if zero else "")
    attrs = {"K": depth, "N": 32, "bits": bits, "block_size": 32, **MICROSOFT}
    x = net.input("x", (1, 12, depth))
    save(net, net.op("MatMulNBits", x, *inputs, "", net.normal(32), name="layer", **attrs))


@needs_rtx
@pytest.mark.parametrize(
    ("bits", "depth", "zero", "stays"),
    [
        (4, 96, None, True),
        (2, 96, "packed", True),
        (4, 96, "packed", False),
        (4, 96, "float", False),
        (4, 80, None, False),
        (8, 64, None, False),
    ],
)
def test_matmul_n_bits_stays_int4_where_tensorrt_takes_that(bits, depth, zero, stays):
    n_bits(Net(), bits, depth, zero)
    report = trtq.build("model.onnx", int8=not stays, calib="calib.npz", save_onnx="int8.onnx")
    assert (report.layers[0].precision == "int4") == stays
    assert worst_sqnr() > (60 if stays else 30)


def fp8(net, x, scale, dialect):
    if dialect == "standard":
        return net.pair(x, scale, dtype=ml_dtypes.float8_e4m3fn)
    codes = net.op("TRT_FP8QuantizeLinear", x, scale, domain="trt")
    return net.op("TRT_FP8DequantizeLinear", codes, scale, domain="trt")


def fp8_net(dialect):
    net = Net(runs=16)
    inputs = (net.input("x", TOKENS), 0.01), (net.const(net.normal(32, 32)), 0.01)
    y = net.op("MatMul", *(fp8(net, *each, dialect) for each in inputs), name="layer")
    save(net, y, opset=19 if dialect == "standard" else 17)


@needs_rtx
@pytest.mark.parametrize("dialect", ["standard", "modelopt"])
def test_fp8_is_kept_and_measured(dialect):
    fp8_net(dialect)
    report = trtq.build("model.onnx", int8=True, calib="calib.npz")
    assert [(layer.precision, layer.compiled) for layer in report.layers] == [("fp8", "fp8")]
    assert report.accuracy.sqnr_db > 60
    assert [warning for warning in report.warnings if "itself fails" in warning] == []


def test_fp8_is_named_in_the_summary_the_plan_the_cache_and_a_comparison(capsys):
    fp8_net("standard")
    flags = ["quantize", "model.onnx", "-o", "out.onnx"]
    for more in (["--calib", "calib.npz", "--save-plan", "p.json"], [], ["--plan", "p.json"]):
        assert main([*flags, *more]) == 0
        assert "1 of 1 in FP8" in capsys.readouterr().out
    comparison = trtq.compare("model.onnx", "out.onnx", data="calib.npz")
    assert [layer.precision for layer in comparison.layers] == ["fp8"]


def test_fp8_is_refused_for_a_tensorrt_without_it():
    fp8_net("modelopt")
    with pytest.raises(trtq.InputError, match=r"'layer' is FP8.*--target trt10"):
        quantize(target="trt8")
