from pathlib import Path

import pytest

from tests import zoo
from tests.nets import Net, Result, worst_sqnr
from trtq.graph.opset import lower_opset
from trtq.graph.save import save_graph
from trtq.graph.source import open_model
from trtq.passes.normalize.load import load_standard, simplify


def simplified(opset=99):
    graph = simplify(load_standard(open_model(Path("model.onnx"))))
    save_graph(lower_opset(graph, opset), Path("int8.onnx"))
    return Result().ops


@pytest.mark.parametrize("name", zoo.CASES)
def test_normalizing_and_lowering_the_opset_keep_the_function(name):
    zoo.write(name)
    simplified(opset=17)
    assert worst_sqnr() > (55 if name == "fp16_model" else 90)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("group", [1, 4, 16])
def test_affine_chains_fold_into_the_convolution(transposed, group):
    net = Net()
    x = net.up(net.input(), group=group) if transposed else net.conv(net.input(), group=group)
    x = net.op("Sub", 2.0, net.op("Mul", net.normal(16, 1, 1), net.batch_norm(x)))
    net.save(net.op("Add", net.op("Div", x, 3.0), net.normal(1, 16, 1, 1)))
    assert simplified() == ["ConvTranspose" if transposed else "Conv"]
    assert worst_sqnr() > 100


def test_what_is_not_per_channel_or_has_other_readers_stays():
    net = Net()
    weight = net.const(net.weight(16, 16, 3, 3))
    first, second, third = (net.conv(x, weight=weight) for x in [net.input()] * 3)
    net.save(
        net.op("Mul", first, net.normal(8)), net.batch_norm(second), second, net.batch_norm(third)
    )
    assert sorted(simplified()) == ["BatchNormalization", "Conv", "Conv", "Conv", "Mul"]
    assert worst_sqnr() > 100


@pytest.mark.parametrize(("value", "ops"), [(0.0, ["Conv"]), (1.0, ["Pad", "Conv"])])
def test_only_zero_padding_folds(value, ops):
    net = Net()
    net.save(net.conv(net.op("Pad", net.input(), net.ints(0, 0, 0, 1, 0, 0, 2, 0), value)))
    assert simplified() == ops
    assert worst_sqnr() > 100


def test_old_softmax_is_not_left_between_reshapes():
    zoo.write("bert_like")
    assert "Flatten" not in simplified()
