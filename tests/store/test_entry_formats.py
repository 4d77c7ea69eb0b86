"""One cache entry serves every format."""

from pathlib import Path

import numpy as np
import pytest

import trtq
from tests.nets import quantize
from tests.pipeline.test_int4 import block_size, mlp

FLAGS = [{}, {"fp8": True}, {"fp8": True, "int8": True}, {"int4": True}]


def entries(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def test_each_format_that_was_calibrated_builds_as_it_did():
    mlp()
    made = []
    for flags in FLAGS:
        report = quantize(target="rtx", **flags)
        assert report.warnings == ()
        made.append((Path("int8.onnx").read_bytes(), report.accuracy.sqnr_db))
    (entry,) = trtq.cache_list()
    assert entry.formats == ("int8", "fp8", "fp8+int8", "int4") and entry.sqnr_db == made[0][1]
    for flags, want in zip(FLAGS, made, strict=True):
        report = quantize(calib=None, target="rtx", **flags)
        assert (Path("int8.onnx").read_bytes(), report.accuracy.sqnr_db) == want
        assert report.warnings == ()


def test_the_order_of_runs_does_not_show():
    mlp()
    for flags in FLAGS[1::2]:
        quantize(**flags)
    for flags in FLAGS[:0:-2]:
        quantize(cache_dir="other", **flags)
    assert entries("calib_cache") == entries("other")


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({}, {"fp8": True}),
        ({}, {"int4": True}),
        ({"int4": True}, {}),
        ({"fp8": True}, {"int4": True}),
    ],
)
def test_a_format_that_the_entry_has_no_result_for_is_refused(first, then):
    mlp()
    quantize(**first)
    with pytest.raises(trtq.InputError, match=r"has a result for .* and none for .* --calib"):
        quantize(calib=None, **then)


def test_an_fp16_run_joins_the_entry_whatever_its_data_and_quantizes_nothing():
    mlp()
    np.savez("other.npz", **{name: each[:20] for name, each in np.load("calib.npz").items()})
    fp16 = trtq.build("model.onnx", fp16=True, calib="other.npz")
    assert trtq.quantize("model.onnx").calibration.source == "synthetic"
    int8 = quantize()
    trtq.build("model.onnx", fp16=True, calib="other.npz")
    assert quantize(calib=None).accuracy.sqnr_db == int8.accuracy.sqnr_db
    assert trtq.build("model.onnx", fp16=True).accuracy.sqnr_db == fp16.accuracy.sqnr_db
    assert trtq.cache_list()[0].formats == ("int8", "fp16")


def test_the_block_size_is_remembered():
    mlp(width=256)
    quantize(int4=True, block_size=128)
    assert quantize(int4=True, calib=None).accuracy.sqnr_db and block_size("layer0") == 128
    with pytest.raises(trtq.InputError, match="none for INT4 in blocks of 64"):
        quantize(int4=True, calib=None, block_size=64)


def test_other_data_replaces_every_format_and_the_old_entry_is_kept():
    mlp()
    quantize(int4=True)
    np.savez("other.npz", x=2 * np.load("calib.npz")["x"])
    assert any("replaced the cache entry" in each for each in quantize(calib="other.npz").warnings)
    listed = {entry.current: entry.formats for entry in trtq.cache_list()}
    assert listed == {True: ("int8",), False: ("int4",)}


def test_new_options_for_one_format_leave_the_others():
    mlp()
    figure = quantize(int4=True).accuracy.sqnr_db
    quantize()
    quantize(exclude="layer0")
    assert quantize(int4=True, calib=None).accuracy.sqnr_db == figure
