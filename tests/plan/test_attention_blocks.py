"""Attention is INT8 where it fuses and costs little, and never by half."""

import numpy as np
import pytest

import trtq
from tests.encoders import TOKENS, attention
from tests.nets import Net, Result, quantize, worst_sqnr
from trtq.accuracy.evaluate.evaluator import Evaluator
from trtq.results import Agreement

PRODUCTS = {"scores", "mix"}


def transformer(head=32, tokens=16, sharpness=0.3):
    """The layers after the block bring most of the noise, unless its softmax is sharp."""
    net, width = Net(runs=32, spread=1), 2 * head
    x = net.input("x", (1, "tokens", width), net.normal(32, tokens, width))

    def heads(perm):
        split = net.op("Reshape", net.linear(x, width, width), net.ints(1, -1, 2, head))
        return net.op("Transpose", split, perm=perm)

    query, key, value = heads([0, 2, 1, 3]), heads([0, 2, 3, 1]), heads([0, 2, 1, 3])
    scores = net.op("Mul", net.op("MatMul", query, key, name="scores"), sharpness / head**0.5)
    y = net.op("MatMul", net.op("Softmax", scores, axis=-1), value, name="mix")
    y = net.op("Reshape", net.op("Transpose", y, perm=[0, 2, 1, 3]), net.ints(1, -1, width))
    y = net.op("Add", net.linear(y, width, width, name="projection"), x)
    for _ in range(5):
        y = net.op("Tanh", net.linear(y, width, width))
    return net.save(y)


def int8_products():
    return PRODUCTS.intersection(Result().int8)


def test_a_block_that_fuses_and_costs_little_is_int8():
    transformer()
    report = trtq.build("model.onnx", int8=True, calib="calib.npz", save_onnx="int8.onnx")
    assert int8_products() == PRODUCTS and report.warnings == ()
    assert report.engine.int8_mac_share == 1
    assert report.accuracy.sqnr_db == pytest.approx(worst_sqnr(), abs=1)
    assert report.accuracy.sqnr_db >= 32


def test_a_block_is_int8_at_any_cost_if_the_result_stays_accurate():
    net = Net(runs=32, spread=1)
    x = net.input("x", (1, TOKENS, 64))
    net.save(net.op("Add", attention(net, x, 64), x))
    fused = quantize().accuracy.sqnr_db
    assert int8_products() == PRODUCTS
    assert 35 < fused < quantize(exclude="scores").accuracy.sqnr_db - 1


@pytest.mark.parametrize("kind", [{"head": 48}, {"tokens": 520}, {"sharpness": 8}])
def test_any_other_block_is_float(kind):
    transformer(**kind)
    quantize()
    assert not int8_products() and "projection" in Result().int8


@pytest.mark.parametrize("flags", [{"dims": "tokens=1:16:513"}, {"target": "trt8"}])
def test_one_entry_also_serves_where_the_block_would_not_fuse(flags):
    transformer()
    fused = quantize(dims="tokens=1:16:512")
    assert int8_products() == PRODUCTS
    plain = quantize(calib=None, **flags)
    assert not int8_products() and plain.accuracy.sqnr_db != fused.accuracy.sqnr_db
    assert plain.accuracy.sqnr_db == quantize(exclude="mix", cache=False).accuracy.sqnr_db


@pytest.mark.parametrize("part", ["scores", "mix", "projection"])
@pytest.mark.parametrize("calib", ["calib.npz", None])
def test_excluding_a_part_takes_both_products_to_float(part, calib):
    transformer()
    quantize()
    quantize(calib=calib, exclude=part)
    assert not int8_products()


def test_including_a_part_brings_the_whole_block_and_keeps_it_from_the_guard():
    transformer(sharpness=8)
    layers = {layer.name: layer for layer in quantize(include="mix").layers}
    assert int8_products() == PRODUCTS and np.isfinite(worst_sqnr())
    assert layers["projection"].reason == layers["scores"].reason == "its attention block is INT8"


def test_a_block_stays_float_if_it_would_cost_the_agreement(monkeypatch):
    """No other layer is given up to make room for it."""
    transformer()
    usual = {layer.name for layer in quantize(cache=False).layers if layer.precision == "int8"}

    def agreement_to_reach(self, variant, accuracy):
        is_fused = PRODUCTS.intersection(variant.plan.quantized_layers)
        return Agreement(kind="top1", value=1.0, count=100) if is_fused else None

    monkeypatch.setattr(Evaluator, "agreement_to_reach", agreement_to_reach)
    report = quantize(cache=False)
    assert usual > PRODUCTS
    assert {layer.name for layer in report.layers if layer.precision == "int8"} == usual - PRODUCTS
