"""An If that fixed sizes decide is replaced by its branch, and any other stays."""

import pytest

import trtq
from tests.nets import Net, Result, info, quantize, worst_sqnr


def squeezed_if_it_is_one(axis):
    """As PyTorch exports `squeeze`, after a Reshape whose shape is computed."""
    net = Net(spread=1)
    x = net.linear(net.input("x", ("N", 1, 32), net.normal(8, 1, 32)))
    rows = net.op("Slice", net.op("Shape", x), net.ints(0), net.ints(1))
    if axis:
        x = net.op("Reshape", x, net.op("Concat", rows, net.ints(1, 32), axis=0))
    size = net.op("Gather", net.op("Shape", x), net.ints(axis))
    first, second = net.child(), net.child()
    results = first.op("Squeeze", x, first.ints(axis)), second.op("Identity", x)
    bodies = [
        each.graph([info(out, None)]) for each, out in zip((first, second), results, strict=True)
    ]
    is_one = net.op("Equal", size, net.ints(1))
    x = net.op("If", is_one, then_branch=bodies[0], else_branch=bodies[1], name="squeeze")
    net.save(net.linear(x))


@pytest.mark.parametrize("target", ["8.6", "10.3", "rtx"])
def test_a_fixed_size_among_dynamic_ones_settles_it(target):
    squeezed_if_it_is_one(axis=1)
    report = quantize(fast=True, target=target)
    assert "If" not in Result().ops and len(Result().int8) == 2
    assert not any("If" in warning for warning in report.warnings)
    assert worst_sqnr() > 25


def test_a_dynamic_size_is_named():
    squeezed_if_it_is_one(axis=0)
    with pytest.raises(trtq.InputError, match="'squeeze', it is an If"):
        quantize(fast=True, target="10.3")
    assert any("it is an If" in each for each in quantize(fast=True, target="rtx").warnings)
