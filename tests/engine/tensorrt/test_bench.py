"""The benchmark on the TensorRT double. Its driver's clock is scripted, so no test is timed."""

import itertools
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import trtq
from tests.doubles import models
from tests.doubles.models import save_plan
from tests.doubles.remote import EVERY, WHEELS_ONLY, on
from trtq.engine.tensorrt import cuda
from trtq.engine.tensorrt.run import bench

QUICK = {"warm_up": 0, "duration": 0}


def script_the_wall_clock():
    """Each run that the device has finished is 10 ms of wall time."""
    from tests.doubles.runtime import runs

    bench.time = SimpleNamespace(perf_counter=lambda: len(runs) / 100)
    return runs


@on(*EVERY, *WHEELS_ONLY)
def test_events_time_the_engine_with_and_without_transfers():
    from tests.doubles import driver

    (timing,) = trtq.benchmark(save_plan(models.adder(), latencies_ms=[2]), **QUICK)
    assert (timing.engine, timing.gpu) == ("model.engine", "Host Memory (sm_86)")
    assert (timing.median_ms, timing.p99_ms, timing.iterations) == (2, 2, 10)
    assert timing.median_with_transfers_ms == 2 + 3 * 0.25  # two inputs and one output
    assert timing.stable and timing.cuda_graph and timing.shapes == {"x": (2, 3), "y": (2, 3)}
    assert driver.library.double_graph_launches() >= 20
    assert driver.is_clean()


@on("10.3", *WHEELS_ONLY)
def test_engines_take_turns_for_the_whole_duration():
    runs = script_the_wall_clock()
    plans = [
        save_plan(models.adder(name=name), f"{name}.engine", latencies_ms=[ms])
        for name, ms in (("a", 1), ("b", 4))
    ]
    a, b = trtq.benchmark(*plans, duration=1, warm_up=500)
    assert (a.median_ms, b.median_ms) == (1, 4)
    assert min(a.iterations, b.iterations) >= 100
    assert a.throughput_qps == pytest.approx(100) == b.throughput_with_transfers_qps
    streaks = [(name, len(list(group))) for name, group in itertools.groupby(runs)]
    assert [(name, count >= 50) for name, count in streaks[2:4]] == [("a", True), ("b", True)]
    assert max(count for _, count in streaks[4:]) < 30


@on("10.3")
def test_unstable_timings_are_flagged():
    script_the_wall_clock()
    plan = save_plan(models.adder(), latencies_ms=[1] * 6 + [9])
    (timing,) = trtq.benchmark(plan, duration=1, cuda_graph=False)
    assert (timing.median_ms, timing.p90_ms, timing.cuda_graph) == (1, 9, False)
    assert timing.variation > 0.5 and not timing.stable


@on("10.3")
def test_it_times_without_a_graph_where_capture_cannot_work():
    from tests.doubles import driver

    plan = save_plan(models.adder())
    timings = trtq.benchmark(save_plan(models.finder(), "finder.engine"), **QUICK)
    os.environ["DOUBLE_FAULT"] = "capture"
    timings += trtq.benchmark(plan, **QUICK)
    del os.environ["DOUBLE_FAULT"]
    sys.modules["cuda.bindings"] = None
    timings += trtq.benchmark(plan, **QUICK)
    assert [(timing.cuda_graph, timing.median_ms) for timing in timings] == [(False, 1)] * 3
    assert driver.is_clean()


@on("8.6", "10.16")
def test_shapes_default_to_the_profiles_opt(version):
    plan = save_plan(models.adder(("n", 3)), shapes={n: [[1, 3], [2, 3], [8, 3]] for n in "xy"})
    assert trtq.benchmark(plan, **QUICK)[0].shapes["x"] == (2, 3)
    assert trtq.benchmark(plan, shapes="x:8x3,y:8x3", **QUICK)[0].shapes["x"] == (8, 3)
    assert trtq.benchmark(plan, shapes="*:5x3", **QUICK)[0].shapes == {"x": (5, 3), "y": (5, 3)}
    for shapes, message in (("x:9x3,y:9x3", "--max-shapes"), ("z:1x3", r"names \['z'\]")):
        with pytest.raises(trtq.InputError, match=message):
            trtq.benchmark(plan, shapes=shapes, **QUICK)
    with pytest.raises(trtq.MachineError, match="0 DLA cores"):
        trtq.benchmark(plan, use_dla_core=0, **QUICK)
    plan = save_plan(models.reshaper(), values={"size": [[1, 2], [3, 4], [6, 12]]})
    values = None
    if version == "8.6":
        with pytest.raises(trtq.InputError, match="as in --shapes size:NxN"):
            trtq.benchmark(plan, **QUICK)
        values = "size:3x4"
    assert trtq.benchmark(plan, shapes=values, **QUICK)[0].shapes == {"x": (12,), "size": (2,)}


@on("rtx")
def test_a_dynamic_engine_is_timed_on_the_kernels_of_its_shape():
    plan = save_plan(models.adder(("n", 3)), shapes={n: [[1, 3], [2, 3], [8, 3]] for n in "xy"})
    (timing,) = trtq.benchmark(plan, **QUICK)
    assert (timing.median_ms, timing.cuda_graph) == (1, True)
    os.environ["DOUBLE_FAULT"] = "not capturable"
    assert not trtq.benchmark(plan, **QUICK)[0].cuda_graph


@on("8.5", *EVERY)
def test_an_engines_details_do_not_slow_its_launches():
    plan = save_plan(models.adder(), settings={"profiling_verbosity": "DETAILED"})
    assert trtq.benchmark(plan, cuda_graph=False, **QUICK)[0].median_ms == 1


def test_the_medians_noise_is_not_that_of_single_runs():
    scattered = bench.Series([1.0, 1.4, 0.7, 1.0, 3.0] * 100)
    assert scattered.variation > 0.5 and scattered.median_variation == 0
    assert bench.Series([1.0] * 450 + [2.0] * 50).median_variation == 0  # one disturbance
    assert bench.Series([0.9] * 250 + [1.1] * 250).median_variation == pytest.approx(0.2)
    assert bench.Series([0.0]).median_variation == 0


def test_percentiles_are_observed_values():
    series = bench.Series([float(ms) for ms in range(200, 0, -1)], wall_s=4)
    assert [series.percentile(rank) for rank in (90, 95, 99)] == [180, 190, 198]
    assert series.throughput_qps == 50
    assert bench.Series([3.0, 1.0]).percentile(90) == 3


def test_with_no_gpu_there_is_no_number(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "ask_driver", lambda: cuda.Driver(problem="no GPU"))
    (tmp_path / "a.engine").write_bytes(b"ftrt")
    with pytest.raises(trtq.MachineError, match="Run it on a machine with an NVIDIA GPU"):
        trtq.benchmark(tmp_path / "a.engine")
    with pytest.raises(trtq.InputError, match="no engine file"):
        trtq.benchmark(tmp_path / "a.engine", Path("missing.engine"))
