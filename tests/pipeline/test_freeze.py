"""--freeze keeps dynamic sizes, and its result is judged against the unfrozen file."""

import numpy as np
import onnx
import pytest

import trtq
from tests.nets import quantize, run, sqnr
from tests.pipeline.test_branches import BOTH, two_branches

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(32, 10, 32)).astype(np.float32)
ONES = np.ones((32, 10), np.int64)


def mean_pooling(mask="N,S", opset=11, state=False):
    model = onnx.parser.parse_model(f"""
        <ir_version: 7, opset_import: ["" : {opset}]>
        pool (float[N,S,32] x, int64[{mask}] mask {", float[N,32] h" if state else ""})
            => (float[N,32] y) {{
            f = Cast<to=1>(mask)  u = Unsqueeze<axes=[2]>(f)  a = MatMul(x, w)  p = Mul(a, u)
            total = ReduceSum<keepdims=0, axes=[1]>(p)  count = ReduceSum<keepdims=0, axes=[1]>(u)
            mean = Div(total, count)  y = {"Add(mean, h)" if state else "Identity(mean)"} }}""")
    weight = np.random.default_rng(1).normal(size=(32, 32)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, "model.onnx")


def true_sqnr(x=X, mask=ONES):
    return sqnr(run("model.onnx", {"x": x, "mask": mask})[0], run("int8.onnx", {"x": x})[0])


@pytest.mark.parametrize("opset", [7, 11])
@pytest.mark.parametrize(
    "calib", [{"x": X}, {"x": X, "mask": ONES}, [{"x": X[:16]}, {"x": X[16:], "mask": ONES[16:]}]]
)
def test_a_mask_has_the_length_of_the_input_that_it_masks(calib, opset):
    mean_pooling(opset=opset)
    report = quantize(calib=calib, freeze="mask=1", dims="N=1:4:4")
    assert report.warnings == ()
    assert report.accuracy.sqnr_db == pytest.approx(true_sqnr(), abs=1.5)
    assert true_sqnr(X[:, :3], ONES[:, :3]) > 30


def test_the_compiler_builds_it():
    mean_pooling()
    flags = {"calib": {"x": X, "mask": ONES}, "freeze": "mask=1", "dims": "N=1:2:4,S=1:10:10"}
    assert trtq.build("model.onnx", int8=True, **flags).engine.int8_mac_share > 0.9


def test_padding_that_the_frozen_mask_ignores_counts_as_error():
    mean_pooling()
    padded = ONES * (np.arange(10) < 5)
    data = {"x": X, "mask": padded}
    with pytest.raises(trtq.CheckError):
        quantize(calib=data, freeze="mask=1")
    quantize(calib={"x": X}, freeze="mask=1")
    compared = trtq.compare("model.onnx", "int8.onnx", data=data, freeze="mask=1")
    assert compared.accuracy.sqnr_db == pytest.approx(true_sqnr(mask=padded), abs=0.5)
    assert any("part of 'mask'" in warning for warning in compared.warnings)


def test_a_size_that_no_other_input_names_is_warned_of_and_judged():
    mean_pooling(mask="N,T")
    (warning,) = quantize(calib={"x": X}, freeze="mask=1").warnings
    assert "axis 1 of 'mask'" in warning
    with pytest.raises(trtq.CheckError):
        quantize(calib={"x": X, "mask": ONES}, freeze="mask=1")


def test_samples_of_one_file_are_left_out_one_by_one():
    two_branches(BOTH)
    report = quantize(freeze="flag=false")
    assert report.calibration.samples == 16 and report.accuracy.sqnr_db > 30
    assert quantize(freeze="flag=false", samples=10).calibration.samples == 10


def test_a_metric_may_feed_the_frozen_input_or_not():
    mean_pooling()
    for own in {}, {"mask": ONES}:
        accuracy = quantize(
            calib={"x": X},
            freeze="mask=1",
            metric=lambda model, own=own: float(model({"x": X} | own)["y"].std()),
            max_drop=0.1,
        ).accuracy
        wanted = run("model.onnx", {"x": X, "mask": ONES})[0].std()
        assert accuracy.metric == pytest.approx(wanted, rel=0.02)


def test_a_stream_keeps_its_samples_own_values():
    mean_pooling(state=True)
    data = {"x": X, "h": np.zeros((32, 32)), "mask": ONES}
    flags = {"freeze": "mask=1", "feedback": "y=h"}
    assert quantize(calib=data, **flags).accuracy.sqnr_db > 30
    data["mask"] = ONES * (np.arange(10) < 2)
    assert trtq.compare("model.onnx", "int8.onnx", data=data, **flags).accuracy.sqnr_db < 10
