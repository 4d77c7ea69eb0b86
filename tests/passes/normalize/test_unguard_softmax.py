"""PyTorch's test for NaN goes, and a row that is all padding keeps its result."""

import numpy as np
import pytest

import trtq
from tests.encoders import TOKENS, attention
from tests.nets import Net, Result, quantize, run, sqnr

LOWEST = np.finfo(np.float32).min


def guarded(kind):
    net = Net(runs=16)
    x = net.input("x", (1, TOKENS, 64))
    is_real = np.arange(TOKENS) < net.rng.integers(8, TOKENS, (16, 1, 1, 1))
    is_real = is_real & is_real.swapaxes(2, 3)
    shape = 1, 1, TOKENS, TOKENS
    if kind == "input":
        mask = net.input("m", shape, np.where(is_real, 0, -np.inf).astype(np.float32))
    else:
        mask = net.input("m", shape, is_real)

    def masking(scores):
        if kind == "filled":
            return net.op("Where", mask, scores, -np.inf)
        fill = LOWEST if kind == "finite" else -np.inf
        return net.op("Add", scores, mask if kind == "input" else net.op("Where", mask, 0.0, fill))

    net.save(attention(net, x, 64, masking=masking, is_guarded=True))


@pytest.mark.parametrize("kind", ["finite", "infinite", "filled", "input"])
def test_the_block_is_quantized_whole_and_masked_rows_stay_as_they_were(kind):
    guarded(kind)
    quantize(include="scores")
    result = Result()
    assert "IsNaN" not in result.ops and {"scores", "mix", "out"} <= set(result.int8)
    assert not trtq.check("int8.onnx")
    (want,), (got,) = run("model.onnx"), run("int8.onnx")
    assert sqnr(want, got) > 22
    assert sqnr(want[:, -1], got[:, -1]) > (22 if kind == "finite" else 35)


@pytest.mark.parametrize("options", [{"target": "8.6"}, {"fp8": True, "include": "scores"}])
def test_it_holds_for_tensorrt_8_and_in_fp8(options):
    guarded("infinite")
    quantize(min_sqnr=10, **options)
    (want,), (got,) = run("model.onnx"), run("int8.onnx")
    assert sqnr(want, got) > 18 and sqnr(want[:, -1], got[:, -1]) > 30


def test_the_compiler_fuses_it_in_int8():
    guarded("infinite")
    report = trtq.build("model.onnx", int8=True, calib="calib.npz", include="scores")
    assert report.engine.int8_mac_share == 1 and report.fallback is None


def test_two_masks_that_may_sum_to_infinity_keep_the_test():
    net = Net()
    mask = net.input("m", (1, 1, 1, TOKENS))

    def masking(scores):
        return net.op("Add", net.op("Add", scores, mask), net.op("Neg", mask))

    net.save(attention(net, net.input("x", (1, TOKENS, 64)), 64, masking=masking, is_guarded=True))
    quantize()
    assert "IsNaN" in Result().ops and "mix" not in Result().int8
