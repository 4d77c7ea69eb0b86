"""`build` asks TensorRT-RTX's parser, and takes its count of a body's work from the graph."""

from pathlib import Path

import pytest

import trtq
from tests.nets import Net
from tests.passes.lower.test_branches import scan_after_a_layer


@pytest.mark.parses_first
def test_what_only_the_parser_knows_stops_a_build_before_calibrating():
    net = Net()
    scales = net.const([1, 2, 2, 2])
    net.save(net.op("Resize", net.conv(net.input()), "", scales, mode="cubic", name="larger"))
    with pytest.raises(trtq.BuildError, match=r"(?s)not calibrated.*cubic"):
        trtq.build("model.onnx", int8=True, calib="calib.npz")
    assert not Path("calib_cache").exists()


def test_the_compiled_share_counts_each_step_of_a_scan():
    scan_after_a_layer(quantized=False)
    assert trtq.build("model.onnx", int8=True, calib="calib.npz").engine.int8_mac_share == 0.5
