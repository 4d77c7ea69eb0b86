"""An edited plan or entry is refused or passed over: never a traceback, never a wrong model."""

import base64
import copy
import functools
import gzip
import io
import json
import random
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtq
from tests.nets import quantize, small_cnn
from tests.samples.test_limits import capped
from trtq.store.cache import EntryFault, UnusableEntry, encode_entry, read_entry

STORED = Path(__file__).parents[1] / "stored"
BRANCHED = STORED / "format1/branched.onnx"  # its plan has every kind of recovery
OLD_ENTRY = "b0fbcdc40fa2c40f27a3.json.gz"
NOT_FINITE = [float("nan"), float("inf"), -float("inf")]


@pytest.fixture(autouse=True)
def the_model_is_converted_once(monkeypatch):
    """It is loaded for each of thousands of edits, and ONNX's converter is most of that."""
    convert = onnx.version_converter.convert_version

    @functools.cache
    def converted(content, opset):
        return convert(onnx.load_from_string(content), opset).SerializeToString()

    def convert_version(model, opset):
        return onnx.load_from_string(converted(model.SerializeToString(), opset))

    monkeypatch.setattr(onnx.version_converter, "convert_version", convert_version)


def places(data, path=()):
    """The path of every value, at any depth."""
    if isinstance(data, (dict, list)):
        for key in data if isinstance(data, dict) else range(len(data)):
            yield (*path, key)
            yield from places(data[key], (*path, key))


def value_at(data, path):
    for key in path:
        data = data[key]
    return data


def wrong_values(value):
    """None is left out, since many keys may be null."""
    wrong = [[[[]]], {"a": [[]]}, *NOT_FINITE, 10**400]
    if not isinstance(value, float):
        wrong += [2**64, -(2**64)] if value is not None else []
    if isinstance(value, (list, dict)):
        return [*wrong[2:], "text", 7.5, True]
    if isinstance(value, str):
        return [*wrong, 7, True]
    if isinstance(value, bool):
        return [*wrong, "true", 1]
    return wrong if value is None else [*wrong, "7", True]


def edits(data, seed):
    """One wrong value at each kind of place. Places in a list or a table by name are one kind."""
    rng, kinds = random.Random(seed), {}
    for path in places(data):
        is_table = len(path) > 2 and path[0] in ("stats", "study")
        kind = tuple(
            k for i, k in enumerate(path) if isinstance(k, str) and (i != 2 or not is_table)
        )
        kinds.setdefault((kind, len(path)), []).append(path)
    for paths in kinds.values():
        path, edited = rng.choice(paths), copy.deepcopy(data)
        value = rng.choice(wrong_values(value_at(data, path)))
        value_at(edited, path[:-1])[path[-1]] = value
        yield f"{path} = {str(value)[:20]}", edited


def build(**options):
    report = trtq.quantize(BRANCHED, "int8.onnx", **options)
    return Path("int8.onnx").read_bytes(), report.accuracy.sqnr_db, report.profile


def new_entry():
    """The stored entry as this release writes it."""
    return encode_entry(read_entry(STORED / "format2" / OLD_ENTRY))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("folder", ["format1", "format2"])
def test_a_wrong_value_anywhere_in_a_plan(folder, seed):
    path = STORED / folder / "branched.plan.json"
    wanted, accepted = build(plan=path), []
    for what, edited in edits(json.loads(path.read_text()), seed):
        Path("plan.json").write_text(json.dumps(edited))
        try:
            assert build(plan="plan.json") == wanted, what
            accepted.append(what)
        except trtq.InputError as error:
            assert "plan.json" in str(error), what
    assert folder == "format1" or accepted == []  # format 1 has keys that nothing reads now


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("folder", ["format1", "format2", "now"])
def test_a_wrong_value_anywhere_in_an_entry(folder, seed):
    content = new_entry() if folder == "now" else (STORED / folder / OLD_ENTRY).read_bytes()
    entry = Path("calib_cache", OLD_ENTRY)
    entry.parent.mkdir()
    entry.write_bytes(content)
    wanted, accepted = build(method="mse"), []
    for what, edited in edits(json.loads(gzip.decompress(content)), seed):
        entry.write_bytes(gzip.compress(json.dumps(edited).encode(), 1))
        try:
            assert build(method="mse") == wanted, what
            accepted.append(what)
        except trtq.InputError as error:
            assert "calib_cache" in str(error), what
    assert folder != "now" or all("shape_options" in what for what in accepted)


def with_array(data, name, change):
    arrays = dict(np.load(io.BytesIO(base64.b64decode(data["arrays"]))))
    arrays[name] = change(arrays[name])
    archive = io.BytesIO()
    np.savez(archive, **arrays)
    return data | {"arrays": base64.b64encode(archive.getvalue()).decode()}


