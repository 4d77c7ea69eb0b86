"""A small file cannot take gigabytes, and a folder that cannot be read is called that."""

import base64
import io
import json
import os
import resource
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from PIL import Image

import trtq
from trtq.graph.source import open_model
from trtq.passes.normalize.load import load_standard, simplify

CONV = "(float[1,3,8,8] x) => (float[1,4,8,8] y) { y = Conv(x, w) }"


def save_model(text, functions="", **constants):
    header = '<ir_version: 9, opset_import: ["": 17, "mine": 1]>'
    model = onnx.parser.parse_model(f"{header} g {text} {functions}")
    for name, values in constants.items():
        values = np.ones(values, np.float32) if isinstance(values, tuple) else np.asarray(values)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    onnx.save(model, "model.onnx")
    return model


def capped(*arguments):
    """Run trtq with 2 GiB of address space."""
    return subprocess.run(
        [sys.executable, "-m", "trtq", *arguments],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30)),
    )


def doubling(count):
    return " ".join(f"c{i + 1} = Concat<axis=0>(c{i}, c{i})" for i in range(count))


def save_with_constant(steps):
    text = f"""(float[1,16] x) => (float[1,16] y) {{ {steps}
        m = ReduceMax<keepdims=0>(big)  a = MatMul(x, c0)  y = Add(a, m) }}"""
    save_model(text, c0=(16, 16), huge=[1 << 16, 1 << 14], large=[1 << 12, 1 << 12], one=(1,))


GROWING = {
    "doubling": f"{doubling(24)} big = Neg(c24)",
    "many copies": doubling(16)
    + "".join(f" n{i} = Neg(c16)" for i in range(40))
    + f" big = Sum({', '.join(f'n{i}' for i in range(40))})",
    "filled": "big = ConstantOfShape(huge)",
    "computed shape": "s = Mul(large, large)  big = ConstantOfShape(s)",
    "expanded": "big = Expand(one, huge)",
    "tiled": "big = Tile(c0, large)",
    "doubled later": "f = ConstantOfShape(large)  big = Concat<axis=0>(f, f, f, f, f, f, f, f)",
}


@pytest.mark.parametrize("kind", GROWING)
def test_constants_cannot_grow_without_limit(kind):
    save_with_constant(GROWING[kind])
    done = capped("quantize", "model.onnx")
    assert done.returncode == 2 and "limit for computed constants" in done.stderr, done.stderr


def test_results_that_are_no_longer_used_do_not_count(monkeypatch):
    monkeypatch.setattr("trtq.passes.normalize.fold_constants.FOLDED_BYTES", 0)
    chain = " ".join(f"c{i + 1} = Neg(c{i})" for i in range(100))
    save_with_constant(f"{chain} big = Neg(c100)")
    graph = simplify(load_standard(open_model("model.onnx")))
    assert [node.op for node in graph.nodes] == ["MatMul", "Add"]
    assert graph.nodes[1].inputs[1].values == -1


@pytest.mark.parametrize(
    ("levels", "calls", "constant", "words"),
    [(19, 2, 1, "100,000 nodes"), (12, 2, 100_000, "64 MiB"), (200, 1, 1, "100 nested calls")],
)
def test_functions_cannot_grow_without_limit(levels, calls, constant, words):
    header = '<domain: "mine", opset_import: ["": 17, "mine": 1]>'
    functions = f"{header} F0 (i) => (o) {{ o = Relu(i) }}"
    for level in range(levels):
        first = f"mine.F{level}" if calls == 2 else "Neg"
        body = f"h = {first}(i)  o = mine.F{level}(h)"
        functions += f"{header} F{level + 1} (i) => (o) {{ {body} }}"
    model = save_model(f"(float[1] x) => (float[1] y) {{ y = mine.F{levels}(x) }}", functions)
    value = numpy_helper.from_array(np.ones(constant, np.float32))
    model.functions[0].node.append(helper.make_node("Constant", [], ["k"], value=value))
    with pytest.raises(trtq.InputError, match=words):
        trtq.check(model)


def test_arrays_cannot_unpack_without_limit():
    save_model(CONV, w=(4, 3, 1, 1))
    archive = io.BytesIO()
    np.savez_compressed(archive, x=np.broadcast_to(np.float32(0), (300_000, 3, 8, 8)))
    Path("zeros.npz").write_bytes(archive.getvalue())
    feeds = [{"x": {"array": base64.b64encode(archive.getvalue()).decode()}}]
    Path("zeros.json").write_text(json.dumps(feeds))
    for name in "zeros.npz", "zeros.json":
        with pytest.raises(trtq.InputError, match="unpacks to 219 MiB, over the limit"):
            trtq.quantize("model.onnx", calib=name)
    with zipfile.ZipFile("other.npz", "w", zipfile.ZIP_BZIP2) as other:
        other.writestr("x.npy", b"")
    with pytest.raises(trtq.InputError, match="NumPy never writes"):
        trtq.quantize("model.onnx", calib="other.npz")


@pytest.mark.parametrize(("side", "code"), [(6300, 0), (13000, 2)])
def test_images_within_the_limit_fit_in_memory_and_others_are_refused(side, code):
    save_model(CONV, w=(4, 3, 1, 1))
    Path("images").mkdir()
    Image.new("P", (side, side)).save("images/0.png")
    for index in range(1, 4):
        os.link("images/0.png", f"images/{index}.png")
    done = capped("quantize", "model.onnx", "--calib", "images", "--preprocess=unit", "--fast")
    assert (done.returncode, "over the limit" in done.stderr) == (code, bool(code)), done.stderr


@pytest.mark.parametrize(("scale", "warns"), [(None, True), (1, False), (1 / 255, False)])
def test_a_float_tiff_that_is_divided_by_255_gets_a_warning(scale, warns):
    save_model(CONV, w=(4, 3, 1, 1))
    Image.fromarray(np.full((8, 8), 0.5, np.float32)).save("a.tiff")
    report = trtq.quantize(
        "model.onnx", calib="a.tiff", preprocess="unit", pixel_scale=scale, fast=True
    )
    assert any("1 image(s) hold floats" in each for each in report.warnings) == warns


@pytest.mark.parametrize("data", ["set", "set/closed/a.npy", "list.txt"])
def test_a_folder_that_cannot_be_entered_is_named(data, monkeypatch):
    save_model(CONV, w=(4, 3, 1, 1))
    Path("set/closed").mkdir(parents=True)
    for name in "set/a.npy", "set/closed/a.npy":
        np.save(name, np.ones((1, 3, 8, 8)))
    Path("list.txt").write_text("set/closed/a.npy")
    stat = os.stat

    def refuse(path, **options):  # root may enter any folder, so permissions would not do
        if not isinstance(path, int) and "closed/" in os.fspath(path):
            raise PermissionError(13, "Permission denied")
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", refuse)
    with pytest.raises(trtq.InputError, match=r"set/closed/a\.npy: Permission denied"):
        trtq.quantize("model.onnx", calib=data)
