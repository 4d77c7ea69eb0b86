"""FP8 and INT8 in one network, for targets that take that and for those that do not."""

import os

import pytest

import trtq
from tests.doubles.cards import install_gpu
from tests.doubles.remote import on
from tests.nets import Result, quantize, worst_sqnr
from tests.pipeline.test_fp8 import FLOAT, FP8, INT8, mixed_convolutions
from tests.plan.test_attention_blocks import transformer
from trtq.pipeline.variants import Variants


def errors(path="int8.onnx", target="trt10"):
    return [each.rule for each in trtq.check(path, target=target) if each.severity == "error"]


def test_one_entry_has_a_figure_for_each_placement():
    mixed_convolutions()
    assert quantize(fp8=True, target="10.16").warnings == ()
    for target, wide in (("10.16", FLOAT), ("blackwell", INT8)):
        report = quantize(fp8=True, calib=None, target=target)
        assert (Result().formats("plain"), Result().formats("wide")) == (FP8, wide)
        assert report.accuracy.sqnr_db == pytest.approx(worst_sqnr(), abs=1)
    assert errors() == ["fp8-with-int8"]
    assert errors(target="blackwell") == errors(target="rtx") == []


@pytest.mark.parametrize("how", ["plan", "model", "include"])
def test_a_mix_that_was_chosen_is_undone_too(how):
    mixed_convolutions()
    quantize(output="mixed.onnx", fp8=True, target="blackwell", save_plan="plan.json")
    if how == "model":
        report = quantize("mixed.onnx")
    else:
        chosen = {"plan": "plan.json"} if how == "plan" else {"include": "wide"}
        report = quantize(fp8=True, **chosen)
    assert errors() == [] and Result().int8 and worst_sqnr() > 20
    assert any("--target blackwell" in each for each in report.warnings)


def test_an_entry_that_knows_only_the_mix_is_unmixed_and_has_no_figure(monkeypatch):
    mixed_convolutions()
    monkeypatch.setattr(Variants, "_hold_the_others", lambda self, target: None)
    quantize(fp8=True, target="blackwell")
    report = quantize(fp8=True, calib=None)
    assert errors() == [] and Result().int8 and report.accuracy.sqnr_db is None


@on("10.16")
def test_the_card_decides_and_a_refusal_is_understood():
    def built():
        options = {"calib": "calib.npz", "save_onnx": "int8.onnx", "skip_inference": True}
        return trtq.build("model.onnx", fp8=True, **options).fallback, Result().formats("wide")

    mixed_convolutions()
    install_gpu((8, 9))
    assert built() == (None, FLOAT)
    install_gpu((12, 0))
    assert built() == (None, INT8)
    os.environ["DOUBLE_REFUSES"] = "mixed formats"
    fallback, wide = built()
    assert wide == FLOAT and "wide" in fallback.float_nodes and not fallback.qdq_weights


@pytest.mark.parametrize(("head", "on_mainline"), [(16, FLOAT), (40, FLOAT), (48, FP8)])
def test_fp8_heads_that_only_tensorrt_rtx_fuses(head, on_mainline):
    transformer(head=head, tokens=32)
    quantize(fp8=True, target="rtx")
    assert Result().formats("scores") == FP8
    report = quantize(fp8=True, calib=None)
    assert Result().formats("scores") == Result().formats("mix") == on_mainline
    assert report.accuracy.sqnr_db is not None
