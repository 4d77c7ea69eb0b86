import numpy as np
import onnx
import pytest

import trtq
from tests.token_models import save_model

MODULES = ("body.1", "body.10", "head.dense")


def quantized(**options):
    text = """(float[n,32] x) => (float[n,32] y) {
        a = MatMul(x, u)  b = Relu(a)  c = MatMul(b, v)  d = Relu(c)  y = MatMul(d, w) }"""
    model = onnx.load(save_model(text, u=(32, 32), v=(32, 32), w=(32, 32)))
    for number, (node, module) in enumerate(zip(model.graph.node[::2], MODULES, strict=True)):
        node.name, scopes = f"node_{number}", ["", module.split(".")[0], module, "linear"]
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(scopes))
    data = np.random.default_rng(0).normal(size=(4, 32))
    report = trtq.quantize(model, calib=data, fast=True, **options)
    return [layer.module for layer in report.layers if layer.precision == "int8"]


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"exclude": "head*"}, ["body.1", "body.10"]),
        ({"exclude": "body"}, ["head.dense"]),
        ({"exclude": "body.1"}, ["body.10", "head.dense"]),
        ({"exclude": "MatMul", "include": "*.dense"}, ["head.dense"]),
    ],
)
def test_patterns_match_a_module_and_all_that_is_in_it(options, wanted):
    assert quantized(**options) == wanted


def test_a_near_miss_is_offered_the_module():
    with pytest.raises(trtq.InputError, match=r"Did you mean 'head\.dense'"):
        quantized(exclude="dense")
