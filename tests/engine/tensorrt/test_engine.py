"""`trtq.Engine` on the TensorRT double, with the real pycuda and cuda-bindings."""

import ctypes
import gc
import importlib.util
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import trtq
from tests.doubles import models
from tests.doubles.models import FLOAT, HALF, INT64, node, random, save_plan
from tests.doubles.remote import EVERY, WHEELS_ONLY, on
from trtq.engine.tensorrt import cuda
from trtq.engine.tensorrt.run.cuda_memory import Gpu

BATCHES = {name: [[1, 3], [2, 3], [8, 3]] for name in "xy"}


@on("8.5", *EVERY, *WHEELS_ONLY)
def test_runs_and_frees_everything():
    from tests.doubles import driver

    x, y = np.asfortranarray(random(2, 3)), random(2, 6, seed=1)[:, ::2].astype(np.float64)
    with trtq.Engine(save_plan(models.adder())) as engine:
        assert [(s.name, s.dtype, s.shape) for s in engine.inputs + engine.outputs] == [
            (name, np.float32, (2, 3)) for name in ("x", "y", "sum")
        ]
        first = engine({"y": y, "x": x})
        second = engine({"x": x, "y": x})
        assert driver.library.double_context_depth() == 0
    np.testing.assert_array_equal(first["sum"], x + y.astype(np.float32))
    np.testing.assert_array_equal(second["sum"], 2 * x)
    assert driver.is_clean()
    engine.close()
    with pytest.raises(trtq.InputError, match="closed"):
        engine({"x": x, "y": y})


@on("8.6", "11.4", *WHEELS_ONLY)
def test_dynamic_shapes_reuse_their_buffers():
    from tests.doubles import driver

    engine = trtq.Engine(save_plan(models.adder(("n", 3)), shapes=BATCHES))
    assert engine.inputs[0].shape == ("?", 3)
    counts = []
    for rows in (2, 8, 1, 5, 8):
        x = random(rows, 3, seed=rows)
        np.testing.assert_array_equal(engine({"x": x, "y": x})["sum"], 2 * x)
        counts.append(driver.library.double_allocations())
    assert counts[0] < counts[1] == counts[-1]
    del engine
    gc.collect()
    assert driver.is_clean()


@on(*EVERY, *WHEELS_ONLY)
def test_data_dependent_shapes_go_through_the_real_allocator_interface():
    from tests.doubles import driver

    with trtq.Engine(save_plan(models.finder())) as engine:
        for x in ([[0, 1, 0], [0, 0, 0]], np.ones((2, 3)), np.zeros((2, 3)), np.eye(2, 3)):
            outputs = engine({"x": x})
            np.testing.assert_array_equal(outputs["where"], np.nonzero(x))
            np.testing.assert_array_equal(outputs["minus"], -np.array(x))
    assert driver.is_clean()


@on("10.3", *WHEELS_ONLY)
def test_running_out_of_memory_in_the_allocator_is_not_swallowed():
    with trtq.Engine(save_plan(models.finder())) as engine:
        engine({"x": np.zeros((2, 3))})
        os.environ["DOUBLE_OUT_OF_MEMORY"] = "1"
        with pytest.raises(trtq.MachineError, match="out of memory"):
            engine({"x": np.ones((2, 3))})


@on(*EVERY, *WHEELS_ONLY)
def test_shape_tensors_stay_on_the_host(version):
    plan = save_plan(models.reshaper(), values={"size": [[1, 2], [3, 4], [6, 12]]})
    x = random(12)
    with trtq.Engine(plan) as engine:
        for size in ([3, 4], [6, 2]):
            np.testing.assert_array_equal(engine({"x": x, "size": size})["y"], x.reshape(size))
        refusal = "outside the profile" if version == "8.6" else r"from \[1, 2\] to \[6, 12\]"
        with pytest.raises(trtq.InputError, match=refusal):
            engine({"x": x, "size": [12, 1]})


@on("8.5", "8.6", "10.3")
def test_an_engine_that_trtq_built_tells_all_of_a_shape_tensors_bounds():
    data = [{"x": random(12), "size": np.array(size)} for size in ([2, 6], [2, 6], [2, 6])]
    report = trtq.build(models.save(models.reshaper()), "m.engine", calib=data, duration=0)
    assert report.timing.shapes["size"] == (2,), report.warnings
    Path("m.engine.json").unlink()
    with trtq.Engine("m.engine") as engine:
        assert engine.profiles[0]["size"].opt == (2, 6)


