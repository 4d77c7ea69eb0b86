import pytest

from tests.nets import Net, quantize
from trtq import MachineError
from trtq.ort import survey


@pytest.mark.parametrize(
    ("calib", "remedy"),
    [("synthetic", "Give smaller shapes: --"), ("calib.npz", "smaller samples")],
)
def test_shapes_that_cannot_fit_in_memory_are_refused_by_name(calib, remedy, monkeypatch):
    net = Net()
    x = net.input(shape=(1, 3, "height", "width"), data=net.normal(2, 3, 256, 256))
    net.save(net.conv(x, 3, 64, out="wide"))
    monkeypatch.setattr(survey, "physical_bytes", lambda: 50e6)
    with pytest.raises(MachineError, match=rf"'wide' is \[1, 64, 256, 256\].*{remedy}"):
        quantize(calib=calib)
    assert quantize(calib="synthetic", shapes="x:1x3x32x32").layers
