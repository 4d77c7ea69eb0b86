"""What TensorRT-RTX is given, where its compiler differs from mainline's."""

from pathlib import Path

import numpy as np
import pytest

import trtq
from tests.nets import Net, Result, quantize, worst_sqnr

FRESH = {"calib": "calib.npz", "cache": False}


def mobile():
    net = Net(runs=24)
    x = net.block(net.input(), name="expand", size=1)
    x = net.block(x, name="depthwise", group=16)
    return net.save(net.conv(net.block(x, name="grouped", group=4), name="project", size=1))


def precisions(report):
    return {layer.name: layer.precision for layer in report.layers}


def test_one_entry_serves_both_with_the_figure_of_each():
    mobile()
    mainline = quantize()
    assert set(precisions(mainline).values()) == {"int8"}
    rtx = quantize(calib=None, target="rtx", save_plan="plan.json")
    assert Result().int8 == ["expand", "grouped", "project"]
    assert rtx.accuracy.sqnr_db > mainline.accuracy.sqnr_db and rtx.warnings == ()

    measured = quantize(output="measured.onnx", plan="plan.json", target="rtx", cache=False)
    assert Path("measured.onnx").read_bytes() == Path("int8.onnx").read_bytes()
    assert measured.accuracy.measured_with == "simulation"
    assert measured.accuracy.sqnr_db == rtx.accuracy.sqnr_db
    assert quantize(calib=None, plan="plan.json").accuracy.sqnr_db == rtx.accuracy.sqnr_db


def test_a_build_on_rtx_leaves_mainlines_plan_in_the_cache():
    mobile()
    built = trtq.build("model.onnx", int8=True, calib="calib.npz")
    assert precisions(built)["depthwise"] == "fp16" and built.warnings == ()
    assert all(layer.compiled == layer.precision for layer in built.layers)
    assert precisions(quantize(calib=None))["depthwise"] == "int8"


@pytest.mark.parametrize("fast", [False, True])
def test_include_overrules_the_target(fast):
    mobile()
    assert precisions(quantize(target="rtx", fast=fast))["depthwise"] == "fp16"
    included = quantize(target="rtx", fast=fast, include="depthwise")
    assert precisions(included)["depthwise"] == "int8"


def upsampling(size, stride, outputs=8, bias=True, **attrs):
    net = Net(runs=24)
    operands = [net.weight(16, outputs, size, size, axis=1), *[net.normal(outputs)] * bias]
    x = net.block(net.input())
    x = net.op("ConvTranspose", x, *operands, strides=[stride] * 2, name="up", **attrs)
    return net.save(net.conv(net.op("Relu", x), outputs))


@pytest.mark.parametrize(("size", "outputs", "bias"), [(2, 8, True), (3, 4, False), (2, 1, True)])
def test_a_kernel_that_equals_its_stride_becomes_an_int8_conv(size, outputs, bias):
    upsampling(size, size, outputs, bias)
    quantize(output="mainline.onnx", remainder="fp32")
    quantize(calib=None, target="rtx")
    assert "ConvTranspose" in Result("mainline.onnx").ops and "ConvTranspose" not in Result().ops
    assert worst_sqnr("mainline.onnx") > 55
    built = trtq.build("model.onnx", int8=True, save_onnx="int8.onnx", **FRESH)
    assert built.engine.int8_mac_share == 1 and built.warnings == ()
    assert worst_sqnr() > 25 and Result().type_of("up") == np.float16


@pytest.mark.parametrize(
    ("size", "attrs"), [(4, {}), (2, {"pads": [1] * 4}), (2, {"output_padding": [1, 1]})]
)
def test_any_other_convtranspose_is_int8_too(size, attrs):
    upsampling(size, 2, **attrs)
    built = trtq.build("model.onnx", int8=True, calib="calib.npz", save_onnx="int8.onnx")
    assert "up" in Result().int8 and built.warnings == ()
    assert all(layer.compiled == layer.precision for layer in built.layers)
