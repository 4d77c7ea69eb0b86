"""The moves that --tune may try."""

from tests.nets import Net, quantize
from trtq.commands.model import float_graph, load_model
from trtq.graph.source import open_model
from trtq.plan.candidates import Mover
from trtq.plan.settings import PlanSettings
from trtq.store.current_entry import find_current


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
