"""`trtq.EntropyCalibrator`, called through the C++ interface of the real bindings.

The bytes are read back from the addresses that TensorRT would get, which the real pycuda filled.
"""

import ctypes
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import trtq
from tests.doubles import models
from tests.doubles.models import HALF, INT64, node, random, save
from tests.doubles.remote import CALIBRATING, logged, on
from trtq.samples.store import Samples

TABLE = b"TRT-100300-EntropyCalibration2\nx: 3c010a14\ny: 0\n"


def calls_to(calibrator):
    from tests.doubles.callbacks import CalibratorCalls

    return CalibratorCalls(calibrator)


def drain(calibrator, **layouts):
    """Every batch, as TensorRT would read it. A keyword gives an input's type and shape."""
    from tests.doubles import driver

    calls, batches = calls_to(calibrator), []
    while addresses := calls.batch(list(layouts)):
        assert driver.library.double_context_depth() == 0
        batches.append({})
        for (name, (dtype, shape)), address in zip(layouts.items(), addresses, strict=True):
            content = driver.read_device(address, np.empty(shape, dtype).nbytes)
            batches[-1][name] = np.frombuffer(content, dtype).reshape(shape)
    return batches


def feeds(count, seed=0):
    return [
        {"x": random(2, 3, seed=seed + i), "y": random(2, 3, seed=99 - i)} for i in range(count)
    ]


def rows(batches):
    return sorted(
        (tuple(x), tuple(y)) for b in batches for x, y in zip(b["x"], b["y"], strict=True)
    )


def calibrated(data, cache="model.cache"):
    """Calibrate as TensorRT would, and return how many batches that took."""
    with trtq.EntropyCalibrator("model.onnx", data, cache=cache) as calibrator:
        if calls_to(calibrator).read_cache():
            return 0
        batches = drain(calibrator, x=(np.float32, (2, 3)))
        calls_to(calibrator).write_cache(TABLE)
    return len(batches)


@on(*CALIBRATING)
def test_two_fortran_ordered_inputs_arrive_in_the_order_asked():
    import tensorrt

    from tests.doubles import driver

    data = [{name: np.asfortranarray(v) for name, v in feed.items()} for feed in feeds(5)]
    with trtq.EntropyCalibrator(save(models.adder()), iter(data)) as calibrator:
        assert isinstance(calibrator, tensorrt.IInt8EntropyCalibrator2)
        calls = calls_to(calibrator)
        assert (calls.batch_size(), calls.read_cache()) == (1, None)
        assert calls.algorithm() == int(tensorrt.CalibrationAlgoType.ENTROPY_CALIBRATION_2)
        batches = drain(calibrator, y=(np.float32, (2, 3)), x=(np.float32, (2, 3)))
        assert driver.is_clean()  # even for a caller who never closes it
        assert calls.batch(["x", "y"]) is None
    assert rows(batches) == rows(data)
    assert driver.library.double_allocations() == 4


@on(*CALIBRATING)
def test_types_are_those_that_tensorrt_calibrates_in(version):
    nodes = [node("Identity", "x", "same"), node("Neg", "ids", "minus")]
    inputs = {"x": (HALF, [1, 2]), "ids": (INT64, [1, 2])}
    path = save(models.model(nodes, inputs, {"same": HALF, "minus": INT64}))
    data = {"x": np.array([[0.5, -3]], np.float16), "ids": np.array([[7, -100_000]])}
    integer = np.int32 if version == "8.6" else np.int64
    with trtq.EntropyCalibrator(path, data) as calibrator:
        (batch,) = drain(calibrator, x=(np.float32, (1, 2)), ids=(integer, (1, 2)))
    assert (batch["x"].tolist(), batch["ids"].tolist()) == ([[0.5, -3]], [[7, -100_000]])


@on("10.3")
def test_a_short_last_batch_is_filled_with_samples():
    path = save(models.adder(("n", 3)))
    data = {"x": random(5, 3), "y": random(5, 3, seed=1)}
    with trtq.EntropyCalibrator(path, data, shapes="x:4x3,y:4x3") as calibrator:
        batches = drain(calibrator, x=(np.float32, (4, 3)), y=(np.float32, (4, 3)))
    assert len(batches) == 2
    assert set(rows(batches)) == set(rows([data]))


