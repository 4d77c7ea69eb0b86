"""Rounding and packing, against references that are slow and plain."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto

import trtq
from tests.nets import Net, Result, run
from trtq.graph import save
from trtq.targets.formats import FP8, INT4, INT8

EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


def e4m3(bits):
    exponent, mantissa = bits >> 3, bits & 7
    if exponent == 0:
        return Fraction(mantissa, 8) / 64
    return (1 + Fraction(mantissa, 8)) * Fraction(2) ** (exponent - 7)


E4M3 = [e4m3(bits) for bits in range(127)]


def fp8_byte(value):
    """The nearest code, and of two the even one."""
    size = Fraction(min(abs(float(value)), 448))
    bits = min(range(127), key=lambda bits: (abs(E4M3[bits] - size), bits % 2))
    return bits | 128 * bool(np.signbit(value))


def int4_bytes(values):
    codes = [min(max(round(float(value)), -8), 7) % 16 for value in values.ravel()]
    codes += [0] * (len(codes) % 2)
    return bytes(low + 16 * high for low, high in zip(codes[::2], codes[1::2], strict=True))


def test_fp8_rounds_ties_and_their_neighbours_as_the_reference_does():
    codes = np.array(E4M3, np.float32)
    ties = (codes[:-1] + codes[1:]) / 2
    beyond = np.array([449, 464, 465, 1e30, np.inf, 1e-30], np.float32)
    values = np.concatenate([codes, ties, np.nextafter(ties, 0), np.nextafter(ties, 999), beyond])
    values = np.concatenate([values, -values])
    got = FP8.nearest_codes(values).astype(FP8.dtype).view(np.uint8)
    assert got.tolist() == [fp8_byte(value) for value in values]


def test_fp8_rounds_every_half_as_a_cast_does():
    values = EVERY_HALF[~np.isnan(EVERY_HALF)].astype(np.float32)
    want = np.clip(values, -448, 448).astype(FP8.dtype).astype(np.float32)
    assert FP8.nearest_codes(values).tobytes() == want.tobytes()


@pytest.mark.parametrize(
    ("format", "codes"),
    [
        (FP8, [-code for code in E4M3[:0:-1]] + E4M3),
        (INT4, range(-8, 8)),
        (INT8, range(-127, 128)),
    ],
    ids=["fp8", "int4", "int8"],
)
def test_a_code_moves_by_places_and_stops_at_the_ends(format, codes):
    codes = np.array(list(codes), np.float32)
    assert (np.diff(format.places(codes)) == 1).all()
    for steps in (-3, 0, 2):
        want = codes[np.clip(np.arange(len(codes)) + steps, 0, len(codes) - 1)]
        assert np.array_equal(format.moved(codes, np.full(len(codes), steps, np.int8)), want)


@pytest.mark.parametrize("scale", [1.0, 2.0**8])
def test_the_expected_error_of_fp8_is_the_real_one(scale):
    values = np.random.default_rng(0).standard_normal(100_000).astype(np.float32)
    error = FP8.nearest_codes(values / scale) * scale - values
    expected = FP8.rms_error(np.abs(values), np.array(scale))
    assert np.square(error).sum() == pytest.approx(np.square(expected).sum(), rel=0.3)


def stored_codes(kind):
    """Of int8.onnx's one weight."""
    (tensor,) = (
        each
        for each in onnx.load("int8.onnx").graph.initializer
        if each.data_type == kind and len(each.dims) == 2
    )
    return tensor.raw_data


def assert_folds():
    assert trtq.qdq_to_dq("model.onnx", "int8.onnx") == 1
    assert "QuantizeLinear" not in Result().ops
    onnx.checker.check_model("int8.onnx", full_check=True)
    assert np.array_equal(run("model.onnx")[0], run("int8.onnx")[0])


@pytest.mark.parametrize("rows", [8, 40])
def test_fp8_weights_are_folded_to_the_references_bytes(rows):
    net = Net()
    weight = net.weight(rows, 32, axis=1)
    scales = np.abs(weight).max(0) / 500  # so that some saturate
    pair = net.pair(net.const(weight), scales, dtype=ml_dtypes.float8_e4m3fn, axis=1)
    net.save(net.op("MatMul", net.input("x", (1, rows)), pair), opset=19)
    assert_folds()
    want = bytes(fp8_byte(value) for value in (weight / scales).ravel())
    assert stored_codes(TensorProto.FLOAT8E4M3FN) == want


@pytest.mark.parametrize("side_file", [False, True])
@pytest.mark.parametrize("shape", [(128, 6), (192, 100), (129, 9)])
def test_int4_weights_are_folded_to_the_references_bytes(shape, side_file, monkeypatch):
    if side_file:
        monkeypatch.setattr(save, "INLINE_LIMIT_BYTES", 0)
    net = Net()
    weight = net.normal(*shape)
    scales = net.rng.uniform(0.1, 0.4, (-(-shape[0] // 64), shape[1])).astype(np.float32)
    blocks = {"axis": 0, "block_size": 64}
    codes = net.op("QuantizeLinear", weight, scales, output_dtype=TensorProto.INT4, **blocks)
    values = net.op("DequantizeLinear", codes, scales, **blocks)
    net.save(net.op("MatMul", net.input("x", (1, shape[0])), values), opset=21)
    assert_folds()
    want = int4_bytes(weight / np.repeat(scales, 64, 0)[: shape[0]])
    assert stored_codes(TensorProto.INT4) == want


def test_scales_that_do_not_fit_their_blocks_are_refused():
    net = Net()
    scales, blocks = np.ones((3, 8), np.float32), {"axis": 0, "block_size": 64}
    weight = net.normal(128, 8)
    codes = net.op("QuantizeLinear", weight, scales, output_dtype=TensorProto.INT4, **blocks)
    values = net.op("DequantizeLinear", codes, scales, **blocks)
    net.save(net.op("MatMul", net.input("x", (1, 128)), values), opset=21)
    with pytest.raises(trtq.CheckError, match="do not fit blocks of 64"):
        trtq.qdq_to_dq("model.onnx", "int8.onnx")
