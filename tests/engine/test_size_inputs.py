"""Inputs whose values are sizes."""

import pytest

import trtq
from tests.nets import Net
from tests.written_out import needs_rtx, save


@needs_rtx
@pytest.mark.parametrize("shape", [(1, 2), (1, 1, 2), ("batch", 2)], ids=str)
def test_a_size_with_a_batch_axis_builds_from_samples_and_from_the_cache(shape):
    net = Net(runs=16)
    sizes = net.rng.integers(8, 17, (16, *shape[1:]))
    size = net.op("Reshape", net.input("size", shape, sizes), net.ints(2))
    size = net.op("Concat", net.ints(1, 16), size, axis=0)
    save(net, net.conv(net.op("Resize", net.block(net.input()), "", "", size, mode="linear")))
    for calib in ("calib.npz", None):
        assert trtq.build("model.onnx", int8=True, calib=calib).engine.int8_mac_share == 1
