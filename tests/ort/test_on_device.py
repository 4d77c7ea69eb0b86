"""The CPU stands in for a GPU: the same calls bind results to it, and reduce them there."""

import numpy as np
import pytest

from tests.nets import Net, quantize, worst_sqnr
from trtq import InputError
from trtq.ort import on_device

SHAPE = (1, 16, 97, 97)


@pytest.fixture
def copied(monkeypatch):
    """The number of elements that each call took from the device."""
    sizes, through = [], on_device.OnDevice.through

    def counting(*given, **named):
        results = through(*given, **named)
        sizes.append(sum(each.size for each in results))
        return results

    monkeypatch.setattr(on_device, "SEPARATE_MEMORY", {"cpu"})
    monkeypatch.setattr(on_device.OnDevice, "through", counting)
    return sizes


def convnet(runs=32, batch=1, first=None):
    net = Net(runs=runs // batch, spread=3)
    x = net.input(shape=(batch, *SHAPE[1:]))
    x = net.block(net.op(first, x) if first else x)
    net.save(net.conv(net.op("MaxPool", x, kernel_shape=[8, 8], strides=[8, 8])))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("fast", [False, True])
def test_large_tensors_stay_there_and_give_the_same_result(fast, batch, copied, monkeypatch):
    convnet(batch=batch)
    there, sqnr_there = quantize(fast=fast, cache=False), worst_sqnr()
    assert 0 < max(copied) < batch * np.prod(SHAPE) / 2
    copied.clear()
    monkeypatch.setattr(on_device, "SEPARATE_MEMORY", ())
    here = quantize(fast=fast, cache=False)
    assert not copied
    assert [x.clip for x in there.ranges] == pytest.approx([x.clip for x in here.ranges], rel=2e-3)
    assert sqnr_there == pytest.approx(worst_sqnr(), abs=0.1)


def test_a_nan_is_still_blamed_on_the_model(copied):
    convnet(runs=4, first="Log")
    with pytest.raises(InputError, match="the float model itself produces NaN"):
        quantize(fast=True)
    assert copied
