"""The moves that --tune may try."""

from dataclasses import replace

import pytest

from tests.nets import Net, quantize
from tests.plan.test_attention_blocks import PRODUCTS, transformer
from tests.plan.test_planning import planned
from trtq.graph.source import open_model
from trtq.pipeline.model import float_graph, load_model
from trtq.plan.candidates import Mover
from trtq.plan.moves import to_float
from trtq.plan.placement import edge_tensors, quantized_edges
from trtq.plan.plan import ScaleGroup
from trtq.plan.settings import PlanSettings
from trtq.store.current_entry import find_current
from trtq.targets.formats import FP8, INT4, INT8


def mover(placed=None, **settings):
    """For the cached plan, or for `placed` of it."""
    source = open_model("model.onnx")
    plan = find_current(source, None, is_used=True).entry.plan
    return Mover(float_graph(load_model(source)), placed or plan, plan, PlanSettings(**settings))


def test_a_residual_add_follows_its_layer_each_way_unless_it_is_excluded():
    net = Net(runs=24, spread=3)
    x = net.block(net.input(), name="stem")
    x = net.op("Add", net.conv(x, name="depthwise", group=16), x, name="add")
    net.save(net.conv(net.op("Relu", x)))
    quantize()
    start = mover()
    depthwise, stem = start.moves()
    assert (depthwise.layers, stem.layers) == (("depthwise",), ("stem",))
    floated = start.moved([depthwise])
    assert (start.plan.residuals, floated.residuals) == (("add",), ())

    back = mover(floated).moves()[0]
    assert (back.layers, back.precision) == (("depthwise",), start.plan.format.name)
    assert mover(floated).moved([back]).residuals == ("add",)
    assert mover(floated, exclude=("add",)).moved([back]).residuals == ()


def test_a_layer_of_two_kinds_moves_once_and_a_grouped_convtranspose_never():
    net = Net(runs=24, spread=3)
    x = net.block(net.input(), name="first", group=16)
    net.save(net.conv(net.up(net.block(x), group=2)))
    quantize()
    assert [(move.kind, move.layers) for move in mover().moves()] == [("depthwise", ("first",))]


@pytest.mark.parametrize("format", [INT8, FP8], ids=str)
def test_a_layer_moves_to_the_plans_own_format(format):
    net = Net()
    graph, plan = planned(net.save(net.conv(net.block(net.input(), name="stem"))), format)
    start = Mover(graph, plan, plan, PlanSettings())
    floated = start.moved(start.moves())
    back = Mover(graph, floated, floated, PlanSettings())
    assert [(move.layers, move.precision) for move in back.moves()] == [(("stem",), format.name)]
    stem = back.moved(back.moves()).layers["stem"]
    assert stem.activations.format is stem.weight.format is format


@pytest.mark.parametrize(("format", "precisions"), [(FP8, ["fp8"]), (INT4, [])], ids=str)
def test_attention_moves_only_to_a_format_that_activations_can_have(format, precisions):
    graph, plan = planned(transformer(), format)
    operands = edge_tensors(quantized_edges(graph, PRODUCTS, ()))
    plan = replace(plan, groups=(*plan.groups, *(ScaleGroup((name,), 5.0) for name in operands)))
    moves = Mover(graph, plan, plan, PlanSettings()).moves()
    assert [move.precision for move in moves] == precisions


def test_in_an_fp8_plan_a_layer_with_no_fp8_kernel_moves_to_int8():
    net = Net()
    path = net.save(net.conv(net.block(net.block(net.input()), name="depthwise", group=16)))
    graph, plan = planned(path, FP8)
    floated = to_float(graph, plan, {"depthwise": "for the test"})
    move = Mover(graph, floated, floated, PlanSettings()).moves()[0]
    assert (move.layers, move.precision) == (("depthwise",), "int8")