@on("10.3")
def test_the_one_shape_is_announced_or_enforced():
    path = save(models.adder((1, "length")))
    short, long = ({"x": random(1, n), "y": random(1, n)} for n in (3, 5))
    with logged() as lines:
        trtq.EntropyCalibrator(path, [short]).close()
    assert any("opt shapes x:1x3,y:1x3" in line for line in lines)
    with pytest.raises(trtq.InputError, match="one shape"):
        trtq.EntropyCalibrator(path, [short, long])
    with pytest.raises(trtq.InputError, match=r"\[1, 5\]"):
        trtq.EntropyCalibrator(path, [short], shapes="x:1x5,y:1x5")


@on("10.3")
def test_the_next_batch_is_read_while_tensorrt_holds_this_one():
    from tests.doubles import driver

    read, original, second = [], Samples.__getitem__, threading.Event()

    def watched(self, index):
        read.append(original(self, index))
        if index == 1:
            second.set()
        return read[-1]

    Samples.__getitem__ = watched
    with trtq.EntropyCalibrator(save(models.adder()), feeds(4)) as calibrator:
        (address,) = calls_to(calibrator).batch(["x"])
        assert second.wait(60)
        assert len(read) == 2
        assert driver.read_device(address, 24) == read[0]["x"].tobytes()
    assert driver.is_clean()


@on(*CALIBRATING)
def test_a_loader_that_raises_midway_leaves_no_cache_and_raises_after_the_build():
    from tests.doubles import driver

    path, original = save(models.adder()), Samples.__getitem__

    def generator():
        yield from feeds(2)
        raise OSError("the disk went away")

    with pytest.raises((OSError, trtq.InputError), match="the disk went away"):
        trtq.EntropyCalibrator(path, generator(), cache="model.cache")

    for failure in (OSError("the disk went away"), KeyboardInterrupt(), SystemExit(0)):

        def failing(self, index, failure=failure):
            if index == 2:
                raise failure
            return original(self, index)

        Samples.__getitem__ = failing
        calibrator = trtq.EntropyCalibrator(path, feeds(5), cache="model.cache")
        with logged() as lines:
            assert len(drain(calibrator, x=(np.float32, (2, 3)))) == 2
        calls_to(calibrator).write_cache(TABLE)
        assert "calibration failed" in lines[0]
        assert calls_to(calibrator).read_cache() is None
        assert not list(Path().glob("*cache*")) and driver.is_clean()
        with pytest.raises(type(failure)), calibrator:
            pass
        calibrator.close()


@on(*CALIBRATING)
def test_ctrl_c_while_tensorrt_works_leaves_no_cache():
    """It surfaces on entering the next callback, where only TensorRT can catch it."""

    def interrupt(frame, event, _):
        if frame.f_code.co_name == "get_batch":
            raise KeyboardInterrupt

    calibrator = trtq.EntropyCalibrator(save(models.adder()), feeds(5), cache="model.cache")
    calls = calls_to(calibrator)
    assert calls.batch(["x"])
    sys.settrace(interrupt)
    assert calls.batch(["x"]) is None
    calls.write_cache(TABLE)
    assert not Path("model.cache").exists()
    with pytest.raises(trtq.BuildError, match="interrupted with 4 batches to go"):
        calibrator.close()


