"""`compare` ranks FP8 and INT4 layers, by figures that each layer alone really gives."""

import pytest

import trtq
from tests.nets import Net, worst_sqnr
from trtq.report.tables import format_comparison

QUICK = {"calib": "calib.npz", "fast": True}


@pytest.mark.parametrize("qdq_weights", [False, True])
@pytest.mark.parametrize("name", ["fp8", "int4"])
def test_each_layers_figure_is_that_of_it_alone(name, qdq_weights):
    net = Net(spread=3)
    x = net.input(shape=(4, 128))
    loud = net.op("MatMul", x, net.weight(128, 64, axis=1), name="loud")
    quiet = net.op("Gemm", x, 0.1 * net.weight(64, 128), transB=1, name="quiet")
    net.save(net.op("Add", loud, quiet))
    options = {name: True, "qdq_weights": qdq_weights, **QUICK}
    trtq.quantize("model.onnx", "both.onnx", **options)
    comparison = trtq.compare("model.onnx", "both.onnx", data="calib.npz")
    assert [(x.name, x.precision) for x in comparison.layers] == [("loud", name), ("quiet", name)]
    for layer, other in zip(comparison.layers, ("quiet", "loud"), strict=True):
        trtq.quantize("model.onnx", "alone.onnx", exclude=other, **options)
        assert layer.sqnr_db == pytest.approx(worst_sqnr(result="alone.onnx"), abs=1.5)
    assert f"alone in {name.upper()}" in format_comparison(comparison)


def test_a_tensor_that_is_read_in_two_formats_has_two_errors():
    net = Net(spread=3)
    x = net.input()
    net.save(net.op("Add", net.conv(x, size=7, name="wide"), net.conv(x, name="narrow")))
    trtq.quantize("model.onnx", "both.onnx", fp8=True, target="blackwell", **QUICK)
    narrow, wide = trtq.compare("model.onnx", "both.onnx", data="calib.npz").layers
    assert (narrow.precision, wide.precision) == ("fp8", "int8")
    assert wide.sqnr_db > narrow.sqnr_db + 5
