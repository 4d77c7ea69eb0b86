import numpy as np
import pytest
from PIL import Image

import trtq

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")


def network():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 32, 3), torch.nn.BatchNorm2d(32), torch.nn.ReLU()
    return torch.nn.Sequential(*layers, torch.nn.Conv2d(32, 32, 3))


def test_a_module_is_exported_on_the_first_sample_which_is_not_lost():
    module = network()
    batches = ((torch.randn(1, 3, 12, 12), 0) for _ in range(6))
    report = trtq.quantize(module, calib=batches, dims="batch=1:1:4", exclude="3")
    assert report.calibration.samples == 6 and report.accuracy.sqnr_db > 25
    assert [(x.module, x.precision) for x in report.layers] == [("0", "int8"), ("3", "fp16")]
    assert report.profile["input"].max == (4, 3, 12, 12) and module.training


def test_a_module_takes_image_files():
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 14, 3), np.uint8)).save("a.png")
    report = trtq.quantize(network(), "q.onnx", calib="a.png", preprocess="signed")
    compared = trtq.compare(network(), "q.onnx", data="a.png", preprocess="signed")
    assert compared.accuracy.sqnr_db == pytest.approx(report.accuracy.sqnr_db, abs=1)


def test_a_module_needs_samples_that_it_runs_on():
    with pytest.raises(trtq.InputError, match="needs samples"):
        trtq.quantize(network())
    with pytest.raises(trtq.InputError, match=r"cannot be exported on input \[2, 5\]"):
        trtq.quantize(network(), calib=np.ones((4, 5)))
