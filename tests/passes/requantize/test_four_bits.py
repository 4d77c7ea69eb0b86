"""What ONNX Runtime's own quantizers write in four bits, judged by ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import trtq
from tests.nets import Net, quantize, worst_sqnr
from tests.written_out import MICROSOFT, save


def n_bits(*, symmetric):
    net = Net(runs=24)
    blocks = net.normal(32, 4, 32)
    if symmetric:
        scales, zeros = np.take_along_axis(blocks, np.abs(blocks).argmax(2)[..., None], 2) / -8, 8
    else:
        scales = np.ptp(blocks, axis=2, keepdims=True) / 15
        zeros = np.rint(-blocks.min(2, keepdims=True) / scales).astype(np.uint8)
    codes = np.clip(np.rint(blocks / scales) + zeros, 0, 15).astype(np.uint8)
    inputs = [net.const(codes[..., ::2] | codes[..., 1::2] << 4, np.uint8), scales.ravel()]
    if not symmetric:
        inputs.append(net.const(zeros[:, ::2, 0] | zeros[:, 1::2, 0] << 4, np.uint8))
    sizes = {"K": 128, "N": 32, "bits": 4, "block_size": 32, **MICROSOFT}
    save(net, net.op("MatMulNBits", net.input("x", (1, 12, 128)), *inputs, name="layer", **sizes))


def precision(report):
    types = {each.data_type for each in onnx.load("int8.onnx").graph.initializer}
    assert (onnx.TensorProto.INT4 in types) == (report.layers[0].precision == "int4")
    return report.layers[0].precision


@pytest.mark.parametrize(("target", "least_db"), [("rtx", 60), ("10.16", 26)])
def test_symmetric_blocks_keep_their_grid_with_no_samples(target, least_db):
    n_bits(symmetric=True)
    assert precision(quantize(int4=True, calib=None, target=target)) == "int4"
    assert worst_sqnr() > least_db and trtq.check("int8.onnx", target=target) == []


def test_asymmetric_blocks_are_fitted_anew_or_refused():
    n_bits(symmetric=False)
    with pytest.raises(trtq.InputError, match="--calib"):
        quantize(int4=True, calib=None)
    first = quantize(int4=True, save_plan="plan.json")
    assert precision(first) == "int4" and worst_sqnr() > 17
    for again in ({"int4": True}, {"plan": "plan.json"}):
        report = quantize(calib=None, **again)
        assert (precision(report), report.accuracy.sqnr_db) == ("int4", first.accuracy.sqnr_db)


def test_int8_is_given_or_refused():
    n_bits(symmetric=True)
    with pytest.raises(trtq.InputError, match="INT4 weights"):
        quantize(int8=True, calib=None, target="rtx")
    for calib in ("calib.npz", None):
        assert precision(quantize(int8=True, calib=calib, target="rtx")) == "int8"
        assert worst_sqnr() > 30


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("kind", ["int4", "uint4", 4, 8])
def test_a_table_in_blocks(kind, has_zeros):
    net, attrs = Net(runs=24), {"block_size": 16, **MICROSOFT}
    if isinstance(kind, str):
        low, dtype = -8 * (kind == "int4"), getattr(ml_dtypes, kind)
        codes, zeros = (net.rng.integers(low, low + 16, (20, n)) for n in (32, 2))
    else:
        dtype, attrs["bits"] = np.uint8, kind
        codes, zeros = (net.rng.integers(0, 256, (20, n * kind // 8)) for n in (32, 2))
    ids = net.input("ids", (1, 6), net.rng.integers(0, 20, (24, 6)))
    inputs = [net.const(codes, dtype), ids, net.rng.uniform(0.01, 0.02, (20, 2))]
    inputs += [net.const(zeros, dtype)] * has_zeros
    save(net, net.linear(net.op("GatherBlockQuantized", *inputs, **attrs)))
    assert quantize().layers[0].precision == "int8" and worst_sqnr() > 30
    quantize(calib=None, cache_dir="none")
    assert worst_sqnr() > 60


@pytest.mark.parametrize("quant_type", [0, 1])
def test_a_code_book(quant_type):
    net = Net(runs=24)
    codes = net.const(net.rng.integers(0, 256, 32 * 24 // 2), np.uint8)
    sizes = {"K": 32, "N": 24, "block_size": 64, "quant_type": quant_type, **MICROSOFT}
    x = net.input("x", (1, 6, 32))
    save(net, net.op("MatMulBnb4", x, codes, net.rng.uniform(0.5, 1, 12), name="layer", **sizes))
    quantize(exclude="layer", remainder="fp32")
    assert worst_sqnr() > 100
    assert quantize().layers[0].precision == "int8"
