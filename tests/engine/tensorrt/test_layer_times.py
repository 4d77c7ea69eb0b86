"""`--layers` on the TensorRT double, whose profiler calls through the real bindings' C++."""

import contextlib
import io
import json
import os
from pathlib import Path

import pytest

import trtq
from tests.doubles import models
from tests.doubles.models import save, save_plan
from tests.doubles.remote import EVERY, WHEELS_ONLY, logged, on
from trtq.cli.main import main
from trtq.engine.tensorrt import cuda
from trtq.engine.tensorrt.build.kernels import kernels_from_inspector
from trtq.engine.tensorrt.run.layer_times import summarize
from trtq.store.report_file import read_report

QUICK = {"warm_up": 0, "duration": 0}
QUICK_FLAGS = ["--warmUp=0", "--duration=0"]


def profiled(plan, **options):
    return trtq.benchmark(plan, layers=True, **QUICK, **options)


def run(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        code = main(words)
    return code, printed.getvalue()


@on(*EVERY, *WHEELS_ONLY)
def test_each_layer_in_turn_is_found_to_be_the_slowest():
    from tests.doubles import driver

    for slow in "abc":
        times = [[(name, 1.5 if name == slow else 0.25) for name in "abc"]]
        (timing,) = profiled(save_plan(models.adder(), latencies_ms=[2], layer_times_ms=times))
        assert [(layer.name, layer.median_ms) for layer in timing.layers] == times[0]
        assert [layer.name for layer in timing.layers if layer.share == 0.75] == [slow]
        assert (timing.p99_ms, timing.cuda_graph, timing.layer_iterations) == (2, True, 10)
    assert driver.is_clean()


@on("10.3")
def test_repeats_add_up_and_the_warm_up_is_left_out():
    first = [("cold", 64)]
    usual, slow = [("loop", 1), ("loop", 1)], [("loop", 8), ("rare", 3)]
    plan = save_plan(models.adder(), layer_times_ms=[first, usual, usual, slow])
    (timing,) = profiled(plan, iterations=3)
    found = [(layer.name, layer.median_ms, layer.mean_ms) for layer in timing.layers]
    assert found == [("loop", 2, 4), ("rare", 0, 1)]
    assert trtq.benchmark(plan, **QUICK)[0].layers == ()


@on("8.5", "8.6", "10.3", "11.4")
def test_layers_lead_back_to_nodes_in_every_profile_and_slow_no_latency():
    model = save(models.two_convs(("n", 16, 8, 8)))
    trtq.build(model, "m.engine", dims=["n=1", "n=4"], skip_inference=True)
    timings = profiled("m.engine")
    assert [(timing.profile, timing.p99_ms) for timing in timings] == [(0, 1), (1, 1)]
    assert timings[1].layers[0].name == "a_node + relu [profile 1]"
    for timing in timings:
        found = [(layer.nodes, layer.precision) for layer in timing.layers]
        assert found == [(("a_node",), "fp32"), (("b_node",), "fp32")]


@on("10.16")
def test_an_engine_without_details_keeps_its_times():
    trtq.build(save(models.two_convs()), "m.engine", skip_inference=True)
    os.environ["DOUBLE_FAULT"] = "names only"
    assert profiled("m.engine")[0].layers[0].nodes == ("a_node",)  # its report knows that name
    Path("m.engine.json").unlink()
    code, text = run("bench", "m.engine", "--layers", *QUICK_FLAGS)
    assert code == 0 and "(a_node + relu)" in text and "names no ONNX nodes" in text


@on("10.3")
def test_outputs_of_unknown_size_are_profiled_too():
    (timing,) = profiled(save_plan(models.finder(), layer_times_ms=[[("find", 1)]]))
    assert timing.layers[0].share == 1


@on("10.3")
def test_a_profiler_that_fails_or_is_silent_gives_no_figure():
    from tests.doubles import driver

    plan = save_plan(models.adder(), layer_times_ms=[[]])
    with pytest.raises(trtq.BuildError, match="reported no layer"):
        profiled(plan)
    os.environ["DOUBLE_FAULT"] = "profiler"
    with pytest.raises(trtq.BuildError, match="no profile was recorded\nDrop --layers"):
        profiled(plan)
    assert driver.is_clean()
    report = trtq.build(save(models.two_convs()), "m.engine", layers=True, **QUICK)
    assert Path("m.engine").exists() and "cannot time the layers" in report.warnings[-1]


@on("10.16")
def test_the_terminal_the_json_and_the_page_agree():
    model = save(models.two_convs(quantized=True))
    code, text = run("build", str(model), "-o", "m.engine", "--dumpProfile", *QUICK_FLAGS)
    assert code == 0 and "0.5000  50.0%       INT8  a_node" in text, text
    stored = read_report(Path("m.engine.json")).timing.layers
    assert [layer.precision for layer in stored] == ["int8", "fp32"]

    reports = ["--report=t.json", "--report=t.html"]
    code, text = run("bench", "--loadEngine=m.engine", "--dumpProfile", *reports, *QUICK_FLAGS)
    assert code == 0 and "0.5000  50.0%       FP32  b_node" in text, text
    assert "<td>b_node</td><td>b_node + relu</td>" in Path("t.html").read_text()
    Path("trtq.toml").write_text("[bench]\nlayers = true\n")
    _, text = run("bench", "m.engine", "--config=trtq.toml", "--json", *QUICK_FLAGS)
    layers = json.loads(text)[0]["layers"]
    assert layers == json.loads(Path("t.json").read_text())[0]["layers"]
    assert layers[0] == {
        "name": "a_node + relu",
        "nodes": ["a_node"],
        "precision": "int8",
        "median_ms": 0.5,
        "mean_ms": 0.5,
        "share": 0.5,
    }


@on("10.3")
def test_a_build_that_times_nothing_says_so_and_the_flag_makes_no_engine_stale():
    model = save(models.two_convs())
    trtq.build(model, "m.engine", skip_inference=True)
    with logged() as lines:
        assert trtq.build(model, "m.engine", if_stale=True, layers=True).up_to_date
    assert "no layer was timed. On a GPU, run: trtq bench m.engine --layers" in lines


def test_with_no_gpu_there_is_no_figure_and_no_report(monkeypatch):
    monkeypatch.setattr(cuda, "ask_driver", lambda: cuda.Driver(problem="no GPU"))
    Path("a.engine").write_bytes(b"ftrt")
    assert run("bench", "a.engine", "--layers", "--report=t.html") == (3, "")
    assert not Path("t.html").exists()
    for report in ("a.engine.json", "t.pdf", "missing/t.json"):
        assert run("bench", "a.engine", "--layers", f"--report={report}") == (2, "")


@pytest.mark.parametrize(
    ("name", "metadata", "nodes"),
    [
        ("k", "[ONNX Layer: q]\x1e[ONNX Layer: conv]\x1f[ONNX Layer: q]", ("conv", "q")),
        ("k", "[ONNX Layer: a | b | net.py(1)]", ("a | b",)),
        ("w + conv + relu || x + y", "", ("conv", "x + y")),
        ("conv [profile 1]_myl1_4", "", ("conv",)),
        ("conv2 + relu", "", ()),
        ("Reformatting CopyNode for Input Tensor 0 to w + conv + relu", "", ()),
    ],
)
def test_nodes_are_read_and_never_guessed(name, metadata, nodes):
    entry = {"Name": name, "LayerType": "kgen", "Metadata": metadata}
    kernels = kernels_from_inspector(json.dumps({"Layers": [entry]}))
    (layer,) = summarize([{name: 0.0}], kernels, ["conv", "a | b", "x + y"])
    assert (layer.nodes, layer.precision, layer.share) == (nodes, None, 0)
