"""Models with an operator that only a TensorRT plugin has."""

import os
import py_compile
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtq
from tests.nets import IMAGE, Net, Result, info, interface, quantize, worst_sqnr


def with_a_plugin(op="Gain", domain="mine"):
    """Two layers, the plugin, and two more. With the op Mul, the same that anything can run."""
    net = Net(runs=24)
    x = net.block(net.block(net.input(), name="first"), name="second", out="features")
    if op == "Mul":
        y = net.op("Mul", x, 3.0, name="plugin")
    else:
        y = net.op(op, x, name="plugin", domain=domain, factor=3.0)
    y = net.op("Add", net.block(net.op("Relu", y), name="third"), x)
    return net.save(info(net.conv(y, name="fourth"), IMAGE))


def without_it(path):
    """Puts a Mul in the plugin's place."""
    model = onnx.load(path)
    (node,) = (node for node in model.graph.node if node.name == "plugin")
    node.CopyFrom(onnx.helper.make_node("Mul", [node.input[0], "three"], node.output))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(3), "three"))
    onnx.save(model, f"runnable-{path}")
    return f"runnable-{path}"


def true_sqnr():
    return worst_sqnr(without_it("model.onnx"), without_it("int8.onnx"))


@pytest.mark.parametrize("domain", ["", "mine"])
def test_what_comes_before_is_calibrated_and_judged_at_the_plugins_input(domain):
    with_a_plugin(domain=domain)
    report = quantize(min_sqnr=25)
    assert Result().int8 == ["first", "second"]
    assert [output.name for output in report.accuracy.outputs] == ["features"]
    assert report.accuracy.held_out and 30 < report.accuracy.sqnr_db < 50
    after = report.layers[2]
    assert after.precision == "fp32" and "follows Gain (node 'plugin')" in after.reason
    assert any("--custom-ops" in warning for warning in report.warnings)
    assert interface("int8.onnx") == interface("model.onnx")
    assert true_sqnr() > 30  # which also shows that the plugin reads FP32
    compared = trtq.compare("model.onnx", "int8.onnx", data="calib.npz")
    assert compared.accuracy.sqnr_db == pytest.approx(report.accuracy.sqnr_db, abs=2)
    assert quantize(calib=None).accuracy.sqnr_db == report.accuracy.sqnr_db


def test_a_python_function_lets_the_rest_be_calibrated_too():
    with_a_plugin("Mul")
    plain = quantize(cache=False)
    with_a_plugin()
    Path("ops.py").write_text("def Gain(x, factor):\n    return x * factor\n")
    report = quantize(custom_ops="ops.py")
    assert Result().int8 == ["first", "second", "third", "fourth"] and report.warnings == ()
    assert report.accuracy.sqnr_db == pytest.approx(true_sqnr(), abs=1.5)
    assert report.accuracy.sqnr_db > plain.accuracy.sqnr_db - 4
    quantize(output="again.onnx", calib=None)
    assert Path("again.onnx").read_bytes() == Path("int8.onnx").read_bytes()
    other = quantize(custom_ops={"Gain": lambda x, factor: x * factor * 50})
    assert max(each.clip for each in other.ranges) > 10 * max(each.clip for each in report.ranges)


def test_a_library_for_onnx_runtime_does_the_same():
    extensions = pytest.importorskip("onnxruntime_extensions")
    net = Net(runs=24, spread=1)
    x = net.linear(net.input("x", (32, 32)))
    halves = net.op("NegPos", x, domain="ai.onnx.contrib", outputs=2)
    net.save(info(net.linear(halves[1], name="after"), (32, 32)))
    assert len(quantize(cache=False).accuracy.outputs) == 1 and "after" not in Result().int8
    report = quantize(custom_ops=extensions.get_library_path())
    assert "after" in Result().int8 and report.accuracy.sqnr_db > 30


@pytest.mark.parametrize(
    ("content", "name", "complaint"),
    [
        ("def gain(x): ...", "ops.py", "Name it Gain"),
        ("def Gain(x): return x", "ops.py", "your Gain.*'plugin'.*TypeError"),
        ("def Gain(x, factor): return x, x", "ops.py", "must return 1 arrays"),
        ("text", "ops.so", "no custom-op library of ONNX Runtime"),
    ],
)
def test_an_operator_that_is_badly_supplied(content, name, complaint):
    with_a_plugin()
    Path(name).write_text(content)
    with pytest.raises(trtq.InputError, match=complaint):
        quantize(custom_ops=name)


def test_with_no_layer_before_it_the_remedy_is_named():
    net = Net()
    net.save(info(net.conv(net.op("Gain", net.input(), name="plugin", domain="mine")), IMAGE))
    with pytest.raises(trtq.InputError, match=r"Gain \(node 'plugin'\).*--custom-ops"):
        quantize()
    quantize(custom_ops={"Gain": np.tanh})
    assert len(Result().int8) == 1


def write_helper(path, gain):
    """Of one size and time whatever the gain, with the .pyc of the first one beside it."""
    is_first = not path.exists()
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"def scale(x):\n    return x * {gain}\n")
    os.utime(path, (1e9, 1e9))
    if is_first:
        py_compile.compile(str(path), invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)


@pytest.mark.parametrize(
    ("helper", "above", "inside"),
    [
        ("my_kernels.py", "import my_kernels", "pass"),
        ("my_kernels.py", "", "import my_kernels"),
        ("lib/my_kernels.py", "from lib import my_kernels", "pass"),
        ("lib/my_kernels.py", "import sys; sys.path.append('lib'); import my_kernels", "pass"),
    ],
)
def test_an_edited_helper_counts_in_the_same_process(helper, above, inside):
    def with_gain(gain):
        write_helper(Path(helper), gain)
        return quantize(custom_ops="ops.py")

    with_a_plugin()
    script = f"{above}\ndef Gain(x, factor):\n    {inside}\n    return my_kernels.scale(x)\n"
    Path("ops.py").write_text(script)
    first, again, changed = with_gain(1), with_gain(1), with_gain(9)
    assert again.warnings == () and again.calibration.cache_entry == first.calibration.cache_entry
    assert max(x.clip for x in changed.ranges) > 3 * max(x.clip for x in first.ranges)
    assert "my_kernels" not in sys.modules and "lib" not in sys.path


def test_if_stale_follows_a_helper_of_the_metric():
    def build(gain):
        write_helper(Path("my_kernels.py"), gain)
        flags = {"calib": "calib.npz", "metric": "metric.py", "max_drop": 0.1, "if_stale": True}
        return trtq.build("model.onnx", int8=True, **flags)

    with_a_plugin("Mul")
    Path("metric.py").write_text(
        "import my_kernels\ndef evaluate(run):\n    return my_kernels.scale(1)\n"
    )
    assert build(1).accuracy.metric == 1 and build(1).up_to_date
    assert build(2).accuracy.metric == 2


def test_an_operator_that_changed_since_the_cache_was_filled_is_refused():
    with_a_plugin()
    Path("ops.py").write_text("from my_kernels import scale\nGain = lambda x, factor: scale(x)\n")
    write_helper(Path("my_kernels.py"), 1)
    quantize(custom_ops="ops.py")
    assert quantize(calib=None, custom_ops="ops.py").warnings == ()
    write_helper(Path("my_kernels.py"), 9)
    with pytest.raises(trtq.InputError, match="--custom-ops is not the code"):
        quantize(calib=None, custom_ops="ops.py")
