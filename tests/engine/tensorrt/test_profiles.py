"""Engines with several profiles, and Ultralytics' files, on the doubles."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtq
from tests.doubles import models
from tests.doubles.models import random, save_plan
from tests.doubles.plans import unpack
from tests.doubles.remote import EVERY, WHEELS_ONLY, on
from tests.kv_cache import kv_cache
from tests.nets import small_cnn
from trtq.report.tables import format_timings

QUICK = {"warm_up": 0, "duration": 0}
PREFILL, DECODE = "seq=1:32:64,past=0,total=1:32:64", "seq=1,past=1:63:255,total=2:64:256"


def two_profiles():
    small, large = ([[rows, 3] for rows in ends] for ends in ((1, 2, 8), (6, 9, 16)))
    later = [{"shapes": dict.fromkeys("xy", large)}]
    return save_plan(
        models.adder(("n", 3)), shapes=dict.fromkeys("xy", small), later_profiles=later
    )


@on("8.5", *EVERY, *WHEELS_ONLY)
def test_a_feed_runs_in_the_nearest_profile_that_takes_it():
    from tests.doubles import driver
    from tests.doubles.runtime import profiles_run

    with trtq.Engine(two_profiles()) as engine:
        assert [profile["x"].max for profile in engine.profiles] == [(8, 3), (16, 3)]
        for rows in (16, 1, 8, 5, 6):
            x = random(rows, 3)
            np.testing.assert_array_equal(engine({"x": x, "y": x})["sum"], 2 * x)
        assert profiles_run == [1, 0, 1, 0, 1]
        with pytest.raises(trtq.InputError, match=r"profile 0.*\[8, 3\].*profile 1.*\[16, 3\]"):
            engine({"x": random(17, 3), "y": random(17, 3)})
        os.environ["DOUBLE_FAULT"] = "profile"
        with pytest.raises(trtq.BuildError, match="cannot switch to its profile 0"):
            engine({"x": random(1, 3), "y": random(1, 3)})
    assert driver.is_clean()


@on("8.6", "11.4")
def test_bench_times_every_profile_or_the_one_asked_for():
    def timed(**options):
        timings = trtq.benchmark(two_profiles(), **QUICK, **options)
        return [(timing.profile, timing.shapes["x"][0]) for timing in timings]

    assert timed() == [(0, 2), (1, 9)]
    assert timed(use_profile=1) == [(1, 9)]
    assert timed(shapes="*:8x3") == [(1, 8)]
    assert timed(shapes="*:8x3", use_profile=0) == [(0, 8)]
    for options, words in (
        ({"use_profile": 2}, "from 0 to 1"),
        ({"use_profile": 0, "shapes": "*:9x3"}, r"to \[8, 3\]"),
        ({"shapes": "*:17x3"}, "No other profile"),
        ({"shapes": "*:8"}, "and got"),
        ({"dims": "n=2"}, "no report beside it"),
    ):
        with pytest.raises(trtq.InputError, match=words):
            timed(**options)


@on("8.6", "10.16", "rtx")
def test_a_prefill_and_a_decode_profile_are_built_measured_and_timed():
    kv_cache()
    report = trtq.build(
        "model.onnx", "m.engine", int8=True, calib="calib", dims=[PREFILL, DECODE], **QUICK
    )
    asked = unpack(Path("m.engine").read_bytes())[0]
    assert asked["shapes"]["past.0.key"][2] == [1, 0, 16]
    assert asked["later_profiles"][0]["shapes"]["past.0.key"][2] == [1, 255, 16]
    assert (report.accuracy.measured_with, report.timing.profile) == ("engine", 0)

    timings = trtq.benchmark("m.engine", dims=["seq=8,total=8", "past=99,total=100"], **QUICK)
    assert [(t.profile, t.shapes["x"], t.shapes["mask"]) for t in timings] == [
        (0, (1, 8, 16), (1, 1, 8)),
        (1, (1, 1, 16), (1, 1, 100)),
    ]
    assert "m.engine, profile 1" in format_timings(timings)
    with pytest.raises(trtq.InputError, match=r"names \['sequence'\]"):
        trtq.benchmark("m.engine", dims="sequence=8", **QUICK)


@on("10.16")
def test_an_ultralytics_file_is_read_wherever_an_engine_is():
    model = onnx.load(small_cnn())
    onnx.helper.set_model_props(model, {"names": "{0: 'größe'}", "stride": "32"})
    onnx.save(model, "model.onnx")
    report = trtq.build(
        "model.onnx", "m.bin", int8=True, calib="calib.npz", ultralytics=True, **QUICK
    )
    content = Path("m.bin").read_bytes()
    length = int.from_bytes(content[:4], "little")
    assert json.loads(content[4 : 4 + length]) == report.metadata
    assert content[4 + length :].startswith(b"ftrt")
    assert report.accuracy.measured_with == "engine"
    assert trtq.benchmark("m.bin", **QUICK)[0].median_ms > 0
    assert trtq.compare("model.onnx", "m.bin", data="calib.npz").accuracy.sqnr_db > 25