CHANGES = {
    "shorter": lambda array: array.ravel()[1:],
    "empty": lambda array: array.ravel()[:0],
    "doubled": lambda array: np.stack([array, array]),
    "NaN": lambda array: array * np.nan,
    "infinite": lambda array: array + np.inf,
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_array_of_the_wrong_shape_or_values(change):
    plan = json.loads((STORED / "format2/branched.plan.json").read_text())
    names = {edit["values"] for each in plan["recovery"] for edit in each["edits"]}
    assert len(names) > 5
    for name in sorted(names):
        Path("plan.json").write_text(json.dumps(with_array(plan, name, CHANGES[change])))
        with pytest.raises(trtq.InputError, match=r"plan\.json"):
            build(plan="plan.json")


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda plan: plan["layers"].append(plan["layers"][0]), "lists the layer .* twice"),
        (lambda plan: plan["groups"].append(plan["groups"][0]), "lists the tensor .* twice"),
        (lambda plan: plan["groups"][0].update(amax=1e300), "beyond FP32"),
        (lambda plan: plan["residuals"].append(plan["layers"][0]["name"]), "no residual Add"),
        (lambda plan: plan["layers"][0].update(from_model=True), "has no Q/DQ"),
        (lambda plan: plan["recovery"][0]["edits"][0].update(power=9), "not 1 or -1"),
        (lambda plan: plan["recovery"][0]["edits"][0].update(slot=-1), "has no input -1"),
        (lambda plan: plan["recovery"][0].update(tensors=["typo"]), "no tensor 'typo'"),
        (lambda plan: plan["layers"][0].update(noise=-1), "negative macs or noise"),
        (lambda plan: plan.update(method="best"), "not one of auto"),
    ],
)
def test_a_value_of_the_right_type_that_cannot_be_meant(edit, words):
    plan = json.loads((STORED / "format2/branched.plan.json").read_text())
    edit(plan)
    Path("plan.json").write_text(json.dumps(plan))
    with pytest.raises(trtq.InputError, match=words):
        build(plan="plan.json")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{\n "format": 2,\n\n}', "line 2, column 13: a trailing comma"),
        ('{\n<<<<<<< HEAD\n "format": 2}', "line 2, column 1: a merge conflict"),
        ('{"format": 2, "format": 2}', "'format' twice"),
        ("[" * 100_000, "nested too deeply"),
        ('{"format": ' + "9" * 5000 + "}", "digits"),
    ],
    ids=["comma", "conflict", "repeated key", "nesting", "digits"],
)
def test_a_mistake_in_the_json_is_located(text, words):
    Path("plan.json").write_text(text)
    with pytest.raises(trtq.InputError, match=words):
        build(plan="plan.json")


def test_a_layer_needs_only_its_name_and_precision():
    path = STORED / "format2/branched.plan.json"
    plan = json.loads(path.read_text())
    plan["layers"] = [{key: each[key] for key in ("name", "precision")} for each in plan["layers"]]
    Path("plan.json").write_text(json.dumps(plan))
    assert build(plan="plan.json") == build(plan=path)


def test_an_entry_with_another_range_does_not_keep_its_accuracy():
    data = json.loads(gzip.decompress(new_entry()))
    data["plan"]["groups"][0]["amax"] *= 100
    Path("entry.gz").write_bytes(gzip.compress(json.dumps(data).encode()))
    with pytest.raises(UnusableEntry, match=r"damaged \(it was edited") as error:
        read_entry(Path("entry.gz"))
    assert error.value.fault is EntryFault.DAMAGED


def zeros_as_arrays():
    archive = io.BytesIO()
    np.savez_compressed(archive, a=np.broadcast_to(np.int8(0), 300 << 20))
    data = {"format": 3, "arrays": base64.b64encode(archive.getvalue()).decode()}
    return gzip.compress(json.dumps(data).encode())


BOMBS = {
    "lists": lambda: gzip.compress(b"[") + gzip.compress(b"[]," * 2**20) * 320,
    "text": lambda: gzip.compress(b'"') + gzip.compress(b"a" * 2**22) * 600,
    "arrays": zeros_as_arrays,
}


@pytest.mark.parametrize("kind", BOMBS)
def test_a_small_entry_cannot_take_gigabytes(kind):
    small_cnn()
    Path(quantize(fast=True).calibration.cache_entry).write_bytes(BOMBS[kind]())
    done = capped("quantize", "model.onnx", "-o", "again.onnx")
    assert done.returncode == 2 and "over the limit" in done.stderr, done.stderr