@on("rtx")
def test_a_process_compiles_an_engines_kernels_once():
    from tests.doubles.runtime import compilations

    for name in "aba":
        trtq.Engine(save_plan(models.adder(name=name))).close()
    assert compilations == ["a", "b"]


@on("8.6", "10.3", *WHEELS_ONLY)
def test_types_and_scalars(version):
    nodes = [node("Neg", "ids", "minus"), node("Identity", "t", "same")]
    inputs = {"ids": (INT64, [2]), "t": (HALF, [])}
    with trtq.Engine(save_plan(models.model(nodes, inputs, {"minus": INT64, "same": HALF}))) as run:
        outputs = run({"ids": np.array([7, -9]), "t": 0.5})
        assert outputs["minus"].tolist() == [-7, 9]
        assert (outputs["same"].dtype, outputs["same"].tolist()) == (np.float16, 0.5)
        with pytest.raises(trtq.InputError, match="got float64"):
            run({"ids": np.array([0.5, 1]), "t": 0})
        wide = {"ids": np.array([2**40, 0]), "t": 0}
        if version == "8.6":
            with pytest.raises(trtq.InputError, match="takes it as int32"):
                run(wide)
        else:
            assert run(wide)["minus"][0] == -(2**40)


@on("10.3", *WHEELS_ONLY)
def test_bad_feeds_are_explained_and_do_no_harm():
    x = random(2, 3)
    with trtq.Engine(save_plan(models.adder(("n", 3)), shapes=BATCHES)) as engine:
        for feed, message in (
            (x, "takes a dict"),
            ({"x": x}, r"named \['x', 'y'\], and got \['x'\]"),
            ({"x": x, "y": x.T}, r"'y'.* is float32 \[\?, 3\], and got float32 \[3, 2\]"),
            ({"x": random(9, 3), "y": x}, r"from \[1, 3\] to \[8, 3\].*--max-shapes"),
            ({"x": random(4, 3), "y": x}, "dimensions must be equal"),
        ):
            with pytest.raises(trtq.InputError, match=message):
                engine(feed)
        os.environ["DOUBLE_FAULT"] = "execute"
        with pytest.raises(trtq.BuildError, match="the launch failed"):
            engine({"x": x, "y": x})
        del os.environ["DOUBLE_FAULT"]
        np.testing.assert_array_equal(engine({"x": x, "y": x})["sum"], 2 * x)


@on("10.3", *WHEELS_ONLY)
def test_threads_take_turns():
    inputs = [random(2, 3, seed=seed) for seed in range(40)]
    with trtq.Engine(save_plan(models.adder())) as engine, ThreadPoolExecutor(4) as pool:
        sums = list(pool.map(lambda x: engine({"x": x, "y": x})["sum"], inputs))
    np.testing.assert_array_equal(sums, 2 * np.array(inputs))


@on("10.3")
def test_a_foreign_plan_says_where_it_is_from():
    from tests.doubles import driver

    plan = save_plan(models.adder(), version="other")
    with pytest.raises(trtq.InputError, match=r"(?s)another TensorRT version.*not compatible"):
        trtq.Engine(plan)
    for built, message in (
        ({"backend": "tensorrt", "version": "8.6.1"}, "TensorRT 8.6.1, and this is TensorRT 10.3"),
        ({"backend": "rtx", "version": "1.7"}, "TensorRT-RTX 1.7.*not interchangeable"),
        ({"backend": "tensorrt", "version": "10.3.0", "gpu": "Orin"}, "built for Orin"),
    ):
        Path("model.engine.json").write_text(json.dumps({"engine": built}))
        with pytest.raises(trtq.InputError, match=message):
            trtq.Engine(plan, backend="tensorrt")
    for content in (b"", models.adder().SerializeToString()):
        plan.write_bytes(content)
        with pytest.raises(trtq.InputError, match="is not a TensorRT engine"):
            trtq.Engine(plan, backend="tensorrt")
    assert driver.is_clean()


