"""Layers in branches and bodies."""

import numpy as np
import pytest

from tests.nets import Net, Result, info, quantize, worst_sqnr


def test_int4_reaches_both_branches():
    net = Net(runs=16, spread=1)
    x = net.input("x", (1, 128))
    flag = net.input("flag", (), np.arange(16) % 2 == 0)
    bodies = {}
    for side in "then_branch", "else_branch":
        body = net.child()
        bodies[side] = body.graph([info(body.linear(x, 128, 128, name=side), (1, 128))])
    net.save(net.op("If", flag, **bodies))
    quantize(int4=True, fast=True)
    (conditional,) = (node for node in Result().model.graph.node if node.op_type == "If")
    for body in (attribute.g for attribute in conditional.attribute):
        (dq,) = (node for node in body.node if node.op_type == "DequantizeLinear")
        assert Result().constants[dq.input[0]].dtype.name == "int4"
    assert worst_sqnr() > 15


def scan_after_a_layer(*, quantized):
    """Twelve rows meet one matrix outside, and then another one by one."""
    net = Net(runs=8, spread=1)
    x, weight = net.input("x", (1, 12, 32)), net.weight(32, 32)
    if quantized:
        x, weight = net.pair(x, 0.03), net.weight_pair(weight, 1)
    body = net.child()
    row = body.input("row", (1, 32))
    step = body.graph([info(body.op("MatMul", row, body.weight(32, 32), name="inner"), (1, 32))])
    outer = net.op("MatMul", x, weight, name="outer")
    net.save(net.op("Scan", outer, body=step, num_scan_inputs=1, scan_input_axes=[1]))


@pytest.mark.parametrize("quantized", [False, True])
def test_the_share_counts_each_step_of_a_scan(quantized):
    scan_after_a_layer(quantized=quantized)
    assert quantize(fast=True, save_plan="plan.json").planned_mac_share == 0.5
    assert quantize(fast=True, plan="plan.json").planned_mac_share == 0.5