@on("10.3")
def test_an_error_that_nobody_collects_fails_the_script():
    save(models.adder())
    np.savez("data.npz", **feeds(1)[0])
    script = (
        "import trtq; from tests.doubles.callbacks import CalibratorCalls\n"
        "CalibratorCalls(c := trtq.EntropyCalibrator('model.onnx', 'data.npz')).batch(['image'])\n"
        "print('built')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "built\n")
    assert "asks for the inputs ['image']" in done.stderr
    assert "Do not use the engine" in done.stderr


@on("10.3")
def test_a_cache_is_reused_only_for_its_own_model_and_data():
    save(models.adder())
    assert calibrated(feeds(3)) == 3
    assert Path("model.cache").read_bytes() == TABLE
    with logged() as lines:
        assert calibrated(feeds(3)) == calibrated(None) == 0
        assert not lines
        assert calibrated(feeds(3, seed=7)) == 3
        save(models.adder(name="retrained"))
        with pytest.raises(trtq.InputError, match="made from another model"):
            calibrated(None)
        assert calibrated(feeds(3, seed=7)) == 3
    assert "other data" in lines[0] and "another model" in lines[1]
    assert not Path("model.cache.old").exists()


@on(*CALIBRATING)
def test_a_cache_of_unknown_origin_gets_this_header_and_a_warning(version):
    path, foreign = save(models.adder()), b"TRT-7203-EntropyCalibration2\r\nx: 3c010a14\r\ny: 0\r\n"
    Path("model.cache").write_bytes(foreign)
    with logged() as lines, trtq.EntropyCalibrator(path, cache="model.cache") as calibrator:
        table = calls_to(calibrator).read_cache()
        calls_to(calibrator).write_cache(table)
    number = {"8.6": 8601, "10.3": 100300, "10.16": 101601}[version]
    assert table.decode().split("\n")[:2] == [f"TRT-{number}-EntropyCalibration2", "x: 3c010a14"]
    assert "no record of the model" in lines[0]
    assert Path("model.cache").read_bytes() == foreign
    assert calibrated(feeds(2)) == 2
    assert Path("model.cache.old").read_bytes() == foreign


@on("10.3")
def test_mistakes_are_refused_before_the_build():
    path = save(models.adder())
    Path("other.cache").write_text("TRT-8601-EntropyCalibration2\nimage: 3c010a14\n")
    for data, cache, message in (
        (None, None, "nothing to go on"),
        (None, "missing.cache", "no calibration cache"),
        (None, "other.cache", "made for another model"),
        (feeds(1), path, "would be overwritten"),
        (feeds(1), "no/folder.cache", "no folder"),
    ):
        with pytest.raises(trtq.InputError, match=message):
            trtq.EntropyCalibrator(path, data, cache=cache)
    os.environ["DOUBLE_NO_DEVICE"] = "1"
    with pytest.raises(trtq.MachineError, match="needs a GPU"):
        trtq.EntropyCalibrator(path, feeds(1))


@on("10.3")
def test_it_leaves_the_callers_context_current():
    import pycuda.driver

    from tests.doubles import driver

    def current():
        context = ctypes.c_void_p()
        driver.library.cuCtxGetCurrent(ctypes.byref(context))
        return context.value, driver.library.double_context_depth()

    def stream_all():
        before = current()
        with trtq.EntropyCalibrator(save(models.adder()), feeds(2)) as calibrator:
            while calls_to(calibrator).batch(["x", "y"]):
                assert current() == before
        assert current() == before and before[1] == 1

    primary = ctypes.c_void_p()  # as PyTorch makes it current, behind pycuda's back
    driver.library.cuDevicePrimaryCtxRetain(ctypes.byref(primary), 0)
    driver.library.cuCtxPushCurrent_v2(primary)
    stream_all()
    driver.library.cuCtxPopCurrent_v2(None)
    pycuda.driver.Device(0).make_context()  # as pycuda.autoinit does
    stream_all()


@on("11.4", "rtx")
def test_construction_says_what_to_do_where_there_is_no_calibrator(version):
    from trtq.engine.tensorrt import compat

    if version == "rtx":
        sys.modules["tensorrt"] = None
    with pytest.raises(trtq.MachineError, match="Dropping --implicit does the job") as raised:
        trtq.EntropyCalibrator("model.onnx", feeds(1))
    with pytest.raises(trtq.MachineError) as same:
        compat.require_calibrator(compat.find_backend())
    assert (str(raised.value), raised.value.exit_code) == (str(same.value), 3)


def test_only_construction_needs_tensorrt():
    script = (
        "import sys; sys.modules.update(tensorrt=None, tensorrt_rtx=None, pycuda=None)\n"
        "from trtq import *\n"
        "try: EntropyCalibrator('model.onnx', 'data')\n"
        "except MachineError as error: print(error)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install "tensorrt<11" pycuda' in done.stdout, done.stderr