@on("8.6", "11.4")
def test_version_compatible_plans_load_and_vectorized_ones_are_refused():
    plan = save_plan(models.adder(), flags=["VERSION_COMPATIBLE"])
    with trtq.Engine(plan) as engine:
        assert len(engine.inputs) == 2
    os.environ["DOUBLE_FAULT"] = "vectorized"
    with pytest.raises(trtq.InputError, match="CHW32"):
        trtq.Engine(plan)


@on("10.3")
def test_plugin_libraries_are_loaded_and_offered_to_the_registry():
    source = '#include <stdio.h>\nvoid getCreators(void) { fclose(fopen("asked", "w")); }'
    command = ["gcc", "-shared", "-fPIC", "-o", "plugin.so", "-x", "c", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    plan = save_plan(models.adder())
    trtq.Engine(plan, plugins=["plugin.so"]).close()
    assert Path("asked").exists()
    with pytest.raises(trtq.InputError, match="cannot load the plugin library"):
        trtq.Engine(plan, plugins=plan)


@on("10.3", *WHEELS_ONLY)
def test_an_engine_left_open_does_not_abort_at_exit():
    save_plan(models.model([node("Neg", "x", "y")], {"x": (FLOAT, [1])}, {"y": FLOAT}))
    script = "import trtq; engine = trtq.Engine('model.engine'); print(engine({'x': [2]})['y'])"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[-2.]\n", "")


@on("10.3")
def test_what_is_missing_is_named():
    assert (cuda.gpu_name(), cuda.why_cannot_run()) == ("Host Memory (sm_86)", None)
    plan = save_plan(models.adder())
    sys.modules["pycuda.driver"] = None
    assert cuda.why_cannot_run() is None
    os.environ["DOUBLE_DRIVER_CUDA"] = "12040"
    assert cuda.why_cannot_run() == "no cuda-bindings for the driver's CUDA 12.4 and no pycuda"
    with pytest.raises(trtq.MachineError, match=r'pip install .*"cuda-bindings>=12.8,<13"'):
        trtq.Engine(plan)
    sys.modules["cuda.bindings.driver"] = None
    assert cuda.why_cannot_run() == "no cuda-bindings and no pycuda"
    os.environ["DOUBLE_NO_DEVICE"] = "1"
    assert (cuda.gpu_name(), cuda.why_cannot_run()) == (None, "no GPU (the driver sees no device)")
    with pytest.raises(trtq.MachineError, match="needs a GPU"):
        trtq.Engine(plan)


@on("10.3", *WHEELS_ONLY)
def test_pycuda_is_used_wherever_it_is_installed():
    has_pycuda = importlib.util.find_spec("pycuda") is not None
    assert Gpu("this test").api.library == ("pycuda" if has_pycuda else "cuda-bindings")
    assert has_pycuda == ("pycuda.driver" in sys.modules)


@on(*WHEELS_ONLY)
def test_cuda_bindings_works_in_the_callers_context_and_leaves_it_current():
    from tests.doubles import driver

    def current():
        context = ctypes.c_void_p()
        driver.library.cuCtxGetCurrent(ctypes.byref(context))
        return context.value

    driver.library.cuCtxCreate_v4(ctypes.byref(ctypes.c_void_p()), None, 0, 0)
    own = current()
    with Gpu("this test").current():
        assert current() == own
    with trtq.Engine(save_plan(models.adder())) as engine:
        engine({"x": random(2, 3), "y": random(2, 3)})
    assert (current(), driver.library.double_context_depth()) == (own, 1)


@on("10.3", *WHEELS_ONLY)
def test_pinned_memory_lives_as_long_as_a_view_and_a_bad_copy_is_an_error():
    from tests.doubles import driver

    gpu = Gpu("this test")
    with gpu.current():
        view, stream = gpu.api.allocate_pinned(64)[8:].view(np.float32), gpu.api.stream()
    gc.collect()
    assert driver.library.double_live_blocks() == 1
    with pytest.raises(trtq.BuildError, match="cuMemcpyHtoDAsync failed") as raised, gpu.current():
        gpu.api.upload(256, view, stream)
    del view, raised
    gc.collect()
    assert driver.is_clean()


def test_a_missing_plan_is_an_input_error(tmp_path):
    with pytest.raises(trtq.InputError, match="no engine file"):
        trtq.Engine(tmp_path / "missing.engine")
