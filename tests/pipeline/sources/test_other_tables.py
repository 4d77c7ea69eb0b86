"""Tables that other tools wrote."""

from pathlib import Path

import pytest

import trtq
from tests.nets import Result, quantize, small_cnn, worst_sqnr
from trtq.store.table import format_table, is_table, read_table


@pytest.fixture
def scales():
    small_cnn(runs=24)
    trtq.calibrate("model.onnx", calib="calib.npz", export_table="m.cache", table_version="10.3.0")
    return read_table("m.cache")


def test_second_names_are_passed_over(scales):
    spare = {f"{name}.{tail}": 1.0 for name in scales for tail in ("quantized", "dequantized")}
    Path("m.cache").write_text(format_table(scales | spare, "8.6.1"))
    assert not any("m.cache" in each for each in quantize(calib="m.cache").warnings)
    assert worst_sqnr() > 28


def test_onnx_runtimes_ranges_are_read(scales):
    Path("calibration.cache").write_text("".join(f"{n} {127 * s}\n" for n, s in scales.items()))
    quantize(calib="calibration.cache", remainder="fp32")
    assert Result().scale("first") == pytest.approx(scales["x"]) and worst_sqnr() > 28
    Path("calibration.json").write_text('{"x": {"lowest": -1.0, "highest": 1.0}}')
    with pytest.raises(trtq.InputError, match=r"ONNX Runtime.*calibration\.cache"):
        quantize(calib="calibration.json")


def test_a_list_of_files_with_numbers_is_no_table():
    Path("a.jpg").touch()
    Path("list.txt").write_text("a.jpg 0.5\n")
    assert not is_table("list.txt")
