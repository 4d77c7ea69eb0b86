import pytest

from tests.nets import Net
from tests.plan.test_attention_blocks import PRODUCTS, transformer
from tests.plan.test_planning import planned
from trtq.plan.attention import attention_blocks
from trtq.plan.layer_formats import quantized_decision
from trtq.plan.moves import to_float, to_quantized
from trtq.targets.formats import FP8, INT8


def with_a_projected_shortcut():
    net = Net()
    x = net.block(net.input(), name="stem")
    main = net.conv(net.block(x, name="inner"), name="main")
    joined = net.op("Add", main, net.conv(x, size=1, name="shortcut"), name="add")
    return planned(net.save(net.conv(net.op("Relu", joined), name="head")))


def test_a_residual_add_follows_its_convolution_both_ways():
    graph, plan = with_a_projected_shortcut()
    assert to_float(graph, plan, {"inner": "why"}).residuals == plan.residuals == ("add",)
    floated = to_float(graph, plan, {"main": "why"})
    assert floated.residuals == () and floated.layers["main"].reason == "why"
    assert to_quantized(graph, floated, {"main": plan.layers["main"]}) == plan


def test_a_spared_shortcut_is_not_quantized_for_the_add_alone():
    graph, plan = with_a_projected_shortcut()
    assert to_float(graph, plan, {"shortcut": "why"}).residuals == ("add",)
    assert to_float(graph, plan, {"shortcut": "why"}, spared=True).residuals == ()


@pytest.mark.parametrize(("format", "needs_its_projection"), [(INT8, True), (FP8, False)])
def test_an_attention_block_goes_whole(format, needs_its_projection):
    graph, plan = planned(transformer(), format)
    nodes, (block,) = graph.by_name(), attention_blocks(graph)
    products = {
        name: quantized_decision(plan.layers[name], nodes[name], format) for name in PRODUCTS
    }
    plan = to_quantized(graph, plan, products)

    def left(name):
        return set(to_float(graph, plan, {name: "why"}).quantized_layers) & set(PRODUCTS)

    assert left(block.scores) == left(block.mix) == set()
    assert left(block.projection) == (set() if needs_its_projection else set(PRODUCTS))
