"""Any ConvTranspose is a Conv and a rearrangement, with the same codes."""

import numpy as np
import pytest

import trtq
from tests.nets import Net, Result, quantize, worst_sqnr
from trtq.graph.source import open_model
from trtq.ort.session import Session
from trtq.passes.lower.qdq import insert_pairs
from trtq.passes.lower.upsampling import rewrite_upsampling
from trtq.passes.normalize.load import load_as_is
from trtq.plan.plan import Pair
from trtq.plan.scales import weight_scales
from trtq.targets.formats import INT8, QuantSpec


def random_attributes(rng):
    rank = int(rng.integers(1, 4))
    strides = rng.integers(1, 4, rank) if rng.integers(2) else np.full(rank, rng.integers(1, 4))
    attrs = {
        "kernel_shape": rng.integers(1, 6, rank),
        "strides": strides,
        "dilations": rng.choice([1, 1, 2, 3], rank),
        "output_padding": rng.integers(0, strides),
        "pads": rng.integers(0, 4, 2 * rank),
    }
    attrs = {name: values.tolist() for name, values in attrs.items()}
    if not rng.integers(4):
        attrs["auto_pad"] = rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
        del attrs["pads"]
    return attrs | {"group": int(rng.choice([1, 1, 2]))}


@pytest.mark.parametrize("seed", range(60))
def test_the_rewrite_computes_the_same(seed):
    net = Net(seed, runs=1)
    attrs, is_computed = random_attributes(net.rng), seed % 3 == 0
    sizes = (7, 8, 9)[: len(attrs["strides"])]
    x = net.input("x", ("N", 4, *"DHW"[: len(sizes)]), net.normal(2, 4, *sizes))
    weight = net.weight(4, 3, *attrs["kernel_shape"], axis=1)
    operands = [weight, net.normal(3 * attrs["group"])]
    if is_computed:
        operands = [net.op("Neg", each) for each in operands]
    model = net.model(net.op("ConvTranspose", x, *operands, name="up", out="y", **attrs))
    spec = QuantSpec(INT8, None if is_computed else 1)
    pairs = [Pair("up", 1, spec, weight_scales(weight, spec))]

    plain, rewritten = (load_as_is(open_model(model)) for _ in range(2))
    insert_pairs(plain, pairs, ())
    insert_pairs(rewritten, rewrite_upsampling(rewritten, pairs), ())
    assert rewritten.by_name()["up"].op == "Conv"
    want, got = (Session(graph)(net.data)["y"] for graph in (plain, rewritten))
    np.testing.assert_allclose(got, want, atol=1e-5)


def decoder(kernel, **attrs):
    net = Net(runs=8, spread=3)
    x = net.input("x", (1, 32, *[8] * len(kernel)))
    for name in "first", "second":
        weight, bias = net.weight(32, 32, *kernel, axis=1), net.normal(32) / 10
        x = net.op("Relu", net.op("ConvTranspose", x, weight, bias, name=name, **attrs))
    net.save(x)


@pytest.mark.parametrize(
    ("kernel", "attrs", "taps"),
    [
        ((4, 4), {"strides": [2, 2], "pads": [1] * 4}, [2, 2]),
        ((3, 3), {"strides": [2, 1], "pads": [1] * 4, "output_padding": [1, 0]}, [2, 3]),
        ((16,), {"strides": [8], "pads": [4, 4]}, [2]),
    ],
)
def test_tensorrt_rtx_runs_it_in_int8_with_no_larger_kernel(kernel, attrs, taps):
    decoder(kernel, **attrs)
    report = trtq.build(
        "model.onnx", int8=True, calib="calib.npz", fast=True, save_onnx="int8.onnx"
    )
    assert report.engine.int8_mac_share == 1
    assert list(Result().constants[Result().dq("first", 1).input[0]].shape[2:]) == taps
    assert worst_sqnr() > 25


def test_mainline_keeps_its_convtranspose():
    decoder((4, 4), strides=[2, 2], pads=[1] * 4)
    quantize(fast=True)
    assert Result().ops.count("ConvTranspose") == 2


@pytest.mark.parametrize(("op", "attrs"), [("Conv", {}), ("ConvTranspose", {"strides": [2, 2]})])
@pytest.mark.parametrize("flag", ["int8", "fp8"])
def test_a_computed_kernel_is_quantized_when_included(op, attrs, flag):
    net = Net(runs=16, spread=1)
    style = net.input("style", (1, 32, 1, 1), 1 + net.normal(16, 32, 1, 1) / 8)
    kernel = net.op("Mul", net.weight(32, 32, 3, 3), style)
    net.save(net.op(op, net.input("x", (1, 32, 8, 8)), kernel, name="modulated", **attrs))
    report = trtq.build(
        "model.onnx", calib="calib.npz", include="modulated", save_onnx="int8.onnx", **{flag: True}
    )
    assert report.engine.mac_share[flag if op == "Conv" else "int8"] == 1
    assert worst_sqnr() > 20
